"""Stores tokenised examples on disk, as flat arrays that are written once and memory-mapped by every rank.

An `ExampleWriter` appends `Block`s of examples to a folder, and a `Store` reads that folder. An `ExampleSet` is what
the rest of llmft sees: a selection of the examples of one store, or of several for a mixture.
"""

import bisect
import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmft.data.mixture import Mixture, Runs
from llmft.data.tally import Counts
from llmft.io import console
from llmft.types.examples import DERIVED, Image, Sequences, Tokens

# Each array is one file. An example has one sequence, or two for a preference pair.
_ARRAYS: dict[str, Any] = {
    "ids": np.int32,  # the tokens of all sequences, end to end
    "is_target": np.bool_,  # for each token, whether the loss counts it
    "sequence_ends": np.int64,  # for each sequence, where it ends in `ids`
    "target_counts": np.int64,  # for each example, its number of targets
    "digests": np.uint64,  # for each example, a hash of its ids, targets and images
    "starts_row": np.bool_,  # for each example, false if it is a later piece of its row
    "follows": np.bool_,  # for each example, whether training takes it right after the one before
    "prompt_digests": np.uint64,  # for each example, a hash of its row's prompt
    "places": np.uint8,  # the text that names each example's file and line, end to end
    "place_ends": np.int64,  # for each example, where its text ends in `places`
    "values": np.uint8,  # the JSON of what travels with each example, such as a label, end to end
    "value_ends": np.int64,  # for each example, where its JSON ends in `values`
    "images": np.uint8,  # the JSON that describes each example's images, end to end; nothing if it has none
    "image_ends": np.int64,  # for each example, where its JSON ends in `images`
    "image_bytes": np.uint8,  # the images that have no file of their own, end to end
    "image_byte_ends": np.int64,  # for each example, where its images end in `image_bytes`
    "image_files": np.uint8,  # a line for each image that was read from a file, with that file's state at the time
    "token_counts": np.int64,  # for each id of the vocabulary, how often it occurs, and how often as a target
}
DESCRIPTION = "description.json"


class KeptRow(NamedTuple):
    place: str
    pieces: list[Sequences]
    values: dict[str, Any] | None
    prompt_digest: int
    stays_together: bool
    """True for a conversation, so that its pieces share a step, in which their common prefix is computed once."""


@dataclass(frozen=True)
class Block:
    """Some examples as a store's arrays, in which form they pass quickly from one process to another."""

    arrays: dict[str, NDArray[Any]]

    @classmethod
    def of(cls, rows: list[KeptRow]) -> "Block":
        examples = [example for row in rows for example in row.pieces]
        numbered = [(row, number) for row in rows for number in range(1, len(row.pieces) + 1)]
        value_texts = [json.dumps(row.values or {}, default=str).encode() for row, _ in numbered]
        sequences = [tokens for example in examples for tokens in example]
        image_texts, image_bytes = zip(*map(_stored_images, examples), strict=True)
        places = [
            (f"{row.place} (piece {number})" if len(row.pieces) > 1 else row.place).encode(errors="backslashreplace")
            for row, number in numbered
        ]
        arrays: dict[str, Any] = {
            "ids": np.concatenate([tokens.ids for tokens in sequences]),
            "is_target": np.concatenate([tokens.is_target for tokens in sequences]),
            "sequence_ends": np.cumsum([len(tokens.ids) for tokens in sequences]),
            "target_counts": [sum(tokens.target_count for tokens in example) for example in examples],
            "digests": [_digest(example, row.values) for example, (row, _) in zip(examples, numbered, strict=True)],
            "starts_row": [number == 1 for _, number in numbered],
            "follows": [number > 1 and row.stays_together for row, number in numbered],
            "prompt_digests": [row.prompt_digest for row, _ in numbered],
            "places": np.frombuffer(b"".join(places), np.uint8),
            "place_ends": np.cumsum([len(place) for place in places]),
            "values": np.frombuffer(b"".join(value_texts), np.uint8),
            "value_ends": np.cumsum([len(text) for text in value_texts]),
            "images": np.frombuffer(b"".join(image_texts), np.uint8),
            "image_ends": np.cumsum(list(map(len, image_texts))),
            "image_bytes": np.frombuffer(b"".join(image_bytes), np.uint8),
            "image_byte_ends": np.cumsum(list(map(len, image_bytes))),
        }
        return cls({name: np.asarray(array, _ARRAYS[name]) for name, array in arrays.items()})


def _stored_images(example: Sequences) -> tuple[bytes, bytes]:
    """Returns the example's parts of `images` and `image_bytes`. A `source` is a path, or a range of those bytes."""
    if not any(tokens.images for tokens in example):
        return b"", b""
    content = b""
    sources: dict[str, Any] = {}
    for image in (image for tokens in example for image in tokens.images):
        if isinstance(image.source, str):
            sources[image.digest] = image.source
        elif image.digest not in sources:
            sources[image.digest] = (len(content), len(content) + len(image.source))
            content += image.source
    described = [[vars(image) | {"source": sources[image.digest]} for image in tokens.images] for tokens in example]
    return json.dumps(described).encode(), content


