import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoTokenizer

from tests.support.layouts import FSDP, PP, TP
from tests.support.qlora import NF4
from tests.support.reference import (
    LORA,
    Trajectory,
    assert_parity_across_a_resume,
    encode,
    initial_weights,
    plain_model,
    plain_training,
    write_recipe,
)
from tests.support.running import llmft, read_samples


def divergence(first, second, texts):
    """KL(first ‖ second), as a mean over the answers' tokens."""
    found = []
    for prompt, answer in texts:
        logits = (model(input_ids=torch.tensor([prompt + answer])).logits[0] for model in (first, second))
        found.append(kl_divergence(*(Categorical(logits=own[len(prompt) - 1 : -1]) for own in logits)))
    return torch.cat(found).mean()


def on_the_data(teacher):
    def loss_of(student, tokenizer, rows):
        return divergence(teacher, student, [encode(tokenizer, row["prompt"], row["response"]) for row in rows])

    return loss_of


@pytest.fixture
def teacher(tiny):
    """Of another family and width, with a cap on its logits."""
    return tiny("gemma2", hidden_size=64, initializer_range=0.3)


def test_it_equals_the_kl_on_the_datas_answers(tiny, teacher):
    recipe = write_recipe(tiny(), None, objective={"name": "distill", "teacher": teacher})
    expected = plain_training(plain_model(tiny()), tiny(), on_the_data(plain_model(teacher).requires_grad_(False)))
    assert_parity_across_a_resume(expected, recipe)
    llmft("train", recipe, TP, "save_overwrite=true", ranks=2).ok()
    Trajectory.of_run().assert_matches(expected)


def test_on_policy_it_equals_the_reverse_kl_on_its_own_samples_with_a_teacher_that_runs_padded(tiny):
    keys = {"name": "distill", "teacher": tiny("bloom"), "on_policy": True, "max_new_tokens": 6}
    recipe, teacher = write_recipe(tiny(), objective=keys), plain_model(tiny("bloom")).requires_grad_(False)
    start = initial_weights(recipe)
    llmft("train", recipe, "save_folder=whole").ok()
    steps = iter(read_samples("whole"))

    def loss_of(student, *_):
        return divergence(student, teacher, [(line["prompt_ids"], line["completion_ids"]) for line in next(steps)])

    assert_parity_across_a_resume(plain_training(plain_model(tiny(), LORA, start), tiny(), loss_of), recipe)


def test_a_teacher_is_quantised_like_the_base_and_plan_counts_it(tiny, teacher):
    recipe = write_recipe(tiny(hidden_size=64), objective={"name": "distill", "teacher": teacher})
    assert "PASS" in llmft("verify", recipe, NF4, FSDP, ranks=2).ok().stdout
    plan = json.loads(llmft("plan", recipe, "--json").ok().stdout)
    weights = 4 * plain_model(teacher).num_parameters()
    assert plan["peak_bytes_by_kind"]["teacher"] > weights


def test_another_vocabulary_or_a_pipeline_is_refused_before_weights_load(tiny, teacher):
    other = Path(shutil.copytree(teacher, "other"))
    (other / "model.safetensors").unlink()
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    recipe = write_recipe(tiny(), objective={"name": "distill", "teacher": "other"})
    llmft("train", recipe).refused("objective.teacher: it has another vocabulary: '<think>' is missing")
    llmft("train", recipe, PP, ranks=2).refused("pipeline_parallel_degree: only 1 works with a teacher")
