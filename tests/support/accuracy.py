"""Compares a 16-bit run's gradient with the fp32 one, beside a plain 16-bit loop."""

import random
from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmft.checkpoint.reader import open_checkpoint
from tests.support.reference import LORA, encode, write_recipe
from tests.support.running import command_line, on_ranks

ONE_MICROBATCH, MANY_MICROBATCHES = "device_train_microbatch_size=1024", "device_train_microbatch_size=1"
EXAMPLES = 768


def rows():
    """One prompt, and answers that start in many ways and go on alike, so that the terms of each sum do not cancel."""
    rng = random.Random(0)
    starts = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=2)) for _ in range(EXAMPLES)]
    return [{"prompt": "Sort these into their kinds: ", "response": f"{start}....."} for start in starts]


def load(folder, uses_lora, dtype):
    """With LoRA, the base is stored in `dtype`. Trainable weights are always fp32."""
    base_dtype = dtype if uses_lora else torch.float32
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=base_dtype, **options)
    if not uses_lora:
        return model
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **LORA))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:  # with B at zero, A would have no gradient
            parameter.data = torch.randn(parameter.shape, generator=generator) / 10
    return model


@cache
def plain_gradient(folder, uses_lora, dtype):
    model, tokenizer = load(folder, uses_lora, dtype), AutoTokenizer.from_pretrained(folder)
    pairs = [encode(tokenizer, row["prompt"], row["response"]) for row in rows()]
    ids = torch.tensor([prompt + answer for prompt, answer in pairs])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(pairs[0][0]), -100)
    for part in torch.arange(EXAMPLES).split(8):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(input_ids=ids[part], labels=labels[part], use_cache=False).loss
        (loss * len(part) / EXAMPLES).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def trained_gradient(folder, uses_lora, overrides, ranks, command):
    """After one step, Adam's first moment is a tenth of the gradient."""
    model = {"pretrained_model_name_or_path": str(folder)}
    if uses_lora:
        load(folder, uses_lora, torch.float32).save_pretrained("adapter")
        model["pretrained_lora_id_or_path"] = "adapter"
    keys = {
        "global_train_batch_size": EXAMPLES,
        "max_duration": "1ba",
        "precision": "bf16",
        "algorithms": {"gradient_clipping": None},
    }
    recipe = write_recipe(folder, rows=rows(), max_seq_len=40, **keys)
    overrides = [f"model={model}", "model.lora=null", "optimizer.betas=[0.9,0.99]", ONE_MICROBATCH, *overrides]
    on_ranks(command, "train", recipe, *overrides, "--nproc", ranks, ranks=ranks).ok()
    checkpoint, prefix = open_checkpoint("run"), "optimizer/exp_avg/"
    return {name.removeprefix(prefix): 10 * checkpoint.read(name) for name in checkpoint.shapes if prefix in name}


def errors(found, exact):
    """Relative, over the whole gradient and over each kind of parameter, since a small one would hide in the whole."""
    assert found.keys() == exact.keys()
    kinds = {"": list(exact)}
    for name in exact:
        kinds.setdefault("".join(letter for letter in name if not letter.isdigit()), []).append(name)

    def norm(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()

    return {
        kind: norm(found[name] - exact[name] for name in names) / norm(exact[name] for name in names)
        for kind, names in kinds.items()
    }


def assert_as_accurate_as_the_plain_loop(folder, uses_lora, *overrides, ranks=1, command=command_line):
    exact = plain_gradient(folder, uses_lora, torch.float32)
    plain = errors(plain_gradient(folder, uses_lora, torch.bfloat16), exact)
    ours = errors(trained_gradient(folder, uses_lora, overrides, ranks, command), exact)
    print(f"off the fp32 gradient: llmft {ours['']:.2%}, the plain bf16 loop {plain['']:.2%}")
    assert ours[""] < 2 * plain[""]
    too_far = {kind: (ours[kind], plain[kind]) for kind in ours if ours[kind] > 3 * max(plain[kind], plain[""])}
    assert not too_far
