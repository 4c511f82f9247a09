"""Evaluates an objective, and the recipe's `eval_metrics`, on an eval set. Training and `llmft eval` both use this.

Every example is counted exactly once on any layout, and gets a result of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmft.data.store.example_set import ExampleSet
from llmft.data.store.example_source import ExampleSource
from llmft.distributed.agreement import on_every_rank
from llmft.distributed.topology import Topology
from llmft.engine.engine import SCORED_PER_RANK
from llmft.errors import TaskFailure
from llmft.objectives.base import Objective, RowKind, Scoring
from llmft.objectives.plugged import Plugged
from llmft.rollouts.questions import Turn
from llmft.training.figures import Figure, macro_f1
from llmft.types.examples import Example
from llmft.types.scores import Scores

_MOST_TASK_FIGURES = 40
"""A metric may give a figure for each field of an answer. Beyond this many, the rarest ones are left out."""
_LOGGED_WITHOUT_INTERVAL = ("loss", "token_accuracy")


class Sums(NamedTuple):
    """The sum of each metric over some examples, and the weight by which it is divided to give their mean."""

    by_metric: dict[str, float]
    weight: float


@dataclass(frozen=True)
class ExampleResult:
    index: int
    """The example's index in its eval set."""
    example: Example
    """If the row is only a prompt, this has the model's greedy answer, and the values `completion` and `reward`."""
    scores: Scores | None
    """The scores of this example alone, on the CPU. None if it is judged by rewards, which need no scores."""


