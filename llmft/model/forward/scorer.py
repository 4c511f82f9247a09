"""Runs any causal LM on a microbatch, through its own forward, and applies a head at the positions of its targets.

The load-balancing loss of a mixture of experts.

transformers computes it over whatever shares a forward pass, which would make it depend on the layout. Here it is the
same formula over each sequence alone.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from llmft.model.adapters.multi_lora import AdapterSwitch
from llmft.model.forward.attention import PACKED, ContextRanks, packed_as
from llmft.model.forward.fp32_sums import select_rows
from llmft.model.forward.heads import TOKEN_HEAD, Head, HiddenStates, OutputLayer
from llmft.model.forward.softmax_head import LogitTransform
from llmft.model.forward.tiles import MlpTiles
from llmft.model.kernels import Kernels
from llmft.types.microbatch import Continuation, Microbatch, Outputs

ScoreRows = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shortcuts:
    """What has been proven for the model in hand."""

    attention: str | None = None
    """`PACKED`, or the transformers implementation to run padded rows with."""
    head: LogitTransform | None = None
    """None when only the model's own full logits are right."""
    replaces_layers: bool = False
    """Whether the model still gives its own results with llmft's forwards for its experts, gates, norms and RoPE."""
    mixers: frozenset[str] = frozenset()
    """The classes of the layers that no mask reaches into. In a packed row they run on one sequence at a time."""

    @property
    def packs(self) -> bool:
        return self.attention == PACKED


class Scorer(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        transformer: PreTrainedModel,
        shortcuts: Shortcuts,
        kernels: Kernels,
        router_loss_coef: float = 0.0,
    ) -> None:
        super().__init__()
        self.model = model
        self._inner = (transformer,)  # in a tuple, so that it is not registered a second time
        self.shortcuts, self.kernels = shortcuts, kernels
        self.router_loss_coef = router_loss_coef
        self.divide_rows: Callable[[ScoreRows, Tensor, Tensor], Tensor] = lambda score, *rows: score(*rows)
        """Tensor parallelism replaces this to share the head's work."""
        self.switch: AdapterSwitch | None = None
        """For a model with several adapters."""
        self.context_ranks: ContextRanks | None = None
        self.mlp_tiles: MlpTiles | None = None

    @property
    def transformer(self) -> PreTrainedModel:
        return self._inner[0]

    def forward(self, microbatch: Microbatch | Continuation, head: Head | None = TOKEN_HEAD) -> Any:
        """Returns the head's `Outputs`, or without a head the `HiddenStates` that it would get.

        All passes go through here, those of sampling too, since this is where FSDP gathers the weights.
        """
        if isinstance(microbatch, Continuation):
            return self._continue(microbatch)
        if self.switch:
            self.switch.select(microbatch)
        inputs: dict[str, Any] = {"input_ids": microbatch.input_ids, "use_cache": False}
        if microbatch.segments is None:
            inputs["attention_mask"] = microbatch.attention_mask
        else:  # with a mask of ones, transformers does not look for boundaries in the positions itself
            inputs |= {"position_ids": microbatch.position_ids, "attention_mask": torch.ones_like(microbatch.input_ids)}
        config = self.transformer.config.get_text_config()
        if hasattr(config, "output_router_logits"):
            inputs["output_router_logits"] = self.router_loss_coef > 0

        layer = self.transformer.get_output_embeddings()
        transform = self.shortcuts.head
        with (
            packed_as(microbatch.segments or (), self.kernels, self.context_ranks),
            _diverted(layer, transform) as hidden,
        ):
            returned = self.transformer(**inputs)
        # The end of a shared prefix is selected once for each token that follows it.
        rows = select_rows((hidden[0] if transform else returned.logits).flatten(0, -2), microbatch.predict_at)
        if head is None:
            assert transform is not None
            return HiddenStates(rows, layer.weight, layer.bias, transform)
        outputs = self._apply_head(head, rows, microbatch)
        if self.router_loss_coef:
            balance = balance_losses(returned.router_logits, config, microbatch, self._total)
            outputs["router_losses"] = self.router_loss_coef * balance[microbatch.target_sequence]
        return outputs

    def _apply_head(self, head: Head, rows: Tensor, microbatch: Microbatch) -> Outputs:
        """Between ranks and adapters, the head's outputs travel as the columns of one matrix."""
        shapes: dict[str, torch.Size] = {}

        def as_columns(module: Any, rows: Tensor, labels: Tensor) -> Tensor:
            outputs = head(OutputLayer(module, self.shortcuts.head, self.kernels), rows, labels)
            shapes.update({name: values.shape[1:] for name, values in outputs.items()})
            return torch.cat([values.float().reshape(len(rows), -1) for values in outputs.values()], dim=1)

        def apply(module: Any, rows: Tensor, labels: Tensor) -> Tensor:
            return self.divide_rows(partial(as_columns, module), rows, labels)

        arguments = self.transformer.get_output_embeddings(), head.with_extra_columns(rows), microbatch.labels
        columns = self.switch.over_head(apply, *arguments) if self.switch and self.shortcuts.head else apply(*arguments)
        if whole := microbatch.part_of:  # every rank gets all predictions, so an objective sees whole examples
            padding = (0, 0, whole.own.start, whole.predictions - whole.own.stop)
            columns = self._total(F.pad(columns[: len(whole.own)], padding))
        parts = zip(shapes.items(), columns.split([shape.numel() for shape in shapes.values()], dim=1), strict=True)
        return {name: part.reshape(-1, *shape)[microbatch.target_prediction] for (name, shape), part in parts}

    def _total(self, part: Tensor) -> Tensor:
        return self.context_ranks.total(part) if self.context_ranks else part

    def _continue(self, step: Continuation) -> tuple[Tensor, dict[str, Cache]]:
        """The logits of each row's next token, and the cache."""
        if self.switch:
            self.switch.select_one()
        given = {"input_ids": step.input_ids, "attention_mask": step.attention_mask, "position_ids": step.position_ids}
        if "position_ids" not in inspect.signature(self.transformer.forward).parameters:
            del given["position_ids"]
        head, transform = self.transformer.get_output_embeddings(), self.shortcuts.head
        with _diverted(head, transform) as hidden:
            outputs = self.transformer(**given, **step.cache, use_cache=True)
        logits = transform(head(hidden[0][:, -1])) if transform else outputs.logits[:, -1]
        return logits, {name: value for name, value in outputs.items() if isinstance(value, Cache)}


