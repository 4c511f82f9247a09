"""The recipe's model on meta, as one tensor-parallel rank holds it, and its parameters by pipeline stage."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from llmft.builder.model import ModelSpec, fusing_pays, make_meta_model, make_scorer
from llmft.config.recipe import Recipe
from llmft.model.forward.scorer import Scorer
from llmft.model.forward.speedups import attention_that_keeps_scores
from llmft.model.kernels import Kernels
from llmft.model.loading.meta_model import block_list
from llmft.model.loading.quantizing import quantize_layers
from llmft.parallel import tensor
from llmft.parallel.blocks import recompute_in_backward
from llmft.parallel.fsdp import is_trainable_leaf
from llmft.parallel.pipeline import stage_blocks


@dataclass(frozen=True)
class StageParts:
    is_first: bool
    is_last: bool
    blocks: dict[int, list[nn.Parameter]]
    """By index in the whole model."""
    outside: list[nn.Parameter]
    on_every_stage: set[nn.Parameter]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [*self.outside, *(parameter for block in self.blocks.values() for parameter in block)]


@dataclass(frozen=True)
class Outline:
    spec: ModelSpec
    scorer: Scorer
    blocks: list[nn.Module]
    dtype: torch.dtype
    total_parameters: int
    trainable_parameters: int
    adapters: set[nn.Parameter]
    """What FSDP puts in units of their own."""
    split: set[nn.Parameter]
    """What tensor parallelism has sliced."""
    tensor_ranks: int
    notices: list[str]

    @classmethod
    def of(
        cls, recipe: Recipe, spec: ModelSpec, dtype: torch.dtype, mesh: DeviceMesh | None, is_gpu: bool
    ) -> "Outline":
        meta = make_meta_model(recipe, spec, dtype, with_weights=False)
        total = sum(parameter.numel() for parameter in meta.model.parameters())
        trainable = sum(parameter.numel() for parameter in meta.model.parameters() if parameter.requires_grad)
        notices = quantize_layers(meta) if recipe.model.quantization else []
        kernels = Kernels(is_traced=True)
        if recipe.kernels == "auto":
            kernels = Kernels.for_tracing(is_gpu, fusing_pays(spec.base.config, is_gpu))
        # The compiler cannot be traced. It fuses at least as much as the kernels that stand in for it here.
        scorer = make_scorer(recipe.model_copy(update={"compile": False}), spec, meta, kernels)
        for layer in attention_that_keeps_scores(meta.transformer, spec.shortcuts, is_gpu):
            recompute_in_backward(layer)
        blocks = list(block_list(meta.transformer))
        split: set[nn.Parameter] = set()
        if mesh is not None:
            split = set(tensor.split_layers(meta.transformer, blocks, mesh, recipe.tp_config.sequence_parallel))
            scorer.divide_rows = partial(tensor.divide_rows, mesh)
        leaves = filter(is_trainable_leaf, scorer.modules()) if recipe.model.uses_lora else ()
        adapters = {parameter for leaf in leaves for parameter in leaf.parameters()}
        ranks = 1 if mesh is None else mesh.size()
        return cls(spec, scorer, blocks, dtype, total, trainable, adapters, split, ranks, notices)

    def stages(self, count: int) -> list[StageParts]:
        transformer = self.scorer.transformer
        by_block = [list(block.parameters()) for block in self.blocks]
        outside = set(self.scorer.parameters()).difference(*by_block)
        embedding = set(transformer.get_input_embeddings().parameters())
        head = set(transformer.get_output_embeddings().parameters())
        is_shared = any(parameter.requires_grad for parameter in embedding & head)
        everywhere = outside if is_shared else outside - embedding - head
        stages = []
        for index, places in enumerate(stage_blocks(len(by_block), count, self.spec.head_cost)):
            is_first, is_last = index == 0, index == count - 1
            own = everywhere.union(embedding if is_first else (), head if is_last else ())
            blocks = {place: by_block[place] for place in places}
            stages.append(StageParts(is_first, is_last, blocks, list(own), everywhere))
        return stages
