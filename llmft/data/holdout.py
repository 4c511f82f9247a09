"""Chooses the rows that `eval_fraction` holds out for evaluation, so that none of their prompts is trained on."""

import numpy as np
from numpy.typing import NDArray

from llmft.data.store.example_set import ExampleSet
from llmft.data.wanted import Wanted
from llmft.errors import DataError

Mask = NDArray[np.bool_]


def held_out_masks(sources: list[tuple[Wanted, ExampleSet]], seed: int) -> list[Mask]:
    """Returns, for each source, a mask of the examples that must not be trained on.

    A source without an `eval_fraction` still loses the rows whose prompts another source holds out.
    """
    held_out_prompts = np.zeros(0, np.uint64)
    masks = []
    for wanted, examples in sources:
        is_held_out = np.zeros(len(examples), np.bool_)
        if wanted.settings.eval_fraction:
            is_held_out = _draw(wanted, examples, seed, held_out_prompts)
            if _goes_by_prompt(wanted, examples):
                held_out_prompts = np.union1d(held_out_prompts, examples.prompt_digests[is_held_out])
        masks.append(is_held_out)
    for (wanted, examples), is_held_out in zip(sources, masks, strict=True):
        is_held_out |= np.isin(examples.prompt_digests, held_out_prompts)
        if is_held_out.all():
            raise DataError(
                f"{wanted.key}: eval_fraction holds out the prompts of all its rows, which leaves none to train on. "
                "Lower it, or add rows."
            )
    return masks


def _goes_by_prompt(wanted: Wanted, examples: ExampleSet) -> bool:
    """Whether the rows of a prompt are held out together.

    They are not if all rows share one prompt, such as `Write a poem.`, since only their answers can then be new.
    """
    prompts = examples.prompt_digests
    return wanted.settings.hold_out_by == "prompt" and bool((prompts != prompts[0]).any())


def _draw(wanted: Wanted, examples: ExampleSet, seed: int, earlier_prompts: NDArray[np.uint64]) -> Mask:
    """Draws one source's held-out examples. `earlier_prompts` are those that earlier sources hold out."""
    rows = examples.row_numbers
    # The pieces of a split text are held out together, unless that text is the only row.
    if rows[-1] == 0 and not examples.runs.follows.any():
        rows = np.arange(len(examples))
    total = int(rows[-1]) + 1
    count = max(round(wanted.settings.eval_fraction * total), 1)
    if count >= total:
        raise DataError(
            f"{wanted.key}.eval_fraction: holding out {count} of {total} rows leaves none to train on. Lower it, or "
            "add rows."
        )
    # The raw stream is stable across NumPy's versions. The jump keeps it apart from the one that orders epoch 0.
    order = np.argsort(np.random.PCG64(seed).jumped().random_raw(total), kind="stable")
    if not _goes_by_prompt(wanted, examples):
        return np.isin(rows, order[:count])

    # Rows are grouped by prompt, and whole groups are taken in the shuffled order until there are enough rows.
    first_examples = np.searchsorted(rows, np.arange(total))
    prompts, group_of_row, sizes = np.unique(
        examples.prompt_digests[first_examples], return_inverse=True, return_counts=True
    )
    is_chosen = np.isin(prompts, earlier_prompts)
    missing = count - int(sizes[is_chosen].sum())
    largest = max(count, int(sizes.min()))  # One very common prompt must not take most of the data with it.
    for group in group_of_row[order]:
        if missing <= 0:
            break
        if not is_chosen[group] and sizes[group] <= largest:
            is_chosen[group] = True
            missing -= sizes[group]
    return is_chosen[group_of_row[rows]]
