"""Writes the data of calculator-smollm2.yaml and agent-smollm2.yaml into the working directory.

The rows are synthetic: model-written sentences, filled with random numbers. The conversations for SFT pick their
operation at random, so they teach only how to call the tool. Which one a story needs is left to reinforcement learning.
"""

import json
import random
from pathlib import Path

from tools import calculate
from transformers.utils import get_json_schema

THINGS = ["bolts", "stamps", "tiles", "seeds", "bricks", "coins", "pages", "beads"]
STORIES = {
    "+": [
        "A shop has {a} {things} and gets {b} more. How many does it have now?",
        "One box has {a} {things}, and another has {b}. How many are there together?",
    ],
    "-": [
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Of {a} {things}, {b} are lost. How many remain?",
    ],
    "*": [
        "A box holds {a} {things}. How many are in {b} boxes?",
        "A machine makes {a} {things} a day. How many does it make in {b} days?",
    ],
    "/": [
        "{a} {things} are shared equally among {b} people. How many does each get?",
        "{a} {things} are packed in bags of {b}. How many bags are there?",
    ],
}


def draw_story(rng: random.Random) -> tuple[str, int, str, int]:
    sign = rng.choice(list(STORIES))
    a, b = rng.randint(101, 999), rng.randint(12, 99)
    a = a * b if sign == "/" else a
    return rng.choice(STORIES[sign]).format(a=a, b=b, things=rng.choice(THINGS)), a, sign, b


def conversation(rng: random.Random) -> dict:
    prompt, a, _, b = draw_story(rng)
    expression = f"{a} {rng.choice(list(STORIES))} {b}"
    result = calculate(expression)
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def story(rng: random.Random) -> dict:
    prompt, a, sign, b = draw_story(rng)
    return {"prompt": prompt, "answer": calculate(f"{a} {sign} {b}")}


if __name__ == "__main__":
    rng = random.Random(0)
    for name, make_row, count in (("calls", conversation, 200), ("stories", story, 1000), ("stories-test", story, 100)):
        with Path(f"calculator-{name}.jsonl").open("x") as file:
            file.writelines(json.dumps(make_row(rng)) + "\n" for _ in range(count))
