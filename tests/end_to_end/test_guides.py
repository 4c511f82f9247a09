"""Runs each guide's first recipe, sample rows and `bash` commands, with a tiny model under the real one's name.

Commands that need another program, a network or a cluster are in `sh` blocks, which are not run.
"""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer, pipeline

from tests.support.running import llmft, read_metrics, read_samples, write_yaml
from tests.support.vision import noise

GUIDES = Path(__file__).parents[2] / "docs" / "guides"


def blocks(guide, language):
    page = (GUIDES / f"{guide}.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def file_name(block):
    """A block that the reader should save starts with a comment that names its file."""
    return block.partition("\n")[0].removeprefix("# ")


def set_up(guide, model, data_language="json", **changes):
    """Writes the guide's recipe with these changes, its sample rows and the model. Returns the data file."""
    block = blocks(guide, "yaml")[0]
    recipe = yaml.safe_load(block)
    for key, value in changes.items():
        recipe[key] = recipe[key] | value if isinstance(value, dict) else value
    write_yaml(file_name(block), recipe)
    shutil.copytree(model, recipe["model"]["pretrained_model_name_or_path"])
    data = Path(recipe["train_loader"]["dataset"]["path"])
    data.parent.mkdir(exist_ok=True)
    data.write_text(blocks(guide, data_language)[0])
    return data


def run_commands(guide):
    """Returns what each command printed, by the command's name."""
    printed = {}
    for line in "".join(blocks(guide, "bash")).splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        assert program == "llmft"
        if command == "generate":
            arguments += ["--max-new-tokens", "4"]
        ranks = int(arguments[arguments.index("--nproc") + 1]) if "--nproc" in arguments else 1
        printed[command] = llmft(command, *arguments, ranks=ranks).ok().stdout
    return printed


def marked_targets(printed):
    return "".join(re.findall(r"\[\[(.*?)\]\]", printed, re.DOTALL))


def test_chat(tiny):
    set_up("chat", tiny())
    printed = run_commands("chat")

    targets = marked_targets(printed["data"])
    assert "<|im_end|>" in targets and "?" not in targets  # only the questions have a question mark
    assert "token accuracy" in printed["eval"]
    base, merged = load_file(tiny() / "model.safetensors"), load_file("chat-model/model.safetensors")
    assert merged.keys() == base.keys()
    assert not all(merged[name].equal(base[name]) for name in base)


def test_tools(tiny):
    data = set_up("tools", tiny(), eval_max_new_tokens=4)
    row = data.read_text()
    data.write_text(row + row.replace("41", "42"))  # the page has one row, and another must be held out
    Path("tools.json").write_text(json.dumps(json.loads(row)["tools"]))
    printed = run_commands("tools")

    targets = marked_targets(printed["data"])
    assert '<tool_call>{"name": "track"' in targets
    assert targets.count("Leeds") == targets.count("It is in Leeds.") > 0  # the tool's result is not a target
    evaluation = read_metrics("runs/tools", "eval_loss")[-1]
    assert {"eval_tool_decision", "eval_tool_name", "eval_tool_arguments"} <= evaluation.keys()
    assert "<tool_call>" in AutoTokenizer.from_pretrained("tools-model").chat_template


def test_classification(tiny):
    set_up("classification", tiny(), "csv")
    Path("new.csv").write_text("text\nMy refund is late.\n")
    printed = run_commands("classification")

    assert "macro" in printed["eval"]
    probabilities = json.loads(Path("labelled.jsonl").read_text())["probabilities"]
    exported = pipeline("text-classification", "tickets-model")("My refund is late.", top_k=None)
    assert probabilities.keys() == {"billing", "technical"}
    assert {entry["label"]: entry["score"] for entry in exported} == pytest.approx(probabilities, abs=1e-4)


def test_images(vlm):
    data = set_up("images", vlm("SmolVLM"), eval_max_new_tokens=4)
    for seed, line in enumerate(data.read_text().splitlines()):
        image = data.parent / json.loads(line)["image"]
        image.parent.mkdir(exist_ok=True)
        noise(seed).save(image)
    printed = run_commands("images")

    assert "(1 with images)" in printed["data"]
    assert "eval_json_fields" in read_metrics("runs/receipts", "eval_loss")[-1]
    assert Path("receipts-model/preprocessor_config.json").exists()


def test_preferences(tiny):
    set_up("preferences", tiny())
    run_commands("preferences")

    first_step = read_metrics("runs/dpo")[0]
    assert first_step["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert first_step["reward_accuracy"] == 0.5
    assert Path("dpo-model/model.safetensors").exists()


def test_reinforcement_learning(tiny):
    set_up("reinforcement-learning", tiny(), max_duration="1ba", objective={"max_new_tokens": 8})
    for block in blocks("reinforcement-learning", "python"):
        Path(file_name(block)).write_text(block)
    printed = run_commands("reinforcement-learning")

    (step,) = read_metrics("runs/grpo")
    assert step["reward"] == pytest.approx(step["rewards/final_number"] + 0.2 * step["rewards/brevity"])
    assert step["rewards/brevity"] < 0 < step["grad_norm"]
    assert "reward" in printed["eval"]

    agent = ["run_name=agent", "objective.tools=[my_tools:add]", "tokenizer.chat_template=chatml-tools"]
    llmft("train", "grpo.yaml", *agent).ok()
    assert "Adds two numbers." in read_samples("runs/agent")[0][0]["prompt"]


def test_large_models(tiny):
    set_up("large-models", tiny(hidden_size=64, intermediate_size=128))  # NF4's blocks have 64 weights
    printed = run_commands("large-models")

    assert re.search(r"^Fits +yes", printed["plan"], re.MULTILINE)
    assert "PASS" in printed["verify"]
    assert "FSDP FULL_SHARD over 2 ranks" in printed["train"]
    assert Path("large-adapter/adapter_model.safetensors").exists()


def test_shipping(tiny, capsys):
    set_up("shipping", tiny())
    run_commands("shipping")
    capsys.readouterr()
    exec(*blocks("shipping", "python"))

    assert capsys.readouterr().out.strip()
    question = [{"role": "user", "content": "Hello"}]
    for export in ("shop-model", "shop-adapter"):
        prompt = AutoTokenizer.from_pretrained(export).apply_chat_template(question, tokenize=False)
        assert "You answer for a bicycle shop." in prompt


def test_python(tiny):
    shutil.copytree(tiny(), "HuggingFaceTB/SmolLM2-135M-Instruct")
    names = {}
    exec(*blocks("python", "python"), names)

    assert names["figures"]["examples"] == 4 and "is_right" in names["figures"]["trained"]
    assert len(names["answers"]) == 1 and Path("counting-model/model.safetensors").exists()
