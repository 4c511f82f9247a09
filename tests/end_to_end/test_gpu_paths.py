"""The code that only a GPU reaches, run on a CPU: stand-ins report the memory and play the attention kernels."""

import re
from unittest.mock import patch

import pytest
import torch

from llmft.distributed import device
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.model.kernels import Kernel
from tests.support.layouts import FSDP, LAYOUTS, PP
from tests.support.reference import LORA, assert_parity, write_recipe
from tests.support.running import command_line, on_ranks, write_jsonl
from tests.support.stand_ins import GIB, command_as_on_a_gpu, gpu_attention_on_a_cpu, gpu_kernels, run_with

AUTO = "device_train_microbatch_size=auto"


@pytest.mark.parametrize(
    ("layout", "lora"), [("one", LORA), ("ddp", None), ("fsdp3", LORA), ("fsdp-tp-sp", None), ("pp-fsdp", LORA)]
)
def test_trial_microbatches_and_the_flash_layout_leave_the_result_alone(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    result = assert_parity(tiny(), lora, *overrides, AUTO, ranks=ranks, command=command_as_on_a_gpu)
    assert ("base kept gathered" in result.stdout) == ("fsdp" in layout and lora is not None)
    assert ("checkpointing in 0 of" in result.stdout) == ("activation_checkpointing=true" not in overrides)


EXPERTS = LORA | {"target_modules": ["q_proj", "w1", "w2", "w3"]}


@pytest.mark.parametrize(
    ("family", "settings", "lora", "kernels"),
    [
        ("mistral", {}, LORA, ["FLASH"]),
        ("gemma2", {}, LORA, ["FLEX"]),
        ("gpt_oss", {}, None, ["FLEX", "GROUPED_MATMUL"]),
        ("mixtral", {}, EXPERTS, ["FLASH", "GROUPED_MATMUL"]),
    ],
    ids=["window", "soft cap", "sinks", "experts"],
)
def test_what_needs_a_special_kernel_gets_it(tiny, family, settings, lora, kernels):
    result = assert_parity(tiny(family, **settings), lora, AUTO, command=command_as_on_a_gpu)
    assert f"kernels used: {kernels}" in result.stdout


def command_with_room_for(blocks, *arguments):
    """A GPU on which one example takes 1 GiB for each block that is not recomputed, and 1 GiB besides."""
    measure, peak = Engine.headroom_after, [0]
    room = (blocks + 1.5) * GIB

    def headroom_after(engine, examples, *arguments):
        stage = engine.placement.stages[engine.topology.index("pipeline")]
        peak[0] = len(examples) * (1 + len(stage.blocks) - engine.recomputation.count) * GIB
        assert peak[0] <= room + GIB, "a trial would have run out of memory"
        print("trial", [[len(sequence.ids) for sequence in example.sequences] for example in examples])
        return measure(engine, examples, *arguments)

    with (
        patch.multiple(device, restart_peak_memory=lambda _: 0, peak_memory=lambda _: peak[0]),
        patch.object(device, "dedicated_memory", lambda _: room / device.USABLE_SHARE),
        patch.object(Engine, "headroom_after", headroom_after),
    ):
        command_line(*arguments)


def with_room_for_three(*arguments):
    command_with_room_for(3, *arguments)


@pytest.mark.parametrize(
    ("ranks", "overrides", "expected"),
    [(1, [], "5 of 8 blocks"), (2, [FSDP], "5 of 8 blocks"), (2, [PP], "2 of 8 blocks")],
)
def test_by_default_only_as_many_blocks_are_recomputed_as_memory_demands(tiny, ranks, overrides, expected):
    folder = tiny(num_hidden_layers=8)
    result = assert_parity(folder, LORA, AUTO, *overrides, ranks=ranks, command=with_room_for_three)
    assert f"activation checkpointing in {expected}" in result.stdout


@pytest.mark.parametrize(
    ("prompt", "answer", "overrides", "expected"),
    [(1, 27, [], [30, 30]), (25, 3, [], [30, 5]), (25, 3, ["share_prefixes=false"], [30, 30])],
)
def test_the_trial_for_preference_pairs_is_as_large_as_a_pair(tiny, prompt, answer, overrides, expected):
    """With a shared prompt, the second sequence adds its own 4 tokens, and 1 for its copy of the prompt's keys."""
    recipe = write_recipe(tiny(), objective={"name": "dpo"}, max_duration="1ba", max_seq_len=32)
    write_jsonl("train.jsonl", [{"prompt": "a" * prompt, "chosen": "b" * answer, "rejected": "c" * answer}] * 5)
    assert f"trial {[expected]}" in on_ranks(with_room_for_three, "train", recipe, AUTO, *overrides).ok().stdout


def test_the_trial_for_a_given_microbatch_size_is_no_larger_than_that(tiny):
    recipe = write_recipe(tiny(), rows=[{"prompt": "a", "response": "b" * 27}] * 5, max_duration="1ba", max_seq_len=36)
    assert "trial [[30], [6]]" in on_ranks(with_room_for_three, "train", recipe).ok().stdout


def test_a_microbatch_stops_growing_where_that_gains_nothing(tiny):
    rows = [{"prompt": "a", "response": "b" * 997}] * 40
    recipe = write_recipe(tiny(), rows=rows, max_duration="1ba", max_seq_len=1000, global_train_batch_size=40)
    assert "up to 16,000 tokens" in on_ranks(command_as_on_a_gpu, "train", recipe, AUTO).ok().stdout


@pytest.fixture
def old_gpu():
    with patch.object(torch.cuda, "is_bf16_supported", return_value=False):
        yield torch.device("cuda")


def test_a_gpu_without_bf16_stays_in_fp32_and_says_what_is_faster(old_gpu, capsys):
    assert (device.compute_dtype(None, old_gpu), device.compute_dtype("fp16", old_gpu)) == (
        torch.float32,
        torch.float16,
    )
    device.advise_fp16("amp_fp16", old_gpu, "this")
    assert not capsys.readouterr().err
    device.advise_fp16(None, old_gpu, "precision: amp_fp16")
    assert "precision: amp_fp16 is faster" in capsys.readouterr().err


def claim_a_gpu(setting):
    import os

    os.environ.update(setting)
    with patch.multiple(device, visible_gpus=lambda: 1, make_current=lambda _: None):
        device.claim_device(0)
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    print(os.environ.get("PYTORCH_CUDA_ALLOC_CONF"))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, "None")],
)
def test_cudas_segments_expand_unless_the_user_has_tuned_the_allocator(monkeypatch, setting, expected):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert on_ranks(claim_a_gpu, setting).ok().stdout.strip() == expected


