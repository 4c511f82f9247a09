"""Says how a resumed run differs from the one that saved its checkpoint, and forgets what no longer holds."""

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.differences import Difference, differences, environment_digests
from llmft.config.recipe import Recipe

_EVAL_RECORD = ("eval_loss", "best_eval_loss", "best_step", "best_epoch", "eval_loss_to_beat")


def announce_resume(checkpoint: Checkpoint, recipe: Recipe, identity: RunIdentity) -> Progress:
    """Returns the progress to go on from."""
    saved, progress = checkpoint.identity, checkpoint.progress
    changed = differences(checkpoint.recipe, recipe.written)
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
    return progress.model_copy(update=dict.fromkeys(_EVAL_RECORD) | {"evals_since_best": 0})


def _eval_loss_means_something_else(saved: RunIdentity, identity: RunIdentity, changed: list[Difference]) -> bool:
    keys = ["objective."]
    if saved.eval_fingerprint is None:  # the first release did not record it, so only the recipe can tell
        keys += ["eval_loader", "eval_subset_num_batches"]
    elif saved.eval_fingerprint != identity.eval_fingerprint:
        return True
    return any(difference.key.startswith(tuple(keys)) for difference in changed)
