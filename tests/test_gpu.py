"""The parity suite on CUDA, for as many GPUs as there are, and the kernels that only CUDA has."""

import pytest
import torch

from llmft.model.kernels import has_flash_attention
from tests.support.reference import LORA, Trajectory, assert_parity, write_recipe
from tests.support.running import llmft, on_ranks
from tests.test_parity import LAYOUTS, METHODS

pytestmark = pytest.mark.gpu


def needing(ranks):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    return ranks


@METHODS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    assert "cuda" in assert_parity(tiny(), lora, *overrides, ranks=needing(ranks)).stdout


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma2", "gpt2", "bloom", "mixtral"])
def test_family(tiny, family):
    assert "cuda" in assert_parity(tiny(family), LORA, "fsdp_config.cpu_offload=true").stdout


def check_flash_attention():
    assert has_flash_attention(torch.device("cuda", 0), torch.bfloat16, 8, 2, 64)


def test_flash_attention_passes_its_start_up_check():
    on_ranks(check_flash_attention).ok()


@pytest.mark.parametrize(
    ("ranks", "override"),
    [
        (1, "share_prefixes=true"),
        (1, "compile=true"),
        (1, "model.quantization=nf4"),
        (1, "fsdp_config.cpu_offload=true"),
        (2, "fsdp_config={}"),
        (2, "tp_config={tensor_parallel_degree: 2, sequence_parallel: true}"),
        (2, "pp_config.pipeline_parallel_degree=2"),
    ],
)
def test_bf16_with_an_automatic_microbatch_tracks_fp32(tiny, ranks, override):
    recipe = write_recipe(tiny(hidden_size=256, intermediate_size=256, initializer_range=0.03))
    command = ("train", recipe, override, "--nproc", needing(ranks))
    llmft(*command, "save_folder=exact", ranks=ranks).ok()
    result = llmft(*command, "precision=null", "device_train_microbatch_size=auto", ranks=ranks).ok()
    assert "cuda, bfloat16" in result.stdout
    assert "flash attention is not used" not in result.stderr
    found, exact = Trajectory.of_run(), Trajectory.of_run("exact")
    assert found.losses + found.norms == pytest.approx(exact.losses + exact.norms, rel=0.03)
