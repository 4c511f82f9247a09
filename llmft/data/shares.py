"""Describes what each source of a mixture, and each label, adds to a run, for `llmft data` and the run's summary."""

from llmft.data.classes import count_classes
from llmft.data.order import StepOrder
from llmft.data.preparation import Data
from llmft.data.store.example_set import ExampleSet
from llmft.objectives.base import RowKind


def describe_shares(train: ExampleSet, order: StepOrder, total_steps: int) -> dict[str, str]:
    """Returns a line of text for each source, by its label. Without a mixture, there are none."""
    if not (mixture := train.mixture):
        return {}
    targets = mixture.expected_by_source(train.target_counts)
    drawn = order.examples_before(total_steps)
    lines = {}
    for component, share, source_targets in zip(mixture.components, map(float, mixture.shares), targets, strict=True):
        repeats = share * drawn / component.size
        lines[component.label] = (
            f"{share:.1%} of examples, {source_targets / targets.sum():.1%} of target tokens; its {component.size:,} "
            f"examples are each seen {repeats:{',.2f' if repeats >= 0.01 else '.1g'}} times"
        )
    return lines


def describe_labels(data: Data) -> str | None:
    """Returns None unless the objective takes rows that are labelled."""
    if data.objective.rows == RowKind.CLASS:
        counts = count_classes(data.train)
        by_size = sorted(data.objective.head_labels, key=counts.__getitem__, reverse=True)
        shown = [f"{label:.40} ({counts[label]:,})" for label in by_size]
        return f"{len(shown):,} classes: " + ", ".join(shown if len(shown) < 6 else [*shown[:2], "...", shown[-1]])
    if data.label_counts is None:
        return None
    weights = [getattr(data.objective, name, None) for name in ("desirable_weight", "undesirable_weight")]
    parts = []
    for count, label, weight in zip(data.label_counts, ("true", "false"), weights, strict=True):
        parts.append(f"{count:,} {label}" + (f" (weight {weight:.3g})" if weight else ""))
    return ", ".join(parts)
