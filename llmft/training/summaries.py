"""Summarises a run's data and its evaluations as JSON, so that `llmft report` needs neither the data nor a tokenizer.

`llmft eval --output` describes each example in the same way, but whole.
"""

import base64
import io
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llmft.data import showing
from llmft.data.chat.templates import shared_length
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images import files
from llmft.data.images.marks import as_text
from llmft.data.preparation import Data
from llmft.data.readers.rows import BadRow
from llmft.data.shares import describe_labels
from llmft.data.store.example_set import ExampleSet
from llmft.io import console
from llmft.objectives.base import RowKind
from llmft.rewards import right_answers
from llmft.rollouts.questions import Turn
from llmft.rollouts.rewarder import columns_of
from llmft.training.evaluator import Measured
from llmft.types.examples import Image

MOST_CASES = 500
_MOST_TURNS = 3
_MOST_CHARACTERS = 800
_MOST_PIECES = 60
_MOST_THUMBNAILS = 200
_THUMBNAIL_SIZE = (112, 112)

ByModel = Mapping[str, Measured]
"""The results of `base`, if it was evaluated, then those of `trained`, and those of any `server`."""


def worst_first(measured: Measured) -> list[int]:
    """Orders the examples by the mean of their `eval_metrics`, if they have any, and then by loss or reward."""

    def badness(index: int) -> tuple[float, float]:
        example = measured.examples[index]
        metrics = statistics.fmean(map(_quality, measured.turns[index])) if index in measured.turns else 1.0
        if "reward" in example:
            return -metrics, -math.inf if example["reward"] is None else -example["reward"]
        return -metrics, math.inf if math.isnan(example["loss"]) else example["loss"]

    return sorted(measured.examples, key=badness, reverse=True)


def _quality(turn: Turn) -> float:
    """Returns the mean of a turn's metrics. Those with a slash in their name are parts of another, and are left out."""
    values = [value for name, value in turn.metrics.items() if value is not None and "/" not in name]
    return statistics.fmean(values or [1.0])


def figures_as_json(by_model: ByModel) -> dict[str, dict[str, Any]]:
    """Returns each model's figures by name and, if there is a base, their `difference`."""
    figures = {model: dict(measured.figures) for model, measured in by_model.items()}
    if base := figures.get("base"):
        trained = figures["trained"]
        figures["difference"] = {name: trained[name] - base[name] for name in trained if name in base}
    return {model: {name: figure.as_json() for name, figure in by_name.items()} for model, by_name in figures.items()}


