"""The recipes that ship: what they state is true, their layouts run, and they can be listed and copied."""

import json
import math
import re
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from llmft import load_recipe
from llmft.cli import recipes as command
from llmft.errors import RecipeError, StorageError
from llmft.io.console import format_bytes
from tests.plan.published import PUBLISHED, save_config
from tests.support.running import llmft, read_metrics, write_jsonl
from tests.support.vision import noise

RECIPES = command.shipped_recipes()
_STATEMENT = re.compile(r"^# llmft plan (--.*) predicts: (.*)$", re.MULTILINE)
PLANNED = [name for name, path in RECIPES.items() if _STATEMENT.search(path.read_text())]
_PLANNED_IN_CI = {"lora-llama2-7b", "lora-mixtral-8x7b", "full-qwen3-8b"}
LAYOUTS = {
    "dpo-qwen3-8b": (1, "one process"),
    "full-bloom-7b": (2, "FSDP FULL_SHARD over 2 ranks"),
    "full-qwen3-8b": (2, "FSDP FULL_SHARD over 2 ranks"),
    "lora-gemma4-e2b": (1, "one process"),
    "lora-qwen3.5-9b": (1, "one process"),
    "qlora-gpt-oss-20b": (1, "one process"),
    "long-context-llama3-8b": (2, "context parallel over each 2"),
    "lora-llama2-7b": (2, "FSDP FULL_SHARD over 2 ranks"),
    "lora-mixtral-8x7b": (4, "tensor and sequence parallel over 4 ranks"),
    "lora-qwen3-8b": (1, "one process"),
    "qlora-llama2-70b": (2, "FSDP FULL_SHARD over 2 ranks"),
}


def sft_adapter():
    return LoraConfig(**load_recipe(RECIPES["lora-qwen3-8b"]).model.lora.args.model_dump(exclude={"peft_type"}))


def test_every_recipe_loads_and_those_for_large_models_state_a_plan():
    recipes = {name: load_recipe(path) for name, path in RECIPES.items()}
    assert not any(recipe.notices for recipe in recipes.values())
    large = {name for name, recipe in recipes.items() if recipe.model.pretrained_model_name_or_path in PUBLISHED}
    assert large - {"documents-qwen3.5-9b"} == set(PLANNED) == set(LAYOUTS)  # its plan depends on the images


@pytest.mark.parametrize(
    "name", [name if name in _PLANNED_IN_CI else pytest.param(name, marks=pytest.mark.extended) for name in PLANNED]
)
def test_the_stated_plan_is_true(name):
    model = load_recipe(RECIPES[name]).model
    save_config(model.pretrained_model_name_or_path)
    if model.pretrained_lora_id_or_path:
        sft_adapter().save_pretrained(model.pretrained_lora_id_or_path)
    flags, stated = _STATEMENT.search(RECIPES[name].read_text()).groups()
    plan = json.loads(llmft("plan", RECIPES[name], *flags.split(), "--json").ok().stdout)

    added = plan["trainable_parameters"] if model.uses_lora else 0
    assert plan["total_parameters"] - added == PUBLISHED[model.pretrained_model_name_or_path][0]
    assert plan["fits"]
    assert stated == (
        f"fits, from {math.ceil(plan['least_peak_bytes_per_rank'] / 2**30)} GiB a GPU; "
        f"checkpoints of {format_bytes(plan['checkpoint_bytes'])}."
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_trains_at_tiny_size(tiny, published, name):
    model, (ranks, layout) = load_recipe(RECIPES[name]).model, LAYOUTS[name]
    family = PUBLISHED[model.pretrained_model_name_or_path][1]
    if wrapper := {"qwen3_5": "Qwen3.5", "gemma4": "Gemma 4 E2B"}.get(family):
        base = published(wrapper)
    else:
        base = tiny(family, num_key_value_heads=4) if family == "mixtral" else tiny(family)
    if model.pretrained_lora_id_or_path:
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), sft_adapter())
        adapted.save_pretrained(model.pretrained_lora_id_or_path)
    write_jsonl("train.jsonl", [{"prompt": f"{n}+1=", "response": str(n + 1)} for n in range(8)])
    write_jsonl("pairs.jsonl", [{"prompt": f"{n}+1=", "chosen": str(n + 1), "rejected": str(n)} for n in range(8)])

    smaller = ["cp_config.context_parallel_degree=2"] if name.startswith("long-context") else []
    overrides = [f"model.pretrained_model_name_or_path={base}", "max_duration=2ba", *smaller]
    result = llmft("train", RECIPES[name], *overrides, ranks=ranks)
    assert layout in result.ok().stdout
    steps = read_metrics(f"runs/{name}")
    assert [step["step"] for step in steps] == [1, 2]
    assert all(step["grad_norm"] > 0 for step in steps)
    assert len(list(Path("runs", name).glob("*-ba2/manifest.json"))) == 1