@dataclass(frozen=True)
class Measured:
    """One model's results on one eval set."""

    figures: dict[str, Figure] = field(default_factory=dict)
    examples: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The results of each example, by its index: its `loss` or its `reward`, and perhaps a `prediction`."""
    turns: dict[int, list[Turn]] = field(default_factory=dict)
    """The answers that `eval_metrics` have judged, by the index of their example."""

    @property
    def metrics(self) -> dict[str, float]:
        """The values to log, each followed by the ends of its interval."""
        metrics = {}
        for name, figure in self.figures.items():
            metrics[name] = figure.value
            if name not in _LOGGED_WITHOUT_INTERVAL and (interval := figure.interval):
                metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
        return metrics


@dataclass
class Evaluator:
    objective: Objective
    policy: Scoring
    topology: Topology
    roll_out: Callable[[ExampleSource, list[int], int], list[Example]] | None = None
    """`Rollouts.evaluate` with its sampler, if the objective's rows are only prompts."""
    most_examples: int | None = None
    answer: Callable[[ExampleSet, Sequence[int], int], list[Turn]] | None = None
    """`TaskMetrics.answer` with its sampler, if the recipe has `eval_metrics`."""

    def indices_of(self, source: ExampleSource) -> NDArray[np.int64]:
        return np.arange(len(source))[: self.most_examples]

    def evaluate(
        self, source: ExampleSource, step: int, on_result: Callable[[ExampleResult], object] | None = None
    ) -> Measured:
        """Also gives each example's result to `on_result`. Collective."""
        measured = Measured()
        parts: list[Sums] = []
        for indices, examples in self._batches(source, step):
            scores = None if self._is_judged_by_rewards else self.policy.score(examples)
            example_scores = scores.by_example() if scores else [None] * len(examples)
            results = list(map(ExampleResult, indices, examples, example_scores))
            if scores and isinstance(self.objective, Plugged):
                # A plug-in's code gets the whole batch, since it may need the scores on their device. If it fails on
                # one rank, all ranks must raise. An example's loss is then only its cross-entropy.
                batch_sums = on_every_rank(self.topology.channel, partial(self._sums, scores), TaskFailure)[0]
                parts.append(Sums(*batch_sums))
                example_sums = [Sums({"loss": -one.log_probs.mean().item()}, 1) for one in scores.by_example()]
            else:
                example_sums = [self._sums(one.scores) if one.scores else _reward_sums(one.example) for one in results]
                parts += example_sums
            for result, sums in zip(results, example_sums, strict=True):
                measured.examples[result.index] = self._described(result, sums)
                if on_result:
                    on_result(result)
        measured.figures.update(self._figures(source, parts, measured))
        if self.answer:
            add_turns(measured, source.data, self.answer(source.data, list(measured.examples), step))
        return measured

    @property
    def _is_judged_by_rewards(self) -> bool:
        return bool(self.objective.sampling and self.objective.sampling.is_rewarded)

    def _batches(self, source: ExampleSource, step: int) -> Iterator[tuple[list[int], list[Example]]]:
        """Yields each batch's indices and examples.

        The set is cut into parts, and each part into batches. An objective may take statistics over a part, so the
        parts are the same on every layout. The batches need not be.
        """
        size = SCORED_PER_RANK * self.topology.degrees.data
        for part in source.in_parts(self.indices_of(source)):
            indices = part.tolist()
            batches = [slice(start, start + size) for start in range(0, len(indices), size)]
            if self.roll_out:
                for batch in batches:
                    yield indices[batch], self.roll_out(source, indices[batch], step)
            else:
                examples = self.objective.annotated(source.take(indices), self.policy)
                yield from ((indices[batch], examples[batch]) for batch in batches)

    def _sums(self, scores: Scores) -> Sums:
        sums = self.objective.sums(scores)
        by_metric = {name: sums[name].item() for name in self.objective.eval_metrics}
        return Sums(by_metric, self.objective.weight(scores.examples))

    def _described(self, result: ExampleResult, sums: Sums) -> dict[str, Any]:
        values = result.example.values
        if result.scores is None:
            return {"reward": values["reward"], "prediction": values["completion"]}
        described: dict[str, Any] = {"loss": sums.by_metric["loss"] / sums.weight}
        if self.roll_out:
            described["prediction"] = values["completion"]
        elif self.objective.rows == RowKind.CLASS:
            probability, index = result.scores.outputs["logits"][0].softmax(0).max(0)
            predicted = self.objective.head_labels[int(index)]
            described |= {"expected": values["label"], "prediction": predicted, "probability": probability.item()}
        elif self.objective.rows == RowKind.RANKED:
            described["chosen_score"], described["rejected_score"] = result.scores.outputs["logits"][:, 0].tolist()
        return described

    def _figures(self, source: ExampleSource, parts: list[Sums], measured: Measured) -> dict[str, Figure]:
        weights = [part.weight for part in parts]
        rows = source.data.row_numbers[: len(parts)]
        figures = {
            name: Figure.of_ratio([part.by_metric[name] for part in parts], weights, rows, name.endswith("accuracy"))
            for name in self.objective.eval_metrics
        }
        if isinstance(self.objective, Plugged):  # its sums are by batch and not by row, so they give no interval
            return {name: Figure(figure.value) for name, figure in figures.items()}
        if self.objective.rows == RowKind.CLASS:
            expected = [example["expected"] for example in measured.examples.values()]
            predicted = [example["prediction"] for example in measured.examples.values()]
            figures["macro_f1"] = macro_f1(expected, predicted)
        return figures


def add_turns(measured: Measured, examples: ExampleSet, turns: list[Turn]) -> None:
    """Adds the answers that `eval_metrics` have judged, and a figure for each metric: its mean over the turns."""
    by_example = defaultdict(list)
    for turn in turns:
        by_example[turn.question.index].append(turn)
    measured.turns.update(by_example)
    rows = examples.row_numbers[[turn.question.index for turn in turns]]
    names = Counter(name for turn in turns for name in turn.metrics)
    for name in sorted(dict(names.most_common(_MOST_TASK_FIGURES)).keys() - measured.figures.keys()):
        measured.figures[name] = Figure.of_values([turn.metrics.get(name) for turn in turns], rows)
    if turns:
        measured.figures["cut_off_share"] = Figure.of_values([turn.reply.is_cut_off for turn in turns], rows)


def _reward_sums(example: Example) -> Sums:
    """The loss is minus the reward, so the lowest eval loss is still the best."""
    reward = example.values["reward"]
    return Sums({"loss": 0.0 - (reward or 0.0), "reward": reward or 0.0}, weight=reward is not None)
