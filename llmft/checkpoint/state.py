"""Defines all that a checkpoint holds: what the run is, how far it has come, and its tensors."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from llmft.types.criterion import Criterion
from llmft.types.shards import Shard


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class BaseIdentity(_Record):
    """Holds enough to find the base model again, and to tell whether it is still the same."""

    name: str
    """A Hub id, or the absolute path of a model's folder or of a run."""
    revision: str | None
    """The commit of a Hub model, or the checkpoint of a run."""
    fingerprint: str
    """A digest of the architecture and the weights."""
    pretrained: bool
    config_overrides: dict[str, Any]
    trust_remote_code: bool
    quantization: str | None
    quantizes_experts: bool
    """Whether `quantization` covers fused experts."""
    spares_layers: bool
    """Whether `quantization` leaves out the layers that a 4-bit upload has in 16 bits."""
    labels: list[str] = []
    """The outputs of a classifier's or a reward model's head. A language model has none."""


class RunIdentity(_Record):
    """What a run is, apart from how far it has come."""

    run_id: str
    """A random id, which is also that of the wandb run."""
    run_name: str
    """The run's name. It is left unresolved if it comes from the environment."""
    base: BaseIdentity
    lora: dict[str, Any] | None
    """The adapter's `adapter_config.json`, or None for a full fine-tune."""
    vocab_size: int
    """The number of embedding rows in training. It exceeds the base's if the embedding was grown for new tokens."""
    new_token_ids: list[int]
    """The embedding rows that were initialised for new tokens."""
    stop_token_ids: list[int]
    """The tokens that end an answer in the training data."""
    prompt_format: dict[str, Any]
    """How training turned a prompt into tokens, so that inference can do the same.

    A system message from the environment is not under `system`. Its expression is, under `system_expression`.
    """
    data_fingerprint: str
    """A digest of the training examples' tokens and targets."""
    objective: str
    optimizer: str
    llmft_version: str
    """The version of the release that wrote the checkpoint."""
    settings: dict[str, Any]
    """Every value that affects the result, as it was resolved, by dotted key. A resume takes its defaults from here."""
    means_best: bool = False
    """Whether the run's folder stands for its best checkpoint, as under early stopping, and not for its newest."""
    eval_fingerprint: str | None = None
    """A digest of the examples that decide the best eval loss, or None if they are not known."""
    environment_digests: dict[str, str] = {}
    """A digest of each value that a recipe key took from the environment, salted with `run_id`."""
    input_folders: dict[str, str] = {}
    """The absolute paths of the adapter, the tokenizer and the checkpoint that the recipe named, by key."""
    teacher_fingerprint: str | None = None
    best_by: str = "eval_loss"

    @property
    def criterion(self) -> Criterion:
        return Criterion.of(self.best_by)


class Progress(_Record):
    """How far a run has come: its counters, its position in the data and its random state."""

    step: int = 0
    epoch: int = 0
    offset: int = 0
    """The examples of `epoch` that have been used."""
    repeats_done: int = 0
    """The updates that the examples at `offset` have had, if a rollout gives several."""
    steps_without_signal: int = 0
    """For how many steps from the run's start no sample has been better than another of its group."""
    examples: int = 0
    tokens: int = 0
    order_seed: int | None = None
    """The seed that orders the examples of each epoch. None keeps the file's order."""
    rng_seed: int = 0
    """The whole random state: every microbatch's generator is seeded from this, the step and its place in the step."""
    loss_scale: float = 1.0
    steps_at_loss_scale: int = 0
    skipped_steps: int = 0
    """The steps that made no update, under `skip_non_finite_steps`."""
    loss: float | None = None
    eval_loss: float | None = None
    """The loss of the last evaluation, as the weighted mean over the eval sets that decide what is best.

    Under `best_by`, this and the other fields that pick the best hold that metric. See `types/criterion.py`.
    """
    eval_step: int | None = None
    """The step of the last evaluation."""
    eval_losses: dict[str, float | None] = {}
    """Each eval set's loss in the last evaluation, by label."""
    eval_is_due: bool = False
    """Whether this step's evaluation is still to come. A resume then starts with it."""
    export_is_due: bool = False
    """The same for the export of `hf_checkpointer`."""
    best_eval_loss: float | None = None
    best_step: int | None = None
    best_epoch: int | None = None
    eval_loss_to_beat: float | None = None
    """The last eval loss that counted as a gain for early stopping."""
    evals_since_best: int = 0

    @property
    def has_work_due(self) -> bool:
        return self.eval_is_due or self.export_is_due

    @property
    def current_eval_loss(self) -> float | None:
        """The eval loss of these very weights, if they were evaluated."""
        return self.eval_loss if self.eval_step == self.step else None


@dataclass(frozen=True)
class TrainState:
    """All that one rank hands to a save."""

    identity: RunIdentity
    progress: Progress
    recipe: dict[str, Any]
    """The recipe as the user wrote it, with secrets left unresolved."""
    tokenizer_files: dict[str, bytes]
    """The files that the tokenizer's `save_pretrained` writes, by relative path."""
    tensors: dict[str, Shard]
    """This rank's parts of `model/<parameter>`, `optimizer/<moment>/<parameter>`, `objective/<name>` and
    `hooks/<hook>/<name>`.

    A parameter's name is the one in `named_parameters()` of the plain transformers or PEFT model. Ranks of different
    pipeline stages have different names.
    """
