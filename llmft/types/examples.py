"""The unit of training. A step is a set of examples, and no layout ever splits one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

DERIVED = "derived"
"""The key under which a stored row's values hold extra information for rollouts, such as the row's conversation.

That information follows from the row's tokens and columns, so the data's fingerprint leaves it out.
"""


ImageSource = str | bytes | memoryview
"""The absolute path of an image's file, or the file's content."""


@dataclass(frozen=True)
class Image:
    """An image in a sequence. Its pixels are read only when a pass needs them."""

    digest: str
    """A hash of the file's content."""
    source: ImageSource = field(compare=False, repr=False)
    size: tuple[int, int]
    """The width and the height in pixels."""
    shapes: Mapping[str, Any]
    """What the processor says about how it has cut the image, such as its grid of patches."""
    start: int = 0
    stop: int = 0
    """`ids[start:stop]` runs from the image's first token to its last."""

    @property
    def length(self) -> int:
        return self.stop - self.start

    def moved(self, tokens: int) -> "Image":
        return replace(self, start=self.start + tokens, stop=self.stop + tokens)


@dataclass(frozen=True)
class Tokens:
    """One sequence of token ids, each marked as a target or not."""

    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    """True where the model learns to predict this token. The mask is not shifted, so its first entry is never true."""
    adapter: int = 0
    """The index of the job's adapter that the sequence runs through. The engine sets this."""
    images: tuple[Image, ...] = ()

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.is_target))

    @cached_property
    def content(self) -> NDArray[np.int64]:
        """The ids, with each image's digest in place of its tokens. The ids alone could not tell two images apart."""
        content = self.ids.astype(np.int64)
        for image in self.images:
            content[image.start : image.stop] = ~int(image.digest[:15], 16)
        return content

    def up_to(self, length: int) -> "Tokens":
        """Returns the first tokens. An image that would be cut is left out whole."""
        length = min((image.start for image in self.images if image.start < length < image.stop), default=length)
        images = tuple(image for image in self.images if image.stop <= length)
        return Tokens(self.ids[:length], self.is_target[:length], self.adapter, images)


Sequences = tuple[Tokens, ...]
"""What a data record becomes: one sequence, or the chosen and then the rejected sequence of a preference pair."""


@dataclass(frozen=True)
class Example:
    sequences: Sequences
    values: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, or arrays of them, that travel with the example, such as the reference model's scores."""

    @property
    def token_count(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)

    def with_answer_of(self, other: "Example", most_tokens: int) -> "Example":
        """Joins this example's prompt, which ends at its first target, to the answer of `other`."""
        prompt_source = self.sequences[0]
        answer_source = other.sequences[0]
        prompt_end = int(prompt_source.is_target.argmax())
        answer_start = int(answer_source.is_target.argmax())
        ids = np.concatenate([prompt_source.ids[:prompt_end], answer_source.ids[answer_start:]])
        is_target = np.concatenate([prompt_source.is_target[:prompt_end], answer_source.is_target[answer_start:]])
        images = [image for image in prompt_source.images if image.stop <= prompt_end]
        images += [
            image.moved(prompt_end - answer_start) for image in answer_source.images if image.stop > answer_start
        ]
        return Example((Tokens(ids, is_target, images=tuple(images)).up_to(most_tokens),))
