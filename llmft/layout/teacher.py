"""Specifies the teacher for distillation: a second, frozen model that is laid out and quantised like the base."""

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
    """Returns the student's spec and the teacher's. They share microbatches, so both use padded rows if either must."""
    if recipe.objective.teaching is None:
        return student, None
    require_no_pipeline_for_teacher(recipe, degrees)
    settings = teacher_settings(recipe)
    with about_the_teacher():
        _refuse_an_adapter(settings)
        base = Base.find(settings)
        if tokenizer:  # `llmft plan` may run without a tokenizer
            _require_same_vocabulary(recipe, base, student, tokenizer)
        spec = specify_model(settings, base, degrees)
    for role, checked in (("student", student), ("teacher", spec)):
        if checked.shortcuts.head is None:
            kind = checked.base.config.model_type
            raise ModelError(
                f"{KEY}: the head of the {role}, a {kind} model, cannot run in chunks, as distilling needs."
            )
    if student.shortcuts.packs != spec.shortcuts.packs:
        student = _padded(student)
        spec = _padded(spec)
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
    # Validation refuses to quantise a model without adapters, since nothing could be trained. A teacher is not trained,
    # so the key is set on a copy, which is not validated.
    return settings.model_copy(update={"quantization": recipe.model.quantization})


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """Marks messages and errors as being about the teacher, since the code that loads a model speaks of the base."""
    try:
        with console.about("the teacher"):
            yield
    except LlmftError as error:
        if not isinstance(error, Interrupted) and not str(error).startswith(KEY):
            error.args = (f"{KEY}: {str(error).removeprefix('model.pretrained_model_name_or_path: ')}",)
        raise


def _refuse_an_adapter(model: Model) -> None:
    repository = replace(Repository.of_base(model), key=KEY)
    if not repository.find("config.json") and repository.find("adapter_config.json"):
        raise ModelError(
            f"'{repository.name}' is an adapter, and a teacher must be a whole model. Name the run that trained it, or "
            "merge it with `llmft export-hf RUN OUT` and name OUT."
        )


def _require_same_vocabulary(recipe: Recipe, base: Base, student: ModelSpec, tokenizer: HfTokenizer) -> None:
    rows = base.config.get_text_config().vocab_size
    fix = "Name a teacher with the student's vocabulary."
    has_tokenizer = bool(base.repository.find_first(*_TOKENIZER_FILES))
    student_vocab = tokenizer.get_vocab()
    as_base = recipe.model_copy(update={"model": teacher_settings(recipe), "tokenizer": Tokenizer()})
    teacher_vocab = load_tokenizer(as_base).tokenizer.get_vocab() if has_tokenizer else student_vocab
    if differing := student_vocab.items() ^ teacher_vocab.items():
        token = min(differing, key=lambda item: item[1])[0]
        in_student = f"token {student_vocab[token]}" if token in student_vocab else "missing"
        in_teacher = f"token {teacher_vocab[token]}" if token in teacher_vocab else "missing"
        raise ModelError(
            f"it has another vocabulary: {token!r} is {in_student} in the student's, and {in_teacher} in its own. {fix}"
        )
    if rows != student.vocab_size:
        # Embedding rows beyond the tokenizer's size are only padding, which often differs among one family's models.
        if not has_tokenizer or min(rows, student.vocab_size) < len(student_vocab):
            raise ModelError(f"its vocabulary has {rows:,} tokens, and the student's {student.vocab_size:,}. {fix}")
        console.notice(
            f"its embedding is padded to another size, so {min(rows, student.vocab_size):,} tokens are compared"
        )


def _padded(spec: ModelSpec) -> ModelSpec:
    return replace(spec, shortcuts=replace(spec.shortcuts, attention="eager")) if spec.shortcuts.packs else spec
