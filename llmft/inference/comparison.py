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
from typing import Any

from llmft import plugins
from llmft.config.parallel import Layout
from llmft.config.recipe import Recipe
from llmft.data.store.example_set import ExampleSet
from llmft.data.store.example_source import ExampleSource
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.device import release_memory
from llmft.distributed.topology import Degrees, Topology
from llmft.engine.sampling import Decoding, Sampler
from llmft.errors import DataError, LlmftError, ModelError, RecipeError
from llmft.inference import answers, eval_sets
from llmft.inference.loaded_model import LoadedModel, ModelLoader
from llmft.inference.model_source import ModelSource
from llmft.inference.options import EvalOptions
from llmft.inference.results import Results, SetResults
from llmft.inference.server import Server, same_answers, turns_of
from llmft.io import console
from llmft.io.progress import showing_progress
from llmft.layout.blueprint import Blueprint
from llmft.layout.data_fit import most_tokens, positions_of
from llmft.layout.engine_loader import head_for
from llmft.layout.model_spec import ModelSpec
from llmft.layout.teacher import specify_teacher
from llmft.model.forward.heads import Head
from llmft.objectives.base import Objective, RowKind, Sampling
from llmft.objectives.plugged import Plugged
from llmft.objectives.sft import Sft
from llmft.rollouts.collector import Rollouts
from llmft.rollouts.questions import Ask, TaskMetrics
from llmft.rollouts.setup import check_rollouts, make_rollouts, private_texts
from llmft.training.checkpoints import START_WEIGHTS
from llmft.training.evaluator import Evaluator, ExampleResult, Measured, add_turns
from llmft.training.figures import Figure
from llmft.training.summaries import Summariser
from llmft.types.examples import Example
from llmft.types.scores import Scores

_Model = Callable[[Degrees], Blueprint]
"""Describes one of the models to evaluate, for a layout with these degrees."""


def evaluate(options: EvalOptions, topology: Topology) -> dict[str, Any]:
    """Runs the whole command, and returns what `--json` prints. Collective."""
    with redirect_stdout(sys.stderr) if options.as_json else nullcontext():
        comparison = Comparison(options, topology)
        results = comparison.run()
    console.say(json.dumps(results.as_json(), indent=2) if options.as_json else results.as_text())
    if output := options.output:
        on_first_rank(topology.channel, lambda: results.write_examples(output, shortens_texts=options.scores_only))
        if not options.as_json:
            console.say(f"Each example's result is in {output}, the worst first")
    if topology.is_first and not options.scores_only:
        comparison.leave_for_reports(results)
    return results.as_json()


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


