"""Says how a resumed run differs from the one that saved its checkpoint, and forgets what no longer holds."""

import re

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.differences import Difference, differences, environment_digests
from llmft.config.recipe import Recipe
from llmft.data.preparing import Data

_EVAL_RECORD = ("eval_loss", "best_eval_loss", "best_step", "best_epoch", "eval_loss_to_beat")
_DECIDES_THE_DATA = re.compile(r"(train_loader\.dataset|tokenizer)\..*|max_seq_len|seed")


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

    if saved.teacher_fingerprint != identity.teacher_fingerprint:
        console.notice("the teacher has other weights or another config than the checkpoint was trained with")

    if progress.best_eval_loss is None or not _eval_loss_means_something_else(saved, identity, changed):
        return progress
    message = "the eval set or its loss has changed, so the best eval loss and early stopping start afresh"
    if progress.best_step:
        message += f"; ep{progress.best_epoch}-ba{progress.best_step} no longer counts as the best checkpoint"
    console.notice(message)
    return progress.model_copy(update=dict.fromkeys(_EVAL_RECORD) | {"evals_since_best": 0})


def _eval_loss_means_something_else(saved: RunIdentity, identity: RunIdentity, changed: list[Difference]) -> bool:
    keys = ["objective."]
    if _is_of_first_release(saved):  # it has no eval_fingerprint, so only the recipe can tell
        keys += ["eval_loader", "eval_subset_num_batches"]
    elif (saved.eval_fingerprint, saved.teacher_fingerprint) != (
        identity.eval_fingerprint,
        identity.teacher_fingerprint,
    ):
        return True
    return any(difference.key.startswith(tuple(keys)) for difference in changed)


def explain_other_data(checkpoint: Checkpoint, recipe: Recipe, data: Data) -> str:
    """Why the training data's fingerprint is not the checkpoint's, as far as that can be told, and what restores it."""
    changed = [own for own in differences(checkpoint.recipe, recipe.written) if _DECIDES_THE_DATA.fullmatch(own.key)]
    listed = "; ".join(f"{difference.key}: {difference.change}" for difference in changed)
    in_recipe = f" The recipe differs in {listed}." if changed else ""
    if misread := explain_misreading(checkpoint, data):
        return f"{misread}{in_recipe} To go on with the old tokens, finish the run with that release."
    drawing = ", or the weights and seeds of its mixture" if data.train.mixture else ""
    explanation = (
        "the training data has changed (its rows, or the tokenizer, template or max_seq_len that turn them into "
        f"tokens{drawing}), so its place in the data means nothing.{in_recipe} Restore the data."
    )
    if (
        recipe.model.pretrained_lora_id_or_path
        and not recipe.tokenizer.name
        and _is_of_first_release(checkpoint.identity)
    ):
        explanation += (
            " The release that began this run took the tokenizer from the base, and not from the adapter: to go "
            f"on with that one, set tokenizer.name: {recipe.model.pretrained_model_name_or_path}."
        )
    return explanation


def explain_misreading(checkpoint: Checkpoint, data: Data) -> str | None:
    """For a run of the first release, whose files now give other tokens although they are the same."""
    if not (_is_of_first_release(checkpoint.identity) and data.changes):
        return None
    return (
        "the training data has changed, because the first release of llmft, which began this run, misread it: "
        f"{'; '.join(data.changes)}."
    )


def _is_of_first_release(identity: RunIdentity) -> bool:
    return identity.eval_fingerprint is None
