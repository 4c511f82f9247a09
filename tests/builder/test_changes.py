"""What a resume keeps from its checkpoint, and what it refuses."""

import shutil
from pathlib import Path

import pytest

from llmft.checkpoint.reader import open_checkpoint
from llmft.config.loader import recipe_from_keys
from llmft.config.settings import resolved_settings, with_settings
from tests.checkpoint.states import rewrite_as_format_1
from tests.support.models import CHATML
from tests.support.reference import write_recipe
from tests.support.running import llmft, read_metrics, write_jsonl, write_yaml


def test_only_a_run_of_another_release_is_told_that_its_files_may_be_read_otherwise(tiny):
    rows = [{"prompt": "Metres?", "response": "1,345."}] * 2
    llmft("train", write_recipe(tiny(), rows=rows, max_duration="1ba")).ok()
    write_jsonl("train.jsonl", rows * 2)
    resume = ["train", "recipe.yaml", "autoresume=true", "max_duration=2ba"]
    refusal = llmft(*resume)
    assert "CHANGELOG" not in refusal.stderr
    refusal.refused("Restore the data", "load_weights_only")

    rewrite_as_format_1(open_checkpoint("run").path)
    llmft(*resume).refused("than llmft 0.1.0", "CHANGELOG.md", "load_weights_only")
    write_jsonl("train.jsonl", [row | {"context": "A hill."} for row in rows])
    llmft(*resume).refused("columns: {prompt: prompt, response: response}", "than llmft 0.1.0")
    llmft(*resume, "train_loader.dataset.columns={prompt: prompt, response: response}").ok()


def test_a_resume_takes_what_its_recipe_leaves_unset_from_the_checkpoint(tiny):
    keys = {"seed": 3, "scheduler": {"name": "cosine_with_warmup", "t_max": "3ba"}}
    llmft("train", write_recipe(tiny(), **keys), "save_folder=whole").ok()
    llmft("train", "recipe.yaml", "max_duration=1ba").ok()
    model = {"pretrained_model_name_or_path": str(tiny()), "lora": {}}
    bare = {"model": model, "train_loader": {"dataset": {"path": "train.jsonl"}}, "save_folder": "run"}
    write_yaml("bare.yaml", bare | {"autoresume": True, "max_duration": "3ba"})
    assert llmft("data", "bare.yaml", "--json").ok().stdout == llmft("data", "recipe.yaml", "--json").ok().stdout
    llmft("train", "bare.yaml").ok()
    for key in ("loss", "lr"):
        resumed, whole = ([line[key] for line in read_metrics(folder)] for folder in ("run", "whole"))
        assert resumed == pytest.approx(whole, rel=2e-6)


def test_weights_come_with_the_template_that_they_were_trained_with(tiny):
    Path("own.jinja").write_text(f"Hi {CHATML}")
    chat = [write_recipe(tiny(), max_seq_len=200, max_duration="1ba"), "train_loader.dataset.chat=true"]
    llmft("train", *chat, "tokenizer.chat_template=own.jinja", "tokenizer.add_tokens=[ghij]").ok()
    llmft("train", *chat, "load_path=run", "load_weights_only=true", "save_folder=next").ok()
    first, second = open_checkpoint("run"), open_checkpoint("next")
    assert second.identity.data_fingerprint == first.identity.data_fingerprint
    assert second.tokenizer_files == first.tokenizer_files


def test_a_resume_with_another_teacher_is_refused(tiny):
    shutil.copytree(tiny("qwen3"), "teacher")
    llmft("train", write_recipe(tiny(), objective={"name": "distill", "teacher": "teacher"}), "max_duration=1ba").ok()
    shutil.copytree(tiny("qwen3", initializer_range=0.3), "teacher", dirs_exist_ok=True)
    llmft("train", "recipe.yaml", "autoresume=true").refused("objective.teacher has other weights")


def test_a_resume_asks_for_the_commits_that_the_run_began_with():
    model = {"pretrained_model_name_or_path": "org/base", "pretrained_lora_id_or_path": "org/adapter"}
    keys = {"model": model, "train_loader": {"dataset": {"hf_name": "org/rows"}}}
    keys["objective"] = {"name": "distill", "teacher": "org/teacher", "teacher_revision": "v2"}
    revisions = ("model.revision", "model.pretrained_lora_revision", "objective.teacher_revision")
    commits = dict(zip([*revisions, "train_loader.dataset.hf_kwargs.revision"], "abcd", strict=True))
    began = recipe_from_keys(keys)

    def asked_for(*overrides):
        now = with_settings(recipe_from_keys(keys, overrides), resolved_settings(began, commits), began.written)
        of_data = now.train_loader.dataset.hf_kwargs.get("revision")
        return now.model.revision, now.model.pretrained_lora_revision, now.objective.teaching.revision, of_data

    assert asked_for() == ("a", "b", "c", "d")
    assert asked_for("model.revision=v3", "train_loader.dataset.hf_name=org/other") == ("v3", "b", "c", None)


def test_an_eval_set_does_not_get_the_settings_of_one_that_stood_in_its_place():
    keys = {"model": {"pretrained_model_name_or_path": "base"}, "train_loader": {"dataset": {"path": "a"}}}
    french, english = (
        {"label": "fr", "dataset": {"path": "b", "system": "Oui"}},
        {"label": "en", "dataset": {"path": "c"}},
    )
    began, now = (recipe_from_keys(keys | {"eval_loader": own}) for own in ([french, english], [english]))
    assert with_settings(now, resolved_settings(began, {}), began.written).eval_loader[0].dataset.system is None
