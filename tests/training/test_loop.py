import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from transformers import AutoTokenizer

from llmft import load_recipe
from llmft.checkpoint.reader import open_checkpoint
from llmft.data.store import example_source
from llmft.distributed.topology import Topology
from llmft.training import loop
from llmft.training.evaluator import Measured
from llmft.training.figures import Figure
from llmft.training.task import Hook
from tests.support.reference import (
    LORA,
    Trajectory,
    encode,
    initial_weights,
    plain_model,
    plain_training,
    sft_loss,
    text_rows,
    write_recipe,
)
from tests.support.running import build_task, command_line, llmft, on_ranks, read_metrics, write_jsonl

EVAL = {"dataset": {"path": "eval.jsonl"}}


def checkpoints(folder="run"):
    return sorted(path.name for path in Path(folder).glob("ep*"))


@pytest.mark.draws
def test_a_steps_line_and_the_summary(tiny):
    result = llmft(
        "train",
        write_recipe(tiny()),
        "scheduler={name: linear_decay_with_warmup, t_warmup: 1ba}",
        "train_loader.dataset.chat=false",
    ).ok()
    tokenizer, lines = AutoTokenizer.from_pretrained(tiny()), read_metrics("run")
    pairs = [encode(tokenizer, **row) for row in text_rows()[:5]]
    assert lines[0].keys() == {"step", "loss", "grad_norm", "lr", "examples", "tokens", "target_tokens", "step_seconds"}
    assert (lines[0]["tokens"], lines[0]["target_tokens"]) == (
        sum(len(p + a) for p, a in pairs),
        sum(len(a) for _, a in pairs),
    )
    assert [(line["step"], line["examples"], line["lr"]) for line in lines] == [(1, 5, 0), (2, 5, 0.01), (3, 3, 0.005)]
    for fragment in ("3,712 of ", "one process", "13 examples", "step 3/3", "llmft export-hf run"):
        assert fragment in result.stdout
    assert result.stderr == ""
    assert checkpoints() == ["ep1-ba3"]
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")


def test_rows_with_very_different_targets_give_one_gradient(tiny):
    rows = [{"prompt": "q", "response": "a" * (targets - 1)} for targets in (2, 3, 10, 50)]
    recipe = write_recipe(tiny(), rows=rows, max_seq_len=53, max_duration="1ba")
    llmft("train", recipe, "device_train_microbatch_size=4", "share_prefixes=false", "save_folder=together").ok()
    llmft("train", recipe, "save_folder=apart").ok()
    llmft("train", recipe, ranks=2).ok()
    for folder in ("apart", "run"):
        Trajectory.of_run(folder).assert_matches(Trajectory.of_run("together"))


@pytest.mark.parametrize(("rows", "ranks"), [(7, 1), (7, 2), (7, 3), (1, 2)])
def test_each_eval_row_counts_once(tiny, rows, ranks):
    write_jsonl("eval.jsonl", text_rows(rows, seed=1))
    recipe = write_recipe(tiny(), eval_loader=EVAL, eval_first=True, fsdp_config={}, max_duration="1ba")
    llmft("train", recipe, ranks=ranks).ok()
    first, last = read_metrics("run", "eval_loss")
    expected = sft_loss(plain_model(tiny()), AutoTokenizer.from_pretrained(tiny()), text_rows(rows, seed=1)).item()
    assert (first["step"], last["step"], first["eval_examples"]) == (0, 1, rows)
    assert first["eval_loss"] == pytest.approx(expected, rel=2e-6)


