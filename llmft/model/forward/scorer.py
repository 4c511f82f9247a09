"""Runs any causal LM on a microbatch, through its own forward, and applies a head at the positions of its targets.

For an MoE model, the scorer also computes the load-balancing loss. transformers computes that loss over whatever shares
a forward pass, which would make it depend on the layout, so here the same formula is applied to each sequence alone.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from llmft.model.adapters.multi_lora import AdapterSwitch
from llmft.model.forward.attention import PACKED, CachedPass, ContextRanks, packed_as
from llmft.model.forward.fp32_sums import select_rows
from llmft.model.forward.heads import TOKEN_HEAD, Head, HiddenStates, LogitsHead, OutputLayer, ScoreHead
from llmft.model.forward.softmax_head import LogitTransform
from llmft.model.forward.tiles import MlpTiles
from llmft.model.kernels import Kernels
from llmft.model.loading.structure import is_classifier, output_layer
from llmft.model.vision.inputs import Vision
from llmft.types.microbatch import Continuation, Microbatch, Outputs

ScoreRows = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shortcuts:
    """The optimisations that have passed their parity check for this model."""

    attention: str | None = None
    """`PACKED`, or the transformers implementation to run padded rows with."""
    head: LogitTransform | None = None
    """What the chunked head must do to its output. None if only the model's own full logits are correct."""
    replaces_layers: bool = False
    """Whether the model's results stay the same with llmft's forwards for its experts, gates, norms and RoPE."""
    mixers: frozenset[str] = frozenset()
    """The class names of the layers that no attention mask reaches. In a packed row they run on each sequence apart."""
    shared_inputs: tuple[tuple[str, ...], ...] = ()
    """Groups of linear layers that read the same tensor, by their names in the order of their calls."""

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
        self.shortcuts = shortcuts
        self.kernels = kernels
        self.router_loss_coef = router_loss_coef
        self.divide_rows: Callable[[ScoreRows, Tensor, Tensor], Tensor] = lambda score, *rows: score(*rows)
        """Tensor parallelism replaces this function, to divide the head's rows between its ranks."""
        self.switch: AdapterSwitch | None = None
        """This is set only for a model with several adapters."""
        self.context_ranks: ContextRanks | None = None
        self.mlp_tiles: MlpTiles | None = None
        self.vision: Vision | None = None
        """This is set only for a model that is given images."""

    @property
    def transformer(self) -> PreTrainedModel:
        return self._inner[0]

    @property
    def head_layer(self) -> Any:
        return output_layer(self.transformer)

    @property
    def default_head(self) -> Head:
        """The head that fits this model, for a caller that has no objective to choose one by."""
        return ScoreHead() if is_classifier(self.transformer) else TOKEN_HEAD

    def read_ahead(self, passes: Iterable[Microbatch | Continuation]) -> None:
        """Starts to read the images of the coming passes."""
        if self.vision:
            self.vision.tower.read_ahead(span.image for work in passes if work.images for span in work.images.spans)

    def forward(self, work: Microbatch | Callable[[], Any], head: Head | None = TOKEN_HEAD) -> Any:
        """Runs a microbatch. Every pass goes through this method, because FSDP's hooks are around it.

        The sampler passes a function that calls the methods below. It can then record them without those hooks.
        """
        return self.run(work, head) if isinstance(work, Microbatch) else work()

    def run(self, microbatch: Microbatch, head: Head | None, cache: CachedPass | None = None) -> Any:
        """Returns the head's `Outputs` or, if `head` is None, the `HiddenStates` that a head would get."""
        if self.switch:
            self.switch.select(microbatch)
        inputs: dict[str, Any] = {"input_ids": microbatch.input_ids, "use_cache": False}
        if microbatch.segments is None:
            inputs["attention_mask"] = microbatch.attention_mask
        else:  # with a mask of ones, transformers does not look for boundaries in the positions itself
            inputs |= {"position_ids": microbatch.position_ids, "attention_mask": torch.ones_like(microbatch.input_ids)}
        lookahead = 0
        if microbatch.images:
            assert self.vision is not None
            inputs |= self.vision.inputs(microbatch.images, microbatch.position_ids)
            lookahead = self.vision.lookahead(microbatch.images)
        config = self.transformer.config.get_text_config()
        has_router_loss = self.router_loss_coef > 0 and not isinstance(head, LogitsHead)
        if hasattr(config, "output_router_logits"):
            inputs["output_router_logits"] = has_router_loss

        layer = self.head_layer
        transform = self.shortcuts.head
        with (
            packed_as(microbatch.segments or (), self.kernels, self.context_ranks, cache, lookahead),
            _diverted(layer, transform, is_classifier(self.transformer)) as hidden,
        ):
            model_output = self.transformer(**inputs)
        # The end of a shared prefix is selected once for each token that follows it.
        rows = select_rows((hidden[0] if transform else model_output.logits).flatten(0, -2), microbatch.predict_at)
        if head is None:
            assert transform is not None
            return HiddenStates(rows, layer.weight, layer.bias, transform)
        outputs = self._apply_head(head, rows, microbatch)
        if has_router_loss:
            balance = balance_losses(model_output.router_logits, config, microbatch, self._total)
            outputs["router_losses"] = self.router_loss_coef * balance[microbatch.target_sequence]
        return outputs

    def _apply_head(self, head: Head, rows: Tensor, microbatch: Microbatch) -> Outputs:
        """Runs the head. Its outputs are gathered over ranks and adapters as the columns of one matrix."""
        shapes: dict[str, torch.Size] = {}

        def as_columns(module: Any, rows: Tensor, labels: Tensor) -> Tensor:
            outputs = head(OutputLayer(module, self.shortcuts.head, self.kernels), rows, labels)
            shapes.update({name: values.shape[1:] for name, values in outputs.items()})
            columns = [values.float().reshape(len(rows), -1) for values in outputs.values()]
            return torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]

        def apply(module: Any, rows: Tensor, labels: Tensor) -> Tensor:
            return self.divide_rows(partial(as_columns, module), rows, labels)

        arguments = self.head_layer, head.with_extra_columns(rows), microbatch.labels
        columns = self.switch.over_head(apply, *arguments) if self.switch and self.shortcuts.head else apply(*arguments)
        # Under context parallelism, every rank gets all predictions, so that an objective sees whole examples.
        if whole_row := microbatch.part_of:
            padding = (0, 0, whole_row.local.start, whole_row.predictions - whole_row.local.stop)
            columns = self._total(F.pad(columns[: len(whole_row.local)], padding))
        parts = zip(shapes.items(), columns.split([shape.numel() for shape in shapes.values()], dim=1), strict=True)
        return {name: part.reshape(-1, *shape)[microbatch.target_prediction] for (name, shape), part in parts}

    def _total(self, part: Tensor) -> Tensor:
        return self.context_ranks.total(part) if self.context_ranks else part

    def continue_texts(self, step: Continuation) -> tuple[Tensor, dict[str, Cache]]:
        """Runs one pass with the model's own cache, and returns the logits of each row's next token and the cache."""
        if self.switch:
            self.switch.select_one()
        inputs = {"input_ids": step.input_ids, "attention_mask": step.attention_mask, "position_ids": step.position_ids}
        if "position_ids" not in inspect.signature(self.transformer.forward).parameters:
            del inputs["position_ids"]
        if step.images:
            assert self.vision is not None
            inputs |= self.vision.inputs(step.images, step.position_ids)
        head = self.head_layer
        transform = self.shortcuts.head
        with _diverted(head, transform) as hidden:
            outputs = self.transformer(**inputs, **step.cache, use_cache=True)
        logits = transform(head(hidden[0][:, -1])) if transform else outputs.logits[:, -1]
        return logits, {name: value for name, value in outputs.items() if isinstance(value, Cache)}


