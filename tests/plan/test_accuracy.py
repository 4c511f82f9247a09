"""A plan's peak is within a tenth of the peak that is tracked in the real run."""

import pytest

from tests.plan.measuring import CASES, MODELS, planned_and_tracked


@pytest.mark.parametrize(
    "case",
    [
        "LoRA",
        "LoRA, pipeline",
        "LoRA, experts, tensor and sequence parallel",
        "QLoRA, FSDP, checkpointing",
        "Full, DDP, bf16",
        "LoRA, context parallel",
        "Full, FSDP, padded rows, tied head",
    ],
)
def test_the_peak_is_within_a_tenth_of_a_real_run(tiny, case):
    family, ranks, *overrides = CASES[case]
    plan, tracked = planned_and_tracked(tiny(family, **MODELS[family]), ranks, overrides)
    assert plan["peak_bytes_per_rank"] == pytest.approx(tracked, rel=0.1)
    assert plan["steps"] == 2
