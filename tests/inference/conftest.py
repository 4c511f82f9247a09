"""A tiny model that has learned four answers by heart, as a run and as both kinds of export."""

import shutil

import pytest

from tests.support.colours import ROWS
from tests.support.reference import LORA, write_recipe
from tests.support.running import llmft


@pytest.fixture(scope="session")
def learned(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    dataset = {"path": "train.jsonl", "columns": {"prompt": "q", "response": "a"}, "system": "Name the colour."}
    keys = {"train_loader": {"dataset": dataset}, "eval_loader": {"dataset": dataset}, "eval_first": True}
    keys |= {"max_duration": "120ba", "eval_interval": "120ba", "optimizer": {"lr": 5e-3}}
    keys["callbacks"] = {"generate_callback": {"interval": "120ba", "max_new_tokens": 8}}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        recipe = write_recipe(tiny(), LORA | {"r": 16, "modules_to_save": ["lm_head"]}, ROWS, **keys)
        (folder / "training.txt").write_text(llmft("train", recipe).ok().stdout)
        llmft("export-hf", "run", "merged").ok()
        llmft("export-hf", "run", "adapter", "--adapter").ok()
    return folder


@pytest.fixture
def in_a_copy(learned, _in_own_folder_on_own_device):
    shutil.copytree(learned, ".", dirs_exist_ok=True)
