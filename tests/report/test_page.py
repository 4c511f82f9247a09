"""`llmft report`: what the page holds, and what a real browser makes of it."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.data.support import assistant, user
from tests.support.browser import CHROMIUM, chromium
from tests.support.reference import LORA, text_rows, write_recipe
from tests.support.running import llmft, write_jsonl
from tests.support.scripted import chat_model, rl_recipe, saying
from tests.support.vision import write_image_recipe

EVAL = {"eval_loader": {"dataset": {"path": "train.jsonl"}}}
MARKUP = "</script><img src=x onerror=hacked=1><a href='x'>&amp;</a>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with chromium(tmp_path_factory.mktemp("chromium")) as page:
        yield page


def embedded(*arguments):
    llmft("report", *arguments).ok()
    return json.loads(re.search(r'id="runs">(.*?)</script>', Path("report.html").read_text())[1])


def test_a_classifiers_page_shows_users_text_as_text_and_fits_a_phone(tiny, page):
    rows = [{"text": f"{row['prompt']} {MARKUP}", "label": [MARKUP, "b"][at % 2]} for at, row in enumerate(text_rows())]
    keys = {"objective": {"name": "classify"}, "save_folder": "<i>run", "max_seq_len": 200}
    llmft("train", write_recipe(tiny(), LORA, rows, **keys, **EVAL)).ok()
    assert "--no-rows" in llmft("report", "recipe.yaml").ok().stdout
    page.open("report.html", width=390, height=6000)
    page.wait_for("document.querySelector('.hm')")
    assert page.text("h1") == "<i>run" and "holds rows of the data" in page.text("header")
    assert "eval macro f1" in page.text("#results") and MARKUP in page.text("#data pre mark")
    assert MARKUP in page.text("#evaluation .case") and page.text("#evaluation").count("train.jsonl, line") == 10
    assert MARKUP[:24] in page.run("document.querySelector('#evaluation .yaxislayer-above').textContent")
    assert page.run("[window.hacked, document.querySelectorAll('main img, main a[href], main i').length]") == [None, 0]
    assert page.run("document.documentElement.scrollWidth") <= 390 and not page.problems


def test_a_sweep_is_compared_and_its_answers_are_searched_and_sorted(tiny, page):
    sweep = {"grid": {"optimizer.lr": [0.001, 0.01]}, "halve_at": []}
    llmft("train", write_recipe(tiny(), sweep=sweep, **EVAL)).ok()
    first = min(path for path in Path("run").iterdir() if path.is_dir())
    llmft("eval", first, "--output", "out.jsonl", "--max-new-tokens", 3).ok()
    worst, *_, best = (json.loads(line) for line in Path("out.jsonl").read_text().splitlines())
    llmft("report", "run").ok()
    page.open("report.html")
    assert re.search(r"optimizer\.lr\s.*0\.001\s.*0\.01\b", page.text("#differences"), re.DOTALL)
    assert "difference" in page.text("#evaluation") and "by llmft eval at step 3" in page.text("#evaluation")
    assert re.search(
        rf"{worst['row']}\n.*in the data\n{worst['expected']}\nbase\n.*trained",
        page.text("#evaluation .case"),
        re.DOTALL,
    )

    page.run("{const o = document.querySelectorAll('#evaluation select')[1]; o.selectedIndex = 1; o.onchange()}")
    assert page.text("#evaluation .case").startswith(f"{best['row']}\n")
    page.run("{const search = document.querySelector('[type=search]'); search.value = 'LINE 12'; search.oninput()}")
    assert re.findall(r"line \d+", page.text("#evaluation")) == ["line 12"]

    curve_count = "document.querySelector('#curves .js-plotly-plot')?.data.length"
    assert page.run(curve_count) == 2
    page.run("document.querySelector('#results input').click()")
    page.wait_for(f"{curve_count} === 1")
    assert not page.problems


def test_rollouts_have_their_turns_and_images_their_thumbnails(vlm, page):
    chat_model("qwen2_5")
    Path("mine.py").write_text('def clock():\n    """Tells the time."""\n    return "Noon"\n')
    objective = {"tools": "mine:clock", "rewards": "llmft.rewards:exact_match"}
    script = [("When", '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><|im_end|>'), ("Noon", "At 12.")]
    saying(
        script, "train", rl_recipe([{"prompt": "When?", "answer": "At 12."}], objective=objective, save_folder="agent")
    ).ok()
    llmft("train", write_image_recipe(vlm("Gemma 3"), max_duration="1ba", **EVAL)).ok()
    llmft("report", "agent", "run").ok()
    page.open("report.html")
    assert re.search(
        r"reward 1\n.*assistant\nclock\(\{\}\)\ntool\nNoon\nassistant\nAt 12\.", page.text("#rollouts .case"), re.DOTALL
    )
    page.run("{const run = document.querySelector('#chooser select'); run.selectedIndex = 1; run.onchange()}")
    page.wait_for("document.querySelector('#evaluation img').naturalWidth")
    assert not page.problems


def test_no_rows_and_no_value_from_the_environment(tiny, monkeypatch):
    monkeypatch.setenv("RULES", "Never mention walruses.")
    rows = [{"messages": [user(f"Zebra {number}?"), assistant("Quagga", odd_key=1)]} for number in range(5)]
    dataset = {"path": "train.jsonl", "system": "${oc.env:RULES}", "eval_fraction": 0.4}
    llmft("train", write_recipe(tiny(), LORA, rows, train_loader={"dataset": dataset}, max_seq_len=200)).ok()
    llmft("eval", "run", "eval_loader.dataset.path=train.jsonl").ok()
    whole = json.dumps(embedded("run"))
    assert all(text in whole for text in ("Zebra", "Quagga", "odd_key", "oc.env:RULES")) and "walruses" not in whole
    without = json.dumps(embedded("run", "--no-rows"))
    assert "token_accuracy" in without and not re.search("Zebra|Quagga|odd_key", without)


def test_a_long_live_run_stays_small_and_keeps_its_spikes():
    Path("run").mkdir()
    others = {f"metric_{number}": 0.123456789 for number in range(12)}
    steps = range(1, 100_001)
    write_jsonl(
        "run/metrics.jsonl", ({"step": step, "loss": 99 if step == 54_321 else 1 / step, **others} for step in steps)
    )
    write_jsonl(
        "run/samples.jsonl", ({"step": step, "prompt": "<" * 99, "completion": "é" * 99, "reward": 1} for step in steps)
    )
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 100001, "lo')
    (run,) = embedded("run")
    assert Path("report.html").stat().st_size < 8e6 and run["step"] == 100_000
    assert dict(zip(run["curves"][0]["x"], run["curves"][0]["y"], strict=True))[54_321] == 99
    assert (run["rollouts"][0]["step"], run["rollouts"][-1]["step"]) == (1, 100_000)


def test_the_runs_of_earlier_releases():
    runs = embedded(Path(__file__).parents[1] / "checkpoint/format_v1_defaults")
    assert [run["settings"]["objective.name"] for run in runs] == ["sft", "sft", "dpo", "kto", "sft"]
    assert all("loss" in [curve["name"] for curve in run["curves"]] for run in runs)


def test_results_of_a_replaced_run_are_not_shown_and_no_file_of_the_users_is_replaced(tiny):
    recipe = write_recipe(tiny(), max_duration="1ba", **EVAL)
    llmft("train", recipe).ok()
    llmft("eval", "run").ok()
    assert [one["origin"] for one in embedded("run")[0]["evaluations"]] == ["llmft eval", "training"]
    llmft("train", recipe, "save_overwrite=true", "eval_loader=null").ok()
    assert embedded("run")[0]["evaluations"] == []

    llmft("report", "run", "--output", "train.jsonl").refused("--output", "was not written by llmft")
    llmft("report", "nowhere").refused("nowhere is not a folder")
    shutil.rmtree("run")
    Path("run").mkdir()
    Path("run/run.json").write_text("mine")
    assert "will lack this run's examples" in llmft("train", recipe).ok().stderr
    assert Path("run/run.json").read_text() == "mine" and embedded("run")[0]["data"] is None
