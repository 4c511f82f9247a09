"""`llmft eval`: measures the trained model and its base on the same examples, with the evaluator that training uses.

Only one model is loaded at a time. The model of step 0 goes first, if the objective compares with it and it is not the
base. Then comes the base, and then the trained model.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial

from llmft import plugins
from llmft.config.recipe import Recipe
from llmft.data.store.example_set import ExampleSet
from llmft.data.store.example_source import ExampleSource
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.device import release_memory
from llmft.distributed.topology import Degrees, Topology
from llmft.engine.sampling import Decoding
from llmft.errors import DataError, LlmftError, ModelError, RecipeError
from llmft.inference import eval_sets, report
from llmft.inference.loaded_model import LoadedModel, ModelLoader
from llmft.inference.model_source import ModelSource
from llmft.inference.options import EvalOptions
from llmft.inference.report import Measured, Report, SetResults, write_examples
from llmft.io import console
from llmft.io.progress import showing_progress
from llmft.layout.blueprint import Blueprint
from llmft.layout.data_fit import most_tokens
from llmft.layout.engine_loader import head_for
from llmft.layout.model_spec import ModelSpec
from llmft.layout.teacher import specify_teacher
from llmft.model.forward.heads import Head
from llmft.objectives.base import Objective, RowKind, Sampling
from llmft.objectives.plugged import Plugged
from llmft.objectives.sft import Sft
from llmft.rollouts.collector import Rollouts
from llmft.rollouts.setup import check_rollouts, make_rollouts
from llmft.training.evaluator import Evaluator, ExampleResult
from llmft.types.examples import Example
from llmft.types.scores import Scores

START_WEIGHTS = "objective/start/"  # the prefix of the weights of step 0 in a checkpoint


def evaluate(options: EvalOptions, topology: Topology) -> None:
    """Runs the whole command. Collective."""
    with redirect_stdout(sys.stderr) if options.as_json else nullcontext():
        report = _Comparison(options, topology).run()
    console.say(json.dumps(report.as_json(), indent=2) if options.as_json else report.as_text())
    if output := options.output:
        on_first_rank(topology.channel, lambda: write_examples(report, output))
        if not options.as_json:
            console.say(f"Each example's result is in {output}, the worst first")


@dataclass
class _Policy:
    """Scores for an objective. The model of step 0 is evaluated first, and its scores are kept for the later models."""

    model: LoadedModel
    head: Head
    most_tokens: int
    start_scores: dict[bytes, Scores]
    is_start: bool

    def score(self, examples: Sequence[Example]) -> Scores:
        return self.model.engine.score(examples, self.head)

    def score_at_start(self, examples: Sequence[Example]) -> Scores:
        token_bytes = b"".join(sequence.content.tobytes() for example in examples for sequence in example.sequences)
        key = hashlib.sha256(token_bytes).digest()
        if self.is_start:
            self.start_scores[key] = self.score(examples)
        return self.start_scores[key]


@dataclass
class _Pass:
    """One objective, with the eval sets as that objective reads them."""

    objective: Objective
    sources: dict[str, ExampleSource]
    start_scores: dict[bytes, Scores] = field(default_factory=dict)

    @classmethod
    def of(cls, objective: Objective, sets: dict[str, ExampleSet]) -> "_Pass":
        sources = {
            label: ExampleSource(examples, examples.fingerprint, objective.uses_reference)
            for label, examples in sets.items()
        }
        return cls(objective, sources)


class _Comparison:
    def __init__(self, options: EvalOptions, topology: Topology) -> None:
        self._options = options
        self._topology = topology
        self._source = ModelSource.of(options)
        self._recipe = eval_sets.recipe_for(self._source, options)
        self._start: Callable[[Degrees], Blueprint] | None = None
        """The model of step 0, if the objective needs scores from it."""
        self._rollouts: Rollouts | None = None

    def run(self) -> Report:
        source = self._source
        layout = self._options.layout
        if layout.precision is None and any(override.startswith("precision=") for override in self._options.overrides):
            layout = layout.model_copy(update={"precision": self._recipe.precision})
        if self._recipe.kernels == "portable":
            layout = layout.model_copy(update={"kernels": "portable"})
        passes = self._passes()
        loader = ModelLoader(source, layout, self._topology)

        models: dict[str, Callable[[Degrees], Blueprint]] = {}
        if self._start and self._start != source.base_model:
            models["start"] = self._start
        if source.base and source.base.pretrained:
            models["base"] = source.base_model
        elif not source.base:
            console.notice(
                "the base model is not known here; add model.pretrained_model_name_or_path=... to compare with it"
            )
        models["trained"] = source.trained_model

        results = {label: SetResults(eval_set.data.place) for label, eval_set in passes[0].sources.items()}
        needs_teacher = any(eval_pass.objective.teaching for eval_pass in passes)
        for name, blueprint_for in models.items():

            def describe(
                degrees: Degrees, blueprint_for: Callable[[Degrees], Blueprint] = blueprint_for
            ) -> tuple[Blueprint, ModelSpec | None]:
                blueprint = blueprint_for(degrees)
                return self._with_teacher(blueprint, degrees) if needs_teacher else (blueprint, None)

            model = loader.load(describe)
            is_start = blueprint_for == self._start
            for label in results:
                measured, *others = (self._measure(model, name, eval_pass, label, is_start) for eval_pass in passes)
                for other in others:
                    measured.metrics.update(other.metrics)
                if name != "start":
                    results[label].by_model[name] = measured
            del model
            release_memory()
        return Report(source.checkpoint.path if source.checkpoint else self._options.source, results)

    def _passes(self) -> list[_Pass]:
        """As a rule, one pass gives both the objective's metrics and the loss and accuracy of the answers."""
        recipe = self._recipe
        sampling = recipe.objective.sampling if not isinstance(recipe.objective, Plugged) else None
        if sampling and sampling.is_rewarded:
            return [_Pass.of(recipe.objective, self._prompts(sampling))]
        if sampling:
            return self._passes_of_on_policy_distillation(sampling)
        rows = self._source.prompt_format.row_kind if isinstance(recipe.objective, Plugged) else recipe.objective.rows
        sets = self._sets(eval_sets.with_objective_for(rows, recipe))
        return [self._objective_pass(sets) or _Pass.of(Sft(), sets)]

    def _passes_of_on_policy_distillation(self, sampling: Sampling) -> list[_Pass]:
        """The objective's metric is on the model's answers. If the eval set has answers too, they get another pass."""
        recipe = self._recipe
        objective_pass = self._objective_pass(self._prompts(sampling, is_shown=not recipe.eval_loader))
        if objective_pass and not recipe.eval_loader:
            return [objective_pass]
        if not recipe.eval_loader:
            raise RecipeError(f"this run's rows are prompts, so it has no eval set with answers. {eval_sets.NAME_ONE}")
        try:
            with_answers = _Pass.of(Sft(), self._sets(eval_sets.with_objective_for(RowKind.SINGLE, recipe)))
        except DataError:
            if objective_pass:
                return [objective_pass]
            raise
        return [with_answers, objective_pass] if objective_pass else [with_answers]

    def _sets(self, recipe: Recipe, is_shown: bool = True) -> dict[str, ExampleSet]:
        sets = eval_sets.prepare(recipe, self._source, self._topology, is_shown)
        self._source.gets_images |= any(examples.has_images.any() for examples in sets.values())
        return sets

    def _objective_pass(self, sets: dict[str, ExampleSet]) -> _Pass | None:
        """Returns the pass of the run's objective, or None if its metrics cannot be computed here.

        That is only a notice, so that a run can still be evaluated without its plug-in or its teacher.
        """
        checkpoint = self._source.checkpoint
        if checkpoint is None:  # an export does not record its objective's settings
            return None
        try:
            objective = self._recipe.objective.for_a_run()
            _require_no_state(objective)
            objective_pass = _Pass.of(objective, sets)
            if objective.teaching:
                with console.remarks_to(lambda *remark: None):
                    self._with_teacher(self._source.base_model(Degrees()), Degrees())
            self._start = self._model_of_step_0(objective_pass)
        except LlmftError as error:
            console.notice(f"the metrics of {self._recipe.objective.title} are left out: {error}")
            return None
        return objective_pass

    def _with_teacher(self, blueprint: Blueprint, degrees: Degrees) -> tuple[Blueprint, ModelSpec | None]:
        assert self._source.checkpoint is not None
        trust = {"trust_remote_code": self._source.trust_remote_code}
        recipe = self._recipe.model_copy(update={"model": self._recipe.model.model_copy(update=trust)})
        student, teacher = specify_teacher(recipe, blueprint.spec, degrees, tokenizer=None)
        if teacher and teacher.base.fingerprint != self._source.checkpoint.identity.teacher_fingerprint:
            raise ModelError(f"objective.teacher: {teacher.base.name} has other weights than in training.")
        return replace(blueprint, spec=student), teacher

    def _model_of_step_0(self, objective_pass: _Pass) -> Callable[[Degrees], Blueprint] | None:
        """Returns None if the objective needs no such model, or if the checkpoint has its scores of these examples."""
        source = self._source
        checkpoint = source.checkpoint
        assert checkpoint is not None
        is_needed = objective_pass.objective.uses_start_weights
        for eval_set in objective_pass.sources.values():
            if eval_set.reference is not None:
                if (name := f"objective/{eval_set.name}") in checkpoint.shapes:
                    eval_set.reference.copy_(checkpoint.read(name))
                is_needed |= bool(eval_set.reference[: self._recipe.most_eval_examples].isnan().any())
        if not is_needed:
            return None
        if any(name.startswith(START_WEIGHTS) for name in checkpoint.shapes):
            return lambda degrees: source.trained_model(degrees, START_WEIGHTS)
        if not source.began_as_its_base:
            raise RecipeError(
                "they compare with the weights that the run began with, and its checkpoint has their scores only for "
                "the eval set of training."
            )
        return source.base_model

    def _measure(self, model: LoadedModel, name: str, eval_pass: _Pass, label: str, is_start: bool) -> Measured:
        objective = eval_pass.objective
        eval_set = eval_pass.sources[label]
        tokenizer = self._source.tokenizer
        longest = most_tokens(self._recipe, model.spec)
        policy = _Policy(model, head_for(objective, model.teacher), longest, eval_pass.start_scores, is_start)
        roll_out = self._roll_out(model, objective)
        evaluator = Evaluator(objective, policy, model.engine.topology, roll_out, self._recipe.most_eval_examples)
        indices = evaluator.indices_of(eval_set)
        if is_start and eval_set.reference is not None:
            for part in eval_set.in_parts(indices):
                eval_set.reference[part] = policy.score(eval_set.take(part)).sequence_log_probs.float().cpu()

        results: list[ExampleResult] = []
        with showing_progress(f"{name}, {'answering' if roll_out else 'scoring'}", len(indices)) as advance:

            def keep(result: ExampleResult) -> None:
                results.append(result)
                advance(1)

            totals = evaluator.evaluate(eval_set, self._step, keep)
        if objective.sampling and objective.sampling.is_rewarded:
            return Measured({"reward": totals["reward"]}, report.describe_samples(results, tokenizer))
        objective_metrics = {} if isinstance(objective, Sft) else _renamed(totals, objective)
        if roll_out:
            return Measured(objective_metrics, report.describe_samples(results, tokenizer))

        # An answer that is labelled false should not be likely, so it is left out of the loss and the accuracy.
        results = [result for result in results if result.example.values.get("label", True)]
        if not results:
            raise RecipeError(f"the eval set has no answer that is labelled true. {eval_sets.NAME_ONE}")
        measured = report.measure_answers(results)
        if self._recipe.eval_exact_match and name != "start":
            measured.metrics["exact_match"] = report.exact_match(model, tokenizer, results, f"{name}, matching")
        if self._options.output and name == "trained":
            answers = report.last_answers(model, tokenizer, results, self._options.max_new_tokens, f"{name}, answering")
            for described, answer in zip(measured.examples.values(), answers, strict=True):
                described.update(answer)
        extra_metrics = {key: value for key, value in objective_metrics.items() if key not in measured.metrics}
        return Measured(measured.metrics | extra_metrics, measured.examples)

    def _roll_out(
        self, model: LoadedModel, objective: Objective
    ) -> Callable[[ExampleSource, list[int], int], list[Example]] | None:
        if not (self._rollouts and objective.sampling):
            return None
        decoding = replace(self._rollouts.decoding, max_total_tokens=most_tokens(self._recipe, model.spec))
        if model.teacher:  # sample only ids that the teacher's embedding has
            vocab_size = model.teacher.scorer.transformer.config.get_text_config().vocab_size
            decoding = replace(decoding, vocab_size=vocab_size)
        return partial(replace(self._rollouts, decoding=decoding).evaluate, model.sampler)

    def _prompts(self, sampling: Sampling, is_shown: bool = True) -> dict[str, ExampleSet]:
        """Reads the eval sets as prompts, and refuses a wrong reward or tool before the models load."""
        recipe = self._recipe
        source = self._source
        sets = self._sets(recipe, is_shown)
        decoding = Decoding(source.stop_token_ids, sampling.max_new_tokens)
        data = list(sets.values())
        processor = source.processor if source.gets_images else None
        self._rollouts = make_rollouts(
            recipe,
            source.tokenizer,
            processor,
            source.prompt_format,
            decoding,
            data,
            self._step,
            self._topology.channel,
        )
        check_rollouts(self._rollouts, recipe, data, self._step)
        return sets

    @property
    def _step(self) -> int:
        """Reward functions are told that this is the run's last step."""
        return self._source.checkpoint.progress.step if self._source.checkpoint else 1


def _renamed(totals: dict[str, float], objective: Objective) -> dict[str, float]:
    """Renames the objective's loss, for example to `dpo_loss`, since `loss` here is the answers' cross-entropy."""
    prefix = "objective" if isinstance(objective, Plugged) else objective.name
    return {f"{prefix}_loss" if name == "loss" else name: value for name, value in totals.items()}


def _require_no_state(objective: Objective) -> None:
    if isinstance(objective, Plugged) and type(objective.plugin).state_dict is not plugins.Objective.state_dict:
        raise RecipeError("it has a state, which only training restores.")
