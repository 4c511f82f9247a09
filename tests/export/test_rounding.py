"""A 16-bit export holds an update that is far smaller than the gaps between its numbers."""

import re

import pytest
import torch
from safetensors.torch import load_file

from llmft.export.rounding import round_into
from tests.support.reference import LORA, write_recipe
from tests.support.running import llmft


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.1234567, -3.00001, 1 - 1e-4, 1e-8, 0.5, 0.0])
def test_a_value_becomes_one_of_its_neighbours_and_is_kept_on_average(dtype, value):
    exact = torch.full((200_000,), value)
    rounded = round_into(torch.empty_like(exact, dtype=dtype), exact)
    lowest, highest = rounded.aminmax()
    assert lowest.item() <= exact[0].item() <= highest.item()
    assert highest in (lowest, torch.nextafter(lowest, highest))
    assert abs(rounded.double().mean() - exact[0]) <= 0.005 * (highest.double() - lowest.double())
    assert torch.equal(rounded, round_into(torch.empty_like(rounded), exact))


def test_other_last_bits_change_almost_no_rounding():
    """Each node merges a run that is named as a base by itself, and they must all get the same base."""
    exact = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    here, there = (
        round_into(torch.empty_like(exact, dtype=torch.bfloat16), merged)
        for merged in (exact, torch.nextafter(exact, exact * 2))
    )
    assert (here != there).sum() < 20


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_the_export_keeps_an_update_that_rounding_to_the_nearest_would_erase(tiny, lora):
    base = tiny(dtype="bfloat16", hidden_size=128, intermediate_size=256)
    llmft("train", write_recipe(base, lora), "optimizer={lr: 3.0e-6, eps: 1.0e-8}").ok()
    said = llmft("export-hf", "run", "out").ok().stdout
    llmft("export-hf", "run", "exact", "--dtype", "float32").ok()

    def weights(folder):
        tensors = sorted(load_file(f"{folder}/model.safetensors").items())
        return torch.cat([tensor.double().flatten() for _, tensor in tensors])

    before, exact = weights(base), weights("exact")

    def share(rounded):
        return float((rounded - before) @ (exact - before) / (exact - before).square().sum())

    assert share(exact.bfloat16().double()) < 0.5
    assert share(weights("out")) == pytest.approx(1, abs=0.1)
    assert float(re.search(r"keep ([\d.]+)% of the update", said)[1]) == pytest.approx(
        100 * share(weights("out")), abs=0.06
    )
