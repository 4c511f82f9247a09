"""Draws `loss.png`: the losses above the learning rate or, with rewards, the rewards above the samples' lengths."""

import io
import warnings
from typing import Any

from llmft.io.console import printable

NAME = "loss.png"
_COLOURS = 10  # the number of distinct colours in matplotlib's default cycle

Lines = list[dict[str, Any]]
"""The lines of a `metrics.jsonl`."""


def draw(lines: Lines, title: str) -> bytes:
    if any("reward" in line for line in lines):
        return _draw_rewards(lines, title)
    figure = _figure()
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    _draw_main_curves(losses, lines, title, "loss", "loss")
    rates.plot(*_series(lines, "lr"), linewidth=1, color="gray")
    rates.set(xlabel="step", ylabel="learning rate")
    rates.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    return _as_png(figure)


def _draw_rewards(lines: Lines, title: str) -> bytes:
    """A loss made of advantages hovers around zero however well the run goes, so it is left out."""
    figure = _figure()
    figure.set(figheight=6, layout_engine="constrained")
    rewards, lengths, shares = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
    is_skipping = any("reward_before_skipping" in line for line in lines)
    _draw_main_curves(rewards, lines, title, "reward", "reward_before_skipping" if is_skipping else "reward")
    lengths.plot(*_series(lines, "sample_tokens"), linewidth=1, color="gray")
    lengths.set_ylabel("tokens a sample")
    curves = [shares.plot(*_series(lines, key), linewidth=1)[0] for key in ("no_signal_share", "cut_off_share")]
    shares.set(xlabel="step", ylabel="share", ylim=(-0.05, 1.05))
    _add_legend(shares, curves, ["groups without signal", "samples cut off"], fontsize="x-small")
    return _as_png(figure)


def draw_together(lines_by_adapter: dict[str, Lines], title: str) -> bytes:
    """Draws all adapters' training losses above their eval losses. Ten get a colour and a name; the rest are grey."""
    figure = _figure()
    has_evals = any(map(_eval_labels, lines_by_adapter.values()))
    panels = figure.subplots(2 if has_evals else 1, sharex=True, squeeze=False)[:, 0]
    have_rewards = all(any("reward" in line for line in lines) for lines in lines_by_adapter.values())
    shown = "reward" if have_rewards else "loss"
    curves = []
    for place, lines in enumerate(lines_by_adapter.values()):
        style = {"color": f"C{place}" if place < _COLOURS else "lightgray", "zorder": 100 - place, "linewidth": 1}
        curves += panels[0].plot(*_series(lines, shown), **style)
        for label in _eval_labels(lines)[:1]:
            panels[1].plot(*_series(lines, f"eval_{shown}", label), marker="o", markersize=3, **style)
    panels[0].set_title(printable(title), parse_math=False)
    for panel, name in zip(panels, (f"training {shown}", f"eval {shown}"), strict=False):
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


def _draw_main_curves(axes: Any, lines: Lines, title: str, name: str, training_key: str) -> None:
    """Draws the top panel: training's curve, and each eval set's `eval_<name>`."""
    labels = _eval_labels(lines)
    curves = axes.plot(*_series(lines, training_key), linewidth=1)
    for label in labels:
        curves += axes.plot(*_series(lines, f"eval_{name}", label), marker="o")
    axes.set_title(printable(title), parse_math=False)
    axes.set_ylabel(name)
    _add_legend(axes, curves, ["training", *(label or "eval" for label in labels)])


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
