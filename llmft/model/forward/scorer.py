"""Runs any causal LM on a microbatch, through its own forward, and returns the log-probability of each prediction."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from llmft.microbatch import Continuation, Microbatch, Predictions
from llmft.model.adapters.switching import AdapterSwitch
from llmft.model.forward.attention import PACKED, ContextRanks, packed_as
from llmft.model.forward.divergence import TeacherRows, score_against
from llmft.model.forward.fp32_sums import select_rows
from llmft.model.forward.head import LogitTransform, score_hidden, score_logits
from llmft.model.forward.router import balance_losses
from llmft.model.forward.tiles import MlpTiles
from llmft.model.kernels import Kernels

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
        self.temperature = 1.0
        self.is_teacher = False
        """A teacher returns what its head would get, for a student's pass to use."""

    @property
    def transformer(self) -> PreTrainedModel:
        return self._inner[0]

    def forward(self, microbatch: Microbatch | Continuation, teacher: TeacherRows | None = None) -> Any:
        """Returns `Predictions`, as a rule. All passes go through here, since this is where FSDP gathers."""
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

        head, transform = self.transformer.get_output_embeddings(), self.shortcuts.head
        with (
            packed_as(microbatch.segments or (), self.kernels, self.context_ranks),
            _diverted(head, transform) as hidden,
        ):
            outputs = self.transformer(**inputs)
        # The end of a shared prefix is selected once for each token that follows it.
        rows = select_rows((hidden[0] if transform else outputs.logits).flatten(0, -2), microbatch.predict_at)
        if self.is_teacher and transform:
            return TeacherRows(rows, head.weight, head.bias, transform)
        if teacher:
            rows = torch.cat([rows, teacher.hidden], dim=1)
        score = partial(self._score_rows, teacher)
        if self.switch and transform:
            score = partial(self.switch.over_head, score)
        scored = score(head, rows, microbatch.labels)
        if whole := microbatch.part_of:  # every rank gets all predictions, so an objective sees whole examples
            padding = (0, 0, whole.own.start, whole.predictions - whole.own.stop)
            scored = self._total(F.pad(scored[: len(whole.own)], padding))
        log_probs, best, *divergences = scored.unbind(1)
        router_losses = None
        if self.router_loss_coef:
            balance = balance_losses(outputs.router_logits, config, microbatch, self._total)
            router_losses = self.router_loss_coef * balance
        return Predictions(log_probs.clone(), best.detach().long(), router_losses, *map(torch.clone, divergences))

    def _total(self, part: Tensor) -> Tensor:
        return self.context_ranks.total(part) if self.context_ranks else part

    def _score_rows(self, teacher: TeacherRows | None, head: Any, rows: Tensor, labels: Tensor) -> Tensor:
        if self.shortcuts.head is None:
            return self.divide_rows(score_logits, rows if self.temperature == 1 else rows / self.temperature, labels)
        transform = self.shortcuts.head.at_temperature(self.temperature)
        if teacher:
            return self.divide_rows(partial(score_against, teacher, head, transform), rows, labels)
        return self.divide_rows(partial(score_hidden, head, transform, self.kernels), rows, labels)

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