def test_recipes_are_listed_and_copied_but_never_over_a_file():
    listing = llmft("recipes").ok().stdout
    assert all(re.search(rf"^{name} +\w", listing, re.MULTILINE) for name in RECIPES)
    llmft("recipes", "lora-llama2-7b").ok()
    assert Path("lora-llama2-7b.yaml").read_bytes() == RECIPES["lora-llama2-7b"].read_bytes()
    Path("mine.yaml").write_text("mine")
    llmft("recipes", "lora-llama2-7b", "mine.yaml").refused("mine.yaml already exists")
    assert Path("mine.yaml").read_text() == "mine"


def test_a_copy_brings_the_files_that_it_names_and_the_slurm_script_is_copied_too():
    command.copy_recipe("quickstart", None)
    assert len(Path(load_recipe("quickstart.yaml").train_loader.dataset.path[0]).read_text().splitlines()) == 128
    Path("recipes/calculator").mkdir()
    Path("recipes/calculator/tools.py").write_text("mine")
    command.copy_recipe("agent-smollm2", None)
    assert Path("recipes/calculator/make_data.py").is_file()
    assert Path("recipes/calculator/tools.py").read_text() == "mine"
    command.copy_recipe("slurm", None)
    assert "#SBATCH --requeue" in Path("train.slurm").read_text()


def test_copying_into_a_folder_and_its_mistakes(tmp_path):
    command.copy_recipe("full-bloom-7b.yaml", tmp_path)
    assert (tmp_path / "full-bloom-7b.yaml").is_file()
    with pytest.raises(RecipeError, match="Did you mean 'lora-llama2-7b'"):
        command.copy_recipe("lora-llama-7b", None)
    with pytest.raises(StorageError, match="cannot write"):
        command.copy_recipe("full-bloom-7b", tmp_path / "no" / "folder.yaml")


def test_an_installed_package_has_its_recipes_inside_it(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "inside.yaml").touch()
    monkeypatch.setattr(command, "_PACKAGE", tmp_path)
    assert list(command.shipped_recipes()) == ["inside"]


@pytest.mark.parametrize("name", ["grpo-smollm2", "distill-smollm2", "kto-smollm2", "orpo-smollm2", "reward-smollm2"])
def test_a_post_training_recipe_takes_the_rows_that_it_describes(tiny, name):
    columns = {
        "grpo-smollm2": ("train.jsonl", {"question": "1+1?", "answer": 2}),
        "distill-smollm2": ("train.jsonl", {"prompt": "1+1?", "response": "2"}),
        "kto-smollm2": ("labelled.jsonl", {"prompt": "1+1?", "completion": "3", "label": False}),
        "orpo-smollm2": ("pairs.jsonl", {"prompt": "1+1?", "chosen": "2", "rejected": "3"}),
        "reward-smollm2": ("pairs.jsonl", {"prompt": "1+1?", "chosen": "2", "rejected": "3"}),
    }
    path, row = columns[name]
    write_jsonl(path, [row] * 3 + [row | {"label": True}] * 3 * ("label" in row))
    smaller = {
        "grpo-smollm2": ["objective.max_new_tokens=2"],
        "distill-smollm2": [f"objective.teacher={tiny('qwen3')}"],
    }
    overrides = [f"model.pretrained_model_name_or_path={tiny()}", "max_duration=1ba", *smaller.get(name, [])]
    llmft("train", RECIPES[name], *overrides, "save_folder=run").ok()
    assert read_metrics("run", "eval_loss")


def test_the_recipe_for_a_classifier_takes_the_columns_of_banking77(tiny):
    Path("train.csv").write_text("text,category\n" + "".join(f"Card {n},card_{n % 2}\n" for n in range(20)))
    llmft(
        "train", RECIPES["classify-banking77"], f"model.pretrained_model_name_or_path={tiny()}", "save_folder=run"
    ).ok()
    assert read_metrics("run", "eval_macro_f1")


def test_the_recipe_for_documents_trains_at_tiny_size(vlm):
    for number in range(8):
        noise(number).save(f"{number}.png")
    write_jsonl("train.jsonl", [{"images": [f"{n}.png"], "prompt": "Read it.", "response": "{}"} for n in range(8)])
    overrides = [f"model.pretrained_model_name_or_path={vlm('Qwen3.5')}", "train_loader.dataset.eval_fraction=0.25"]
    llmft("train", RECIPES["documents-qwen3.5-9b"], *overrides, "save_folder=run").ok()
    assert len(read_metrics("run")) == 2 and read_metrics("run", "eval_loss")
