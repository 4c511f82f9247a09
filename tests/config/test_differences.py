"""What a resume lists as changed."""

import pytest

from llmft.config.differences import differences
from llmft.config.loader import recipe_from_keys
from llmft.config.settings import resolved_settings

KEYS = {"model": {"pretrained_model_name_or_path": "base"}, "train_loader": {"dataset": {"path": "train.jsonl"}}}


def listed(before, now):
    earlier, later = (recipe_from_keys(KEYS, overrides) for overrides in (before, now))
    found = differences(earlier.written, later.written, resolved_settings(earlier, {}))
    return {difference.key: difference.change for difference in found}


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ([], ["seed=17", "fsdp_config=null", "tokenizer.kwargs={}"], {}),
        ([], ["seed=3"], {"seed": "17 -> 3"}),
        (["objective={name: dpo, beta: 0.5}"], ["objective.name=dpo"], {}),
        (["objective={name: dpo, beta: 0.5}"], ["objective={name: dpo, beta: 0.1}"], {"objective.beta": "0.5 -> 0.1"}),
        ([], ["loggers.wandb={}"], {"loggers.wandb": "turned on"}),
        (["callbacks.lr_monitor={}"], [], {"callbacks.lr_monitor": "turned off"}),
        ([], ["fsdp_config={}"], {"fsdp_config": "turned on"}),
        (["fsdp_config={}"], ["fsdp_config.cpu_offload=true"], {"fsdp_config.cpu_offload": "false -> true"}),
        ([], ["eval_loader.dataset.path=test.csv"], {"eval_loader.dataset.path": 'not set -> ["test.csv"]'}),
    ],
)
def test_only_what_the_user_changed_is_listed(before, now, expected):
    assert listed(before, now) == expected
