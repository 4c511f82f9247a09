"""Gathers what the page shows of each run, within a budget of bytes, and writes the page.

The page is `page.html` with its style, its script, plotly.js and the data inside it. Users' text is only in the data,
which is JSON, and the script puts it into the page as text. A content security policy lets no other script run, and
lets the page load nothing.
"""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import groupby, islice
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from llmft.data.showing import shortened
from llmft.errors import StorageError
from llmft.io import console, storage
from llmft.io.logs import without_nan
from llmft.io.records import ForeignFile, Record
from llmft.report import curves
from llmft.report.runs import Run, find_runs
from llmft.version import VERSION

# With plotly.js, which has 5 MB, these keep a page under 20 MB.
_MOST_POINTS = 200_000
_MOST_POINTS_IN_A_CURVE = 4000
_MOST_BYTES_OF_ROWS = 8_000_000
_STEPS_WITH_ROLLOUTS = 40
_ROLLOUTS_OF_A_STEP = 16
_MOST_CHARACTERS = 1500
_HIDDEN_SETTINGS = ("run_name", "save_folder")  # they differ between any two runs, and change no result


def write_report(sources: Sequence[str], output: str, with_rows: bool) -> None:
    record, name = Record.beside(output)
    try:
        if not (storage.is_remote(output) or storage.is_folder(record.folder or ".")):
            raise StorageError(f"--output: the folder of {output} does not exist. Make it first.")
        record.require_replaceable(name)
        runs = find_runs(sources)
        page = _page([_describe(run, len(runs), with_rows) for run in runs], with_rows)
        record.write(name, page)
    except ForeignFile as error:
        raise StorageError(f"--output: {error} Remove it, or choose another name.") from None
    rows = " It holds rows of the data; --no-rows leaves them out." if with_rows else ""
    count = console.counted(len(runs), "run")
    console.say(f"Wrote {output} ({count}, {console.format_bytes(len(page))}).{rows}")


def _describe(run: Run, run_count: int, with_rows: bool) -> dict[str, Any]:
    logged = curves.read_curves(run.metrics())
    last_step = max((series.steps[-1] for series in logged.values()), default=0)
    points = min(max(_MOST_POINTS // (run_count * max(len(logged), 1)), 4), _MOST_POINTS_IN_A_CURVE)
    totals = {name: sum(series.values) for name in ("step_seconds", "tokens") if (series := logged.get((name, "")))}
    data = run.summary.get("data")
    evaluations = run.evaluations(last_step)
    sets = [eval_set for evaluation in evaluations for eval_set in evaluation["sets"].values()]
    # The run's bytes are shared equally among its eval sets, its training data and its rollouts.
    budget = _MOST_BYTES_OF_ROWS // run_count // (len(sets) + 2) if with_rows else 0
    for eval_set in sets:
        eval_set["cases"] = _first_within(budget, eval_set["cases"])
    if data:  # a notice may quote a row
        data = data | {key: _first_within(budget // 2, data[key]) for key in ("examples", "notices")}
    settings = run.summary["settings"].items()
    return {
        "name": run.name,
        "step": last_step,
        "total_steps": run.summary.get("total_steps"),
        "totals": totals,
        "settings": {key: shortened(_as_text(value), 300) for key, value in settings if key not in _HIDDEN_SETTINGS},
        "curves": curves.as_json(logged, points),
        "data": data,
        "evaluations": evaluations,
        "rollouts": _rollouts(run, last_step, budget) if with_rows else [],
    }


def _as_text(value: Any) -> str:
    return console.without_credentials(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _rollouts(run: Run, last_step: int, budget: int) -> list[dict[str, Any]]:
    """Returns the first rollouts of steps that are spread evenly over the run, with the first and the last."""
    # A rollout that gives several updates is logged at the first of them.
    updates = run.summary["settings"].get("objective.num_iterations") or 1
    last = (last_step - 1) // updates
    stride = max(math.ceil(last / _STEPS_WITH_ROLLOUTS), 1)

    def is_wanted(step: int) -> bool:
        return (step - 1) // updates % stride == 0 or (step - 1) // updates == last

    by_step = groupby(run.samples(is_wanted), key=lambda line: line["step"])
    steps = [list(map(_rollout, islice(lines, _ROLLOUTS_OF_A_STEP))) for _, lines in by_step]
    return [rollout for rollouts in steps for rollout in _first_within(budget // len(steps), rollouts)]


def _rollout(line: dict[str, Any]) -> dict[str, Any]:
    messages = line.get("messages") or [{"role": "assistant", "content": line.get("completion", "")}]
    kept = {key: line.get(key) for key in ("step", "row", "reward", "rewards", "advantage", "is_cut_off", "fork")}
    turns = [(message["role"], shortened("\n".join(_texts_of(message)), _MOST_CHARACTERS)) for message in messages]
    return kept | {"prompt": shortened(line.get("prompt", ""), _MOST_CHARACTERS), "turns": turns}


def _texts_of(message: dict[str, Any]) -> Iterator[str]:
    if reasoning := message.get("reasoning_content"):
        yield f"(reasoning) {reasoning}"
    if message["content"]:
        yield message["content"]
    for call in message.get("tool_calls", ()):
        yield f"{call['function']['name']}({json.dumps(call['function']['arguments'], ensure_ascii=False)})"


def _first_within(budget: int, items: Iterable[Any]) -> list[Any]:
    """Returns as many of the first items as fit in `budget` bytes of the page."""
    kept = []
    for item in items:
        if (budget := budget - len(_embedded(item))) < 0:
            break
        kept.append(item)
    return kept


def _embedded(value: Any) -> str:
    """Returns JSON that cannot end the script element that holds it."""
    return json.dumps(without_nan(value), separators=(",", ":")).replace("<", "\\u003c")


def _page(runs: list[dict[str, Any]], with_rows: bool) -> bytes:
    template, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    scripts = [get_plotlyjs(), script]
    digests = [base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in scripts]
    title = runs[0]["name"] if len(runs) == 1 else f"{len(runs)} runs"
    values = {"style": style, "scripts": scripts, "digests": digests, "runs": _embedded(runs), "version": VERSION}
    page = jinja2.Environment(autoescape=True).from_string(template).render(title=title, with_rows=with_rows, **values)
    return page.encode(errors="backslashreplace")
