"""What each source of a mixture contributes to a run, for `llmft data` and the run's summary."""

from llmft.data.order import StepOrder
from llmft.data.store import ExampleSet


def describe_shares(train: ExampleSet, order: StepOrder, total_steps: int) -> dict[str, str]:
    """A line for each source, by label. Empty without a mixture."""
    if not (mixture := train.mixture):
        return {}
    targets = mixture.expected_by_source(train.target_counts)
    end = order.position(total_steps)
    drawn = end.epoch * order.epoch_size + end.offset
    lines = {}
    for component, share, own_targets in zip(mixture.components, map(float, mixture.shares), targets, strict=True):
        repeats = share * drawn / component.size
        lines[component.label] = (
            f"{share:.1%} of examples, {own_targets / targets.sum():.1%} of target tokens; its {component.size:,} "
            f"examples are each seen {repeats:{',.2f' if repeats >= 0.01 else '.1g'}} times"
        )
    return lines