class ExampleWriter(ExitStack):
    """Appends examples to a new store. The description is written last, and marks the store as complete."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._written = {name: 0 for name in _ARRAYS if name.endswith("_ends")}
        self._token_counts = np.zeros((0, 2), np.int64)

    def write(self, block: Block) -> None:
        for name, array in block.arrays.items():
            if name in self._written:  # A block's offsets count from the block's start, and a file's from the file's.
                array = array + self._written[name]
                self._written[name] = int(array[-1])
            self._files[name].write(array.tobytes())
        ids = block.arrays["ids"]
        if (missing := int(ids.max()) + 1 - len(self._token_counts)) > 0:
            self._token_counts = np.pad(self._token_counts, ((0, missing), (0, 0)))
        _count_tokens(Tokens(ids, block.arrays["is_target"]), self._token_counts)

    def note_image_files(self, states: list[str]) -> None:
        self._files["image_files"].write("".join(states).encode())

    def finish(self, description: dict[str, Any]) -> None:
        self._files["token_counts"].write(self._token_counts.tobytes())
        self.close()
        description = {**description, "sha256": _checksums(self._folder)}
        (self._folder / DESCRIPTION).write_text(json.dumps(description, default=str))


def _count_tokens(tokens: Tokens, counts: NDArray[np.int64]) -> None:
    np.add.at(counts[:, 0], tokens.ids, 1)
    np.add.at(counts[:, 1], tokens.ids[tokens.is_target], 1)


def _digest(example: Sequences, values: dict[str, Any] | None) -> int:
    # What is derived follows from the rest, so it is left out of the hash.
    stated = {name: value for name, value in (values or {}).items() if name != DERIVED}
    digest = hashlib.blake2b(json.dumps(stated, default=str).encode() if stated else b"", digest_size=8)
    for tokens in example:
        digest.update(len(tokens.ids).to_bytes(8) + tokens.ids.tobytes() + tokens.is_target.tobytes())
        digest.update("".join(image.digest for image in tokens.images).encode())
    return int.from_bytes(digest.digest())


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for name in _ARRAYS:
        with (folder / name).open("rb") as file:
            checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def read_description(folder: Path) -> dict[str, Any] | None:
    """Returns the store's description, or None if any of its files is missing or is not as it was written."""
    try:
        description: dict[str, Any] = json.loads((folder / DESCRIPTION).read_text())
        return description if description["sha256"] == _checksums(folder) else None
    except (OSError, ValueError, KeyError):
        return None


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


