"""The parity suite on CUDA, for as many GPUs as there are, and the kernels that only CUDA has."""

import pytest
import torch

from llmft.model.kernels import has_flash_attention
from tests.support.reference import LORA, Trajectory, assert_parity, write_recipe
from tests.support.running import llmft
from tests.test_parity import LAYOUTS, METHODS

pytestmark = pytest.mark.gpu


@METHODS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    assert "cuda" in assert_parity(tiny(), lora, *overrides, ranks=ranks).stdout


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma2", "gpt2", "bloom", "mixtral"])
def test_family(tiny, family):
    assert_parity(tiny(family), LORA, "fsdp_config.cpu_offload=true")


def test_flash_attention_passes_its_start_up_check():
    assert has_flash_attention(torch.device("cuda", 0), torch.bfloat16, 8, 2, 64)


@pytest.mark.parametrize("override", ["share_prefixes=true", "compile=true", "model.quantization=nf4"])
def test_bf16_with_an_automatic_microbatch_tracks_fp32(tiny, override):
    recipe = write_recipe(tiny(hidden_size=256, intermediate_size=256, initializer_range=0.03))
    llmft("train", recipe, override, "save_folder=exact", "--nproc", 1).ok()
    result = llmft("train", recipe, override, "precision=null", "device_train_microbatch_size=auto", "--nproc", 1).ok()
    assert "flash attention is not used" not in result.stderr
    found, exact = Trajectory.of_run(), Trajectory.of_run("exact")
    assert found.losses + found.norms == pytest.approx(exact.losses + exact.norms, rel=0.03)
