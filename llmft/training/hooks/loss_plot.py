"""`loss.png`: training and eval loss above the learning rate."""

import io
from typing import Any


def draw(lines: list[dict[str, Any]], title: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def series(key: str, label: str | None = None) -> tuple[list[int], list[float]]:
        found = [line for line in lines if line.get(key) is not None and line.get("eval_label") == label]
        return [line["step"] for line in found], [line[key] for line in found]

    figure = Figure(figsize=(7, 4.5), dpi=110)
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    losses.plot(*series("loss"), linewidth=1, label="training")
    for label in dict.fromkeys(line.get("eval_label") for line in lines if "eval_loss" in line):
        losses.plot(*series("eval_loss", label), marker="o", label=label or "eval")
    losses.set_title(title, parse_math=False)
    losses.set_ylabel("loss")
    losses.legend()
    rates.plot(*series("lr"), linewidth=1, color="gray")
    rates.set(xlabel="step", ylabel="learning rate")
    rates.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    rates.xaxis.set_major_locator(MaxNLocator(integer=True))
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