@dataclass(frozen=True)
class Summariser:
    tokenizer: HfTokenizer
    rows: RowKind
    stop_token_ids: tuple[int, ...]
    private_texts: Mapping[str, str]
    """Maps each part of a prompt that came from an environment variable to the expression that is shown instead."""
    _thumbnails: dict[str, str | None] = field(default_factory=dict)

    def data(self, data: Data) -> dict[str, Any]:
        train = data.train
        examples = []
        for index, title in showing.shown_examples(train).items():
            sides = showing.learned_pieces(self.tokenizer, train, index, self.rows.is_judged)
            if self.rows == RowKind.PROMPT:
                sides = [[side[0], showing.Piece("the model's own answers", True)] for side in sides]
            pieces = [[(self._brief(text), is_target) for text, is_target in side[:_MOST_PIECES]] for side in sides]
            images = self._thumbnails_of(train[index][0].images)
            examples.append({"title": title, "row": self._brief(train.place(index)), "sides": pieces, "images": images})
        return {
            "train": train.summary(),
            "evals": [examples.summary() for examples in data.evals.values()],
            "labels": describe_labels(data),
            "lengths": showing.length_bins(train),
            "notices": list(map(self._brief, data.notices)),
            "examples": examples,
        }

    def evaluation(self, examples: ExampleSet, by_model: ByModel) -> dict[str, Any]:
        """Summarises one eval set. Its `cases` are the worst examples, with their texts shortened."""
        trained = by_model["trained"]
        cases = []
        for index in worst_first(trained)[:MOST_CASES]:
            case = self.example(examples, index, by_model, self._brief)
            if "turns" in case:
                worst = sorted(range(len(case["turns"])), key=lambda at: _quality(trained.turns[index][at]))
                case["turns"] = [case["turns"][at] for at in worst[:_MOST_TURNS]]
            if images := self._thumbnails_of(examples[index][0].images):
                case["images"] = images
            cases.append(case)
        summary = {"examples": len(trained.examples), "figures": figures_as_json(by_model), "cases": cases}
        if self.rows == RowKind.CLASS:
            counts = Counter((example["expected"], example["prediction"]) for example in trained.examples.values())
            summary["confusion"] = [(*pair, count) for pair, count in counts.items()]
        return summary

    def example(
        self, examples: ExampleSet, index: int, by_model: ByModel, shown: Callable[[str], str]
    ) -> dict[str, Any]:
        """Describes an example, with each text passed through `shown`. The base's results get the prefix `base_`."""
        base = by_model.get("base")
        of_base = base.examples.get(index, {}) if base else {}
        described = {"row": examples.place(index), **by_model["trained"].examples[index]}
        described |= {f"base_{key}": value for key, value in of_base.items() if key != "expected"}
        described |= self._texts(examples, index)
        if turns := by_model["trained"].turns.get(index):
            described["turns"] = [self._turn(number, turn) for number, turn in enumerate(turns, 1)]
            for model in by_model.keys() - {"trained"}:
                for described_turn, turn in zip(described["turns"], by_model[model].turns[index], strict=True):
                    described_turn |= {f"{model}_prediction": turn.reply.text, f"{model}_metrics": turn.metrics}
            described |= {key: value for key, value in described["turns"][-1].items() if key.endswith("prediction")}
        for texts in (described, *described.get("turns", ())):
            texts |= {key: shown(value) for key, value in texts.items() if isinstance(value, str)}
        return described

    def _texts(self, examples: ExampleSet, index: int) -> dict[str, str]:
        first, *others = examples[index]
        if self.rows == RowKind.RANKED:
            chosen, rejected = (tokens.ids[:-1].tolist() for tokens in (first, *others))
            start = shared_length(chosen, rejected)
            texts = (chosen[:start], chosen[start:], rejected[start:])
            return dict(zip(("prompt", "expected", "rejected"), map(self.tokenizer.decode, texts), strict=True))
        prompt, answer = showing.last_answer(first)
        described = {"prompt": as_text(self.tokenizer, prompt, first.images)}
        if self.rows == RowKind.CLASS:
            return described
        if "columns" in (values := examples.values(index)):  # the row is only a prompt
            answers = right_answers.accepted(columns_of(values))
            return described | ({"expected": right_answers.as_text(answers[0])} if answers else {})
        described["expected"] = self._answer(answer)
        if others:
            described["rejected"] = self._answer(showing.last_answer(others[0])[1])
        return described

    def _turn(self, number: int, turn: Turn) -> dict[str, Any]:
        (tokens,) = turn.question.row.sequences
        described = {"turn": number, "prompt": as_text(self.tokenizer, tokens.ids[:-1].tolist(), tokens.images)}
        if answer := turn.question.answer_ids:
            described["expected"] = self._answer(answer)
        return described | {"prediction": turn.reply.text, "metrics": turn.metrics}

    def _answer(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids[:-1] if ids[-1] in self.stop_token_ids else ids))

    def _brief(self, text: str) -> str:
        for private, expression in self.private_texts.items():
            text = text.replace(private, expression)
        return showing.shortened(console.without_secrets(text), _MOST_CHARACTERS)

    def _thumbnails_of(self, images: Iterable[Image]) -> list[str]:
        """Returns `data:` addresses. Each image is decoded once, however often the run is evaluated."""
        images = list(images)[:4]
        for image in images:
            if image.digest not in self._thumbnails and len(self._thumbnails) < _MOST_THUMBNAILS:
                self._thumbnails[image.digest] = _thumbnail(image)
        return list(filter(None, (self._thumbnails.get(image.digest) for image in images)))


def _thumbnail(image: Image) -> str | None:
    with suppress(BadRow):  # a file that has gone must not end a run that has its features
        picture = files.decode(files.read(image.source), "")
        picture.thumbnail(_THUMBNAIL_SIZE)
        content = io.BytesIO()
        picture.save(content, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
    return None
