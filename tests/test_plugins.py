"""The worked example of docs/reference/plugins.md, and what becomes of a plug-in's mistakes."""

import re
from pathlib import Path

import pytest
import torch
import yaml

from llmft import load_recipe
from tests.support.adapters import PAIRS
from tests.support.reference import Trajectory, encode, plain_model, plain_training, write_recipe
from tests.support.running import llmft, read_metrics

PAGE = (Path(__file__).parents[1] / "docs/reference/plugins.md").read_text()
KEYS, CODE = (re.search(rf"(?s)```{kind}\n(.*?)```", PAGE)[1] for kind in ("yaml", "python"))
FAULTY = """
from llmft.plugins import Callback, Objective

class Raises(Callback):
    def after_step(self, run, metrics):
        if run.step == 2 and not run.is_first_rank:
            raise ValueError("no")

class Averages(Objective):
    rows, uses_reference = "pair", True

    def __init__(self, reduce="mean"):
        self.reduce = reduce

    def sums(self, scores):
        chosen, rejected = (scores.sequence_log_probs - scores.value("reference")).unbind(1)
        return {"loss": getattr((rejected - chosen).exp(), self.reduce)()}
"""


def focal(model, tokenizer, rows):
    losses = []
    for prompt, answer in (encode(tokenizer, row["prompt"], row["response"]) for row in rows):
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        right = logits.softmax(-1)[range(len(answer)), answer]
        losses.append(-((1 - right) ** 2) * right.log())
    return torch.cat(losses).mean()


def test_the_worked_example_trains_resumes_and_stops(tiny):
    assert len(CODE.splitlines()) < 30
    Path("my_plugins.py").write_text(CODE)
    recipe = write_recipe(tiny(), None, autoresume=True, **yaml.safe_load(KEYS))
    llmft("train", recipe, "max_duration=1ba").ok()
    result = llmft("train", recipe, "fsdp_config={}", ranks=2).ok()
    first, second = read_metrics("run")
    assert first["targets_seen"] < 100 <= second["targets_seen"] == first["target_tokens"] + second["target_tokens"]
    assert "Stopped early at step 2: my_plugins:StopAfterTargets stopped it" in result.stdout
    assert "Stopped early at step 2" in llmft("train", recipe).ok().stdout
    llmft("train", recipe, "callbacks.my_plugins:StopAfterTargets.limit=9999").ok()
    Trajectory.of_run().assert_matches(plain_training(plain_model(tiny()), tiny(), focal))


def test_a_checkpoint_or_an_export_never_imports_it(tiny):
    Path("faulty.py").write_text(FAULTY)
    keys = {"objective": {"name": "faulty:Averages", "reduce": "sum"}, "callbacks": {"faulty:Raises": None}}
    recipe = write_recipe(tiny(), rows=PAIRS, max_duration="1ba", **keys)
    llmft("train", recipe, "train_loader.dataset.eval_fraction=0.3").ok()
    Path("faulty.py").write_text("open('imported', 'w')")
    load_recipe(recipe)
    llmft("export-hf", "run", "out").ok()
    assert "prefers chosen" in llmft("eval", "run").ok().stdout
    assert "prefers chosen" in llmft("eval", "out", "eval_loader.dataset.path=train.jsonl").ok().stdout
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("command", "override", "ranks", "status", "message"),
    [
        (
            "train",
            "callbacks={faulty:Raises: {}}",
            2,
            1,
            "faulty:Raises failed in after_step: ValueError: no (faulty.py",
        ),
        (
            "train",
            "objective.reduce=exp",
            1,
            1,
            "faulty:Averages failed in sums: ValueError: 'loss' must be one number",
        ),
        ("train", "objective.rate=1", 1, 2, "faulty:Averages failed in its constructor"),
        ("train", "objective.name=faulty:Raises", 1, 2, "must be a subclass of llmft.plugins.Objective"),
        ("verify", "seed=1", 1, 1, "FAIL"),
    ],
)
def test_a_mistake_names_the_plug_in(tiny, command, override, ranks, status, message):
    Path("faulty.py").write_text(FAULTY)
    result = llmft(
        command, write_recipe(tiny(), rows=PAIRS, objective={"name": "faulty:Averages"}), override, ranks=ranks
    )
    assert result.status == status and message in result.stdout + result.stderr and "Traceback" not in result.stderr
