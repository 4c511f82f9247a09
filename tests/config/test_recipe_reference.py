"""The JSON Schema and the reference page follow the code, and the schema agrees with `load_recipe`."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from llmft import load_recipe
from llmft.cli.recipes import shipped_recipes
from llmft.config.dialect import ENGINE_KEYS
from llmft.config.validation_errors import key_paths
from llmft.errors import RecipeError
from scripts.write_recipe_reference import ROOT, generated_files

SCHEMA = json.loads((ROOT / "recipes" / "schema.json").read_text())
SMALLEST = {"model": {"pretrained_model_name_or_path": "a/b"}, "train_loader": {"dataset": {"path": "a.jsonl"}}}


def merged(keys, more):
    both = isinstance(keys, dict) and isinstance(more, dict)
    return {**keys, **{key: merged(keys.get(key), value) for key, value in more.items()}} if both else more


def verdicts(more):
    """Whether the loader, and whether the schema, accepts the smallest recipe with these keys."""
    keys = merged(SMALLEST, more)
    Path("recipe.yaml").write_text(yaml.safe_dump(keys))
    try:
        loads = bool(load_recipe("recipe.yaml"))
    except RecipeError:
        loads = False
    return loads, Draft7Validator(SCHEMA).is_valid(keys)


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run scripts/write_recipe_reference.py"


def test_the_page_has_every_key():
    page = (ROOT / "docs" / "reference" / "recipe.md").read_text(encoding="utf-8")
    assert [key for key in key_paths() if f"| `{key.rpartition('.')[2]}` |" not in page] == []


def test_the_schema_is_one_and_accepts_the_shipped_recipes():
    Draft7Validator.check_schema(SCHEMA)
    for path in shipped_recipes().values():
        Draft7Validator(SCHEMA).validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "model: {peft_config: {r: 4, peft_type: lora, task_type: causal_lm, inference_mode: false}}",
        "model: {lora: {args: {loftq_config: {}, rank_pattern: {q_proj: 2}, layer_replication: [[0, 1]]}}}",
        "model: {load_in_8bit: false, config_overrides: {attn_config: {attn_impl: triton}}}",
        "{precision: BF16, run_name: null, tp_config: null, max_duration: 3, eval_interval: 0.5dur}",
        "fsdp_config: {sharding_strategy: full_shard, mixed_precision: pure, use_orig_params: true}",
        "fsdp_config: {mixed_precision: {param_dtype: bfloat16, buffer_dtype: bf16}, cpu_offload: 'yes'}",
        "eval_loader: {dataset: {path: [a, b], shuffle: true}, drop_last: true, num_workers: 8}",
        "eval_loader: [{label: a, dataset: {path: a}}, {label: b, dataset: {hf_name: b, decoder_only_format: true}}]",
        "{variables: {n: 8, f: {}}, max_seq_len: '${variables.n}', fsdp_config: '${variables.f}'}",
        "{global_seed: 3, seed: '${global_seed}'}",
        "optimizer: {beta: 0.9, betas: ['${..beta}', '${optimizer.beta}'], lr: 1e-4}",
        "{callbacks: {lr_monitor: true, speed_monitor: false, memory_monitor: null}, loggers: {wandb: null}}",
        "train_loader: {dataset: {packing_ratio: 2.5, target_responses: LAST, columns: {prompt: q}}}",
    ],
)
def test_both_accept(text):
    assert verdicts(yaml.safe_load(text)) == (True, True)


@pytest.mark.parametrize("section", ENGINE_KEYS)
def test_both_accept_the_engine_keys(section):
    keys = dict.fromkeys(ENGINE_KEYS[section].split(), 1)
    for name in filter(None, reversed(section.replace("|eval_loader", "").split("."))):
        keys = {name: [keys] if name == "mix" else keys}
    keys = merged({"train_loader": {"dataset": {"eval_fraction": 0.1}}}, keys)  # early_stopper needs it
    assert verdicts(keys) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "max_sq_len: 8",
        "{tokenizer: {kwargs: {n: '${max_seq_len}'}}, max_seq_len: 8, model: {lora: {args: {rank: 4}}}}",
        "eval_loader: [{dataset: {path: a, colums: {}}}]",
        "max_seq_len: 0",
        "max_seq_len: long",
        "precision: fp8",
        "model: {load_in_8bit: true}",
        "loggers: {mosaicml: {}}",
        "train_loader: {dataset: {decoder_only_format: false}}",
        "train_loader: {dataset: {packing_ratio: 0.5}}",
        "optimizer: {betas: [0.9, 1.5]}",
    ],
)
def test_both_refuse(text):
    assert verdicts(yaml.safe_load(text)) == (False, False)
