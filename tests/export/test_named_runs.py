"""A run folder where a recipe names a model or an adapter. It must train exactly as that run's export does."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from llmft import export_hf
from tests.support.running import curve, llmft, read_metrics, write_jsonl, write_yaml

MODEL = "model.pretrained_model_name_or_path"
ADAPTER = "model.pretrained_lora_id_or_path"
DPO = ("objective.name=dpo", "train_loader.dataset.path=pairs.jsonl")
GRPO = ("objective.name=grpo", "objective.max_new_tokens=3", "objective.samples_per_prompt=2")


def train(folder, *overrides, ranks=1):
    return llmft("train", "recipe.yaml", f"save_folder={folder}", *overrides, ranks=ranks)


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 12)[None]).logits


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_jsonl("train.jsonl", [{"prompt": f"{n}+1=", "response": str(n + 1)} for n in range(8)])
        write_jsonl("pairs.jsonl", [{"prompt": f"{n}+1=", "chosen": str(n + 1), "rejected": str(n)} for n in range(8)])
        keys = {
            "model": {"pretrained_model_name_or_path": tiny(), "lora": {}},
            "train_loader": {"dataset": {"path": "train.jsonl"}},
            "optimizer": {"lr": 0.01},
            "global_train_batch_size": 4,
            "max_duration": "2ba",
        }
        write_yaml("recipe.yaml", keys)
        train("sft").ok()
    return folder


@pytest.fixture(autouse=True)
def _beside_an_sft_run(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(("key", "ranks"), [(MODEL, 2), (ADAPTER, 1)])
def test_dpo_from_a_run_is_dpo_from_its_export(key, ranks):
    export_hf("sft", "exported", adapter=key == ADAPTER)
    train("by-export", *DPO, f"{key}=exported").ok()
    assert "sft at ep1-ba2" in train("by-run", *DPO, f"{key}=sft", ranks=ranks).ok().stdout
    assert curve("by-run") == pytest.approx(curve("by-export"), abs=1e-5)


def test_dpo_from_a_run_on_a_bf16_base_is_dpo_from_its_export(tiny):
    """A 16-bit merge is rounded stochastically, so the cached copy must draw the same numbers as the user's."""
    train("half", f"{MODEL}={tiny(dtype='bfloat16')}").ok()
    assert json.loads(Path(export_hf("half", "exported"), "config.json").read_text())["dtype"] == "bfloat16"
    train("by-export", *DPO, f"{MODEL}=exported").ok()
    train("by-run", *DPO, f"{MODEL}=half").ok()
    assert curve("by-run") == curve("by-export")


def test_three_runs_chain_and_the_last_exports_without_the_cache(tiny):
    train("dpo", *DPO, f"{MODEL}=sft").ok()
    train("judge", "objective.name=reward", DPO[1], f"{MODEL}=sft").ok()
    train("grpo", *GRPO, "objective.rewards=[judge]", f"{MODEL}=dpo").ok()
    assert all(line["grad_norm"] > 0 for line in read_metrics("grpo"))
    train("writer", f"{MODEL}=judge").refused("lm_head")
    shutil.rmtree("cache")

    expected = AutoModelForCausalLM.from_pretrained(tiny())
    for run in ("sft", "dpo", "grpo"):
        expected = PeftModel.from_pretrained(expected, export_hf(run, f"{run}-lora", adapter=True)).merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained(export_hf("grpo", "merged"))
    torch.testing.assert_close(logits(merged), logits(expected), atol=1e-4, rtol=0)
    assert "an earlier run, `dpo`" in Path("merged/README.md").read_text()
    assert not any(os.getcwd().encode() in path.read_bytes() for path in Path("merged").iterdir())


def test_the_card_credits_the_hub_model_at_the_start_of_a_chain():
    usage = export_hf("sft", "downloaded") / "llmft.json"
    usage.write_text(json.dumps(json.loads(usage.read_text()) | {"origin": "org/first"}))
    train("second", f"{MODEL}=downloaded").ok()
    train("third", f"{MODEL}=second").ok()
    assert "`second`, which comes from [org/first]" in (export_hf("third", "out") / "README.md").read_text()


def test_a_run_keeps_its_base_when_that_trains_on_and_says_when_it_is_gone():
    train("whole", f"{MODEL}=sft", "max_duration=3ba").ok()
    train("second", f"{MODEL}=sft").ok()
    export_hf("second", "adapter", adapter=True)
    answer = llmft("generate", "adapter", "1+1=", "--max-new-tokens", 8).ok().stdout
    train("sft", "autoresume=true", "max_duration=6ba").ok()
    shutil.rmtree("cache")

    train("second", f"{MODEL}=./sft/", "autoresume=true", "max_duration=3ba").ok()
    assert curve("second") == pytest.approx(curve("whole"), abs=1e-6)
    assert llmft("generate", "adapter", "1+1=", "--max-new-tokens", 8).ok().stdout == answer

    shutil.rmtree("sft")
    export_hf("second", "from-the-cache")
    shutil.rmtree("cache")
    llmft("export-hf", "second", "lost").refused("sft has no checkpoint of the revision ep1-ba2-")


def test_a_checkpoint_is_a_teacher_and_the_other_commands_take_a_run():
    train("student", "objective={name: distill, teacher: sft/ep1-ba2}").ok()
    assert read_metrics("student")[0]["loss"] > 1e-4  # the teacher is not the base
    as_with_the_base = llmft("data", "recipe.yaml", "--json").ok().stdout
    assert llmft("data", "recipe.yaml", f"{MODEL}=sft", "--json").ok().stdout == as_with_the_base
    assert json.loads(llmft("plan", "recipe.yaml", f"{ADAPTER}=sft", "--json").ok().stdout)["trainable_parameters"]


def test_what_would_be_wrong_or_lose_a_run_is_refused():
    train("sft", f"{MODEL}=sft", "save_overwrite=true").refused("holds the run that", MODEL)
    train("second", f"{MODEL}=sft").ok()
    train("sft", f"{MODEL}=second", "save_overwrite=true").refused("or its base")
    train("twice", f"{MODEL}=sft", f"{ADAPTER}=sft").refused("the recipe's base model is another")
    train("full", "model.lora=null").ok()
    train("next", f"{ADAPTER}=full").refused("full is a full fine-tune", MODEL)
    shutil.rmtree("full/ep1-ba2")
    train("next", f"{MODEL}=full").refused(MODEL, "holds no whole checkpoint")
