"""Cuts a model down to one stage of a pipeline.

Every stage runs the model's own forward, so masks and positions are made where they are needed and only hidden states
travel. The modules of other stages lose their parameters and get another forward: an earlier block returns the hidden
states that this stage received, and a later block ends the pass. What travels is the output of a stage's last block.
Whatever the model does between two blocks, such as adding an image's features, is so done once, by the later stage.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from llmft.distributed.placement import Stage
from llmft.errors import LayoutError
from llmft.parallel.blocks import wrap_forward

KEY = "pp_config.pipeline_parallel_degree"


@dataclass
class StageInput:
    """Holds the previous stage's hidden states. The runner sets them before each pass."""

    hidden: Tensor | None = None


class _StageEnds(Exception):
    """Carries the hidden states out of the model's forward."""


def check_depth(blocks: int, stages: int) -> None:
    if stages > blocks:
        raise LayoutError(
            f"{KEY}: the model has {blocks} blocks, so {stages} stages cannot each get one. Use 1 to {blocks}."
        )


def cut_to_stage(scorer: Any, blocks: nn.ModuleList, stage: Stage, blocks_return_tuples: bool) -> StageInput:
    """Drops the other stages' modules. On every stage but the last, the scorer then returns hidden states."""
    stage_input = StageInput()
    embedding = scorer.transformer.get_input_embeddings()
    head = scorer.head_layer
    width = embedding.weight.shape[1]
    dtype = embedding.weight.dtype

    def receive(*args: Any, **kwargs: Any) -> Any:
        return (stage_input.hidden,) if blocks_return_tuples else stage_input.hidden

    last_output: list[Tensor] = []

    def note_output(block: nn.Module, args: Any, output: Any) -> None:
        last_output[:] = [output[0] if isinstance(output, tuple | list) else output]

    def end(*args: Any, **kwargs: Any) -> None:
        raise _StageEnds(last_output.pop())

    def embed_as_zeros(ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.zeros(*ids.shape, width, dtype=dtype, device=ids.device)

    for index, block in enumerate(blocks):
        if index not in stage.blocks:
            _drop(block, receive if index < stage.blocks.start else end)
    if stage.blocks.stop < len(blocks):
        blocks[stage.blocks.stop - 1].register_forward_hook(note_output)
    if not stage.holds_embedding:
        device = "cpu" if embedding.weight.is_meta else embedding.weight.device
        _drop(embedding, embed_as_zeros)
        # Llama 4 reads the device of the embedding's weight. An empty buffer has one, and moves with the model.
        if isinstance(embedding, nn.Embedding):
            del embedding.weight
            embedding.register_buffer("weight", torch.empty(0, width, dtype=dtype, device=device), persistent=False)
    if not stage.holds_head:
        _drop(head, end)
    wrap_forward(scorer, _until_the_stage_ends)
    return stage_input


def _until_the_stage_ends(forward: Callable[..., Any], *args: Any) -> Any:
    """This wrapper must be inside FSDP's hooks, which need the pass to return normally."""
    try:
        return forward(*args)
    except _StageEnds as ending:
        return ending.args[0]


def _drop(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Removes the module's parameters, and replaces its forward."""
    for part in list(module.modules()):
        for name, _ in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            part.register_parameter(name, None)
    module.forward = forward