class Comparison:
    """Evaluates the base, the trained model and any server on the same eval sets."""

    def __init__(self, options: EvalOptions, topology: Topology, answers_only: bool = False) -> None:
        """With `answers_only`, neither the base nor the run's objective is loaded. That suffices to check a server."""
        self._answers_only = answers_only
        self._options = options
        self._topology = topology
        self._source = ModelSource.of(options)
        self._recipe = eval_sets.recipe_for(self._source, options)
        if options.scores_only:
            self._recipe = self._recipe.model_copy(update={"eval_metrics": (), "eval_exact_match": False})
        elif self._recipe.eval_metrics and not isinstance(self._recipe.objective, Plugged):
            self._recipe.model_copy(update={"best_by": "eval_loss"}).check_eval_keys()
        self._server = self._connect()
        self._start: _Model | None = None
        """The model of step 0, if the objective needs scores from it."""
        self._rollouts: Rollouts | None = None

    def _connect(self) -> Server | None:
        options = self._options
        source = self._source
        if not options.server:
            return None
        runs_an_agent = not self._answers_only and self._sampling and self._sampling.agent
        if options.scores_only or source.labels or runs_an_agent:
            raise RecipeError("--server compares single answers, so it takes no --scores-only, classifier or agent.")
        if not self._recipe.eval_metrics:  # turns are answered only if some metric judges them
            self._recipe = self._recipe.model_copy(update={"eval_metrics": ("llmft.rewards:exact_match",)})
        return Server(options.server, options.server_model, source.tokenizer, source.prompt_format)

    @property
    def _sampling(self) -> Sampling | None:
        """How the run's objective samples. A plug-in is not asked, since that would import its code."""
        objective = self._recipe.objective
        return None if isinstance(objective, Plugged) else objective.sampling

    def leave_for_reports(self, results: Results) -> None:
        if self._source.checkpoint:
            results.leave_for_reports(self._source.checkpoint, self._recipe.written)

    def run(self) -> Results:
        source = self._source
        passes = self._passes()
        task_metrics = self._task_metrics(passes[0])
        loader = ModelLoader(source, self._layout(), self._topology)
        results = {label: SetResults(eval_set.data) for label, eval_set in passes[0].sources.items()}
        needs_teacher = any(eval_pass.objective.teaching for eval_pass in passes)
        for name, blueprint_for in self._models().items():
            model = loader.load(partial(self._describe, blueprint_for, needs_teacher))
            is_start = blueprint_for == self._start
            for label in results:
                measured, *others = (self._measure(model, name, eval_pass, label, is_start) for eval_pass in passes)
                if name == "start":  # this model only leaves its scores for the others to be compared with
                    continue
                for other in others:
                    measured.figures.update(other.figures)
                if task_metrics:
                    self._add_task_metrics(measured, task_metrics, model.sampler, results[label].examples, name)
                results[label].by_model[name] = measured
            del model
            release_memory()
        if self._server and task_metrics:
            for set_results in results.values():
                set_results.by_model["server"] = self._measure_server(self._server, task_metrics, set_results)
        rows = passes[0].objective.rows
        summariser = Summariser(source.tokenizer, rows, source.stop_token_ids, self._private_texts)
        return Results(source.checkpoint.path if source.checkpoint else self._options.source, results, summariser)

    def _layout(self) -> Layout:
        layout = self._options.layout
        if layout.precision is None and any(override.startswith("precision=") for override in self._options.overrides):
            layout = layout.model_copy(update={"precision": self._recipe.precision})
        if self._recipe.kernels == "portable":
            layout = layout.model_copy(update={"kernels": "portable"})
        return layout

    def _models(self) -> dict[str, _Model]:
        """Returns the models to load, in order. It must follow `_passes`, which finds out whether `start` is needed."""
        source = self._source
        models: dict[str, _Model] = {}
        # A classifier's base has no head to judge with.
        has_base = not (self._options.scores_only or self._answers_only or source.labels)
        if self._start and not (has_base and self._start == source.base_model):
            models["start"] = self._start
        if has_base and source.base and source.base.pretrained:
            models["base"] = source.base_model
        elif has_base and not source.base:
            console.notice(
                "the base model is not known here; add model.pretrained_model_name_or_path=... to compare with it"
            )
        models["trained"] = source.trained_model
        return models

    def _describe(
        self, blueprint_for: _Model, needs_teacher: bool, degrees: Degrees
    ) -> tuple[Blueprint, ModelSpec | None]:
        blueprint = blueprint_for(degrees)
        return self._with_teacher(blueprint, degrees) if needs_teacher else (blueprint, None)

    def _measure_server(self, server: Server, task_metrics: TaskMetrics, results: SetResults) -> Measured:
        trained = results.by_model["trained"]
        served = Measured(examples={index: {} for index in trained.examples})
        self._add_task_metrics(served, task_metrics, server.answer, results.examples, "server")
        row_numbers = results.examples.row_numbers[[turn.question.index for turn in turns_of(served)]]
        served.figures["same_as_trained"] = Figure.of_values(same_answers(served, trained), row_numbers)
        return served

    @property
    def _private_texts(self) -> dict[str, str]:
        """Maps each text that came from the environment to its expression, which summaries show instead.

        For a new eval file the recipe has training's system message as plain text, so only the prompt format knows
        where that came from.
        """
        form = self._source.prompt_format
        texts = private_texts(self._recipe)
        if form.system and form.system_expression:
            texts[form.system.strip()] = form.system_expression
        return texts

    def _task_metrics(self, eval_pass: _Pass) -> TaskMetrics | None:
        recipe = self._recipe
        source = self._source
        if not recipe.eval_metrics:
            return None
        processor = source.processor if source.gets_images else None
        sets = [eval_set.data for eval_set in eval_pass.sources.values()]
        positions = positions_of(source.underlying_base.config.get_text_config())
        rollouts = self._rollouts if eval_pass.objective.sampling else None
        if rollouts:
            recipe_limit = recipe.length_limit_of(recipe.train_loader, *recipe.eval_loader)
            limit = min(filter(None, [positions, recipe_limit]), default=None)
            rollouts = replace(rollouts, decoding=replace(rollouts.decoding, max_total_tokens=limit))
        return TaskMetrics.of(
            recipe,
            source.tokenizer,
            processor,
            source.prompt_format,
            sets,
            positions,
            self._step,
            self._topology.channel,
            rollouts,
        )

    def _add_task_metrics(
        self, measured: Measured, metrics: TaskMetrics, sampler: Sampler | Ask, examples: ExampleSet, name: str
    ) -> None:
        indices = list(measured.examples)
        with showing_progress(f"{name}, answering", indices[-1] + 1) as advance:
            add_turns(measured, examples, metrics.answer(sampler, examples, indices, self._step, advance))

    def _passes(self) -> list[_Pass]:
        """Reads the eval sets. As a rule, one pass gives both the objective's metrics and the answers' loss."""
        recipe = self._recipe
        sampling = self._sampling
        if recipe.objective.head_labels:
            return [_Pass.of(recipe.objective, self._sets(recipe))]
        if sampling and (self._options.scores_only or self._answers_only):
            return [self._sft_pass()]
        if sampling and sampling.is_rewarded:
            return [_Pass.of(recipe.objective, self._prompts(sampling))]
        if sampling:
            return self._passes_of_on_policy_distillation(sampling)
        rows = self._source.prompt_format.row_kind if isinstance(recipe.objective, Plugged) else recipe.objective.rows
        sets = self._sets(eval_sets.with_objective_for(rows, recipe))
        objective_pass = None if self._answers_only else self._objective_pass(sets)
        return [objective_pass or _Pass.of(Sft(), sets)]

    def _sft_pass(self) -> _Pass:
        """Reads the eval sets with their answers, for a run whose objective reads only their prompts."""
        return _Pass.of(Sft(), self._sets(eval_sets.with_objective_for(RowKind.SINGLE, self._recipe)))

    def _passes_of_on_policy_distillation(self, sampling: Sampling) -> list[_Pass]:
        """The objective's metric is on the model's answers. If the eval set has answers too, they get another pass."""
        recipe = self._recipe
        objective_pass = self._objective_pass(self._prompts(sampling, is_shown=not recipe.eval_loader))
        if objective_pass and not recipe.eval_loader:
            return [objective_pass]
        if not recipe.eval_loader:
            raise RecipeError(f"this run's rows are prompts, so it has no eval set with answers. {eval_sets.NAME_ONE}")
        try:
            with_answers = self._sft_pass()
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

    def _model_of_step_0(self, objective_pass: _Pass) -> _Model | None:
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
        longest = most_tokens(self._recipe, model.spec)
        policy = _Policy(model, head_for(objective, model.teacher), longest, eval_pass.start_scores, is_start)
        roll_out = self._roll_out(model, objective)
        evaluator = Evaluator(objective, policy, model.engine.topology, roll_out, self._recipe.most_eval_examples)
        indices = evaluator.indices_of(eval_set)
        if is_start and eval_set.reference is not None:
            for part in eval_set.in_parts(indices):
                eval_set.reference[part] = policy.score(eval_set.take(part)).sequence_log_probs.float().cpu()

        # The results hold each example's tokens and scores, so they are kept only if something is made of them.
        measures_answers = not (roll_out or objective.head_labels or self._options.scores_only)
        results: list[ExampleResult] = []
        with showing_progress(f"{name}, {'answering' if roll_out else 'scoring'}", len(indices)) as advance:

            def keep(result: ExampleResult) -> None:
                # An answer that is labelled false should not be likely, so it is left out of the loss and the accuracy.
                if measures_answers and result.example.values.get("label", True):
                    results.append(result)
                advance(1)

            measured = evaluator.evaluate(eval_set, self._step, keep)
        if objective.sampling and objective.sampling.is_rewarded:
            return replace(measured, figures={"reward": measured.figures["reward"]})
        if not (isinstance(objective, Sft) or objective.head_labels):
            measured = replace(measured, figures=_renamed(measured.figures, objective))
        if not measures_answers:
            return measured
        of_answers = self._measure_answers(model, name, eval_set.data, results)
        extra_figures = {key: figure for key, figure in measured.figures.items() if key not in of_answers.figures}
        return replace(of_answers, figures=of_answers.figures | extra_figures)

    def _measure_answers(
        self, model: LoadedModel, name: str, examples: ExampleSet, results: list[ExampleResult]
    ) -> Measured:
        if not results:
            raise RecipeError(f"the eval set has no answer that is labelled true. {eval_sets.NAME_ONE}")
        tokenizer = self._source.tokenizer
        rows = examples.row_numbers[[result.index for result in results]]
        measured = answers.measure_answers(results, rows)
        if self._recipe.eval_exact_match and name != "start" and "exact_match" not in self._recipe.metric_names:
            matches = answers.exact_matches(model, tokenizer, results, f"{name}, matching")
            measured.figures["exact_match"] = Figure.of_values(matches, rows)
        # With `eval_metrics`, every turn is answered anyway.
        if self._options.output and name != "start" and not self._recipe.eval_metrics:
            answers.add_last_answers(
                measured, model, tokenizer, results, self._options.max_new_tokens, f"{name}, answering"
            )
        return measured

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
            self._topology,
        )
        check_rollouts(self._rollouts, recipe, data, self._step)
        return sets

    @property
    def _step(self) -> int:
        """Reward functions are told that this is the run's last step."""
        return self._source.checkpoint.progress.step if self._source.checkpoint else 1


def _renamed(figures: dict[str, Figure], objective: Objective) -> dict[str, Figure]:
    """Renames the objective's loss, for example to `dpo_loss`, since `loss` here is the answers' cross-entropy."""
    prefix = "objective" if isinstance(objective, Plugged) else objective.name
    return {f"{prefix}_loss" if name == "loss" else name: figure for name, figure in figures.items()}


def _require_no_state(objective: Objective) -> None:
    if isinstance(objective, Plugged) and type(objective.plugin).state_dict is not plugins.Objective.state_dict:
        raise RecipeError("it has a state, which only training restores.")