def command_as_on_an_h100(*arguments):
    with gpu_attention_on_a_cpu():
        run_with(gpu_kernels(Kernel.CUDNN), *arguments)


def test_long_sequences_are_padded_for_cudnn(tiny):
    result = assert_parity(tiny(), LORA, "share_prefixes=false", command=command_as_on_an_h100)
    assert "CUDNN" in result.stdout


def command_that_runs_out_of_memory_above(most_tokens, *arguments):
    train = Runner.train

    def train_or_run_out(runner, microbatches, *others):
        train(runner, microbatches, *others)  # so that gradients are left behind
        if microbatches[0].input_ids.numel() > most_tokens:
            for parameter in runner.scorer.parameters():
                if parameter.grad is not None:
                    parameter.grad += 1
            raise torch.OutOfMemoryError

    with patch.object(Runner, "train", train_or_run_out):
        command_as_on_a_gpu(*arguments)


def with_room_for_100_tokens(*arguments):
    command_that_runs_out_of_memory_above(100, *arguments)


def test_a_trial_that_runs_out_of_memory_only_means_that_it_does_not_fit(tiny):
    result = assert_parity(tiny(), LORA, AUTO, command=with_room_for_100_tokens)
    assert 50 <= int(re.search(r"microbatches of up to (\d+) tokens", result.stdout)[1]) <= 100


def test_a_mac_is_told_that_its_gpu_is_not_used(capsys):
    with patch.object(torch.backends.mps, "is_available", return_value=True):
        assert device.claim_device(0).type == "cpu"
    assert "Mac's GPU" in capsys.readouterr().err
