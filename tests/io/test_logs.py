import json
import random
from pathlib import Path

import pytest

from llmft.errors import StorageError
from llmft.io.logs import Log, json_line
from llmft.io.records import ForeignFile, Record
from tests.support.reference import write_recipe
from tests.support.running import llmft

LINES = [{"step": step, "text": "né\u2028\x85\r\n"} for step in range(1, 7)]
AS_SAVED = {
    "as it is": lambda data: data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "a byte order mark": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last line break": lambda data: data.rstrip(),
}


def log(model="a"):
    return Log(*Record.beside("log.jsonl"), {"model": model}, ["step", "text"])


def written(lines):
    new = log()
    new.open(None)
    new.append(lines)
    return Path("log.jsonl").read_bytes()


def on_disk():
    return [json.loads(line) for line in Path("log.jsonl").read_text("utf-8-sig").splitlines() if line.strip()]


@pytest.mark.parametrize("saved", AS_SAVED)
def test_wherever_a_crash_has_cut_it_only_the_torn_line_goes(saved):
    rng, data = random.Random(0), AS_SAVED[saved](written(LINES))
    record = Path(".log.jsonl.llmft-files.json")
    as_recorded = record.read_bytes()
    for length in [len(data), *(rng.randrange(60, len(data)) for _ in range(40))]:
        record.write_bytes(as_recorded)
        Path("log.jsonl").write_bytes(
            data[:length] + b"\0" * rng.choice([0, 0, 0, 64]) * (data[length - 1] != ord("}"))
        )
        whole, kept_until = data[:length].count(b"}"), rng.randint(1, 6)
        resumed = log()
        resumed.open(lambda line, kept_until=kept_until: line["step"] <= kept_until)
        resumed.append([{"step": 9}])
        assert on_disk() == [*LINES[: min(whole, kept_until)], {"step": 9}], data[:length]


def test_a_note_stays_wherever_it_is():
    lines = written(LINES).splitlines(keepends=True)
    Path("log.jsonl").write_bytes(b"".join([lines[0], b"# early\n", *lines[1:], b"# late"]))
    log().open(lambda line: line["step"] <= 2)
    assert Path("log.jsonl").read_bytes() == b"".join([lines[0], b"# early\n", lines[1], b"# late\n"])


@pytest.mark.parametrize(
    "change", [lambda data: data.decode().encode("utf-16"), lambda data: data.replace(b"\n", b"\r")]
)
def test_a_file_that_is_no_longer_lines_of_utf8_is_refused_whole(change):
    Path("log.jsonl").write_bytes(data := change(written(LINES)))
    with pytest.raises(ForeignFile, match="no longer JSON Lines"):
        log().open(lambda line: True)
    assert Path("log.jsonl").read_bytes() == data


def test_it_knows_its_settings_and_has_one_writer():
    written(LINES)
    with pytest.raises(ForeignFile, match="begun with model a, and now that is b"):
        log("b").open(lambda line: True)
    (first := log()).claim()
    with pytest.raises(StorageError, match="another command is writing"):
        log().claim()
    first.close()
    log().claim()
    assert on_disk() == LINES


def test_a_line_is_strict_json():
    assert (
        json_line({"a": [float("nan"), {"b": float("inf")}], "c": "\ud800"})
        == b'{"a": [null, {"b": null}], "c": "\\ud800"}\n'
    )


def test_a_run_resumes_logs_that_an_editor_has_saved(tiny):
    objective = {"name": "grpo", "rewards": "tests.support.faulty_code:reward", "samples_per_prompt": 2}
    recipe = write_recipe(tiny(), objective=objective | {"max_new_tokens": 2}, save_interval="1ba", autoresume=True)
    llmft("train", recipe).ok()
    paths = [Path("run/metrics.jsonl"), Path("run/samples.jsonl")]

    def steps():
        return [[json.loads(line)["step"] for line in path.read_bytes().splitlines() if line.strip()] for path in paths]

    before = steps()
    for path in paths:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    Path("run/ep1-ba3/manifest.json").unlink()
    llmft("train", recipe).ok()
    assert steps() == before


@pytest.mark.parametrize("other", [[{"step": 1, "mine": 0.5}], [{"epoch": 1}], [*LINES[:3], {"step": 4, "text": "b"}]])
def test_another_file_in_its_place_is_not_continued(other):
    written(LINES)
    Path("log.jsonl").write_bytes(data := b"".join(map(json_line, other)))
    with pytest.raises(ForeignFile, match="other lines than llmft wrote"):
        log().open(lambda line: False)
    assert Path("log.jsonl").read_bytes() == data


def test_a_whole_last_line_in_another_encoding_is_not_taken_for_a_torn_one():
    data = written(LINES[:2]) + '{"step": 3, "grade": "très bien"}'.encode("cp1252")
    Path("log.jsonl").write_bytes(data)
    log().open(lambda line: True)
    assert Path("log.jsonl").read_bytes() == data + b"\n"
