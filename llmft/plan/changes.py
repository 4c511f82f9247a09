"""The quickest changes to a recipe that make it fit.

Every layout is sketched. Those that may fit are then traced, the quickest first, until enough of them do.
"""

import math
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from operator import or_

from llmft import console
from llmft.config.loading import recipe_from_keys
from llmft.console import format_bytes
from llmft.errors import LayoutError, LlmftError
from llmft.plan.estimate import Estimate, Planner
from llmft.plan.hardware import Hardware
from llmft.plan.options import Option, compromises, degree_options, every_combination, memory_switches
from llmft.plan.sketch import Sketch

_MOST_CHANGES = 3
_MOST_RANKS = 1024
_MISSES_WHEN_LATE = 2


@dataclass(frozen=True)
class Change:
    option: Option
    peak: int
    host_bytes: int
    """Of each rank."""
    step_seconds: float
    """Counted, to compare changes by."""
    world_size: int | None = None
    """Set when the change needs more ranks."""

    def describe(self, first: "Change") -> str:
        words = [*self.option.overrides, f"on {self.world_size} ranks" if self.world_size else ""]
        costs = [format_bytes(self.peak)]
        if self.host_bytes:
            costs.append(f"{format_bytes(self.host_bytes)} a rank on the host")
        if self is not first and not self.option.effects:
            costs.append(f"{self.step_seconds / first.step_seconds:.2f} times the first's counted time")
        return f"{' '.join(filter(None, words))}  ({'; '.join([*costs, *self.option.effects])})"


@dataclass
class Search:
    planner: Planner
    estimate: Estimate
    deadline: float = math.inf
    """By `time.monotonic`. After it, no further change is looked for."""
    gives_up: bool = False
    """Whether the deadline also holds while nothing has been found."""
    _found: list[Change] = field(default_factory=list, init=False)
    _misses: int = field(default=0, init=False)

    def savings(self) -> list[Change]:
        """Options that lower the peak by themselves."""
        recipe, hardware = self.estimate.recipe, self.estimate.hardware
        options = [*memory_switches(recipe, hardware), *compromises(recipe, hardware)]
        if recipe.tp_config.tensor_parallel_degree > 1 and not recipe.tp_config.sequence_parallel:
            options.insert(0, Option({"tp_config.sequence_parallel": True}))
        tried = filter(None, (self._trace(option, hardware) for option in options if self._has_time))
        return list(islice((change for change in tried if change.peak < self.estimate.peak), _MOST_CHANGES))

    def changes_that_fit(self) -> list[Change]:
        """Those that keep the result come first. Failing all others, more ranks."""
        recipe, hardware = self.estimate.recipe, self.estimate.hardware
        self._search(Option(), hardware, _MOST_CHANGES)
        every = list(compromises(recipe, hardware))
        for compromise in every:
            if not any(change.option.keys.keys() & compromise.keys.keys() for change in self._found):
                self._search(compromise, hardware, len(self._found) + 1)
        for count in range(2, len(every) + 1):
            self._search(reduce(or_, every[:count]), hardware, 1)
        while not self._found and 2 * hardware.world_size <= _MOST_RANKS:
            hardware = replace(hardware, world_size=2 * hardware.world_size)
            self._search(Option(), hardware, 1)
        return self._found

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline or not (self._found or self.gives_up)

    def _search(self, given: Option, hardware: Hardware, wanted: int) -> None:
        """Adds layouts to those found, until there are `wanted` in all."""
        if len(self._found) >= min(wanted, _MOST_CHANGES) or not self._has_time:
            return
        usable, overlooked = hardware.usable or 0, dict[Hashable, float]()
        candidates = self._candidates(given, hardware)
        for option, sketch in candidates:
            if len(self._found) == wanted or not self._has_time:
                return
            if self._misses >= _MISSES_WHEN_LATE and time.monotonic() > self.deadline:
                self._try(min(candidates, key=lambda pair: pair[1].peak)[0], hardware)  # slow, but likeliest to fit
                return
            kind = sketch.degrees, bool(sketch.recomputes)
            only_adds = any(change.option.keys.items() <= option.keys.items() for change in self._found)
            if not only_adds and sketch.peak + overlooked.get(kind, 0) <= usable:
                overlooked[kind] = self._try(option, hardware) - sketch.peak

    def _try(self, option: Option, hardware: Hardware) -> float:
        """Keeps it if it fits. Returns its peak."""
        change = self._trace(option, hardware)
        if change and change.peak <= (hardware.usable or 0) and change.host_bytes <= hardware.usable_on_host:
            self._found.append(change)
        else:
            self._misses += 1
        return change.peak if change else math.inf

    def _candidates(self, given: Option, hardware: Hardware) -> list[tuple[Option, Sketch]]:
        """Those that may fit: the quickest first and, of equals, the one with the fewest overrides."""
        found = [
            (option, sketch)
            for option, sketch in self._sketches(given, hardware)
            if sketch.peak <= (hardware.usable or 0) and sketch.host_bytes <= hardware.usable_on_host
        ]
        return sorted(found, key=lambda pair: (pair[1].step_seconds(), len(pair[0].keys)))

    def _sketches(self, given: Option, hardware: Hardware) -> Iterator[tuple[Option, Sketch]]:
        recipe = given.applied_to(self.estimate.recipe)
        switches = [(own, own.applied_to(recipe)) for own in every_combination(memory_switches(recipe, hardware))]
        for degrees in degree_options(recipe, hardware.world_size, self.estimate.hardware.local_ranks):
            is_checked = False
            for switch, switched in switches:
                with suppress(LayoutError):
                    sketch = Sketch(self.estimate, degrees.applied_to(switched), hardware)
                    if not is_checked:
                        self.planner.check_layout(recipe, self.estimate.model.spec, sketch.degrees)
                        is_checked = True
                    yield degrees | switch | given, sketch

    def _trace(self, option: Option, hardware: Hardware) -> Change | None:
        try:
            with console.remarks_to(lambda *remark: None):  # they are not about the recipe as it is
                recipe = recipe_from_keys(self.estimate.recipe.as_given, option.overrides)
                traced = self.planner.estimate(recipe, hardware, grows=False)
        except LlmftError:  # these keys do not go together, or not with this model
            return None
        seconds = Sketch(self.estimate, recipe, hardware).step_seconds()
        ranks = None if hardware == self.estimate.hardware else hardware.world_size
        return Change(option, traced.peak, traced.host_bytes, seconds, ranks)
