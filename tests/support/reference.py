"""A plain one-process transformers + PEFT loop. It shares no training code with llmft."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmft.checkpoint.reader import open_checkpoint
from tests.support.running import command_line, llmft, on_ranks, read_metrics, read_samples, write_jsonl, write_yaml

STEPS = 3
STEP_SIZE = 5
LR = 1e-2
EPS = 1e-3  # with Adam's default, a gradient that is only rounding would move a weight by the whole learning rate
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}


def text_rows(count=13, seed=0):
    """Uneven lengths, and two prefixes that several rows share."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choice(["ab", "cde", "f", "ghij", "kl"]) for _ in range(rng.randint(1, most)))

    prefixes = ["", "Answer in few words. ", "Answer in few words, and kindly. "]
    return [{"prompt": f"{rng.choice(prefixes)}{words(5)}?", "response": words(9)} for _ in range(count)]


def write_recipe(model, lora=LORA, rows=None, name="recipe.yaml", **keys):
    """Three steps of 5, 5 and 3 rows in file order, each over several microbatches."""
    write_jsonl("train.jsonl", rows or text_rows())
    recipe = {
        "model": {"pretrained_model_name_or_path": str(model), **({"lora": {"args": lora}} if lora else {})},
        "train_loader": {"dataset": {"path": "train.jsonl", "shuffle": False, "chat": False}},
        "max_seq_len": 96,
        "max_duration": f"{STEPS}ba",
        "global_train_batch_size": STEP_SIZE,
        "device_train_microbatch_size": 1,
        "optimizer": {"name": "adamw", "lr": LR, "eps": EPS, "weight_decay": 0.1},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.5}},
        "precision": "fp32",
        "save_folder": "run",
    }
    return write_yaml(name, recipe | keys)


def saved_weights(source):
    checkpoint = open_checkpoint(str(source))
    return {
        name.removeprefix("model/"): checkpoint.read(name) for name in checkpoint.shapes if name.startswith("model/")
    }


def initial_weights(recipe, *overrides):
    """The trainable weights at step 0: one step at a learning rate of zero."""
    quiet = ["optimizer.lr=0", "max_duration=1ba", "save_folder=start", "save_overwrite=true"]
    llmft("train", recipe, *overrides, *quiet, "--nproc", 1).ok()
    return saved_weights("start")


def encode(tokenizer, prompt, response):
    prompt_ids = tokenizer(prompt).input_ids
    return prompt_ids, [*tokenizer(response, add_special_tokens=False).input_ids, tokenizer.eos_token_id]


def answer_log_prob(model, prompt, answer):
    ids = torch.tensor([prompt + answer])
    log_probs = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    return log_probs.gather(1, torch.tensor(answer)[:, None]).sum()


def plain_model(folder, lora=None, weights=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))
    if weights:
        assert weights.keys() == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        model.load_state_dict(weights, strict=False)
    return model.eval()


@dataclass
class Trajectory:
    losses: list
    norms: list
    weights: dict

    @classmethod
    def of_run(cls, folder="run"):
        lines = read_metrics(folder)
        return cls([line["loss"] for line in lines], [line["grad_norm"] for line in lines], saved_weights(folder))

    def assert_matches(self, expected):
        assert self.losses == pytest.approx(expected.losses, rel=2e-6)
        assert self.norms == pytest.approx(expected.norms, rel=2e-5)
        torch.testing.assert_close(self.weights, expected.weights, atol=1e-5, rtol=0)


def assert_same_grpo(found, expected):
    """The loss is a sum of terms of both signs, each about 5 in size, so its error is judged against those."""
    assert found.losses == pytest.approx(expected.losses, abs=2e-6)
    Trajectory(expected.losses, found.norms, found.weights).assert_matches(expected)


def assert_same_samples(folder, other):
    """Only the log-probabilities may differ, by rounding, and the names of the rewards."""
    found, expected = ([line for lines in read_samples(own) for line in lines] for own in (folder, other))
    for line, wanted in zip(found, expected, strict=True):
        assert list(line.pop("rewards").values()) == list(wanted.pop("rewards").values())
        assert line == wanted | {"log_probs": pytest.approx(wanted["log_probs"], abs=5e-5)}


def sft_loss(model, tokenizer, rows):
    pairs = [encode(tokenizer, row["prompt"], row["response"]) for row in rows]
    return -sum(answer_log_prob(model, *pair) for pair in pairs) / sum(len(answer) for _, answer in pairs)


def plain_training(model, folder, loss_of=sft_loss, steps=STEPS):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trainable.values(), lr=LR, eps=EPS, weight_decay=0.1)
    losses, norms = [], []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, tokenizer, rows[step * STEP_SIZE : (step + 1) * STEP_SIZE])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trainable.values(), 0.5).item())
        losses.append(loss.item())
        optimizer.step()
    return Trajectory(losses, norms, {name: parameter.detach() for name, parameter in trainable.items()})


_EXPECTED = {}


def assert_parity(folder, lora, *overrides, ranks=1, command=command_line):
    """Train through the real command, and compare each loss, each gradient norm and the final weights."""
    recipe = write_recipe(folder, lora)
    key = (str(folder), repr(lora))
    if key not in _EXPECTED:
        _EXPECTED[key] = plain_training(plain_model(folder, lora, initial_weights(recipe) if lora else None), folder)
    result = on_ranks(command, "train", recipe, *overrides, "--nproc", ranks, ranks=ranks).ok()
    Trajectory.of_run().assert_matches(_EXPECTED[key])
    return result


def assert_parity_across_a_resume(expected, recipe, *overrides):
    """The first step in one process, and the others on two FSDP ranks."""
    llmft("train", recipe, *overrides, "autoresume=true", "max_duration=1ba").ok()
    result = llmft("train", recipe, *overrides, "autoresume=true", "fsdp_config={}", ranks=2).ok()
    Trajectory.of_run().assert_matches(expected)
    return result


def loss_by_llmft_eval(source, file="train.jsonl", *overrides, ranks=1):
    """The base's and the trained model's."""
    result = llmft("eval", source, f"eval_loader.dataset.path={file}", "--json", *overrides, ranks=ranks).ok()
    (found,) = json.loads(result.stdout)["sets"].values()
    return found["base"]["loss"], found["trained"]["loss"]