def test_intervals_subsets_and_labelled_eval_sets(tiny):
    write_jsonl("eval.jsonl", text_rows(9, seed=1))
    loaders = [{"label": "held", **EVAL}, {"label": "seen", "dataset": {"path": "train.jsonl"}}]
    keys = {"eval_loader": loaders, "eval_interval": "1ep", "eval_subset_num_batches": 2, "train_subset_num_batches": 2}
    keys |= {
        "global_train_batch_size": 4,
        "max_duration": "20sp",
        "save_interval": "0.5dur",
        "console_log_interval": "4ba",
    }
    output = llmft("train", write_recipe(tiny(), **keys)).ok().stdout
    evals = [(line["step"], line["eval_label"], line["eval_examples"]) for line in read_metrics("run", "eval_loss")]
    assert evals == [(step, label, 8) for step in (2, 4, 5) for label in ("held", "seen")]
    assert checkpoints() == ["ep1-ba3", "ep2-ba5"]
    assert [line.split()[1] for line in output.splitlines() if line.startswith("step")] == ["4/5", "5/5"]


def test_packing_ratio_multiplies_the_step_and_drop_last_drops(tiny):
    keys = ["train_loader.dataset.packing_ratio=2.5", "global_train_batch_size=2", "train_loader.drop_last=true"]
    llmft("train", write_recipe(tiny(), max_duration="2ep"), *keys).ok()
    assert [line["examples"] for line in read_metrics("run")] == [5, 5, 5, 5]


@pytest.mark.parametrize(("precision", "tolerance"), [("amp_bf16", 0.03), ("amp_fp16", 0.005)])
def test_sixteen_bits_track_fp32(tiny, precision, tolerance):
    recipe = write_recipe(tiny(), fsdp_config={})
    llmft("train", recipe, "save_folder=exact").ok()
    llmft("train", recipe, f"precision={precision}", ranks=2).ok()
    found, exact = Trajectory.of_run(), Trajectory.of_run("exact")
    assert found.losses != exact.losses
    assert found.losses + found.norms == pytest.approx(exact.losses + exact.norms, rel=tolerance)


def test_bf16_under_a_sharded_pipeline_whose_stages_have_unused_weights(tiny):
    recipe = write_recipe(tiny(), None)
    llmft("train", recipe, "save_folder=exact").ok()
    llmft("train", recipe, "precision=amp_bf16", "fsdp_config={}", "pp_config.pipeline_parallel_degree=2", ranks=4).ok()
    found, exact = Trajectory.of_run(), Trajectory.of_run("exact")
    assert found.losses + found.norms == pytest.approx(exact.losses + exact.norms, rel=0.03)


def scaled_copy(folder, name, factor):
    shutil.copytree(folder, "base")
    tensors = load_file("base/model.safetensors")
    save_file(tensors | {name: tensors[name] * factor}, "base/model.safetensors")
    return "base"


