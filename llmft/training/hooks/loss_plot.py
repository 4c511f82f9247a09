"""Draws `loss.png`: the training and eval losses, above the learning rate."""

import io
import warnings
from typing import Any

from llmft.io.console import printable

NAME = "loss.png"
_COLOURS = 10  # the number of distinct colours in matplotlib's default cycle

Lines = list[dict[str, Any]]
"""The lines of a `metrics.jsonl`."""


def draw(lines: Lines, title: str) -> bytes:
    figure = _figure()
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    labels = _eval_labels(lines)
    curves = losses.plot(*_series(lines, "loss"), linewidth=1)
    for label in labels:
        curves += losses.plot(*_series(lines, "eval_loss", label), marker="o")
    losses.set_title(printable(title), parse_math=False)
    losses.set_ylabel("loss")
    _add_legend(losses, curves, ["training", *(label or "eval" for label in labels)])
    rates.plot(*_series(lines, "lr"), linewidth=1, color="gray")
    rates.set(xlabel="step", ylabel="learning rate")
    rates.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    return _as_png(figure)


def draw_together(lines_by_adapter: dict[str, Lines], title: str) -> bytes:
    """Draws all adapters' training losses above their eval losses. Ten get a colour and a name; the rest are grey."""
    figure = _figure()
    has_evals = any(map(_eval_labels, lines_by_adapter.values()))
    panels = figure.subplots(2 if has_evals else 1, sharex=True, squeeze=False)[:, 0]
    curves = []
    for place, lines in enumerate(lines_by_adapter.values()):
        style = {"color": f"C{place}" if place < _COLOURS else "lightgray", "zorder": 100 - place, "linewidth": 1}
        curves += panels[0].plot(*_series(lines, "loss"), **style)
        for label in _eval_labels(lines)[:1]:
            panels[1].plot(*_series(lines, "eval_loss", label), marker="o", markersize=3, **style)
    panels[0].set_title(printable(title), parse_math=False)
    for panel, name in zip(panels, ("training loss", "eval loss"), strict=False):
        panel.set_ylabel(name)
        lowest, highest = panel.dataLim.intervaly
        if highest > 10 * lowest > 0:  # on a linear scale, an adapter that has diverged would flatten the other curves
            panel.set_yscale("log")
    panels[-1].set_xlabel("step")
    names = [name if len(name) <= 32 else f"...{name[-29:]}" for name in lines_by_adapter]
    figure.set_layout_engine("constrained")
    _add_legend(figure, curves[:_COLOURS], names[:_COLOURS], loc="outside right upper", fontsize="x-small")
    return _as_png(figure)


def _series(lines: Lines, key: str, label: str | None = None) -> tuple[list[int], list[float]]:
    found = [line for line in lines if line.get(key) is not None and line.get("eval_label") == label]
    return [line["step"] for line in found], [line[key] for line in found]


def _eval_labels(lines: Lines) -> list[str | None]:
    return list(dict.fromkeys(line.get("eval_label") for line in lines if "eval_loss" in line))


def _figure() -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(7, 4.5), dpi=110)


def _add_legend(owner: Any, curves: list[Any], names: list[str], **options: Any) -> None:
    # The names are set afterwards, or matplotlib would read one with two $ as a formula, and hide one starting with _.
    legend = owner.legend(curves, ["-"] * len(curves), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=printable(name), parse_math=False)


def _as_png(figure: Any) -> bytes:
    from matplotlib.ticker import MaxNLocator

    figure.axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(image, format="png")
    return image.getvalue()
