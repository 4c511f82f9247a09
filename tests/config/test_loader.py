import json
import re
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

import llmft
from llmft import RecipeError, load_recipe
from llmft.config.durations import Duration, parse_duration
from llmft.config.loader import check_paths
from llmft.config.recipe import Recipe

MINIMAL = """\
model:
  pretrained_model_name_or_path: org/model
  lora:
    args: {r: 16}
train_loader:
  dataset: {path: train.jsonl}
"""


def load(*overrides, text=MINIMAL):
    Path("my-run.yaml").write_text(text)
    return load_recipe("my-run.yaml", overrides)


def message(*overrides, text=MINIMAL):
    with pytest.raises(RecipeError) as caught:
        load(*overrides, text=text)
    return str(caught.value)


def test_defaults_make_a_whole_frozen_recipe():
    recipe = load()
    assert (recipe.run_name, recipe.save_folder, recipe.fsdp_config) == ("my-run", "runs/my-run", None)
    assert recipe.optimizer.lr == 2e-4
    assert load("model.lora=null").optimizer.lr == 2e-5
    with pytest.raises(pydantic.ValidationError):
        recipe.seed = 1


def test_run_name_comes_from_the_environment_before_the_file_name(monkeypatch):
    monkeypatch.setenv("RUN_NAME", "nightly")
    assert load("run_name=null", "save_folder=out/${run_name}").save_folder == "out/nightly"


def test_overrides_merge_maps_and_replace_lists():
    recipe = load("model.lora.args.target_modules=[a,b]", "model.lora.args.target_modules=[c]", "fsdp_config={}")
    assert (recipe.model.lora.args.r, recipe.model.lora.args.target_modules) == (16, ("c",))
    assert recipe.fsdp_config.sharding_strategy == "FULL_SHARD"
    assert load("fsdp_config=null", text=MINIMAL + "fsdp_config: {}").fsdp_config is None


@pytest.mark.parametrize("override", ["model.peft_config.r=4", "model.lora.args.r=4"])
def test_both_names_of_the_lora_section_reach_each_other(override):
    synonym = MINIMAL.replace("  lora:\n    args: {r: 16}", "  peft_config: {r: 16, peft_type: lora}")
    assert load(override).model.lora.args.r == load(override, text=synonym).model.lora.args.r == 4
    assert message("model.peft_config.rr=1", text=synonym).startswith("model.peft_config.rr: unknown key")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.lrr=1", "optimizer.lrr: unknown key. Did you mean 'optimizer.lr'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("model.lora.args.lora_alfa=1", "Did you mean 'model.lora.args.lora_alpha'?"),
        ("eval_loader.dataset.pth=a", "eval_loader.dataset.pth: unknown key. Did you mean 'eval_loader.dataset.path'?"),
        ("fsdp_config.sharding_strategy=FULL_SHRD", "Did you mean 'FULL_SHARD'?"),
        ("train_loader.dataset.columns={promt: q}", "Did you mean 'prompt'?"),
        ("global_train_batch_size=0", "global_train_batch_size: expected greater than or equal to 1"),
        ("global_train_batch_size=yes", "global_train_batch_size: expected a number"),
        ("optimizer.lr=.nan", "optimizer.lr"),
        ("train_loader.dataset.system=no", "Put it in quotes"),
        ("seed=010", "YAML reads 010 as 8"),
        ("max_duration=1.5ba", "whole number"),
        ("max_duration=1h", "wall-clock"),
        ("max_duration=1dur", "not a length"),
        ("scheduler.alpha_f=0.1", "has no effect on constant_with_warmup"),
        ("objective.beta=0.2", "has no effect on sft"),
        ("save_folder=gs://bucket/run", "gs:// is not supported"),
        ("save_folder=runs/{rank}", "{rank} is not a placeholder"),
        ("save_best=true", "needs evaluations"),
        ("callbacks.generate_callback={}", "no eval set to take prompts from"),
        ("model.lora.args.init_lora_weights=pissa", "'pissa' is not supported"),
        ("model.lora.args.loftq_config={loftq_bits: 4}", "model.lora.args.loftq_config: "),
        ("model.load_in_8bit=true", "quantization: nf4"),
        ("loggers.mosaicml={}", "loggers.mosaicml: this logger is not supported"),
        ("train_loader.dataset.remote=s3://a", "MDS streaming"),
        ("accumulate_train_batch_on_tokens=false", "would depend on the layout"),
        ("seed=${nowhere}", "seed: Interpolation key 'nowhere' not found"),
        ("seed", "Write key=value"),
    ],
)
def test_a_mistake_gets_its_key_and_its_fix(override, expected):
    assert expected in message(override)


