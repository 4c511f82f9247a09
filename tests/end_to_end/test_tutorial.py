"""Runs the tutorial's own commands, in order, with a tiny model under the real one's name."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import yaml

from llmft import export_hf, load_recipe
from tests.support.hub import USER
from tests.support.running import llmft, read_metrics, write_yaml

pytest_plugins = ["tests.support.hub"]
ROOT = Path(__file__).parents[2]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "TUTORIAL.md").read_text(), re.DOTALL | re.MULTILINE)


def test_the_tutorial_runs(tiny, hub, capsys):
    shutil.copytree(tiny(), "HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, count in (("train.csv", 40), ("test.csv", 3)):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows(
                [("text", "category"), *((f"Card {n}, please", f"card_{n % 2}") for n in range(count))]
            )

    Path("chats.jsonl").write_text(blocks("json")[0] * 3)

    outputs = {}
    for line in "".join(blocks("bash")).replace("YOUR_NAME", USER).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "llmft"
        if arguments[-1] == "mixed.yaml":
            write_yaml(
                "mixed.yaml", yaml.safe_load(Path("banking77.yaml").read_text()) | yaml.safe_load(blocks("yaml")[-1])
            )
        if arguments[-1] == "sweep-banking77.yaml":
            arguments.append("max_duration=8ba")
        if "--input" in arguments:
            arguments += ["--max-new-tokens", "16"]
        if "--push" in arguments:  # only this process knows the mock Hub
            export_hf(*arguments[1:3], adapter="--adapter" in arguments, push=arguments[-1])
        else:
            outputs[arguments[0]] = llmft(*arguments, ranks=int(arguments[-1]) if "--nproc" in arguments else 1).ok()
    capsys.readouterr()
    exec(*blocks("python"))

    assert capsys.readouterr().out
    assert "exact match" in outputs["eval"].stdout
    assert len(Path("predictions.jsonl").read_text().splitlines()) == 3
    assert "chats" in outputs["data"].stdout and Path("runs/sweep-banking77/summary.json").exists()
    assert [line["step"] for line in read_metrics("runs/sharded")] == [1, 2, 3, 4]
    assert "adapter_model.safetensors" in hub.repos[f"{USER}/banking77"].files


def test_the_quickstarts_recipe_trains_on_its_data(tiny):
    recipe = ROOT / "recipes" / "quickstart.yaml"
    (data,) = load_recipe(recipe).train_loader.dataset.path
    overrides = [f"model.pretrained_model_name_or_path={tiny()}", f"train_loader.dataset.path={ROOT / data}"]
    assert "96 examples" in llmft("train", recipe, *overrides, "max_duration=4ba").ok().stdout