class Store:
    """One source's examples, in file order."""

    def __init__(self, folder: Path) -> None:
        self.arrays = {name: _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()}
        self.sequences_per_example = len(self.arrays["sequence_ends"]) // len(self)

    def __len__(self) -> int:
        return len(self.arrays["digests"])

    def __getitem__(self, index: int) -> Sequences:
        ids = self.arrays["ids"]
        is_target = self.arrays["is_target"]
        first = index * self.sequences_per_example
        sequences = range(first, first + self.sequences_per_example)
        spans = [self._span("sequence_ends", sequence) for sequence in sequences]
        # These are copies, because torch will not take a read-only array.
        pairs = zip(spans, self._images(index), strict=True)
        return tuple(Tokens(ids[span].copy(), is_target[span].copy(), images=images) for span, images in pairs)

    def _images(self, index: int) -> list[tuple[Image, ...]]:
        if not (text := self.arrays["images"][self._span("image_ends", index)].tobytes()):
            return [()] * self.sequences_per_example
        content = self.arrays["image_bytes"][self._span("image_byte_ends", index)].data

        def image(source: Any, size: list[int], **fields: Any) -> Image:
            source = source if isinstance(source, str) else content[slice(*source)]
            return Image(source=source, size=(size[0], size[1]), **fields)

        return [tuple(image(**fields) for fields in described) for described in json.loads(text)]

    def place(self, index: int) -> str:
        return self.arrays["places"][self._span("place_ends", index)].tobytes().decode()

    def values(self, index: int) -> dict[str, Any]:
        return dict(json.loads(self.arrays["values"][self._span("value_ends", index)].tobytes()))

    def sequence_lengths(self) -> NDArray[np.int64]:
        return np.diff(self.arrays["sequence_ends"], prepend=0).reshape(-1, self.sequences_per_example)

    def token_counts(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns a row for each token id: how often it occurs in these examples, and how often as a target."""
        totals = self.arrays["token_counts"].reshape(-1, 2)
        rest = np.setdiff1d(np.arange(len(self)), indices)
        # The store has the totals, so only the smaller part needs reading.
        reads_rest = len(rest) < len(indices)
        counts = np.zeros_like(totals)
        for index in rest if reads_rest else indices:
            for tokens in self[int(index)]:
                _count_tokens(tokens, counts)
        return totals - counts if reads_rest else counts

    def _span(self, ends_name: str, index: int) -> slice:
        """Returns where an item lies in a flat array, given the name of the array that holds the items' ends."""
        ends = self.arrays[ends_name]
        return slice(ends[index - 1] if index else 0, ends[index])


@dataclass(frozen=True, eq=False, repr=False)
class ExampleSet:
    """Some or all of a store's examples, in file order. A mixture has the examples of each source in turn."""

    _parts: tuple[tuple[Store, NDArray[np.int64]], ...]
    """Each store, with the indices of the examples that are taken from it."""
    counts: Counts
    """What happened to the rows of the files, before any were held out."""
    mixture: Mixture | None = None
    """How training draws from the sources, if the recipe has a `mix`."""

    @classmethod
    def open(cls, folder: Path, counts: Counts) -> "ExampleSet":
        store = Store(folder)
        return cls(((store, np.arange(len(store))),), counts)

    @classmethod
    def mixed(cls, sources: list["ExampleSet"], mixture: Mixture) -> "ExampleSet":
        parts = tuple(part for source in sources for part in source._parts)
        return cls(parts, sum((source.counts for source in sources), Counts()), mixture)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sequences:
        store, stored = self._locate(index)
        return store[stored]

    def place(self, index: int) -> str:
        """Returns where an example came from, as in `train.jsonl, line 7`."""
        store, stored = self._locate(index)
        return store.place(stored)

    def values(self, index: int) -> dict[str, Any]:
        """Returns the values that travel with an example. `RowKind` says which ones each kind of row has."""
        store, stored = self._locate(index)
        return store.values(stored)

    def select(self, indices: NDArray[np.int64]) -> "ExampleSet":
        """Returns the examples at these indices. The set must have only one source."""
        ((store, selected),) = self._parts
        return ExampleSet(((store, selected[indices]),), self.counts)

    @property
    def sequence_lengths(self) -> NDArray[np.int64]:
        """The lengths in tokens, with a row for each example and a column for each of its sequences."""
        return np.concatenate([store.sequence_lengths()[selected] for store, selected in self._parts])

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self.sequence_lengths.sum(axis=1)

    @cached_property
    def longest_sequence(self) -> int:
        return int(self.sequence_lengths.max())

    @cached_property
    def target_counts(self) -> NDArray[np.int64]:
        return self._gather("target_counts")

    @property
    def digests(self) -> NDArray[np.uint64]:
        """A hash of each example, by which duplicates can be found."""
        return self._gather("digests")

    @cached_property
    def has_images(self) -> NDArray[np.bool_]:
        """For each example, whether it has an image."""
        by_store = [np.diff(store.arrays["image_ends"], prepend=0)[selected] for store, selected in self._parts]
        return np.concatenate(by_store) > 0

    @property
    def prompt_digests(self) -> NDArray[np.uint64]:
        return self._gather("prompt_digests")

    @cached_property
    def runs(self) -> Runs:
        return Runs(self._gather("follows"))

    @property
    def row_numbers(self) -> NDArray[np.int64]:
        """For each example, the number of its row among the kept rows, from 0. The pieces of a row share a number."""
        return np.cumsum(self._gather("starts_row")) - 1

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ids and targets, and of how a mixture draws them. It survives moving or re-saving a file."""
        drawing = self.mixture.fingerprint.encode() if self.mixture else b""
        return hashlib.sha256(self.digests.tobytes() + drawing).hexdigest()

    @property
    def used_token_ids(self) -> NDArray[np.int64]:
        return self._token_ids[0]

    @property
    def target_token_ids(self) -> NDArray[np.int64]:
        """The ids that the model must learn to write, for which it needs trained rows in its head."""
        return self._token_ids[1]

    def summary(self) -> str:
        """Describes the size, and what happened to the rows. A held-out set shares its rows' counts with the rest."""
        share = "" if len(self) == self.counts.examples else "a share of the "
        return f"{self._size()} ({share}rows: {self.counts.line()})"

    def brief_summary(self) -> str:
        """Like `summary`, but without the rows' counts if every row was kept whole."""
        return self._size() if self.counts.all_kept_whole else self.summary()

    def _size(self) -> str:
        noun = "pair" if self._parts[0][0].sequences_per_example == 2 else "example"
        size = console.counted(len(self), noun)
        if with_images := int(self.has_images.sum()):
            size += f" ({with_images:,} with images)"
        return f"{size}, {int(self.lengths.sum()):,} tokens, {int(self.target_counts.sum()):,} targets"

    @cached_property
    def _starts(self) -> list[int]:
        """Where each part starts, and last where the set ends."""
        return list(accumulate((len(selected) for _, selected in self._parts), initial=0))

    def _locate(self, index: int) -> tuple[Store, int]:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        store, selected = self._parts[part]
        return store, int(selected[index - self._starts[part]])

    def _gather(self, name: str) -> NDArray[Any]:
        return np.concatenate([store.arrays[name][selected] for store, selected in self._parts])

    @cached_property
    def _token_ids(self) -> list[NDArray[np.int64]]:
        """The ids that occur in the examples, and the ids that occur as targets."""
        by_store = [store.token_counts(selected) for store, selected in self._parts]
        used = np.concatenate([np.flatnonzero(counts[:, 0]) for counts in by_store])
        targets = np.concatenate([np.flatnonzero(counts[:, 1]) for counts in by_store])
        return [np.unique(used), np.unique(targets)]