@pytest.mark.parametrize("section", ["objective", "callbacks"])
def test_an_unknown_key_is_given_its_own_sections_keys(section):
    assert "dataset" not in message(f"{section}.zzzzzz=1")


def test_another_kind_of_model_is_named_as_the_cause():
    found = message("model.name=mpt_causal_lm", "model.d_model=768", "model.n_heads=12")
    assert found.count("mpt_causal_lm") == 1 and "n_heads" not in found


def test_null_clears_a_map_a_list_or_a_section():
    filled = ["model.config_overrides.hidden_act=tanh", "optimizer.disable_grad=[a]", "callbacks.speed_monitor={}"]
    cleared = load(*filled, "model.config_overrides=null", "optimizer.disable_grad=null", "callbacks=null")
    assert (cleared.model, cleared.optimizer, cleared.callbacks) == (load().model, load().optimizer, load().callbacks)


def test_an_8_bit_optimizer_is_refused_with_the_reason():
    assert "depend on the layout" in message("optimizer.name=adamw_bnb_8bit")


def test_a_misspelt_required_key_is_one_problem():
    assert message(text=MINIMAL.replace("train_loader", "train_lodaer")).splitlines() == [
        "train_lodaer: unknown key. Did you mean 'train_loader'?"
    ]


@pytest.mark.parametrize(
    ("extra", "line"), [("seed: [1\n", 8), ("a: 1\n\tb: 2\n", 8), ("seed: 1\nseed: 2\n", 8), ("seed:\xa01\n", 7)]
)
def test_a_syntax_error_gives_the_line(extra, line):
    assert f"my-run.yaml, line {line}:" in message(text=MINIMAL + extra)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(encoding):
    Path("windows.yaml").write_bytes((MINIMAL + "run_name: café\n").replace("\n", "\r\n").encode(encoding))
    assert load_recipe("windows.yaml").model_dump() == load("run_name=café").model_dump()


@pytest.mark.parametrize(
    ("extra", "encoding", "expected"),
    [
        ("run_name: café\n", "cp1252", "line 7: this is not UTF-8"),
        ("run_name: a\x07\n", "utf-8", "not valid YAML: unacceptable character #x0007"),
        ("seed:\xa01\n", "utf-16", "line 7: this has a no-break space"),
    ],
)
def test_a_stray_character_is_named(extra, encoding, expected):
    Path("stray.yaml").write_bytes((MINIMAL + extra).encode(encoding))
    with pytest.raises(RecipeError, match=expected):
        load_recipe("stray.yaml")


def test_a_bare_logger_or_callback_is_on_until_an_override_removes_it():
    text = MINIMAL + "loggers:\n  wandb:\ncallbacks:\n  lr_monitor:\n"
    assert None not in (load(text=text).loggers.wandb, load(text=text).callbacks.lr_monitor)
    assert load("loggers.wandb=null", text=text).loggers.wandb is None


def test_a_helper_key_is_allowed_only_while_it_is_used():
    text = MINIMAL + "my_seed: 5\nseed: ${my_seed}\nvariables: {anything: 1}\n"
    assert load(text=text).seed == 5
    assert load("seed=6", text=text).seed == 6
    assert "my_seed: unknown key" in message(text=MINIMAL + "my_seed: 5\n")


@pytest.mark.parametrize("form", ['"{}"', "[{}]", "anchors"])
def test_multiplying_interpolations_and_anchors_are_refused(form):
    levels = ["  a0: &a0 xxxxxxxxxx"]
    for level in range(1, 12):
        if form == "anchors":
            levels.append(f"  a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]")
        else:
            reference = f"${{variables.a{level - 1}}}"
            levels.append(f"  a{level}: " + form.format(reference * 10 if form[0] == '"' else f'"{reference}", ' * 10))
    assert "expan" in message(text=MINIMAL + "variables:\n" + "\n".join(levels))


@pytest.mark.parametrize(
    "reference",
    [
        "${.aN}",
        "${variables[aN]}",
        "${oc.select:variables.aN}",
        "${variables.${variables.nameN}}",
        "${.${.nameN}}",
        "${${.keyN}}",
        "${.aliasN.a}",
    ],
)
def test_every_spelling_of_a_reference_counts_towards_the_limit(reference):
    def recipe(levels):
        variables = {"a0": "x" * 10}
        for level in range(levels):
            variables[f"name{level}"] = f"a{level}"
            variables[f"key{level}"] = f"variables.a{level}"
            variables[f"section{level}"] = {"a": f"${{variables.a{level}}}"}
            variables[f"alias{level}"] = f"${{variables.section{level}}}"
            variables[f"a{level + 1}"] = reference.replace("N", str(level)) * 10
        return MINIMAL + f"variables: {json.dumps(variables)}\n"

    assert load("run_name=${variables.a1}", text=recipe(2)).run_name == "x" * 100
    assert re.match(r"variables\.\S+ expands too far", message(text=recipe(7)))


