"""Wraps the user's objective, named as `module:Class`. It is imported when it is used, not when a recipe is read."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict

from llmft import plugins
from llmft.errors import LlmftError, RecipeError, TaskFailure
from llmft.io.user_code import calling, describe, import_named
from llmft.objectives.base import Objective, RowKind

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores


def plugin_class(name: str, key: str, base: type[plugins.Callback]) -> Any:
    imported = import_named(name, key, "class")
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise RecipeError(f"{key}: {name} must be a subclass of llmft.plugins.{base.__name__}.")
    return imported


def blamed_on(name: str, method: str, kind: type[LlmftError] = TaskFailure) -> AbstractContextManager[None]:
    """Turns an error in the block into one of type `kind`, which names the plug-in and its method."""

    def failure(error: BaseException) -> BaseException:
        if method == "sums" and isinstance(error, RuntimeError) and "out of memory" in str(error):
            return error  # the microbatch is too large, which is no fault of the plug-in's
        return kind(f"the plug-in {name} failed in {method}: {describe(error)}.")

    return calling(failure)


class Plugged(Objective):
    model_config = ConfigDict(extra="allow")

    @cached_property
    def _class(self) -> type[plugins.Objective]:
        imported: type[plugins.Objective] = plugin_class(self.name, "objective.name", plugins.Objective)
        if imported.rows not in ("single", "pair", "labelled"):
            raise RecipeError(
                f"objective.name: {self.name} has rows = {imported.rows!r}. Use single, pair or labelled."
            )
        return imported

    @cached_property
    def plugin(self) -> plugins.Objective:
        with blamed_on(self.name, "its constructor, which gets the other keys of `objective`", RecipeError):
            return self._class(**self.model_extra or {})

    def for_a_run(self) -> Self:
        fresh = self.model_validate(self.model_dump())
        assert fresh.plugin is not None  # this builds it now, so that a wrong argument is refused before weights load
        return fresh

    @property
    def title(self) -> str:
        return self.name

    @property
    def rows(self) -> RowKind:  # type: ignore[override]
        return RowKind[self._class.rows.upper()]

    @property
    def train_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(["loss", *self._class.metrics]))

    @property
    def eval_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.train_metrics

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return self._class.uses_reference

    @property
    def uses_dropout(self) -> bool:  # type: ignore[override]
        return not self.uses_reference and self.rows != RowKind.PAIR

    def weight(self, examples: "Sequence[Example]") -> float:
        with blamed_on(self.name, "weight"):
            if not (weight := float(self.plugin.weight([example.target_count for example in examples]))) > 0:
                raise ValueError(f"it returned {weight}, and must return a positive number")
            return weight

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        with blamed_on(self.name, "sums"):
            sums = self.plugin.sums(scores)
            if not isinstance(sums, dict) or sums.keys() != set(self.train_metrics):
                raise ValueError(f"it must return a dict of {list(self.train_metrics)}; list other keys in `metrics`")
            for name, value in sums.items():
                if getattr(value, "ndim", None) != 0:
                    raise ValueError(f"'{name}' must be one number, as a tensor; add .sum()")
            if scores.log_probs.requires_grad and not sums["loss"].requires_grad:
                raise ValueError("its loss has no gradient")
            return sums
