"""Short ways to prepare some rows, and to read the result back as text."""

from itertools import groupby
from pathlib import Path

import trl

from llmft.config.loader import recipe_from_keys
from llmft.data.preparation import prepare_data
from tests.support.models import tiny_tokenizer
from tests.support.running import write_jsonl

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
DPO = {"objective": {"name": "dpo"}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Looks it up.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]


def recipe_for(dataset, **keys):
    model = {"pretrained_model_name_or_path": "."}  # a folder without a processor for images
    recipe = recipe_from_keys({"model": model, "train_loader": {"dataset": dataset}, **keys})
    recipe.vouch_for_its_code()
    return recipe


def prepare(source, tokenizer=None, keys=None, **dataset):
    """`source` is a path, a list of rows, or None for `hf_name`."""
    if isinstance(source, list) and not isinstance(source[0], str):
        source = write_jsonl("rows.jsonl", source)
    path = {} if source is None else {"path": source if isinstance(source, list) else str(source)}
    dataset.setdefault("chat", False)  # the tiny tokenizer has a template, which would hide what was read
    return prepare_data(recipe_for({**path, **dataset}, **(keys or {})), tokenizer or tiny_tokenizer())


def shown(examples, tokenizer=None):
    """Each sequence as text, with its targets between ⟦ and ⟧."""
    tokenizer = tokenizer or tiny_tokenizer()
    texts = []
    for index in range(len(examples)):
        for tokens in examples[index]:
            runs = groupby(zip(tokens.ids.tolist(), tokens.is_target, strict=True), key=lambda pair: pair[1])
            pieces = [(tokenizer.decode([id_ for id_, _ in run]), is_target) for is_target, run in runs]
            texts.append("".join(f"⟦{piece}⟧" if is_target else piece for piece, is_target in pieces))
    return texts


def targets(text):
    return [part.partition("⟧")[0] for part in text.split("⟦")[1:]]


def told(data, *fragments):
    return any(all(fragment in notice for fragment in fragments) for notice in data.notices)


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def calling(arguments, name="weather", id_="call00001"):
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def result(content):
    return {"role": "tool", "content": content, "name": "weather", "tool_call_id": "call00001"}


def chatml(role, content):
    body = f"{content}<|im_end|>"
    return f"<|im_start|>{role}\n{f'⟦{body}⟧' if role == 'assistant' else body}\n"


def with_template(name, *tokens):
    tokenizer = tiny_tokenizer((TEMPLATES / f"{name}.jinja").read_text())
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def learned(rows, tokenizer=None, keys=None, **dataset):
    """The text of each sequence, as `shown` gives it."""
    return shown(prepare(rows, tokenizer, {"max_seq_len": 5000, **(keys or {})}, **dataset).train, tokenizer)
