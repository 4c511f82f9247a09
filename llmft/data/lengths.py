"""Fits an example into `max_seq_len`: by truncating, splitting or dropping it."""

import numpy as np

from llmft.data.tally import Counts, RowNotes, Tally
from llmft.errors import DataError
from llmft.examples import Sequences, Tokens


def fit(example: Sequences, is_document: bool, limit: int, overlong: str, notes: RowNotes) -> list[Sequences]:
    """What is kept of a row: itself, its start, its pieces, or nothing. Either way it is counted."""
    counts = notes.tally.counts
    length = max(len(tokens.ids) for tokens in example)
    if length > limit and overlong == "error":
        raise DataError(
            f"{notes.place}: the example has {length:,} tokens, and max_seq_len is {limit:,}. Raise max_seq_len, or "
            f"set overlong to {'split, ' if is_document else ''}truncate or drop."
        )
    if length > limit and overlong == "drop":
        counts.overlong += 1
        notes.note(f"dropped, because they are longer than max_seq_len ({limit:,})")
        return []
    if length > limit > 1 and overlong == "split" and is_document:
        counts.split += 1
        kept: list[Sequences] = [(piece,) for piece in split(example[0], limit)]
    else:
        if length > limit and overlong == "split" and not is_document:
            notes.note("`overlong: split` cuts only `text` rows into pieces, so other rows are truncated")
        kept = _truncate(example, limit, counts, notes)
    counts.kept += bool(kept)
    counts.examples += len(kept)
    counts.targets += sum(tokens.target_count for sequences in kept for tokens in sequences)
    return kept


def split(tokens: Tokens, limit: int) -> list[Tokens]:
    """A sequence's first token is never a target, so each piece starts with the last token of the one before.

    With a limit of 3, and capitals for targets:  a B C D E F  ->  a B C | c D E | e F
    """
    pieces = []
    for start in range(0, len(tokens.ids) - 1, limit - 1):
        is_target = tokens.is_target[start : start + limit].copy()
        is_target[0] = False
        pieces.append(Tokens(tokens.ids[start : start + limit], is_target))
    return pieces


def tell_share_lost(tally: Tally, limit: int, has_documents: bool) -> None:
    """After the last row, completes the notice about truncated rows."""
    counts = tally.counts
    if not counts.truncated:
        return
    total = counts.targets + counts.targets_cut_off
    share = counts.targets_cut_off / total
    percentage = "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
    lost = f"{percentage} of the target tokens are lost, {counts.targets_cut_off:,} of {total:,}"
    fix = "; `overlong: split` keeps all of a `text` row" if has_documents else ""
    tally.reword(_truncated(limit), f"{_truncated(limit)}: {lost}{fix}")


def _truncated(limit: int) -> str:
    return f"truncated to max_seq_len ({limit:,}), so their end is not learned"


def _truncate(example: Sequences, limit: int, counts: Counts, notes: RowNotes) -> list[Sequences]:
    cut = tuple(Tokens(tokens.ids[:limit], tokens.is_target[:limit]) for tokens in example)
    if not all(tokens.is_target.any() for tokens in cut):
        counts.without_targets += 1
        if all(tokens.is_target.any() for tokens in example):
            counts.targets_cut_off += sum(tokens.target_count for tokens in example)
            notes.note(f"dropped, because the prompt leaves no room in max_seq_len ({limit:,})")
        else:
            notes.note("dropped, because there is no assistant answer to learn")
        return []
    if len(cut) == 2 and np.array_equal(cut[0].ids, cut[1].ids):
        counts.identical += 1
        extent = "" if np.array_equal(example[0].ids, example[1].ids) else f" within max_seq_len ({limit:,})"
        notes.note(f"dropped, because chosen and rejected are identical{extent}")
        return []
    if any(len(tokens.ids) > limit for tokens in example):
        counts.truncated += 1
        counts.targets_cut_off += sum(int(np.count_nonzero(tokens.is_target[limit:])) for tokens in example)
        notes.note(_truncated(limit))
    return [cut]
