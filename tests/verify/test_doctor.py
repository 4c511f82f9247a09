import re
import tomllib
from importlib import metadata
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import llmft as package
from llmft.model.kernels import FUSED, rope
from llmft.parallel import parameters
from tests.support.running import command_line, fresh_llmft, llmft, on_ranks


@pytest.mark.long
def test_a_cpu_is_fit_with_no_download(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    report = fresh_llmft("doctor").ok()
    for fragment in (f"torch {metadata.version('torch')}", "2 x CPU rank", "2 over gloo: ok", "PASS"):
        assert fragment in report.stdout
    assert all(re.search(f"{kernel} +passed", report.stdout) for kernel in FUSED)
    assert re.search("FlexAttention +not used: it needs a GPU", report.stdout)
    assert re.findall(r"^(\w+) +ok: over 3 steps in bf16", report.stdout, re.MULTILINE) == ["DDP", "FSDP"]
    assert not list(Path().iterdir())


def doctor_with_a_wrong_kernel():
    def unrotated(query, key, cos, sin):
        return query.clone(), key.clone()

    with patch.object(rope, "_rope", unrotated), torch.compiler.set_stance("force_eager"):
        command_line("doctor", "--nproc", 1)


def test_a_kernel_that_fails_is_explained_and_leaves_the_machine_fit():
    report = on_ranks(doctor_with_a_wrong_kernel).ok().stdout
    assert re.search(r"fused RoPE +failed, so it is not used: its output is [\d.]+% off", report)


def doctor_with_lost_gradients():
    with patch.object(parameters, "_sum_in_buckets"), torch.compiler.set_stance("force_eager"):
        command_line("doctor")


def test_ranks_whose_gradients_do_not_arrive_make_it_fail():
    result = on_ranks(doctor_with_lost_gradients, ranks=2)
    assert result.statuses == [1, 1]
    assert re.search(r"DDP +FAILED.*\nFSDP +ok.*\n\nFAIL", result.stdout)


def doctor_with_one_gpu():
    with patch("llmft.distributed.device.visible_gpus", return_value=1):
        command_line("doctor", "--nproc", 4)


def test_whatever_stops_it_is_part_of_the_report():
    result = on_ranks(doctor_with_one_gpu)
    assert result.status == 1
    assert re.search(r"Packages .*\nStopped +--nproc is 4, but only 1 GPUs are visible.\n\nFAIL", result.stdout)


def test_the_version_is_the_one_that_is_packaged():
    root = Path(package.__file__).parents[1]
    stated = root / tomllib.loads((root / "pyproject.toml").read_text())["tool"]["hatch"]["version"]["path"]
    version = re.search(r'VERSION = "(.+)"', stated.read_text())[1]
    assert llmft("--version").ok().stdout == f"llmft {version}\n"
