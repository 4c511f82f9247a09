import os
from pathlib import Path

import pytest
import torch

from llmft import RecipeError
from llmft.model.vision.feature_cache import LIMIT_VARIABLE, FeatureCache

FEATURES = {"pooler_output": torch.arange(1000.0)}
KEYS = [f"{number:064x}" for number in range(20)]


def test_a_full_cache_gives_up_other_runs_entries_and_keeps_its_own(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path))
    monkeypatch.setenv(LIMIT_VARIABLE, str(21_000 / 1e9))
    earlier = FeatureCache()
    for key in KEYS[:4]:
        earlier.write(key, FEATURES)
    Path("images/mine.txt").write_text("mine")
    for path in Path("images").iterdir():
        os.utime(path, (0, 0))

    ranks = [FeatureCache(), FeatureCache()]
    torch.testing.assert_close(ranks[0].read(KEYS[0]), FEATURES)
    for number, key in enumerate(KEYS[10:]):
        ranks[number % 2].write(key, FEATURES)
    assert [key for key in KEYS if ranks[0].read(key)] == [KEYS[0], *KEYS[10:14]]
    assert sum(path.stat().st_size for path in Path("images").glob("*.features")) <= 21_000
    assert Path("images/mine.txt").exists() and "has no room" in capsys.readouterr().err


def test_it_can_be_switched_off_and_its_size_must_be_a_number(monkeypatch, tmp_path):
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path))
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    FeatureCache().write(KEYS[0], FEATURES)
    assert not Path("images").exists()
    monkeypatch.setenv(LIMIT_VARIABLE, "20GB")
    with pytest.raises(RecipeError, match="a number of gigabytes"):
        FeatureCache()
