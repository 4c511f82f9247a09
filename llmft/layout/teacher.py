"""A teacher for distillation: a second model, frozen, and laid out and quantised like the base."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from llmft.config.model import Model, Tokenizer
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import HfTokenizer, load_tokenizer
from llmft.distributed.topology import Degrees
from llmft.errors import Interrupted, LayoutError, LlmftError, ModelError
from llmft.io import console
from llmft.io.repository import Repository
from llmft.layout.model_spec import ModelSpec, specify_model
from llmft.model.loading.base import Base
from llmft.parallel import pipeline

KEY = "objective.teacher"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def specify_teacher(
    recipe: Recipe, student: ModelSpec, degrees: Degrees, tokenizer: HfTokenizer | None
) -> tuple[ModelSpec, ModelSpec | None]:
    """Also returns the student's spec, since both run the same microbatches: padded ones, if either must."""
    if recipe.objective.teaching is None:
        return student, None
    require_no_pipeline_for_teacher(recipe, degrees)
    settings = teacher_settings(recipe)
    with about_the_teacher():
        _refuse_an_adapter(settings)
        base = Base.find(settings)
        if tokenizer:  # a plan can do without
            _require_same_vocabulary(recipe, base, student, tokenizer)
        spec = specify_model(settings, base, degrees)
    for role, checked in (("student", student), ("teacher", spec)):
        if checked.shortcuts.head is None:
            kind = checked.base.config.model_type
            raise ModelError(
                f"{KEY}: the head of the {role}, a {kind} model, cannot run in chunks, as distilling needs."
            )
    if student.shortcuts.packs != spec.shortcuts.packs:
        student, spec = _padded(student), _padded(spec)
    return student, spec


def require_no_pipeline_for_teacher(recipe: Recipe, degrees: Degrees) -> None:
    if recipe.objective.teaching and degrees.pipeline > 1:
        raise LayoutError(f"{pipeline.KEY}: only 1 works with a teacher. Use fsdp_config or tp_config instead.")


def teacher_settings(recipe: Recipe) -> Model:
    """The `model` section that the teacher would have as a base."""
    teaching = recipe.objective.teaching
    assert teaching is not None
    shared = recipe.model.model_dump(include={"trust_remote_code", "use_auth_token"})
    settings = Model(pretrained_model_name_or_path=teaching.teacher, revision=teaching.revision, **shared)
    # A recipe may not quantise a model that has no adapters, since nothing could be trained. A teacher may be so.
    return settings.model_copy(update={"quantization": recipe.model.quantization})


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """The code that loads a model speaks of the base, so its messages get the teacher's key."""
    try:
        with console.about("the teacher"):
            yield
    except LlmftError as error:
        if not isinstance(error, Interrupted) and not str(error).startswith(KEY):
            error.args = (f"{KEY}: {str(error).removeprefix('model.pretrained_model_name_or_path: ')}",)
        raise


def _refuse_an_adapter(model: Model) -> None:
    name = os.path.expanduser(model.pretrained_model_name_or_path)
    repository = Repository(name, KEY, model.revision, model.use_auth_token)
    if not repository.find("config.json") and repository.find("adapter_config.json"):
        raise ModelError(
            f"'{name}' is an adapter, and a teacher must be a whole model. Merge it, with `llmft export-hf RUN OUT` "
            "and no --adapter, and name OUT here."
        )


def _require_same_vocabulary(recipe: Recipe, base: Base, student: ModelSpec, tokenizer: HfTokenizer) -> None:
    rows, fix = base.config.get_text_config().vocab_size, "Name a teacher with the student's vocabulary."
    has_tokenizer, ours = bool(base.repository.find_first(*_TOKENIZER_FILES)), tokenizer.get_vocab()
    as_base = recipe.model_copy(update={"model": teacher_settings(recipe), "tokenizer": Tokenizer()})
    theirs = load_tokenizer(as_base).tokenizer.get_vocab() if has_tokenizer else ours
    if differing := ours.items() ^ theirs.items():
        token = min(differing, key=lambda item: item[1])[0]
        here, there = (
            f"token {vocabulary[token]}" if token in vocabulary else "missing" for vocabulary in (ours, theirs)
        )
        raise ModelError(
            f"it has another vocabulary: {token!r} is {here} in the student's, and {there} in its own. {fix}"
        )
    if rows != student.vocab_size:
        # Rows beyond the tokenizer's are only padding, in which the sizes of one family often differ.
        if not has_tokenizer or min(rows, student.vocab_size) < len(ours):
            raise ModelError(f"its vocabulary has {rows:,} tokens, and the student's {student.vocab_size:,}. {fix}")
        console.notice(
            f"its embedding is padded to another size, so {min(rows, student.vocab_size):,} tokens are compared"
        )


def _padded(spec: ModelSpec) -> ModelSpec:
    return replace(spec, shortcuts=replace(spec.shortcuts, attention="eager")) if spec.shortcuts.packs else spec
