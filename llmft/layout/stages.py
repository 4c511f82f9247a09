"""Decides which blocks and parameters each pipeline stage holds."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import nn

from llmft.distributed.placement import Placement, Stage
from llmft.distributed.topology import Degrees
from llmft.model.forward.scorer import Scorer
from llmft.model.loading.structure import block_list, output_layer

_MATMUL_SHARE = 0.75  # of a block's time; the rest is attention and element-wise work


def place_stages(scorer: Scorer, degrees: Degrees, head_cost: float, sequence_parallel: bool) -> Placement:
    """Returns a placement that has only its stages decided. It has no FSDP, and computes in fp32."""
    blocks = block_list(scorer.transformer)
    embedding, head = (set(table.parameters()) for table in embedding_and_head(scorer))
    is_tied_and_trained = any(parameter.requires_grad for parameter in embedding & head)
    stages = []
    for index, block_range in enumerate(stage_blocks(len(blocks), degrees.pipeline, head_cost)):
        holds_embedding = index == 0 or is_tied_and_trained
        holds_head = index == degrees.pipeline - 1 or is_tied_and_trained
        stage = Stage(block_range, holds_embedding, holds_head)
        first_names: dict[nn.Parameter, str] = {}  # a tied parameter is listed once, under its first name
        for module_name, module in modules_of(scorer, stage).items():
            for name, parameter in module.named_parameters(module_name, recurse=False):
                first_names.setdefault(parameter, name)
        stages.append(replace(stage, parameters=tuple(first_names.values())))

    on_one_stage = {*blocks.parameters(), *(() if is_tied_and_trained else embedding | head)}
    on_every_stage = frozenset(name for name, p in scorer.model.named_parameters() if p not in on_one_stage)
    hidden_size = getattr(scorer.transformer.config.get_text_config(), "hidden_size", 0)
    is_sequence_split = sequence_parallel and degrees.tensor > 1
    return Placement(degrees, tuple(stages), on_every_stage, is_sequence_split, hidden_size=hidden_size)


def stage_blocks(blocks: int, stages: int, head_cost: float) -> list[range]:
    """Divides the blocks so that the stages take equally long, with the head on the last. Each gets at least one.

    32 blocks in 4 stages, with a head worth 1.8 blocks, are split 8, 9, 8 and 7.
    """
    share = (blocks + head_cost) / stages
    bounds = [min(round(share * stage), blocks - (stages - stage)) for stage in range(stages + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def head_cost(transformer: Any) -> float:
    """Estimates the output head's time in units of one block's time, from the weights that a token uses in each."""
    blocks = block_list(transformer)
    top_k = getattr(transformer.config.get_text_config(), "num_experts_per_tok", None)
    # Fused experts have three dimensions, and a token uses only `top_k` of the experts.
    active_weights = sum(p.numel() * (top_k / len(p) if top_k and p.ndim == 3 else 1) for p in blocks.parameters())
    return _MATMUL_SHARE * output_layer(transformer).weight.numel() * len(blocks) / max(active_weights, 1)


def embedding_and_head(scorer: Scorer) -> tuple[Any, Any]:
    return scorer.transformer.get_input_embeddings(), scorer.head_layer or nn.Identity()


def modules_of(scorer: Scorer, stage: Stage) -> dict[str, nn.Module]:
    """The modules that keep their parameters on this stage, by name. A module that has two names is listed twice."""
    embedding, head = embedding_and_head(scorer)
    elsewhere = [block for index, block in enumerate(block_list(scorer.transformer)) if index not in stage.blocks]
    if not stage.holds_embedding:
        elsewhere.append(embedding)
    if not stage.holds_head:
        elsewhere.append(head)
    dropped = {module for part in elsewhere for module in part.modules()}
    return {name: m for name, m in scorer.model.named_modules(remove_duplicate=False) if m not in dropped}
