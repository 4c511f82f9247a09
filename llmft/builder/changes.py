"""Says how a resumed run differs from the one that saved its checkpoint, and forgets what no longer holds."""

import re

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.differences import Difference, differences, environment_digests
from llmft.config.recipe import Recipe
from llmft.data.preparing import Data
from llmft.version import VERSION

_EVAL_RECORD = ("eval_loss", "eval_step", "best_eval_loss", "best_step", "best_epoch", "eval_loss_to_beat")
_DECIDES_THE_DATA = re.compile(r"(train_loader\.dataset|tokenizer)\..*|max_seq_len|seed")


def announce_resume(checkpoint: Checkpoint, recipe: Recipe, identity: RunIdentity) -> Progress:
    """Returns the progress to go on from."""
    saved, progress = checkpoint.identity, checkpoint.progress
    changed = _differences(checkpoint, recipe)
    digests, listed = environment_digests(recipe.written, saved.run_id), {difference.key for difference in changed}
    changed += [
        Difference(key, "the environment gives it another value")
        for key, digest in saved.environment_digests.items()
        if digests.get(key, digest) != digest and key not in listed
    ]
    console.say(f"Resuming from {checkpoint.path}")
    if changed:
        lines = "".join(f"\n  {difference.key}: {difference.change}" for difference in changed)
        console.notice(f"the recipe differs from the checkpoint's:{lines}")

    if progress.best_eval_loss is None or not _eval_loss_means_something_else(saved, identity, changed):
        return progress
    message = "the eval set or its loss has changed, so the best eval loss and early stopping start afresh"
    if progress.best_step:
        message += f"; ep{progress.best_epoch}-ba{progress.best_step} no longer counts as the best checkpoint"
    console.notice(message)
    return progress.model_copy(update=dict.fromkeys(_EVAL_RECORD) | {"evals_since_best": 0, "eval_losses": {}})


def _eval_loss_means_something_else(saved: RunIdentity, identity: RunIdentity, changed: list[Difference]) -> bool:
    keys = ["objective."]
    if saved.eval_fingerprint is None:  # so only the recipe can tell
        keys += ["eval_loader", "eval_subset_num_batches"]
    elif saved.eval_fingerprint != identity.eval_fingerprint:
        return True
    return any(difference.key.startswith(tuple(keys)) for difference in changed)


def explain_other_data(checkpoint: Checkpoint, recipe: Recipe, data: Data) -> str:
    """Why the training data's fingerprint is not the checkpoint's, as far as that can be told, and what restores it."""
    changed = [own for own in _differences(checkpoint, recipe) if _DECIDES_THE_DATA.fullmatch(own.key)]
    listed = "; ".join(f"{difference.key}: {difference.change}" for difference in changed)
    in_recipe = f" The recipe differs in {listed}." if changed else ""
    drawing = ", or the weights and seeds of its mixture" if data.train.mixture else ""
    return (
        "the training data has changed (its rows, or the tokenizer, template or max_seq_len that turn them into "
        f"tokens{drawing}), so its place in the data means nothing.{in_recipe} Restore the data."
        + remark_on_release(checkpoint.identity)
    )


def remark_on_release(saved: RunIdentity) -> str:
    """For a message about a run's data, since a release may mend how a file is read. Empty for a run of this one."""
    if saved.llmft_version == VERSION:
        return ""
    return (
        f" If the files are as they were, this release reads them otherwise than llmft {saved.llmft_version}, which "
        "saved the run. CHANGELOG.md says what has changed, and which keys give the old tokens; that release can "
        "also finish the run."
    )


def _differences(checkpoint: Checkpoint, recipe: Recipe) -> list[Difference]:
    return differences(checkpoint.recipe, recipe.written, checkpoint.identity.settings)
