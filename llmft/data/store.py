"""Tokenised examples on disk: flat arrays, written once and memory-mapped by every rank."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmft.data.tally import Counts
from llmft.examples import Sequences, Tokens

# Each array is one file. An example has one sequence, or two for a preference pair.
_ARRAYS: dict[str, Any] = {
    "ids": np.int32,  # the tokens of all sequences, end to end
    "is_target": np.bool_,  # for each token, whether the loss counts it
    "sequence_ends": np.int64,  # for each sequence, where it ends in `ids`
    "target_counts": np.int64,  # for each example, its number of targets
    "digests": np.uint64,  # for each example, a hash of its ids and targets
    "token_counts": np.int64,  # for each id of the vocabulary, how often it occurs
    "places": np.uint8,  # the text that names each example's file and line, end to end
    "place_ends": np.int64,  # for each example, where its text ends in `places`
}
_DESCRIPTION = "description.json"


class ExampleWriter(ExitStack):
    """Appends examples to a new store. The description is written last, and marks the store as complete."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._tokens = 0
        self._token_counts = np.zeros(0, np.int64)

    def write(self, examples: list[Sequences], places: list[str]) -> None:
        sequences = [tokens for example in examples for tokens in example]
        if not sequences:
            return
        ids = np.concatenate([tokens.ids for tokens in sequences])
        self._append("ids", ids)
        self._append("is_target", np.concatenate([tokens.is_target for tokens in sequences]))
        self._append("sequence_ends", self._tokens + np.cumsum([len(tokens.ids) for tokens in sequences]))
        self._append("target_counts", [sum(np.count_nonzero(t.is_target) for t in example) for example in examples])
        self._append("digests", [_digest(example) for example in examples])
        names = [place.encode(errors="backslashreplace") for place in places]
        self._append("place_ends", self._files["places"].tell() + np.cumsum([len(name) for name in names]))
        self._files["places"].writelines(names)
        self._tokens += len(ids)
        counts = np.bincount(ids, minlength=len(self._token_counts))
        counts[: len(self._token_counts)] += self._token_counts
        self._token_counts = counts

    def finish(self, description: dict[str, Any]) -> None:
        self._append("token_counts", self._token_counts)
        self.close()
        (self._folder / _DESCRIPTION).write_text(json.dumps({**description, "sha256": _checksums(self._folder)}))

    def _append(self, name: str, values: Any) -> None:
        self._files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())


def _digest(example: Sequences) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for tokens in example:
        digest.update(len(tokens.ids).to_bytes(8) + tokens.ids.tobytes() + tokens.is_target.tobytes())
    return int.from_bytes(digest.digest())


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for name in _ARRAYS:
        with (folder / name).open("rb") as file:
            checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def read_description(folder: Path) -> dict[str, Any] | None:
    """The store's description, or None if any of its files is missing or is not as it was written."""
    try:
        description: dict[str, Any] = json.loads((folder / _DESCRIPTION).read_text())
        return description if description["sha256"] == _checksums(folder) else None
    except (OSError, ValueError, KeyError):
        return None


@dataclass(frozen=True, eq=False, repr=False)
class ExampleSet:
    """Some or all of the examples in a store, in file order."""

    _arrays: dict[str, NDArray[Any]]
    _selected: NDArray[np.int64]
    counts: Counts
    """What happened to the rows of the files, before any were held out."""

    @classmethod
    def open(cls, folder: Path, counts: Counts) -> "ExampleSet":
        arrays = {name: np.asarray(np.memmap(folder / name, dtype, "r")) for name, dtype in _ARRAYS.items()}
        return cls(arrays, np.arange(len(arrays["digests"])), counts)

    def __len__(self) -> int:
        return len(self._selected)

    def __getitem__(self, index: int) -> Sequences:
        ids, is_target, ends = self._arrays["ids"], self._arrays["is_target"], self._arrays["sequence_ends"]
        first = int(self._selected[index]) * self._sequences_per_example
        sequences = range(first, first + self._sequences_per_example)
        spans = [slice(ends[sequence - 1] if sequence else 0, ends[sequence]) for sequence in sequences]
        # These are copies, because torch will not take a read-only array.
        return tuple(Tokens(ids[span].copy(), is_target[span].copy()) for span in spans)

    def place(self, index: int) -> str:
        """Where an example came from, as in `train.jsonl, line 7`."""
        ends, stored = self._arrays["place_ends"], int(self._selected[index])
        return self._arrays["places"][ends[stored - 1] if stored else 0 : ends[stored]].tobytes().decode()

    def select(self, indices: NDArray[np.int64]) -> "ExampleSet":
        return replace(self, _selected=self._selected[indices])

    @property
    def sequence_lengths(self) -> NDArray[np.int64]:
        """One row per example, one column per sequence."""
        all_lengths = np.diff(self._arrays["sequence_ends"], prepend=0)
        return all_lengths.reshape(-1, self._sequences_per_example)[self._selected]

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self.sequence_lengths.sum(axis=1)

    @cached_property
    def longest_sequence(self) -> int:
        return int(self.sequence_lengths.max())

    @cached_property
    def target_counts(self) -> NDArray[np.int64]:
        return self._arrays["target_counts"][self._selected]

    @property
    def digests(self) -> NDArray[np.uint64]:
        """A hash of each example, by which duplicates can be found."""
        return self._arrays["digests"][self._selected]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ids and targets alone, so that it survives moving or re-saving the data file."""
        return hashlib.sha256(self.digests.tobytes()).hexdigest()

    @cached_property
    def used_token_ids(self) -> NDArray[np.int64]:
        everything = replace(self, _selected=np.arange(len(self._arrays["digests"])))
        rest = everything.select(np.setdiff1d(everything._selected, self._selected, assume_unique=True))
        # The store has the totals, so only the smaller part needs reading.
        if len(rest) < len(self):
            return np.flatnonzero(self._arrays["token_counts"] - rest._count_tokens())
        return np.flatnonzero(self._count_tokens())

    def summary(self) -> str:
        noun = "pair" if self._sequences_per_example == 2 else "example"
        size = f"{len(self):,} {noun}{'' if len(self) == 1 else 's'}"
        tokens = f"{int(self.lengths.sum()):,} tokens, {int(self.target_counts.sum()):,} targets"
        share = "" if len(self) == self.counts.kept else "a share of the "
        return f"{size}, {tokens} ({share}rows: {self.counts.line()})"

    @property
    def _sequences_per_example(self) -> int:
        return len(self._arrays["sequence_ends"]) // len(self._arrays["digests"])

    def _count_tokens(self) -> NDArray[np.int64]:
        counts = np.zeros_like(self._arrays["token_counts"])
        for index in range(len(self)):
            for tokens in self[index]:
                np.add.at(counts, tokens.ids, 1)
        return counts