@contextmanager
def _diverted(head: nn.Module, transform: LogitTransform | None, is_pooled: bool = False) -> Iterator[list[Tensor]]:
    """Captures the hidden states that the model passes to its head, and gives the model logits for zero positions.

    Without a transform the model's own logits are needed, so the head is left alone. A classifier `is_pooled`: it
    picks a position from its logits, so it gets zeros for all of them.
    """
    hidden: list[Tensor] = []
    if transform is None:
        yield hidden
        return

    def divert(states: Tensor) -> Tensor:
        hidden.append(states)
        if is_pooled:
            return states.new_zeros(1).expand(*states.shape[:-1], transform.vocab_size)
        return states.new_empty(*states.shape[:-2], 0, transform.vocab_size)

    original_forward = head.forward
    head.forward = divert
    try:
        yield hidden
    finally:
        head.forward = original_forward


def balance_losses(
    router_logits: tuple[Tensor, ...],
    config: PreTrainedConfig,
    microbatch: Microbatch,
    total: Callable[[Tensor], Tensor],
) -> Tensor:
    """Each sequence's load-balancing loss: experts x the sum over experts of (share of tokens x mean probability).

    `total` adds up partial sums over the context-parallel ranks that split the row.
    """
    probabilities = torch.stack([logits.float().flatten(0, -2).softmax(-1) for logits in router_logits])
    chosen = probabilities.topk(config.num_experts_per_tok).indices
    routed = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    sequences = torch.arange(microbatch.sequences, device=probabilities.device)
    in_sequence = (microbatch.sequence_at == sequences[:, None]).float()
    with torch.autocast(probabilities.device.type, enabled=False):
        sums = total(in_sequence @ torch.stack([routed.mean(0), probabilities.mean(0)]))
        shares, means = sums / total(in_sequence.sum(1, keepdim=True))
        return probabilities.shape[-1] * (shares * means).sum(1)
