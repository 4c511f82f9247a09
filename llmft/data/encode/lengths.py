"""Fits a row's examples into `max_seq_len`: by splitting a text, by keeping whole turns, or as `overlong` asks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmft.data.readers.rows import BadRow
from llmft.data.tally import Counts, RowNotes, Tally
from llmft.types.examples import Sequences, Tokens

_MOST_LOST = 0.05
"""The share of the training answers that `overlong: auto` may lose. The long ones are no random sample, so losing more
would change what is learned."""


class TooLong(BadRow):
    """A row is too long under `overlong: error`. Unlike other bad rows, it cannot be skipped."""


class Unfitted(NamedTuple):
    """An example before it is fitted into `max_seq_len`."""

    sequences: Sequences
    answer_ends: list[int]
    """Where each learned answer ends. A pair, or an answer with a label, counts as one."""


@dataclass(frozen=True)
class LengthRule:
    limit: int | None
    overlong: str
    is_for_evaluation: bool = False
    """In an eval set `auto` may lose nothing, since a score without the long rows would look better than it is."""
    keeps_rows_whole: bool = False
    """If this is set, the limit applies only to plain texts."""

    @property
    def splits_texts(self) -> bool:
        return self.limit is not None and self.overlong in ("auto", "split")

    def fit(self, row: list[Unfitted], is_text: bool, bos: int | None, notes: RowNotes) -> list[Sequences]:
        """Returns the examples that are kept of a row, and counts it in the tally. Raises `TooLong`."""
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

    def start_of_each(self, texts: list[list[int]], notes: RowNotes) -> list[list[int]]:
        """Truncates texts that a head judges, if `overlong` asks for that, with room for their placeholder."""
        if not self.limit or self.overlong not in ("truncate", "split") or max(map(len, texts)) < self.limit:
            return texts
        notes.tally.counts.truncated += 1
        notes.note(f"truncated to max_seq_len ({self.limit:,}), so only their start is judged")
        return [ids[: max(self.limit - 1, 1)] for ids in texts]

    def _shorten(self, row: list[Unfitted], limit: int, counts: Counts, notes: RowNotes) -> list[Sequences]:
        """Cuts a row's examples to the limit, and drops those that are left with nothing to learn."""
        whole = [example.sequences for example in row]
        if not all(tokens.is_target.any() for example in whole for tokens in example):
            counts.without_targets += 1
            notes.note("dropped, because there is no assistant answer to learn")
            return []
        ends = [self._end_of(example, limit) for example in row]
        cut = [_start_of(example, end) for example, end in zip(whole, ends, strict=True)]
        kept = [example for example in cut if all(tokens.is_target.any() for tokens in example)]
        if kept and len(kept[0]) == 2 and np.array_equal(kept[0][0].content, kept[0][1].content):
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
            notes.note(self._truncation_notice)
        return kept

    def _end_of(self, example: Unfitted, limit: int) -> int:
        """Returns where to cut an example.

        `auto` cuts after a whole answer, since one that is cut off loses its end token, and teaches not to stop.
        """
        if self.overlong != "auto" or all(len(tokens.ids) <= limit for tokens in example.sequences):
            return limit
        return max((end for end in example.answer_ends if end <= limit), default=0)

    @property
    def _truncation_notice(self) -> str:
        if self.overlong == "auto":
            return f"cut after the last whole answer within max_seq_len ({self.limit:,})"
        return f"truncated to max_seq_len ({self.limit:,}), so their end is not learned"

    def tell_share_lost(self, tally: Tally, has_texts: bool) -> None:
        """After the last row, completes the notice about truncated rows."""
        counts = tally.counts
        if not counts.truncated:
            return
        total = counts.targets + counts.targets_cut_off
        share = counts.targets_cut_off / max(total, 1)
        percentage = "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
        lost = f"{percentage} of the target tokens are lost, {counts.targets_cut_off:,} of {total:,}"
        fix = "; `overlong: split` keeps all of a `text` row" if has_texts and not self.splits_texts else ""
        tally.reword(self._truncation_notice, f"{self._truncation_notice}: {lost}{fix}")

    def refusal(self, tally: Tally, key: str) -> str | None:
        """After the last row, returns the reason to refuse the data if `auto` would lose too much of it."""
        counts = tally.counts
        allowed_share = 0 if self.is_for_evaluation else _MOST_LOST
        if self.overlong != "auto" or counts.answers_lost <= allowed_share * counts.answers:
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
    """Splits a text into pieces of at most `limit` tokens.

    A sequence's first token is never a target, so each piece starts with the last token of the one before.
    With a limit of 3, and capitals for targets:  a B C D E F  ->  a B C | c D E | e F
    If the text starts with `bos`, so does each piece: a model that always saw one there is lost without it.
    """
    opening = tokens.ids[: int(tokens.ids[0] == bos)]
    body = tokens.ids[len(opening) :]
    is_target = tokens.is_target[len(opening) :]
    room = limit - len(opening)
    pieces = []
    for start in range(0, len(body) - 1, room - 1):
        targets = np.concatenate([np.zeros(len(opening), np.bool_), is_target[start : start + room]])
        targets[len(opening)] &= start == 0
        pieces.append(Tokens(np.concatenate([opening, body[start : start + room]]), targets))
    return pieces


def _start_of(example: Sequences, length: int) -> Sequences:
    return tuple(tokens.up_to(length) for tokens in example)


def _target_count(examples: list[Sequences]) -> int:
    return sum(tokens.target_count for example in examples for tokens in example)
