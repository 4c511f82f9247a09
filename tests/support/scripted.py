"""Makes a tiny random model give chosen answers. Only the choice of each token is replaced; its probability is real."""

from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from llmft.engine.sampling import samples
from tests.data.support import TEMPLATES
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.reference import LORA, write_recipe
from tests.support.running import command_line, on_ranks

_CHATML = ("<|endoftext|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
TOKENS = {
    "qwen2_5": _CHATML,
    "qwen3": _CHATML,
    "qwen3_6": _CHATML,
    "llama3_1": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "gptoss": ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
}


def chat_model(template, **config):
    """Saves a tiny model with one of TRL's templates as `model`. As in Qwen, tags without bars are not special."""
    save_tiny_model("model", vocab_size=288, max_position_embeddings=4096, **config)
    tokenizer = tiny_tokenizer((TEMPLATES / f"{template}.jinja").read_text())
    for token in TOKENS[template]:
        tokenizer.add_tokens([token], special_tokens="|" in token or "turn" in token)
    tokenizer.save_pretrained("model")
    return tokenizer


def rl_recipe(rows, dataset=None, objective=None, **keys):
    """One step on all rows, with `model`."""
    keys = {"max_duration": "1ba", "global_train_batch_size": len(rows), "max_seq_len": 4096, **keys}
    return write_recipe(
        Path("model").absolute(),
        LORA,
        rows,
        objective={"name": "grpo", "samples_per_prompt": 2, "max_new_tokens": 400, **(objective or {})},
        train_loader={"dataset": {"path": "train.jsonl", "shuffle": False, **(dataset or {})}},
        **keys,
    )


def saying(script, *arguments, ranks=1):
    """Runs a command in which the model says `script`, stop token and all.

    `script` is one text, or a list of (cue, text). The cue that occurs latest in the prompt decides, and a list as its
    text is a choice that goes by the sample's seed.
    """
    return on_ranks(_scripted_command, script, arguments, ranks=ranks)


def line_of(script, prompt, seed):
    text = script if isinstance(script, str) else max(script, key=lambda pair: prompt.rfind(pair[0]))[1]
    return text if isinstance(text, str) else text[seed % len(text)]


def _scripted_command(script, arguments):
    tokenizer = AutoTokenizer.from_pretrained("model", local_files_only=True)
    lines = {}
    make_row, choose = samples.Row.__init__, samples._choose

    def make_scripted_row(row, request, seed, *others):
        make_row(row, request, seed, *others)
        if request.decoding.stop_token_ids:  # the trials on a tiny copy have none
            text = line_of(script, tokenizer.decode(request.prompt), seed)
            lines[row.random] = iter(tokenizer.encode(text, add_special_tokens=False))

    def choose_scripted(log_probs, decoding, generators):
        if not decoding.stop_token_ids:
            return choose(log_probs, decoding, generators)
        return torch.tensor([next(lines[generator], tokenizer.eos_token_id) for generator in generators])

    with patch.object(samples.Row, "__init__", make_scripted_row), patch.object(samples, "_choose", choose_scripted):
        command_line(*arguments)


def plain_log_probs(model, line, temperature=1.0):
    """The log-probabilities of the sampled tokens in a line of `samples.jsonl`, under a plain model."""
    prompt, answer = line["prompt_ids"], line["completion_ids"]
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    log_probs = (logits / temperature).log_softmax(-1)[range(len(answer)), answer]
    return log_probs[torch.tensor(line["completion_mask"]).bool()].double()