@contextmanager
def _diverted(head: nn.Module, transform: LogitTransform | None) -> Iterator[list[Tensor]]:
    """With a transform: keep what the model passes to its head, and hand it the logits of no positions at all."""
    hidden: list[Tensor] = []
    if transform is None:
        yield hidden
        return

    def divert(states: Tensor) -> Tensor:
        hidden.append(states)
        return states.new_empty(*states.shape[:-2], 0, transform.vocab_size)

    own_forward, head.forward = head.forward, divert
    try:
        yield hidden
    finally:
        head.forward = own_forward


def balance_losses(
    router_logits: tuple[Tensor, ...],
    config: PreTrainedConfig,
    microbatch: Microbatch,
    total: Callable[[Tensor], Tensor],
) -> Tensor:
    """For each sequence: experts x the sum over experts of (share of tokens routed there x mean probability).

    `total` adds up the sums of the ranks that split the row.
    """
    probabilities = torch.stack([logits.float().flatten(0, -2).softmax(-1) for logits in router_logits])
    chosen = probabilities.topk(config.num_experts_per_tok).indices
    routed = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    sequences = torch.arange(microbatch.sequences, device=probabilities.device)
    belongs = (microbatch.sequence_at == sequences[:, None]).float()
    with torch.autocast(probabilities.device.type, enabled=False):
        sums = total(belongs @ torch.stack([routed.mean(0), probabilities.mean(0)]))
        shares, means = sums / total(belongs.sum(1, keepdim=True))
        return probabilities.shape[-1] * (shares * means).sum(1)