def test_an_fp16_overflow_redoes_the_step_at_a_lower_scale(tiny):
    recipe = write_recipe(scaled_copy(tiny(), "lm_head.weight", 100), max_duration="1ba")
    llmft("train", recipe, "save_folder=exact").ok()
    llmft("train", recipe, "precision=amp_fp16").ok()
    (line,), (exact,) = read_metrics("run"), read_metrics("exact")
    assert open_checkpoint("run").progress.loss_scale == line["loss_scale"] < 2**16
    assert line["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.02)


def test_a_loss_that_is_not_finite_stops_every_rank_and_spoils_no_checkpoint(tiny):
    shutil.copytree(tiny(), "base")
    tensors = load_file("base/model.safetensors")
    tensors["model.embed_tokens.weight"][AutoTokenizer.from_pretrained("base").encode("Z")[1]] = math.nan
    save_file(tensors, "base/model.safetensors")
    rows = [*text_rows(7), {"prompt": "Z", "response": "z"}]
    result = llmft("train", write_recipe("base", rows=rows, save_interval="1ba"), ranks=2)
    assert result.statuses == [1, 1]
    assert result.stderr.count("loss is nan") == 1
    assert "Traceback" not in result.stderr
    assert checkpoints() == ["ep0-ba1"]
    assert all(weight.isfinite().all() for weight in Trajectory.of_run().weights.values())


def test_early_stopping_keeps_the_best_checkpoint(tiny):
    write_jsonl("eval.jsonl", [{"prompt": "ab?", "response": "ab ZYXWVUTSRQ"}])
    keys = {"eval_loader": EVAL, "eval_interval": "1ba", "max_duration": "50ba", "save_best": True}
    keys |= {"save_num_checkpoints_to_keep": 1, "callbacks": {"early_stopper": {"patience": 2}}}
    output = llmft("train", write_recipe(tiny(), None, **keys)).ok().stdout
    losses = [line["eval_loss"] for line in read_metrics("run", "eval_loss")]
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 2 < 50
    assert sorted(int(name.partition("ba")[2]) for name in checkpoints()) == [best, best + 2]
    assert "Stopped early" in output
    assert f"-ba{best} (eval loss {min(losses):.4f})" in output


def evaluate_in_small_parts():
    example_source._PART_TOKENS = 100
    command_line("train", "recipe.yaml")


def test_an_eval_set_that_is_scored_in_parts_has_the_same_loss(tiny):
    write_recipe(tiny(), eval_loader={"dataset": {"path": "train.jsonl"}}, eval_first=True, max_duration="1ba")
    on_ranks(evaluate_in_small_parts).ok()
    expected = sft_loss(plain_model(tiny()), AutoTokenizer.from_pretrained(tiny()), text_rows()).item()
    assert read_metrics("run", "eval_loss")[0]["eval_loss"] == pytest.approx(expected, rel=2e-6)


def test_a_run_that_had_stopped_early_says_so_again(tiny):
    keys = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "eval_interval": "1ba", "autoresume": True}
    recipe = write_recipe(tiny(), callbacks={"early_stopper": {"patience": 1, "min_delta": 10}}, **keys)
    for _ in range(2):
        assert "Stopped early at step 2: the eval loss" in llmft("train", recipe).ok().stdout


def test_gains_below_min_delta_add_up(tiny):
    recipe = write_recipe(
        tiny(), eval_loader={"dataset": {"path": "train.jsonl"}}, eval_interval="1ba", max_duration="9ba"
    )
    overrides = ["callbacks.early_stopper={patience: 2, min_delta: 0.01}"]
    losses = iter([1.0, 0.994, 0.988, 0.982, 0.976, 0.975, 0.974, 0.9])
    with build_task(load_recipe(recipe, overrides), Topology()) as task:
        task.evaluator.evaluate = lambda *_: Measured({"loss": Figure(next(losses))})
        loop.train([task])
    assert len(read_metrics("run")) == 7


def test_samples_are_the_models_greedy_answers_on_a_split_model(tiny):
    callbacks = {"generate_callback": {"prompts": ["ab?", "cde f?"], "max_new_tokens": 6}}
    recipe = write_recipe(tiny(), None, callbacks=callbacks, max_duration="12ba", eval_interval="12ba")
    output = llmft("train", recipe, "pp_config.pipeline_parallel_degree=2", ranks=2).ok().stdout
    model, tokenizer = plain_model(tiny(), weights=Trajectory.of_run().weights), AutoTokenizer.from_pretrained(tiny())
    for prompt in ("ab?", "cde f?"):
        ids = torch.tensor([tokenizer.encode(prompt)])
        answer = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :], skip_special_tokens=True)
        assert f"sample at step 12  {prompt}\n  -> {answer.strip()}\n" in output


def count_graphs_after_each_step():
    recipe = load_recipe("recipe.yaml", ["compile=true", "activation_checkpointing=true", "fsdp_config={}"])
    topology = Topology.join(recipe.layout)
    # The second rank traces the same graphs, and is spared generating their code again.
    torch.compiler.set_stance(force_backend=None if topology.is_first else "eager")
    with build_task(recipe, topology) as task:
        graphs = []
        counter = Hook()
        counter.before_training = counter.after_step = lambda *_: graphs.append(counters["stats"]["unique_graphs"])
        task.hooks.append(counter)
        loop.train([task])
    assert 0 < graphs[1] == counters["stats"]["unique_graphs"], graphs
    topology.channel.barrier()


