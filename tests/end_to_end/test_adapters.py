"""The one rule, for several adapters: each gets its solo run, whatever else is in the job."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from llmft import load_recipe
from llmft.builder.job import build_job
from llmft.distributed.topology import Topology
from llmft.parallel.parameters import local
from llmft.training import loop
from llmft.training.task import Hook
from tests.support.adapters import UNLIKE, assert_like_solo_runs, write_job
from tests.support.collectives import Collectives
from tests.support.layouts import FSDP, HYBRID, LAYOUTS, PP, RECOMPUTE, ROOMY, command_as_for_a_large_model
from tests.support.reference import LORA, Trajectory, initial_weights, plain_model, plain_training, text_rows
from tests.support.running import command_line, llmft, on_ranks, read_metrics, write_jsonl


@pytest.mark.parametrize(
    ("ranks", "overrides", "command"),
    [
        (2, (ROOMY,), command_line),
        (3, (FSDP, RECOMPUTE), command_as_for_a_large_model),
        (4, (*LAYOUTS["fsdp-tp-sp"][1:], ROOMY), command_line),
        (4, (PP, FSDP, RECOMPUTE, ROOMY), command_line),
    ],
    ids=["ddp", "fsdp", "fsdp-tp-sp", "pp-fsdp"],
)
def test_layout(tiny, ranks, overrides, command):
    result = on_ranks(command, "train", write_job(tiny(), UNLIKE), *overrides, ranks=ranks).ok()
    assert "of their own" not in result.stderr
    assert_like_solo_runs(UNLIKE)


def test_it_equals_the_plain_loop_and_each_folder_is_an_ordinary_run(tiny):
    recipe = write_job(tiny(), UNLIKE)
    llmft("train", recipe, ROOMY, "eval_loader.dataset.path=${train_loader.dataset.path}").ok()
    start = initial_weights(recipe, "adapters=null")
    Trajectory.of_run("run/plain").assert_matches(plain_training(plain_model(tiny(), LORA, start), tiny()))
    summary = json.loads(Path("run/summary.json").read_text())
    assert {row["name"]: row["steps"] for row in summary} == {"late": 5, "plain": 3, "twin": 2, "pairs": 3}
    assert [row["eval_loss"] for row in summary] == sorted(
        read_metrics(f"run/{name}", "eval_loss")[-1]["eval_loss"] for name in UNLIKE
    )

    llmft("export-hf", "run/late", "out", "--adapter").ok()
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    llmft("export-hf", "run", "other").refused("several adapters", "run/")
    llmft("eval", recipe).refused("several adapters")
    llmft("eval", "run/late").ok()
    alone = ["adapters=null", "seed=4", "algorithms.gradient_clipping.clipping_threshold=0.1", "autoresume=true"]
    llmft("train", recipe, *alone, "save_folder=run/twin").ok()
    assert_like_solo_runs({"twin": UNLIKE["twin"] | {"max_duration": "3ba"}})


VARIANTS = {
    "dora": {"model.lora.args.use_dora": True},
    "tables": {"model.lora.args.target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "norm": {"model.lora.args.modules_to_save": ["input_layernorm"]},
    "bias": {"model.lora.args.lora_bias": True},
}
WHOLE_HEAD = {"head": {"model.lora.args.modules_to_save": ["lm_head"]}, "plain": {}}
TWO = {"wide": {"model.lora.args.r": 8}, "plain": {"seed": 1}}


@pytest.mark.parametrize(
    ("family", "adapters", "overrides"),
    [
        ("llama", VARIANTS, ()),
        ("llama", WHOLE_HEAD, ()),
        ("llama", TWO, ("tokenizer.add_tokens=[ab, kl, cde, ghij, few]",)),
        ("llama", TWO, ("model.quantization=nf4",)),
        ("gpt2", TWO, ()),
        ("bloom", TWO, ()),
        ("mixtral", TWO | {"attention": {"model.lora.args.target_modules": ["q_proj"]}}, ()),
        ("qwen3_5_text", TWO, ()),
    ],
    ids=["variants", "whole-head", "new-tokens", "qlora", "conv1d", "padded", "experts", "hybrid"],
)
def test_kind_of_adapter_under_fsdp(tiny, family, adapters, overrides):
    settings = {"qwen3_5_text": HYBRID}.get(family, {})
    result = llmft("train", write_job(tiny(family, **settings), adapters), *overrides, FSDP, RECOMPUTE, ROOMY, ranks=2)
    assert "of their own" not in result.ok().stderr
    assert_like_solo_runs(adapters, *overrides)


def test_where_tokens_cannot_be_told_apart_each_adapter_gets_its_own_microbatches(tiny):
    adapters = {"norm": {"model.lora.args.modules_to_save": ["q_norm"]}, "plain": {}}  # it sees (heads, tokens, width)
    result = llmft("train", write_job(tiny("gemma3_text", head_dim=8), adapters), FSDP, ROOMY, ranks=2).ok()
    assert "microbatches of their own" in result.stderr
    assert_like_solo_runs(adapters)


def test_dropout_stays_off_for_dpo_beside_an_adapter_that_has_it(tiny):
    adapters = {"plain": {}, "pairs": UNLIKE["pairs"]}
    for folder in (tiny(), tiny(attention_dropout=0.5)):
        llmft("train", write_job(folder, adapters, LORA | {"lora_dropout": 0.5}, save_overwrite=True), ROOMY).ok()
        assert_like_solo_runs({"pairs": UNLIKE["pairs"]})


def test_one_that_is_not_finite_stops_alone(tiny):
    weights = load_file(Path(shutil.copytree(tiny(), "base"), "model.safetensors"))
    weights["model.embed_tokens.weight"][AutoTokenizer.from_pretrained("base").get_vocab()["Z"]] = torch.nan
    save_file(weights, "base/model.safetensors")
    rows = text_rows()
    rows[6]["prompt"] += "Z"
    write_jsonl("bad.jsonl", rows)
    recipe = write_job("base", {"bad": {"train_loader.dataset.path": "bad.jsonl"}, "plain": {}}, save_interval="1ba")
    result = llmft("train", recipe, FSDP, ROOMY, ranks=2)
    assert result.status == 1 and "Traceback" not in result.stderr
    assert "bad: the loss is nan" in result.stderr and "The cause is bad.jsonl, line 7" in result.stderr
    assert [line["step"] for line in read_metrics("run/bad")] == [1]
    assert [row["name"] for row in json.loads(Path("run/summary.json").read_text())] == ["plain", "bad"]
    assert_like_solo_runs({"plain": {}})


def test_it_resumes_from_unequal_steps_on_another_layout_and_takes_on_an_adapter(tiny):
    recipe = write_job(tiny(), UNLIKE)
    resumable = ["autoresume=true", "save_interval=1ba"]
    llmft("train", recipe, *resumable, "adapters.pairs=null").ok()
    for unsaved in ("late/ep0-ba5", "late/ep0-ba4", "plain/ep1-ba3", "plain/ep0-ba3", "plain/ep0-ba2"):
        Path("run", unsaved, "manifest.json").unlink(missing_ok=True)  # as a kill between their saves leaves them
    result = llmft("train", recipe, *resumable, FSDP, ranks=3).ok()
    assert "run/plain/ep0-ba1" in result.stdout
    assert_like_solo_runs(UNLIKE)
    llmft("train", recipe, "adapters=null", "save_folder=alone", "max_duration=1ba").ok()
    llmft("train", recipe, "save_folder=alone").refused("a run of its own")


class Watch(Hook):
    def __init__(self, tasks):
        self.tasks, self.held = tasks, []

    def after_step(self, task, metrics):
        weights = [own.engine.parameters.trainable.values() for own in self.tasks]
        sizes = [sum(local(weight).untyped_storage().nbytes() for weight in own) for own in weights]
        self.held.append(
            [[size > 0, bool(own.updater.optimizer.moments)] for size, own in zip(sizes, self.tasks, strict=True)]
        )


def watch_a_job():
    recipe = load_recipe("recipe.yaml", [FSDP, "device_train_microbatch_size=20"])
    topology = Topology.join(recipe.layout)
    with build_job(recipe, topology) as job:
        watch, microbatches = Watch(job.tasks), []
        job.tasks[0].hooks.append(watch)
        scorer = job.tasks[0].engine.scorer
        scorer.register_forward_pre_hook(lambda _, args: microbatches.append([s.adapter for s in args[0].spans]))
        with Collectives() as seen:
            loop.train(job.tasks)
    found = {"held": watch.held, "microbatches": microbatches, "gathered": seen.bytes["allgather_base"]}
    if topology.is_first:
        Path("found.json").write_text(json.dumps(found))


def test_they_share_the_passes_and_one_that_has_finished_frees_its_memory(tiny):
    found = {}
    for names in (["long"], ["long", "other", "short"]):
        adapters = {name: {"max_duration": "1ba"} if name == "short" else {} for name in names}
        write_job(tiny(), adapters, {"r": 1, "target_modules": ["q_proj"]}, save_overwrite=True, share_prefixes=False)
        on_ranks(watch_a_job, ranks=2).ok()
        found[len(names)] = json.loads(Path("found.json").read_text())
    first, *later = found[3]["microbatches"]
    assert first == [0, 1, 2] and len(later) == 2 and not any(2 in adapters for adapters in later)
    assert found[3]["gathered"] < 1.02 * found[1]["gathered"]
    assert found[3]["held"][:2] == [[[True, True]] * 3, [[True, True], [True, True], [False, False]]]


def test_data_plan_and_verify_cover_the_job(tiny):
    recipe = write_job(tiny(), {"plain": {}, "pairs": UNLIKE["pairs"]})
    lines = [json.loads(line) for line in llmft("data", recipe, "--json").ok().stdout.splitlines()]
    assert [(line["adapter"], "chosen" in line) for line in lines] == [("pairs", True)] * 13 + [("plain", False)] * 13
    both, one = (json.loads(llmft("plan", recipe, *more, "--json").ok().stdout) for more in ([], ["adapters=null"]))
    assert both["trainable_parameters"] == one["trainable_parameters"] * (4 + 6) // 4
    assert both["peak_bytes_by_kind"]["optimizer"] == 8 * both["trainable_parameters"]
    verified = llmft("verify", recipe, FSDP, ranks=2).ok()
    assert verified.stdout.count("PASS") == 1 and "pairs" in verified.stdout
