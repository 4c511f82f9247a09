"""The `callbacks` and `loggers` sections."""

from typing import Any, Literal

from pydantic import field_validator

from llmft.config.durations import Duration, Time
from llmft.types.section import Count, Integer, NonNegative, Positive, Section, Text, Texts

TimeUnit = Literal["seconds", "minutes", "hours", "days"]


def _on_or_off(value: Any) -> Any:
    """Reads `true` as a section with its defaults, and `false` as no section."""
    if isinstance(value, bool):
        return {} if value else None
    return value


class SpeedMonitor(Section):
    window_size: Count = 100
    """The steps that throughput is averaged over."""
    time_unit: TimeUnit = "hours"
    """The unit of `time/train`."""
    gpu_flops_available: Positive | None = None
    """One device's peak FLOP/s, for `throughput/device/mfu`. Default: from the data sheet, for common GPUs."""


class RuntimeEstimator(Section):
    skip_batches: Integer = 1
    """The first steps, which are left out of the estimate."""
    time_unit: TimeUnit = "hours"
    """The unit of `time/remaining_estimate`."""


class Switch(Section):
    """A callback that has no settings."""


class HfCheckpointer(Section):
    save_folder: Text
    """Exports go to `<save_folder>/huggingface/<huggingface_folder_name>`."""
    save_interval: Time = Duration(1, "dur")
    """How often to export, besides at the end."""
    huggingface_folder_name: Text = "ba{batch}"
    """Takes `{batch}`, `{epoch}` and `{run_name}`."""
    precision: Literal["float32", "float16", "bfloat16"] = "float32"
    """The type of the exported weights."""
    overwrite: bool = True
    """Replace an export of the same name."""


class EarlyStopper(Section):
    monitor: Literal["eval_loss", "LanguageCrossEntropy", "LanguagePerplexity"] = "eval_loss"
    """Has no effect, since `best_by` decides. The other two are llm-foundry's names for the eval loss."""
    patience: Count = 1
    """Stop after this many evaluations in a row without a new best."""
    min_delta: NonNegative = 0.0
    """The smallest gain that counts."""


class GenerateCallback(Section):
    prompts: Texts = ()
    """Default: the first two eval examples."""
    interval: Time | None = None
    """Default: at each evaluation."""
    max_new_tokens: Count = 64
    """The longest answer."""


class Callbacks(Section):
    speed_monitor: SpeedMonitor | None = None
    """Log rolling throughput."""
    lr_monitor: Switch | None = None
    """Log each parameter group's learning rate."""
    memory_monitor: Switch | None = None
    """Log peak memory."""
    optimizer_monitor: Switch | None = None
    """Log the norm of the trainable weights."""
    runtime_estimator: RuntimeEstimator | None = None
    """Log the time left."""
    hf_checkpointer: HfCheckpointer | None = None
    """Export during training: the adapter with LoRA, else the whole model."""
    early_stopper: EarlyStopper | None = None
    """Stop when `best_by` no longer improves. The best step is saved, and the run then stands for it."""
    generate_callback: GenerateCallback | None = None
    """Print sample answers during training."""

    @field_validator("*", mode="before")
    @classmethod
    def _true_and_false(cls, value: Any) -> Any:
        return _on_or_off(value)


class Wandb(Section):
    project: Text | None = None
    """Default: `$WANDB_PROJECT`, else `llmft`."""
    entity: Text | None = None
    """The team or user."""
    group: Text | None = None
    """A group of runs."""
    name: Text | None = None
    """Default: `run_name`."""
    tags: Texts = ()
    """The run's tags."""
    init_kwargs: dict[str, Any] = {}
    """More arguments of `wandb.init`."""


class TensorBoard(Section):
    log_dir: Text | None = None
    """The files go to `<log_dir>/<run_name>`. Default: `<save_folder>/tensorboard`."""


class Mlflow(Section):
    tracking_uri: Text | None = None
    """A server, a database such as `sqlite:///mlflow.db`, or a folder. Default: MLflow's own."""
    experiment_name: Text | None = None
    """Default: `$MLFLOW_EXPERIMENT_NAME`, else `llmft`."""
    run_name: Text | None = None
    """Default: the top-level `run_name`."""
    run_group: Text | None = None
    """Becomes the tag `run_group`."""
    tags: dict[str, Any] = {}
    """The run's tags."""
    rename_metrics: dict[str, Text] = {}
    """Other names for some metrics."""
    ignore_metrics: Texts = ()
    """Patterns, such as `throughput/*`, of metrics to leave out."""
    ignore_hyperparameters: Texts = ()
    """Patterns of recipe keys to leave out."""


class Loggers(Section):
    wandb: Wandb | None = None
    """Log to Weights & Biases."""
    tensorboard: TensorBoard | None = None
    """Write TensorBoard's event files. Needs `llmft[tensorboard]`."""
    mlflow: Mlflow | None = None
    """Log to MLflow. Needs `llmft[mlflow]`."""

    @field_validator("*", mode="before")
    @classmethod
    def _true_and_false(cls, value: Any) -> Any:
        return _on_or_off(value)