@pytest.mark.extended
def test_compiled_blocks_match_and_are_not_recompiled_for_each_length(tiny):
    lora = LORA | {"target_modules": ["v_proj", "down_proj"]}
    expected = plain_training(plain_model(tiny(), lora, initial_weights(write_recipe(tiny(), lora))), tiny())
    on_ranks(count_graphs_after_each_step, ranks=2).ok()
    Trajectory.of_run().assert_matches(expected)
    llmft("export-hf", "run", "adapter", "--adapter").ok()
    exported = PeftModel.from_pretrained(plain_model(tiny()), "adapter").state_dict()
    assert all(torch.equal(exported[name], weight) for name, weight in Trajectory.of_run().weights.items())


FOUNDRY = """
max_seq_len: 96
global_seed: 3
run_name:
model:
  name: hf_causal_lm
  pretrained: true
  init_device: mixed
  pretrained_model_name_or_path: MODEL
  config_overrides: {attn_config: {attn_impl: triton, attn_uses_sequence_id: false}}
  peft_config: {peft_type: LORA, task_type: CAUSAL_LM, r: 2, lora_dropout: 0.1, bias: none, target_modules: [up_proj]}
tokenizer: {name: MODEL, kwargs: {model_max_length: "${max_seq_len}"}}
train_loader: &loader
  name: finetuning
  dataset:
    hf_name: json
    chat: false
    hf_kwargs: {data_files: train.jsonl}
    split: train
    max_seq_len: ${max_seq_len}
    decoder_only_format: true
    allow_pad_trimming: false
    packing_ratio: auto
    shuffle: true
  drop_last: true
  num_workers: 2
eval_loader: *loader
scheduler: {name: cosine_with_warmup, t_warmup: 1ba, alpha_f: 0.1}
optimizer: {name: decoupled_lionw, lr: 1.0e-3, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 1.0e-4}
algorithms: {gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}}
max_duration: 1ep
eval_first: true
global_train_batch_size: 2
seed: ${global_seed}
device_eval_batch_size: 2
device_train_microbatch_size: auto
precision: amp_bf16
fsdp_config: {sharding_strategy: FULL_SHARD, mixed_precision: PURE, activation_checkpointing: true, verbose: false}
progress_bar: false
callbacks:
  speed_monitor: {window_size: 2}
  lr_monitor: {}
  memory_monitor: {}
  optimizer_monitor: {}
  runtime_estimator: {}
  scheduled_gc: {batch_interval: 100}
  hf_checkpointer: {save_folder: "./{run_name}/exports", save_interval: 2ba, precision: bfloat16}
save_folder: ./{run_name}/checkpoints
"""


def test_a_recipe_in_foundrys_dialect_runs_with_its_monitors(tiny):
    write_jsonl("train.jsonl", text_rows())
    Path("old.yaml").write_text(FOUNDRY.replace("MODEL", str(tiny("mpt"))))
    result = llmft("train", "old.yaml", ranks=2).ok()
    assert result.stderr.count("have no effect here") == 1
    lines = read_metrics("old/checkpoints")
    speed = sum(line["tokens"] for line in lines[-2:]) / sum(line["step_seconds"] for line in lines[-2:])
    assert lines[-1]["throughput/tokens_per_sec"] == pytest.approx(speed)
    assert (lines[-1]["lr/group0"], lines[-1]["time/remaining_estimate"]) == (lines[-1]["lr"], 0)
    weights = Trajectory.of_run("old/checkpoints").weights.values()
    assert lines[-1]["l2_norm/param/global"] == pytest.approx(math.hypot(*(weight.norm() for weight in weights)))
    assert lines[-1]["memory/peak_allocated_mem"] > 0.1
    assert sorted(path.name for path in Path("old/exports/huggingface").iterdir()) == ["ba2", "ba3"]
    assert json.loads(Path("old/exports/huggingface/ba3/adapter_config.json").read_text())["r"] == 2
