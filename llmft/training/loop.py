"""The training loop: the same for every objective and every layout."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from llmft.checkpoint.state import Progress
from llmft.config.durations import Duration
from llmft.config.recipe import Recipe
from llmft.data.order import StepOrder
from llmft.data.stream import Batch
from llmft.errors import Interrupted, LlmftError
from llmft.training import signals
from llmft.training.checkpoints import Checkpoints
from llmft.training.evaluation import Evaluator
from llmft.training.reporting import Reporter
from llmft.training.samples import Sampler
from llmft.training.step import Stepper

_COUNTERS = {"ba": "step", "ep": "epoch", "sp": "examples", "tok": "tokens"}


@dataclass
class Trainer:
    recipe: Recipe
    order: StepOrder
    total_steps: int
    batches: Iterator[Batch]
    stepper: Stepper
    evaluator: Evaluator
    sampler: Sampler
    checkpoints: Checkpoints
    reporter: Reporter
    progress: Progress

    def run(self) -> str:
        """Train to the end, and return the last checkpoint. Raises `Interrupted`, after saving, on a signal."""
        with signals.deferred():
            stop_signal = 0
            if self.recipe.eval_first and self.progress.step == 0:
                self._evaluate()
            try:
                while not self._is_done() and not stop_signal:
                    stop_signal = self._step()
            except Exception:
                with suppress(LlmftError, RuntimeError):  # let a save that is under way become whole
                    self.checkpoints.saver.wait()
                raise
            self._save()
            self.checkpoints.saver.wait()
            self.reporter.finish(self.progress, self.checkpoints.latest, is_interrupted=bool(stop_signal))
        if stop_signal:
            raise Interrupted(
                f"{signal.Signals(stop_signal).name} stopped the run after step {self.progress.step}, which is saved "
                f"in {self.checkpoints.latest}. To continue, run the same command with autoresume=true.",
                stop_signal,
            )
        return self.checkpoints.latest

    def _step(self) -> int:
        recipe, before, started = self.recipe, self.progress, time.perf_counter()
        batch = next(self.batches)
        result = self.stepper.step(batch, before)
        position = self.order.position(before.step + 1)
        self._advance(
            step=before.step + 1,
            epoch=position.epoch,
            offset=position.offset,
            examples=before.examples + batch.examples,
            tokens=before.tokens + batch.tokens,
            loss=result.metrics["loss"],
            loss_scale=result.loss_scale,
            steps_at_loss_scale=result.steps_at_loss_scale,
        )
        counts = {"examples": batch.examples, "tokens": batch.tokens, "target_tokens": batch.target_tokens}
        line = {"step": self.progress.step, **result.metrics, **counts, "step_seconds": time.perf_counter() - started}
        self.reporter.step(line, to_console=self._is_due(recipe.console_log_interval, before))
        self.checkpoints.saver.check()

        if self._is_due(recipe.eval_interval, before):
            if result.signal:  # the evaluation may outlast a scheduler's grace period
                self._save()
            self._evaluate()
        sampling, exporting = recipe.callbacks.generate_callback, recipe.callbacks.hf_checkpointer
        if sampling and not result.signal and self._is_due(sampling.interval or recipe.eval_interval, before):
            self.reporter.samples(self.progress.step, self.sampler.generate())
        is_best = recipe.save_best and self.progress.best_step == self.progress.step
        if is_best or self._is_due(recipe.save_interval, before):
            self._save()
        if exporting and self._is_due(exporting.save_interval, before):
            self._save()
            self.reporter.plot()
            self.checkpoints.export_latest(self.progress)
        return 0 if self._is_done() else result.signal

    def _evaluate(self) -> None:
        results = self.evaluator.evaluate(self.stepper.objective)
        if not results:
            return
        self.reporter.evaluation(self.progress.step, results)
        loss, best = next(iter(results.values()))["loss"], self.progress.best_eval_loss
        stopper = self.recipe.callbacks.early_stopper
        to_beat = self.progress.eval_loss_to_beat
        self._advance(eval_loss=loss, evals_since_best=self.progress.evals_since_best + 1)
        if to_beat is None or loss < to_beat - (stopper.min_delta if stopper else 0):
            self._advance(eval_loss_to_beat=loss, evals_since_best=0)
        if best is None or loss < best:
            self._advance(best_eval_loss=loss)
            if self.recipe.save_best and self.progress.step:
                self._advance(best_step=self.progress.step, best_epoch=self.progress.epoch)

    def _save(self) -> None:
        self.checkpoints.save(self.progress, before_manifest=self.reporter.snapshot())

    def _advance(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)

    def _is_done(self) -> bool:
        stopper = self.recipe.callbacks.early_stopper
        has_stalled = stopper is not None and self.progress.evals_since_best >= stopper.patience
        return has_stalled or self.progress.step >= self.total_steps

    def _is_due(self, interval: Duration, before: Progress) -> bool:
        """Whether the last step crossed a multiple of the interval, or ended the run. An interval of 0 never is."""
        if not interval.amount:
            return False
        is_share = interval.unit == "dur"
        every = math.ceil(interval.amount * self.total_steps) if is_share else interval.amount
        counter = "step" if is_share else _COUNTERS[interval.unit]
        return self._is_done() or getattr(before, counter) // every != getattr(self.progress, counter) // every
