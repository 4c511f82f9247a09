"""`loss.png`: training and eval loss above the learning rate."""

import io
import struct
import warnings
from typing import Any

from llmft.console import printable

NAME = "loss.png"
_PIXELS, _DPI = (770, 495), 110


def is_ours(image: bytes) -> bool:
    """Every release has drawn it with matplotlib, and at this unusual size."""
    return image[16:24] == struct.pack(">II", *_PIXELS) and b"Matplotlib" in image[:256]


def draw(lines: list[dict[str, Any]], title: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def series(key: str, label: str | None = None) -> tuple[list[int], list[float]]:
        found = [line for line in lines if line.get(key) is not None and line.get("eval_label") == label]
        return [line["step"] for line in found], [line[key] for line in found]

    figure = Figure(figsize=(_PIXELS[0] / _DPI, _PIXELS[1] / _DPI), dpi=_DPI)
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    labels = dict.fromkeys(line.get("eval_label") for line in lines if "eval_loss" in line)
    curves = losses.plot(*series("loss"), linewidth=1)
    for label in labels:
        curves += losses.plot(*series("eval_loss", label), marker="o")
    losses.set_title(printable(title), parse_math=False)
    losses.set_ylabel("loss")
    # Set afterwards, or matplotlib would read a label with two $ as a formula, and hide one that starts with _.
    legend = losses.legend(curves, ["-"] * len(curves))
    for text, label in zip(legend.get_texts(), ["training", *labels], strict=True):
        text.set(text=printable(label or "eval"), parse_math=False)
    rates.plot(*series("lr"), linewidth=1, color="gray")
    rates.set(xlabel="step", ylabel="learning rate")
    rates.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    rates.xaxis.set_major_locator(MaxNLocator(integer=True))
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(image, format="png")
    return image.getvalue()