def test_a_computed_key_counts_a_text_that_comes_later_in_the_file():
    variables = {"copies": "${variables.${variables.name}}" * 200, "name": "text", "text": "x" * 100_000}
    assert "variables.copies expands too far" in message(text=MINIMAL + f"variables: {json.dumps(variables)}\n")


def test_many_references_that_do_not_multiply_are_fine():
    chain = {f"a{link + 1}": f"${{variables.a{link}}}" for link in range(400)}
    assert load("seed=${variables.a20}", text=MINIMAL + f"variables: {json.dumps({'a0': 7} | chain)}").seed == 7


@pytest.mark.parametrize(
    "text",
    [
        "${variables.root}/${variables.size}",
        "${variables.root}/${variables.names.${variables.size}}",
        "${oc.select:unset,data}/${oc.env:UNSET,small}",
    ],
)
def test_many_values_with_several_references_each_are_fine(text):
    variables = {"root": "data", "size": "small", "names": {"small": "small"}}
    arguments = {f"group{group}": dict.fromkeys("abcde", text) for group in range(12)}
    keys = f"variables: {json.dumps(variables)}\ntokenizer: {json.dumps({'kwargs': arguments})}\n"
    assert load(text=MINIMAL + keys).tokenizer.kwargs["group11"]["e"] == "data/small"


def test_a_cycle_or_endless_nesting_is_a_recipe_error():
    assert "Recursive interpolation" in message("seed=${max_seq_len}", "max_seq_len=${seed}")
    assert "too deeply" in message(text=MINIMAL + "variables: " + "[" * 2000)


def test_engine_keys_are_listed_in_one_notice():
    recipe = load("model.init_device=mixed", "train_loader.num_workers=8", "fsdp_config.use_orig_params=false")
    engine, original = recipe.notices
    assert "model.init_device, train_loader.num_workers" in engine
    assert "use_orig_params" in original
    assert load("fsdp_config.use_orig_params=true").notices == ()


def test_the_recorded_recipe_holds_no_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    recipe = load("model.use_auth_token=${oc.env:MY_TOKEN}", "tokenizer.kwargs.token=written-out")
    assert recipe.model.use_auth_token == "from-the-environment"
    recorded = json.dumps(recipe.written)
    assert "${oc.env:MY_TOKEN}" in recorded
    assert "from-the-environment" not in recorded
    assert "written-out" not in recorded


def test_a_recipe_survives_the_trip_to_a_rank():
    recipe = load(
        "optimizer.name=decoupled_lionw", "scheduler.t_warmup=0.1dur", "fsdp_config.mixed_precision.param_dtype=bf16"
    )
    copy = Recipe.model_validate(json.loads(json.dumps(recipe.model_dump(mode="json", exclude_unset=True))))
    assert copy.model_dump() == recipe.model_dump()


@pytest.mark.parametrize(
    ("text", "expected"), [("1e3ba", (1000, "ba")), ("2EP", (2, "ep")), (3, (3, "ep")), (".5dur", (0.5, "dur"))]
)
def test_time_strings(text, expected):
    assert parse_duration(text) == Duration(*expected)


def test_a_wrong_path_names_its_neighbour():
    Path("trian.jsonl").touch()
    with pytest.raises(RecipeError, match=r"train_loader.dataset.path: .* Did you mean 'trian.jsonl'"):
        check_paths(load())


@pytest.mark.parametrize("arguments", [["--help"], ["train", "my-run.yaml", "sead=1"], ["train", "my-run.yaml"]])
def test_help_and_recipe_errors_never_import_torch(arguments):
    load()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "llmft", *arguments], capture_output=True, text=True
    )
    assert done.returncode == (0 if arguments == ["--help"] else 2)
    assert "llmft.config" in done.stderr
    assert "| torch" not in " ".join(done.stderr.split())
    assert "Traceback" not in done.stderr


def test_the_public_api():
    functions = {name for name in llmft.__all__ if not isinstance(getattr(llmft, name), type)}
    assert functions == {"load_recipe", "train", "evaluate", "generate", "export_hf"}
    assert all(issubclass(getattr(llmft, name), llmft.LlmftError) for name in set(llmft.__all__) - functions)


@pytest.mark.parametrize(("key", "ours"), [("epochs", "max_duration, as in 3ep"), ("learning_rate", "optimizer.lr")])
def test_another_trainers_name_for_a_setting_leads_to_ours(key, ours):
    keys = {"model": {"pretrained_model_name_or_path": "m"}, "train_loader": {"dataset": {"path": "p"}}, key: 3}
    with pytest.raises(RecipeError, match=f"{key}: unknown key. In llmft that is {ours}"):
        load_recipe(keys)
