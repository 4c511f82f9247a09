import math

import pytest
from peft import PeftModel

from tests.support.dpo import PAIRS, SETTINGS, plain_dpo
from tests.support.layouts import LAYOUTS
from tests.support.qlora import NF4, bitsandbytes_model
from tests.support.reference import (
    EPS,
    LORA,
    LR,
    Trajectory,
    initial_weights,
    plain_model,
    write_recipe,
)
from tests.support.running import llmft, read_metrics


@pytest.mark.parametrize(("layout", "lora"), [("one", LORA), ("ddp", None), ("fsdp2", LORA), ("pp-tp-sp", LORA)])
def test_it_equals_the_formula(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    recipe = write_recipe(tiny(), lora, PAIRS, objective=SETTINGS)
    expected = plain_dpo(plain_model(tiny(), lora, initial_weights(recipe) if lora else None), tiny())
    llmft("train", recipe, *overrides, ranks=ranks).ok()
    Trajectory.of_run().assert_matches(expected)


def test_it_equals_the_formula_on_a_4_bit_base(tiny):
    folder = tiny(hidden_size=128, intermediate_size=256)
    recipe = write_recipe(folder, LORA, PAIRS, objective=SETTINGS)
    expected = plain_dpo(bitsandbytes_model(folder, LORA, initial_weights(recipe, NF4)), folder)
    llmft("train", recipe, NF4, "fsdp_config={}", ranks=2).ok()
    Trajectory.of_run().assert_matches(expected)


def test_it_agrees_with_trl(tiny):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    keys = {"objective": {"name": "dpo", "beta": 0.2}, "optimizer": {"lr": LR, "eps": EPS}}
    recipe = write_recipe(tiny(), None, PAIRS[:5], **keys)
    llmft("train", recipe).ok()
    steps = {"max_steps": 3, "per_device_train_batch_size": 5, "logging_steps": 1, "lr_scheduler_type": "constant"}
    updates = {"learning_rate": LR, "adam_epsilon": EPS, "max_grad_norm": 0.5, "beta": 0.2}
    config = DPOConfig("trl", **steps, **updates, bf16=False, use_cpu=True, save_strategy="no", report_to="none")
    tokenizer, data = AutoTokenizer.from_pretrained(tiny()), Dataset.from_list(PAIRS[:5])
    trainer = DPOTrainer(
        plain_model(tiny()), plain_model(tiny()), config, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    for ours, theirs in zip(read_metrics("run"), trainer.state.log_history, strict=False):
        found = [ours[key] for key in ("loss", "grad_norm", "reward_margin")]
        assert found == pytest.approx(
            [theirs[key] for key in ("loss", "grad_norm", "rewards/margins")], rel=1e-4, abs=1e-5
        )


@pytest.mark.parametrize("start", ["model.pretrained_lora_id_or_path=adapter", "load_path=sft"])
def test_the_reference_is_the_sft_adapter_also_after_a_resume(tiny, start):
    llmft("train", write_recipe(tiny()), "save_folder=sft").ok()
    llmft("export-hf", "sft", "adapter", "--adapter").ok()
    keys = {"objective": SETTINGS, "autoresume": True, "load_weights_only": True, "eval_first": True}
    recipe = write_recipe(tiny(), LORA, PAIRS, **keys, eval_loader={"dataset": {"path": "train.jsonl"}})
    llmft("train", recipe, start, "max_duration=1ba").ok()
    llmft("train", recipe, start, "fsdp_config={}", ranks=2).ok()
    policy = PeftModel.from_pretrained(plain_model(tiny()), "adapter", is_trainable=True)
    Trajectory.of_run().assert_matches(plain_dpo(policy, tiny()))
    first, *_, last = read_metrics("run", "eval_loss")
    assert (first["eval_reward_accuracy"], first["eval_reward_margin"]) == (0.5, pytest.approx(0, abs=1e-5))
    assert last["eval_reward_margin"] > 0


def test_more_pairs_are_never_scored_by_another_reference(tiny):
    llmft("train", write_recipe(tiny()), "save_folder=sft").ok()
    recipe = write_recipe(tiny(), LORA, PAIRS, objective=SETTINGS)
    llmft("train", recipe, "load_path=sft", "load_weights_only=true", "max_duration=1ba").ok()
    llmft("train", recipe, "load_path=run", "save_folder=further").refused("weights that it started from")


def test_the_first_loss_is_ln_2(tiny):
    lora = LORA | {"init_lora_weights": False, "lora_dropout": 0.3}
    llmft("train", write_recipe(tiny(), lora, PAIRS, objective={"name": "dpo"}, max_duration="1ba")).ok()
    assert read_metrics("run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
