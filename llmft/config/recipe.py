"""The schema of a recipe. Each field is a key, and its docstring is its entry in docs/reference/recipe.md."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from llmft.config.data import DatasetKeys, Loader
from llmft.config.durations import Duration, Time
from llmft.config.model import Model, Tokenizer
from llmft.config.monitoring import Callbacks, Loggers
from llmft.config.objective import BY_NAME, DEFAULT, NamedObjective
from llmft.config.optim import Algorithms, Optimizer, Scheduler
from llmft.config.parallel import ContextParallel, Fsdp, Layout, PipelineParallel, TensorParallel
from llmft.config.sweep import Overrides, Sweep
from llmft.errors import RecipeError
from llmft.io import console
from llmft.io.user_code import trust_names_in
from llmft.objectives.base import RowKind
from llmft.types.criterion import Criterion
from llmft.types.section import Count, Integer, NonNegative, Positive, Section, Seed, Text, Texts

USUAL_SEQ_LEN = 2048
"""The length that is assumed where one is needed and the recipe has no `max_seq_len`."""


class Recipe(Section):
    run_name: Text = "run"
    """Default: `$RUN_NAME`, else the recipe's file name."""
    seed: Seed = 17
    """Seeds the data order, new weights and dropout."""
    model: Model
    tokenizer: Tokenizer = Tokenizer()
    objective: NamedObjective = BY_NAME[DEFAULT].model_validate({})
    max_seq_len: Count | None = None
    """The longest example, in tokens. Without it nothing is cut, unless `overlong` is set, which then cuts at 2048."""
    train_loader: Loader
    eval_loader: tuple[Loader, ...] = ()
    """One loader with the keys of `train_loader`, or a list of them with labels. Its rows are formatted as the
    training rows are, unless it says otherwise."""

    max_duration: Time = Duration(1, "ep")
    """How long to train."""
    global_train_batch_size: Count = 16
    """The examples in a step, over all ranks."""
    device_train_microbatch_size: Literal["auto"] | Count = "auto"
    """A microbatch holds at most this many times `max_seq_len`, or 2048, tokens. It never changes the result."""
    train_subset_num_batches: Literal[-1] | Count = -1
    """The most steps in an epoch. -1 is all."""
    optimizer: Optimizer = Optimizer()
    scheduler: Scheduler = Scheduler()
    algorithms: Algorithms = Algorithms()
    skip_non_finite_steps: Annotated[Integer, Field(ge=0)] = 0
    """How many steps of the whole run may have a loss or gradient that is not finite. Their updates are skipped."""
    precision: Literal["fp32", "amp_bf16", "amp_fp16"] | None = None
    """Default: `amp_bf16` on GPUs that have it, else `fp32`. `bf16` and `fp16` are synonyms."""

    adapters: dict[str, Overrides | None] | None = None
    """Train several adapters over one base: each name with its overrides of this recipe, by dotted key."""
    sweep: Sweep | None = None
    """Train an adapter for each combination of some settings, and stop the worse ones early."""

    fsdp_config: Fsdp | None = None
    """Leave out for DDP."""
    tp_config: TensorParallel = TensorParallel()
    pp_config: PipelineParallel = PipelineParallel()
    cp_config: ContextParallel = ContextParallel()
    activation_checkpointing: bool | Literal["auto"] | None = None
    """Recompute blocks in backward: slower, and far less memory. `auto`, the default on GPUs, recomputes only as many
    as memory demands. On a CPU the default is `false`."""
    kernels: Literal["auto", "portable"] = "auto"
    """`auto` uses each fast kernel that passes its check on the device. `portable` turns them all off."""
    compile: bool = False
    """Run each block through `torch.compile`."""
    share_prefixes: bool = True
    """Compute tokens once that several examples of a microbatch start with."""
    dist_timeout: Positive = 600.0
    """The seconds after which a rank that is silent, or is stuck in a step or in writing a file, ends the job."""

    eval_interval: Time = Duration(1, "ep")
    """How often to evaluate, besides at the end. 0 is never."""
    eval_first: bool = False
    """Also evaluate before the first step."""
    eval_subset_num_batches: Literal[-1] | Count = -1
    """Evaluate on the first this many times `global_train_batch_size` examples. -1 is all."""
    device_eval_batch_size: Count | None = None
    """The microbatch size in evaluation. Default: as in training."""
    eval_exact_match: bool = False
    """`llmft eval` also generates each answer and compares it with the data's."""
    eval_metrics: Texts = ()
    """Functions with a reward's signature, as `module:function`. They judge greedy answers to every learned turn of the
    eval sets, and each is logged as `eval_NAME`. See [Evaluation](evaluation.md#task-metrics)."""
    eval_max_new_tokens: Count | None = None
    """The longest answer that `eval_metrics` get. Default: twice the eval sets' longest and at least 64, or the
    objective's `max_new_tokens`."""
    best_by: Text = "eval_loss"
    """The eval column that decides the best checkpoint, early stopping and a sweep. Higher is better, except for a loss
    or with a minus, as in `-eval_errors`."""

    save_folder: Text = "runs/{run_name}"
    """Where checkpoints and `metrics.jsonl` go; local or `s3://`."""
    save_interval: Time = Duration(1000, "ba")
    """How often to save, besides at the end."""
    autosave_minutes: NonNegative = 30.0
    """Also save after this long without a save. Such a checkpoint goes once a later one is whole. 0 is never."""
    save_num_checkpoints_to_keep: Literal[-1] | Count = -1
    """Remove older checkpoints beyond this many. -1 keeps all."""
    save_best: bool = False
    """Also save at each new best by `best_by`, and keep that checkpoint. `early_stopper` does that too."""
    save_overwrite: bool = False
    """Start anew in a folder that holds checkpoints, and remove them."""
    save_weights_only: bool = False
    """Leave out the optimizer state. Such checkpoints export, but do not resume."""
    autoresume: bool = False
    """Continue from the newest whole checkpoint in `save_folder`, if there is one. That wins over `load_path`."""
    load_path: Text | None = None
    """A checkpoint, or a run folder, to continue from."""
    load_weights_only: bool = False
    """Take only the weights from `load_path`, and start at step 0."""

    progress_bar: bool = True
    """Show a progress bar on a terminal, in place of plain lines."""
    log_to_console: bool = True
    """Print plain lines where there is no progress bar."""
    console_log_interval: Time = Duration(1, "ba")
    """How often to print a line."""
    callbacks: Callbacks = Callbacks()
    loggers: Loggers = Loggers()

    _written: dict[str, Any] = PrivateAttr(default_factory=dict)
    _as_given: dict[str, Any] = PrivateAttr(default_factory=dict)
    _secrets: dict[str, str] = PrivateAttr(default_factory=dict)
    _stated: dict[str, Any] = PrivateAttr(default_factory=dict)
    _notices: tuple[str, ...] = PrivateAttr(default=())
    _adapter_recipes: dict[str, "Recipe"] = PrivateAttr(default_factory=dict)
    _plugin_callbacks: dict[str, dict[str, Any]] = PrivateAttr(default_factory=dict)
    _in_memory: dict[str, Callable[..., Any]] = PrivateAttr(default_factory=dict)

    @property
    def plugin_callbacks(self) -> dict[str, dict[str, Any]]:
        """The arguments of each `module:Class` under `callbacks`."""
        return self._plugin_callbacks

    @property
    def adapter_recipes(self) -> dict[str, "Recipe"]:
        """Each adapter's recipe by name, with `adapters` or `sweep`. Only the shared keys then count in this one."""
        return self._adapter_recipes

    @property
    def runs(self) -> list["Recipe"]:
        """The recipe of each run folder that this one trains: those of its adapters, or else itself."""
        return list(self._adapter_recipes.values()) or [self]

    @property
    def layout(self) -> Layout:
        return Layout.model_construct(**{key: getattr(self, key) for key in Layout.model_fields})

    def to_message(self) -> dict[str, Any]:
        """Returns the recipe as JSON for another process. The secrets are included, so it must never be stored."""
        adapters = {name: recipe.to_message() for name, recipe in self._adapter_recipes.items()}
        return {
            "keys": self.model_dump(mode="json", exclude_unset=True),
            "written": self._written,
            "as_given": self._as_given,
            "secrets": self._secrets,
            "stated": self._stated,
            "plugins": self._plugin_callbacks,
            "adapters": adapters,
        }

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> Self:
        recipe = cls.model_validate(message["keys"])
        recipe._written = message["written"]
        recipe._as_given = message["as_given"]
        recipe._secrets = message["secrets"]
        recipe._stated = message["stated"]
        recipe._plugin_callbacks = message["plugins"]
        console.keep_secret(recipe._secrets)
        recipe._adapter_recipes = {name: cls.from_message(adapter) for name, adapter in message["adapters"].items()}
        return recipe

    @property
    def written(self) -> dict[str, Any]:
        """The keys as the user wrote them, with overrides and without secrets: what a checkpoint records."""
        return self._written

    @property
    def as_given(self) -> dict[str, Any]:
        """`written` with its secrets, to load it again with other overrides. It must never be stored or shown."""
        return self._as_given

    def vouch_for_its_code(self) -> None:
        """Allows the code that this recipe names to be imported.

        Call it for a recipe from the user's own file or command line, and never for one that a checkpoint holds.
        """
        trust_names_in([json.dumps(self.to_message(), ensure_ascii=False)])

    @property
    def in_memory(self) -> dict[str, Callable[..., Any]]:
        """The functions and classes that the recipe was given in Python, by the names that it has for them."""
        return self._in_memory

    @property
    def trusts_remote_code(self) -> bool:
        """Whether the recipe lets the model or the tokenizer run code that comes with it."""
        return self.model.trust_remote_code or bool(self.tokenizer.kwargs.get("trust_remote_code"))

    @property
    def stated(self) -> dict[str, Any]:
        """The values that the user gave, by dotted key in the schema's spelling. All others are defaults."""
        return self._stated

    def with_default_rate(self) -> Self:
        """Returns the recipe with the objective's usual learning rate, unless it gives a rate itself."""
        if "lr" in self.optimizer.model_fields_set:
            return self
        rate = self.objective.learning_rate
        if self.model.uses_lora:  # adapters need a higher rate than a full fine-tune does
            rate *= 10
        if self.optimizer.name == "decoupled_lionw":  # Lion moves each weight by the whole rate, so it needs less
            rate /= 10
        return self.model_copy(update={"optimizer": self.optimizer.model_copy(update={"lr": float(f"{rate:g}")})})

    @property
    def times(self) -> dict[str, Duration]:
        """The run's length, its intervals and its schedule's times, by key."""
        values = [*self, *((f"scheduler.{key}", value) for key, value in self.scheduler)]
        return {key: value for key, value in values if isinstance(value, Duration)}

    @property
    def criterion(self) -> Criterion:
        return Criterion.of(self.best_by)

    @property
    def metric_names(self) -> list[str]:
        """The names under which `eval_metrics` are logged."""
        return [name.partition(":")[2] for name in self.eval_metrics]

    def check_eval_keys(self) -> None:
        """Refuses `eval_metrics` or a `best_by` that cannot work. It imports a plug-in objective, for its metrics."""
        if not (self.eval_metrics or "best_by" in self.model_fields_set):
            return
        names = [*self.objective.eval_metrics, *(["macro_f1"] if self.objective.rows == RowKind.CLASS else [])]
        for name in self.metric_names:
            if name in (*names, "examples", "label", "perplexity", "cut_off_share"):
                raise RecipeError(f"eval_metrics: eval_{name} is taken. Give the function another name.")
            names.append(name)
        if self.criterion.name not in names:
            raise RecipeError(
                f"best_by: this run logs no eval_{self.criterion.name}. It logs eval_{', eval_'.join(names)}; "
                "eval_metrics adds more."
            )
        if not (self.train_loader.dataset.holds_out or self.eval_loader):
            key = "eval_metrics" if self.eval_metrics else "best_by"
            raise RecipeError(f"{key} needs evaluations. Add eval_loader or train_loader.dataset.eval_fraction.")

    @property
    def keeps_best(self) -> bool:
        return self.save_best or self.callbacks.early_stopper is not None

    @property
    def notices(self) -> tuple[str, ...]:
        return self._notices

    @property
    def most_eval_examples(self) -> int | None:
        batches = self.eval_subset_num_batches
        return batches * self.global_train_batch_size if batches > 0 else None

    def recomputation(self, is_gpu: bool) -> bool | Literal["auto"]:
        """Resolves `activation_checkpointing`, which has two places in a recipe. The one that recomputes more wins."""
        written = (self.activation_checkpointing, self.fsdp_config and self.fsdp_config.activation_checkpointing)
        if True in written:
            return True
        if "auto" in written or (is_gpu and False not in written):
            # Offloaded activations look free to a GPU, and would fill the host.
            return True if self.fsdp_config and self.fsdp_config.activation_cpu_offload else "auto"
        return False

    def length_limit(self, source: DatasetKeys) -> int | None:
        """Returns the most tokens that an example of this source may have, or None if there is no limit."""
        return source.max_seq_len or self.max_seq_len or (None if source.overlong == "auto" else USUAL_SEQ_LEN)

    def length_limit_of(self, *loaders: Loader) -> int | None:
        limits = [self.length_limit(source) for loader in loaders for source in loader.dataset.sources]
        return max(filter(None, limits)) if all(limits) else None

    def seq_len_of(self, loader: Loader) -> int:
        """Returns the length in which microbatches are counted, and which a plan assumes if it cannot read the data."""
        return max(self.length_limit(source) or USUAL_SEQ_LEN for source in loader.dataset.sources)

    @field_validator("precision", mode="before")
    @classmethod
    def _precision_synonyms(cls, value: Any) -> Any:
        synonyms = {"bf16": "amp_bf16", "fp16": "amp_fp16"}
        return synonyms.get(value.lower(), value.lower()) if isinstance(value, str) else value

    @field_validator("max_duration")
    @classmethod
    def _is_a_length(cls, duration: Duration) -> Duration:
        if duration.unit == "dur" or not duration.amount:
            raise ValueError(f"'{duration}' is not a length of training; write one such as 1ep or 100ba")
        return duration

    @field_validator("eval_metrics")
    @classmethod
    def _are_functions(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not all(name.partition(":")):
                raise ValueError(f"'{name}' is not module:function. Write a name such as llmft.metrics:tool_name")
        return names

    @field_validator("save_folder", "load_path")
    @classmethod
    def _is_a_known_place(cls, path: str | None) -> str | None:
        if path and (placeholder := re.search(r"\{\w*\}", path)):
            raise ValueError(f"{placeholder.group()} is not a placeholder here; only {{run_name}} is")
        if path and "://" in path and not path.startswith("s3://"):
            raise ValueError(f"{path.partition('://')[0]}:// is not supported; use a local path or s3://")
        return path

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        holds_out = self.train_loader.dataset.holds_out
        if holds_out and self.eval_loader:
            raise ValueError("train_loader.dataset.eval_fraction and eval_loader both name the eval set; remove one")
        if any(loader.dataset.holds_out for loader in self.eval_loader):
            raise ValueError("eval_loader.dataset.eval_fraction has no effect; it belongs to train_loader.dataset")
        labels = [loader.label for loader in self.eval_loader]
        if len(labels) > 1 and (None in labels or len(set(labels)) < len(labels)):
            raise ValueError("eval_loader is a list, so give each item a label of its own")
        for key, is_set in (("save_best", self.save_best), ("callbacks.early_stopper", self.callbacks.early_stopper)):
            if is_set and not ((holds_out or self.eval_loader) and self.eval_interval.amount):
                raise ValueError(f"{key} needs evaluations; add eval_loader or train_loader.dataset.eval_fraction")
        if (sampling := self.callbacks.generate_callback) and not (sampling.prompts or holds_out or self.eval_loader):
            raise ValueError("callbacks.generate_callback has no eval set to take prompts from; list some as prompts")
        if self.objective.head_labels and (self.eval_metrics or self.callbacks.generate_callback):
            key = "eval_metrics" if self.eval_metrics else "callbacks.generate_callback"
            raise ValueError(f"{key} needs a model that writes, and a {self.objective.title} does not; remove it")
        if self.model.router_aux_loss_coef and not self.objective.uses_router_losses:
            name = self.objective.name
            raise ValueError(f"model.router_aux_loss_coef does not work with objective.name: {name}; remove it")
        if self.global_train_batch_size < self.objective.smallest_step:
            raise ValueError(
                f"global_train_batch_size: {self.objective.name} compares a step's rows with each other, so it needs "
                f"{self.objective.smallest_step} or more"
            )
        if self.objective.sampling and (timed := self._time_in_tokens()):
            raise ValueError(f"{timed} cannot be in tokens, which are not known before sampling; use ba, sp or ep")
        if self.autoresume and (self.save_overwrite or self.save_weights_only):
            other = "save_overwrite" if self.save_overwrite else "save_weights_only"
            raise ValueError(f"autoresume needs the training state that {other} throws away; remove one of the two")
        return self

    def _time_in_tokens(self) -> str | None:
        """Returns the key of a time that is given in tokens, and that must be turned into steps before training."""
        needed = ("max_duration", "scheduler.")
        return next((key for key, time in self.times.items() if key.startswith(needed) and time.unit == "tok"), None)
