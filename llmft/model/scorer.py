"""Runs any causal LM on a microbatch, through its own forward, and returns the log-probability of each prediction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmft.microbatch import Microbatch, Scores
from llmft.model.attention import PACKED, packed_as
from llmft.model.head import LogitTransform, score_hidden, score_logits
from llmft.model.router import balance_losses
from llmft.model.skeleton import block_list

ScoreRows = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shortcuts:
    """What has been proven for the model in hand."""

    attention: str | None = None
    """`PACKED`, or the transformers implementation to run padded rows with."""
    head: LogitTransform | None = None
    """None when only the model's own full logits are right."""
    trims_last_block: bool = False

    @property
    def packs(self) -> bool:
        return self.attention == PACKED


class Scorer(nn.Module):
    def __init__(
        self, model: nn.Module, transformer: PreTrainedModel, shortcuts: Shortcuts, balances_experts: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self._inner = (transformer,)  # in a tuple, so that it is not registered a second time
        self.shortcuts = shortcuts
        self.balances_experts = balances_experts
        self.divide_rows: Callable[[ScoreRows, Tensor, Tensor], Tensor] = lambda score, *rows: score(*rows)
        """Tensor parallelism replaces this to share the head's work."""
        self._trim = _Trim(block_list(transformer)[-1].get_submodule("mlp")) if shortcuts.trims_last_block else None

    @property
    def transformer(self) -> PreTrainedModel:
        return self._inner[0]

    def forward(self, microbatch: Microbatch) -> Scores:
        inputs: dict[str, Any] = {"input_ids": microbatch.input_ids, "use_cache": False}
        if microbatch.segments is None:
            inputs["attention_mask"] = microbatch.attention_mask
        else:  # with a mask of ones, transformers does not look for boundaries in the positions itself
            inputs |= {"position_ids": microbatch.position_ids, "attention_mask": torch.ones_like(microbatch.input_ids)}
        if hasattr(self.transformer.config, "output_router_logits"):
            inputs["output_router_logits"] = self.balances_experts
        if self._trim:
            self._trim.rows = microbatch.predict_at

        head, transform = self.transformer.get_output_embeddings(), self.shortcuts.head
        with packed_as(microbatch.segments or ()), _diverted(head if transform else None) as hidden:
            outputs = self.transformer(**inputs)
        rows = (hidden[0] if transform else outputs.logits).flatten(0, -2).index_select(0, microbatch.predict_at)
        score = partial(score_hidden, head, transform) if transform else score_logits
        log_probs, best = self.divide_rows(score, rows, microbatch.labels).unbind(1)
        balance = (
            balance_losses(outputs.router_logits, self.transformer.config, microbatch)
            if self.balances_experts
            else None
        )
        return Scores(log_probs.clone(), best.detach().long(), balance)


@contextmanager
def _diverted(head: nn.Module | None) -> Iterator[list[Tensor]]:
    """Keep what the model passes to its head, and let the head run on no positions at all."""
    hidden: list[Tensor] = []

    def divert(module: nn.Module, args: tuple[Tensor]) -> Tensor:
        hidden.append(args[0])
        return args[0][..., :0, :].detach()

    with nullcontext() if head is None else head.register_forward_pre_hook(divert):
        yield hidden


class _Trim:
    """Nothing reads the last block's MLP except at the positions that predict a target."""

    def __init__(self, mlp: nn.Module) -> None:
        self.rows = torch.empty(0)
        self._shape = torch.Size()
        mlp.register_forward_pre_hook(self._select)
        mlp.register_forward_hook(self._put_back)

    def _select(self, module: nn.Module, args: tuple[Tensor]) -> Tensor:
        (hidden,) = args
        self._shape = hidden.shape
        return hidden.flatten(0, -2).index_select(0, self.rows)[None]

    def _put_back(self, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        # A position that two examples share and continue differently is selected twice; count it once.
        is_first = self.rows.diff(prepend=self.rows[:1] - 1) != 0
        full = output.new_zeros(self._shape[:-1].numel(), self._shape[-1])
        return full.index_add(0, self.rows, output[0] * is_first[:, None]).view(self._shape)
