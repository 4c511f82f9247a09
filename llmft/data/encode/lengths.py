"""Fits a row's examples into `max_seq_len`: by splitting a text, by keeping whole turns, or as `overlong` asks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmft.data.readers.rows import BadRow
from llmft.data.tally import Counts, RowNotes, Tally
from llmft.types.examples import Sequences, Tokens

_MOST_LOST = 0.05
"""Of the training data's answers. More would change what is learned, since the long ones are no random sample."""


class TooLong(BadRow):
    """Under `overlong: error`, so the row cannot be skipped."""


class Unfitted(NamedTuple):
    sequences: Sequences
    answer_ends: list[int]
    """Where each learned answer ends. A pair, or an answer with a label, counts as one."""


@dataclass(frozen=True)
class LengthRule:
    limit: int | None
    overlong: str
    is_for_evaluation: bool = False
    """Then `auto` may lose nothing, since a score without the long rows would look better than it is."""
    keeps_rows_whole: bool = False
    """Only texts are fitted."""

    @property
    def splits_texts(self) -> bool:
        return self.limit is not None and self.overlong in ("auto", "split")

    def fit(self, row: list[Unfitted], is_text: bool, bos: int | None, notes: RowNotes) -> list[Sequences]:
        """What is kept of a row, which is counted. Raises `TooLong`."""
        counts = notes.tally.counts
        length = max(len(tokens.ids) for example in row for tokens in example.sequences)
        notes.tally.longest = max(notes.tally.longest, length)
        limit = length if self.limit is None or (self.keeps_rows_whole and not is_text) else self.limit
        if length > limit and self.overlong == "error":
            raise TooLong(f"the example is longer than max_seq_len ({limit:,}), and overlong is error.")
        if length > limit and self.overlong == "drop":
            counts.overlong += 1
            notes.note(f"dropped, because they are longer than max_seq_len ({limit:,})")
            return []
        kept: list[Sequences]
        if length > limit > 2 and self.splits_texts and is_text:
            counts.split += 1
            kept = [(piece,) for piece in split(row[0].sequences[0], limit, bos)]
        else:
            if length > limit and self.overlong == "split" and not is_text:
                notes.note("`overlong: split` cuts only `text` rows into pieces, so other rows are truncated")
            kept = self._shorten(row, limit, counts, notes)
        counts.answers += sum(len(example.answer_ends) for example in row)
        counts.kept += bool(kept)
        counts.examples += len(kept)
        counts.targets += _target_count(kept)
        return kept

    def _shorten(self, row: list[Unfitted], limit: int, counts: Counts, notes: RowNotes) -> list[Sequences]:
        whole = [example.sequences for example in row]
        if not all(tokens.is_target.any() for example in whole for tokens in example):
            counts.without_targets += 1
            notes.note("dropped, because there is no assistant answer to learn")
            return []
        ends = [self._end_of(example, limit) for example in row]
        cut = [_start_of(example, end) for example, end in zip(whole, ends, strict=True)]
        kept = [example for example in cut if all(tokens.is_target.any() for tokens in example)]
        if kept and len(kept[0]) == 2 and np.array_equal(kept[0][0].ids, kept[0][1].ids):
            counts.identical += 1
            extent = "" if np.array_equal(whole[0][0].ids, whole[0][1].ids) else f" within max_seq_len ({limit:,})"
            notes.note(f"dropped, because chosen and rejected are identical{extent}")
            return []
        counts.answers_lost += sum(end > limit for example in row for end in example.answer_ends)
        counts.targets_cut_off += _target_count(whole) - _target_count(kept)
        if not kept and self.overlong == "auto":
            counts.overlong += 1
            notes.note(f"dropped, because no whole answer fits in max_seq_len ({limit:,})")
        elif not kept:
            counts.without_targets += 1
            notes.note(f"dropped, because the prompt leaves no room in max_seq_len ({limit:,})")
        elif _target_count(kept) < _target_count(whole):
            counts.truncated += 1
            notes.note(self._truncated)
        return kept

    def _end_of(self, example: Unfitted, limit: int) -> int:
        """An answer that is cut off loses its end token, and teaches the model not to stop."""
        if self.overlong != "auto" or all(len(tokens.ids) <= limit for tokens in example.sequences):
            return limit
        return max((end for end in example.answer_ends if end <= limit), default=0)

    @property
    def _truncated(self) -> str:
        if self.overlong == "auto":
            return f"cut after the last whole answer within max_seq_len ({self.limit:,})"
        return f"truncated to max_seq_len ({self.limit:,}), so their end is not learned"

    def tell_share_lost(self, tally: Tally, has_texts: bool) -> None:
        """After the last row, completes the notice about truncated rows."""
        counts = tally.counts
        if not counts.truncated:
            return
        total = counts.targets + counts.targets_cut_off
        share = counts.targets_cut_off / total
        percentage = "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
        lost = f"{percentage} of the target tokens are lost, {counts.targets_cut_off:,} of {total:,}"
        fix = "; `overlong: split` keeps all of a `text` row" if has_texts and not self.splits_texts else ""
        tally.reword(self._truncated, f"{self._truncated}: {lost}{fix}")

    def refusal(self, tally: Tally, key: str) -> str | None:
        """After the last row: why the data does not go with this limit, if `auto` would lose too much of it."""
        counts = tally.counts
        if (
            self.overlong != "auto"
            or counts.answers_lost <= (0 if self.is_for_evaluation else _MOST_LOST) * counts.answers
        ):
            return None
        return (
            f"{key}: {counts.answers_lost:,} of {counts.answers:,} answers "
            f"({counts.answers_lost / counts.answers:.0%}) "
            f"do not fit in max_seq_len ({self.limit:,}). Set max_seq_len: {tally.longest}, which is the longest row's "
            f"length; or set {key}.overlong to drop or truncate, to go on without them."
        )


def beyond_positions(longest: int, positions: int) -> str:
    return (
        f"an example has {longest} tokens, but the model has {positions} positions, and knows nothing of later ones. "
        f"Set max_seq_len: {positions}"
    )


def split(tokens: Tokens, limit: int, bos: int | None = None) -> list[Tokens]:
    """A sequence's first token is never a target, so each piece starts with the last token of the one before.

    With a limit of 3, and capitals for targets:  a B C D E F  ->  a B C | c D E | e F
    If the text starts with `bos`, so does each piece: a model that always saw one there is lost without it.
    """
    opening = tokens.ids[: int(tokens.ids[0] == bos)]
    body, is_target = tokens.ids[len(opening) :], tokens.is_target[len(opening) :]
    room, pieces = limit - len(opening), []
    for start in range(0, len(body) - 1, room - 1):
        targets = np.concatenate([np.zeros(len(opening), np.bool_), is_target[start : start + room]])
        targets[len(opening)] &= start == 0
        pieces.append(Tokens(np.concatenate([opening, body[start : start + room]]), targets))
    return pieces


def _start_of(example: Sequences, length: int) -> Sequences:
    return tuple(Tokens(tokens.ids[:length], tokens.is_target[:length]) for tokens in example)


def _target_count(examples: list[Sequences]) -> int:
    return sum(tokens.target_count for example in examples for tokens in example)
