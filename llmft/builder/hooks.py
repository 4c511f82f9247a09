"""The hooks that a recipe asks for, in the order in which they run after a step."""

from functools import partial

from llmft import device as devices
from llmft.builder.compatibility import most_tokens
from llmft.builder.settling import Settled
from llmft.export.exporting import export_hf
from llmft.model.flops import FlopCount
from llmft.objectives.plugged import Plugged
from llmft.training.hooks.best import BestCheckpoint
from llmft.training.hooks.closing_words import ClosingWords
from llmft.training.hooks.display import Bars, Display
from llmft.training.hooks.early_stopping import EarlyStopping
from llmft.training.hooks.evaluation import Evaluation
from llmft.training.hooks.exporting import Exporting
from llmft.training.hooks.monitors import Monitors
from llmft.training.hooks.plugin import Plugin
from llmft.training.hooks.releasing import Releasing
from llmft.training.hooks.run_logs import MetricsFile, SamplesFile
from llmft.training.hooks.samples import Samples
from llmft.training.hooks.saving import Saving
from llmft.training.hooks.taking_over import TakingOver
from llmft.training.loggers import make_loggers
from llmft.training.task import Hook, Task
from llmft.user_code import is_built_in


def make_hooks(run: Settled, task: Task, bars: Bars) -> list[Hook]:
    recipe, folder, kept_until_step = run.recipe, run.folder, run.kept_until_step
    callbacks, is_first = recipe.callbacks, task.engine.topology.is_first
    # The plot goes into the model card, so a name from the environment stays out of it.
    title = " ".join(filter(None, [recipe.run_name if run.identity.run_name == recipe.run_name else "", task.name]))
    resumed = task.progress if run.start.is_in_folder else None
    metrics_file = MetricsFile(folder, run.identity.run_id, resumed, title) if is_first else None
    hooks: list[Hook] = [Releasing() if task.name else _closing_words(run)]

    # Hooks that add to a step's metrics, or that stop a run by them, go here: before the loggers and the evaluation.
    peak_flops = devices.peak_flops(task.engine.topology.device, task.engine.placement.dtype)
    hooks.append(Monitors(callbacks, FlopCount.of(run.meta.transformer), peak_flops))
    if isinstance(objective := run.objective, Plugged):
        hooks.append(Plugin(objective.name, objective.plugin, objective.model_extra or {}, folder.path))
    hooks += [Plugin(name, own, recipe.plugin_callbacks[name], folder.path) for name, own in run.callbacks.items()]

    hooks.append(TakingOver(folder, kept_until_step))
    if metrics_file:
        hooks.append(metrics_file)
        if run.objective.sampling:
            hooks.append(SamplesFile(folder, run.identity.run_id, resumed))
        hooks += make_loggers(recipe, kept_until_step, metrics_file.lines)
        hooks.append(Display(bars, recipe.log_to_console, recipe.console_log_interval))

    # Whether the run ends with this step depends on its evaluation, so that comes before all else that may be due.
    hooks.append(Evaluation(recipe.eval_interval, recipe.eval_first))
    hooks.append(EarlyStopping(callbacks.early_stopper))
    if sampling := callbacks.generate_callback:
        interval, longest = sampling.interval or recipe.eval_interval, most_tokens(recipe, run.spec)
        hooks.append(Samples(sampling, interval, longest, run.tokenizer, run.data.prompt_format, task))
    hooks += [BestCheckpoint(recipe.keeps_best), Saving(recipe.save_interval)]
    if callbacks.hf_checkpointer:
        export = partial(export_hf, trust_remote_code=recipe.trusts_remote_code)
        hooks.append(Exporting(callbacks.hf_checkpointer, export, metrics_file, recipe.run_name))
    return hooks


def _closing_words(run: Settled) -> ClosingWords:
    recipe = run.recipe
    sources = [source for loader in recipe.eval_loader or [recipe.train_loader] for source in loader.dataset.sources]
    names = [source.preprocessing_fn for source in sources if isinstance(source.preprocessing_fn, str)]
    names += run.objective.sampling.rewards if run.objective.sampling else ()
    has_code = isinstance(run.objective, Plugged) or not all(map(is_built_in, names))
    return ClosingWords(run.folder.path, recipe.run_name, run.progress.step, recipe.trusts_remote_code, has_code)
