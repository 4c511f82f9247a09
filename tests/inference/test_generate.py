"""`llmft generate --input FILE --output FILE`."""

import json
import shutil
from pathlib import Path

import pytest

from llmft.inference import generate
from llmft.inference.loaded_model import LoadedModel
from tests.support.colours import ANSWERS
from tests.support.reference import write_recipe
from tests.support.running import command_line, llmft, on_ranks, write_jsonl
from tests.support.scripted import saying

pytestmark = pytest.mark.usefixtures("in_a_copy")

QUESTIONS = [{"id": index, "q": question} for index, question in enumerate([*ANSWERS] * 3)]
SAMPLED = ["generate", "run", "--input", "in.jsonl", "--temperature", 3, "--top-p", 0.9, "--max-new-tokens", 6]


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("source", ["run", "merged"])
def test_each_row_keeps_its_columns_and_gets_its_answer(source):
    rows = [*QUESTIONS[:2], {"id": "none", "q": ""}, *QUESTIONS[2:]]
    result = llmft("generate", source, "--input", write_jsonl("in.jsonl", rows), "--output", "out.jsonl").ok()
    assert lines() == [row | {"prediction": ANSWERS.get(row["q"])} for row in rows]
    assert "the prompt is empty" in result.stderr


def test_a_table_with_another_column_is_read_once_that_is_named():
    Path("in.csv").write_text("\ufeffnumber;wording\r\n1;coal?\r\n2;sky?\r\n")
    command = ["generate", "run", "--input", "in.csv", "--output", "out.jsonl"]
    llmft(*command).refused("dataset.columns.prompt=")
    llmft(*command, "dataset.columns.prompt=wording").ok()
    assert [line["prediction"] for line in lines()] == ["black", "blue"]


def interrupted_after_five_rows(*arguments):
    answer, calls = LoadedModel.answer, []

    def answer_once(*args):
        calls.append(args)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return answer(*args)

    generate._ROWS_AT_ONCE, LoadedModel.answer = {"cpu": 5}, answer_once
    command_line(*arguments)


def test_an_interrupted_file_is_continued_and_samples_do_not_depend_on_the_batches():
    write_jsonl("in.jsonl", QUESTIONS)
    llmft(*SAMPLED, "--output", "whole.jsonl").ok()
    assert len({line["prediction"] for line in lines("whole.jsonl")}) > len(ANSWERS)

    stopped = on_ranks(interrupted_after_five_rows, *SAMPLED, "--output", "out.jsonl")
    assert (stopped.status, len(lines())) == (130, 5) and "same command again" in stopped.stderr
    with open("out.jsonl", "a") as file:
        file.write('{"id": 5, "q')  # as a kill would leave it
    llmft(*SAMPLED, "--seed", 1, "--output", "out.jsonl").refused("was begun with seed 0")
    assert "after the 5 predictions" in llmft(*SAMPLED, "--output", "out.jsonl").ok().stderr
    assert lines() == lines("whole.jsonl")


def test_a_graded_file_is_kept_and_another_models_answers_are_never_mixed_in():
    command = ["--input", write_jsonl("in.jsonl", QUESTIONS[:4]), "--output", "out.jsonl"]
    llmft("generate", "run", *command).ok()
    graded = "".join(json.dumps({"grade": 1} | line, separators=",:") + "\r\n\r\n" for line in lines()).encode()
    Path("out.jsonl").write_bytes(graded)
    assert "has all 4 predictions already" in llmft("generate", "run", *command).ok().stderr
    llmft("generate", "merged", *command).refused("was begun with model step 120")
    write_jsonl("in.jsonl", QUESTIONS[:6])
    llmft("generate", "run", *command, "dataset.system=Other.").refused("was begun with prompts of the form")
    llmft("generate", "run", *command).ok()
    assert Path("out.jsonl").read_bytes().startswith(graded) and Path("out.jsonl").read_text().count("prediction") == 6
    write_jsonl("in.jsonl", QUESTIONS[1:])
    llmft("generate", "run", *command).refused("line 1 of out.jsonl is not a prediction for in.jsonl, line 1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "train.jsonl"], "go together"),
        (["--input", "train.jsonl", "--output", "train.jsonl"], "would be read as a part of the input"),
        (["--input", "train.jsonl", "--output", "out.jsonl", "sky?"], "cannot go with --input"),
        (["--input", "trian.jsonl", "--output", "out.jsonl"], "trian.jsonl"),
        (["sky?", "--temperature", "nan"], "--temperature"),
        (["sky?", "--top-p", 0], "--top-p"),
    ],
)
def test_a_mistake_is_refused_and_no_file_changes(arguments, message):
    before = Path("train.jsonl").read_bytes()
    llmft("generate", "run", *arguments).refused(message)
    assert Path("train.jsonl").read_bytes() == before and not Path("out.jsonl").exists()


def test_a_copy_of_an_export_is_the_same_model():
    command = ["--input", write_jsonl("in.jsonl", QUESTIONS[:2]), "--output", "out.jsonl"]
    llmft("generate", "merged", *command).ok()
    shutil.copytree("merged", "copy", copy_function=shutil.copy)
    assert "has all 2 predictions already" in llmft("generate", "copy", *command).ok().stderr
    llmft("generate", "adapter", *command).refused("was begun with model an export")


def test_a_broken_line_does_not_get_the_columns_of_the_line_before():
    Path("same.py").write_text("def row(columns):\n    return columns\n")
    Path("in.jsonl").write_text('{"q": "sky?"}\n{"q": oops}\n{"q": "coal?"}\n')
    reading = ["dataset.preprocessing_fn=same:row", "dataset.skip_bad_rows=true"]
    llmft("generate", "run", "--input", "in.jsonl", "--output", "out.jsonl", *reading).ok()
    assert lines() == [{"q": "sky?", "prediction": "blue"}, {"prediction": None}, {"q": "coal?", "prediction": "black"}]


def test_system_replaces_the_message_of_training(tiny):
    shutil.copytree(tiny(), "model")
    llmft(
        "train",
        write_recipe(tiny(), save_folder="own", train_loader={"dataset": {"path": "train.jsonl", "system": "Old."}}),
    ).ok()
    script = [("Old.", "old<|im_end|>"), ("New.", "new<|im_end|>")]
    assert saying(script, "generate", "own", "Hi").ok().stdout.strip() == "old"
    assert saying(script, "generate", "own", "Hi", "--system", "New.").ok().stdout.strip() == "new"
    Path("tools.json").write_text(json.dumps([{"name": "add", "parameters": {}}]))
    llmft("generate", "own", "Hi", "--tools", "tools.json").refused("no place for tools")


def test_tools_reach_the_prompt_and_calls_get_a_column(tiny):
    shutil.copytree(tiny(), "model")
    keys = {"train_loader": {"dataset": {"path": "train.jsonl"}}, "tokenizer": {"chat_template": "chatml-tools"}}
    llmft("train", write_recipe(tiny(), save_folder="own", **keys)).ok()
    Path("tools.json").write_text(json.dumps([{"name": "multiply", "parameters": {}}]))
    call = {"name": "multiply", "arguments": {"a": 2}}
    script = [
        ("Never said", "no tools<|im_end|>"),
        ("multiply", f"<tool_call>{json.dumps(call)}</tool_call><|im_end|>"),
    ]
    write_jsonl("in.jsonl", [{"prompt": "Twice?"}])
    saying(script, "generate", "own", "--input", "in.jsonl", "--output", "out.jsonl", "--tools", "tools.json").ok()
    assert [one["function"] for one in json.loads(Path("out.jsonl").read_text())["tool_calls"]] == [call]
