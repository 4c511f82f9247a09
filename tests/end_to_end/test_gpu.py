"""The parity suite on CUDA, for as many GPUs as there are, and the kernels that only CUDA has."""

from dataclasses import replace

import pytest
import torch

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.engine.sampling import Decoding, Request
from llmft.model.kernels import FUSED, Kernel, Kernels
from llmft.model.kernels.self_test import try_every_kernel
from tests.support.accuracy import assert_as_accurate_as_the_plain_loop
from tests.support.layouts import LAYOUTS, METHODS
from tests.support.reference import LORA, Trajectory, assert_parity, write_recipe
from tests.support.running import build_tasks, llmft, on_ranks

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


def check_every_kernel():
    kernels = Kernels.for_device(device := torch.device("cuda", 0))
    try_every_kernel(kernels, device, torch.bfloat16)
    passed = {kernel for kernel, _ in kernels.problems if not kernels.problem_with(kernel)}
    wanted = {*FUSED, Kernel.FLEX, Kernel.EFFICIENT, Kernel.SLOT_FLASH, Kernel.GRAPH, Kernel.FP32_PRODUCT}
    if torch.cuda.get_device_capability() >= (9, 0):
        wanted |= {Kernel.GROUPED_MATMUL, Kernel.CUDNN}
    assert passed >= wanted, kernels.problems
    assert passed & {Kernel.FLASH, Kernel.FLASH_3, Kernel.FLASH_4}, kernels.problems


def test_every_kernel_passes_its_check():
    on_ranks(check_every_kernel).ok()


@pytest.mark.parametrize(
    ("family", "settings", "uses_lora"),
    [("llama", {}, True), ("mistral", {}, False), ("gemma2", {}, True), ("gpt_oss", {"num_local_experts": 2}, False)],
    ids=["shared prefix", "window", "soft cap", "sinks and experts"],
)
def test_bf16_kernels_are_as_accurate_as_the_plain_loop(tiny, family, settings, uses_lora):
    assert_as_accurate_as_the_plain_loop(tiny(family, head_dim=64, **settings), uses_lora)


def test_recomputation_and_offloading_repeat_the_dropout(tiny):
    lora = LORA | {"lora_dropout": 0.3, "target_modules": ["q_proj", "down_proj", "lm_head"]}
    recipe = write_recipe(tiny("mistral"), lora, kernels="portable")  # whose SDPA saves a mask with padded strides
    llmft("train", recipe, "activation_checkpointing=false", "save_folder=kept", "--nproc", 1).ok()
    for name, recomputes in (("recomputed", "true"), ("offloaded", "false")):
        overrides = [f"activation_checkpointing={recomputes}", "fsdp_config.activation_cpu_offload=true"]
        llmft("train", recipe, *overrides, f"save_folder={name}", "--nproc", 1).ok()
        Trajectory.of_run(name).assert_matches(Trajectory.of_run("kept"))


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
    llmft(*command, "save_folder=exact", "kernels=portable", ranks=ranks).ok()
    result = llmft(*command, "precision=null", "device_train_microbatch_size=auto", ranks=ranks).ok()
    assert "cuda, bfloat16" in result.stdout
    assert "is not used" not in result.stderr
    found, exact = Trajectory.of_run(), Trajectory.of_run("exact")
    assert found.losses + found.norms == pytest.approx(exact.losses + exact.norms, rel=0.03)


def compare_samples_with_and_without_slots(precision, tolerance):
    recipe = load_recipe("recipe.yaml", [f"precision={precision}", "callbacks.generate_callback.prompts=[Hello]"])
    decoding = Decoding(tuple(range(10)), max_new_tokens=30, temperature=1.0)
    requests = [Request(list(range(40, 43 + 5 * index)), decoding, range(8), index % 2) for index in range(6)]
    with build_tasks(recipe, Topology.join(recipe.layout)) as tasks:
        sampler = tasks[0].sampler
        groups = sampler.sample(requests), replace(sampler, cache_use=None).sample(requests)
    problems = sampler.engine.scorer.kernels.problems
    assert not any(problems.values()) and Kernel.GRAPH in {kernel for kernel, _ in problems}, problems
    pairs = zip(*([sample for group in own for sample in group] for own in groups), strict=True)
    alike = [(found, expected) for found, expected in pairs if found.ids == expected.ids]
    assert len(alike) >= (48 if precision == "fp32" else 24)  # in bf16, rounding decides some near ties
    for found, expected in alike:
        assert found.log_probs == pytest.approx(expected.log_probs, abs=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_recorded_passes_sample_as_the_whole_text_does(tiny, family, precision, tolerance):
    lora = LORA | {"init_lora_weights": False}
    write_recipe(tiny(family, head_dim=64), lora, adapters={"a": {}, "b": {"seed": 1}})
    on_ranks(compare_samples_with_and_without_slots, precision, tolerance).ok()
