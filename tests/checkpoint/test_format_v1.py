"""Every release must resume and export this checkpoint. Never regenerate it: a new format gets a folder of its own.

It is step 2 of `format_v1/recipe.yaml` on two FSDP ranks, with the base's recorded folder changed to one that does not
exist. `expected.json` has the losses of that unbroken run, and logits from stock PEFT with the saved weights.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from llmft.export.exporting import export_hf
from tests.export.reference import load_as_the_card_says, load_merged
from tests.support.running import llmft, read_metrics

PROJECT = Path(__file__).parent / "format_v1"
EXPECTED = json.loads((PROJECT / "expected.json").read_text())


def test_it_resumes():
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    assert "Resuming from run/ep0-ba2" in llmft("train", "recipe.yaml").ok().stdout
    assert [line["loss"] for line in read_metrics("run")] == pytest.approx(EXPECTED["losses"], rel=2e-6)


@pytest.mark.parametrize("adapter", [False, True])
def test_it_exports(adapter):
    out = export_hf(PROJECT / "run", "out", adapter=adapter)
    model = load_as_the_card_says(out, PROJECT / "base") if adapter else load_merged(out)
    logits = model(input_ids=torch.tensor([[0, 20, 30, 40]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(EXPECTED["logits_at_step_2"], abs=1e-5)
