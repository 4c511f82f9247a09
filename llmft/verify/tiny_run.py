"""The tiny run that `llmft verify` trains: a random copy of the recipe's model, an adapter, some data and a recipe."""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from llmft.config.loader import recipe_from_keys
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import load_tokenizer
from llmft.data.images.processor import ImageProcessor
from llmft.data.preparation import prepare_data
from llmft.distributed.topology import Degrees
from llmft.errors import ModelError
from llmft.io.repository import Repository
from llmft.io.user_code import trust_names_in
from llmft.layout.teacher import about_the_teacher, teacher_settings
from llmft.model.adapters.lora import check_each_name_matches, lora_config
from llmft.model.adapters.saved_adapter import saved_tensor_names
from llmft.model.adapters.targets import adapt_vision, choose_targets
from llmft.model.adapters.wrapper_names import class_that_fits
from llmft.model.loading.architectures import auto_class
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import empty_base, new_transformer
from llmft.model.loading.structure import beside_the_language_model, is_classifier, output_layer
from llmft.model.probing.observer import find_towers
from llmft.model.probing.tiny_config import random_model, require_small, small_configs
from llmft.model.probing.tiny_images import TinyImages
from llmft.objectives.base import Objective, RowKind
from llmft.types.examples import Image, Tokens
from llmft.verify import plain_loop, tiny_vision
from llmft.verify.plain_loop import Row

STEPS = 3
_MOST_TOKENS = 40
_WORDS = 32
_EOS = 2
_CLASSES = ("a", "b", "c")
_LAYOUT_KEYS = {
    "fsdp_config",
    "tp_config",
    "pp_config",
    "cp_config",
    "activation_checkpointing",
    "compile",
    "kernels",
    "share_prefixes",
}


def make_rows(degrees: Degrees, kind: RowKind) -> list[list[Row]]:
    """Returns each step's records, with uneven lengths, a shared prefix, and a count that the ranks do not divide."""
    rng = random.Random(0)

    def words(fewest: int, most: int) -> list[int]:
        return [rng.randrange(_EOS + 1, _WORDS) for _ in range(rng.randint(fewest, most))]

    prefix = words(12, 12)

    def row() -> Row:
        start = prefix if rng.randint(0, 1) else []
        prompt = start + words(2, 6)
        answers = [[*words(2, 14), _EOS] for _ in range(2)]
        labels = {RowKind.LABELLED: len(prompt) % 2 == 0, RowKind.CLASS: _CLASSES[len(prompt) % len(_CLASSES)]}
        return Row(prompt, answers[: kind.sequences], {"label": labels[kind]} if kind in labels else {})

    return [[row() for _ in range(2 * degrees.data + 3)] for _ in range(STEPS)]


def write_files(recipe: Recipe, degrees: Degrees, folder: Path, processor: ImageProcessor | None = None) -> None:
    """Writes the tiny model, its tokenizer and its data, and a teacher and an adapter if the recipe has them."""
    base = Base.find(recipe.model)
    unit = 64 if recipe.model.quantization else 16
    backend = Tokenizer(models.WordLevel({f"w{i}.": i for i in range(_WORDS)}, "w0."))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    make_tokenizer = partial(tiny_vision.tokenizer_for, processor) if processor else PreTrainedTokenizerFast
    tokenizer = make_tokenizer(tokenizer_object=backend, eos_token=f"w{_EOS}.")
    tokenizer.save_pretrained(folder / "tokenizer")
    adjust = partial(tiny_vision.fit_config, processor=processor, tokenizer=tokenizer) if processor else None
    model = _tiny_model(base, degrees, unit, adjust)
    if labels := _CLASSES if recipe.objective.rows == RowKind.CLASS else recipe.objective.head_labels:
        base = base.with_head(labels)
        model = _with_a_random_head(model, labels)
    model.save_pretrained(folder / "model")
    if processor:
        tiny_vision.write_files(processor, folder)
    if recipe.objective.teaching:
        with about_the_teacher():
            teacher = _tiny_model(Base.find(teacher_settings(recipe)), degrees, unit)
        generator = torch.Generator().manual_seed(1)
        # Without this noise, a teacher of the student's family would be identical to the student.
        for parameter in teacher.parameters():
            parameter.data *= 1 + 0.5 * torch.randn(parameter.shape, generator=generator)
        teacher.save_pretrained(folder / "teacher")
    if lora := lora_config(recipe.model, is_classifier=bool(labels)):
        _write_adapter(recipe, base, lora, folder)
    _write_data(recipe, degrees, folder)


@torch.random.fork_rng(devices=[])
def _with_a_random_head(model: Any, labels: Sequence[str]) -> Any:
    """A new head would be zero, and pass no gradient to the layers in the first step."""
    torch.default_generator.manual_seed(0)
    classifier = new_transformer(model.config, False, torch.float32, None, True, labels)
    classifier.base_model.load_state_dict(model.base_model.state_dict())
    classifier.config.get_text_config().pad_token_id = _EOS
    torch.nn.init.normal_(output_layer(classifier).weight, std=0.1)
    return classifier


def _write_adapter(recipe: Recipe, base: Base, lora: LoraConfig, folder: Path) -> None:
    adapter = Repository.of_adapter(recipe.model)
    base = class_that_fits(base, saved_tensor_names(adapter) if adapter else (), lora)
    images = images_of(folder)
    if images:
        base = replace(base, as_wrapper=True)
    if not adapter:
        check_each_name_matches(empty_base(base), lora)  # The names are checked on the real model, not the tiny one.
    model = plain_loop.load(
        auto_class(base.config, base.as_wrapper, base.labels), folder / "model", base.trust_remote_code
    )
    lora.lora_dropout = 0.0
    lora.init_lora_weights = True
    lora.layers_to_transform = lora.layers_pattern = lora.layer_replication = None
    if isinstance(lora.trainable_token_indices, dict):
        lora.trainable_token_indices = {table: [3, 5] for table in lora.trainable_token_indices}
    elif lora.trainable_token_indices:
        lora.trainable_token_indices = [3, 5]
    experts = recipe.model.lora.experts if recipe.model.lora and not adapter else None
    towers = towers_of(model)
    in_tower: set[str] = set()
    if images:
        parts = images.find_parts(model, towers)
        in_tower = adapt_vision(lora, model, parts.trained(recipe.model.train_vision), parts.projectors.values())
    with torch.random.fork_rng(devices=[]):  # The same recipe must always get the same verdict.
        torch.default_generator.manual_seed(0)
        adapted = get_peft_model(model, choose_targets(lora, model, towers, experts, in_tower))
    with torch.no_grad():  # With LoRA's B at zero, A would have no gradient to get wrong in the first step.
        for name, parameter in adapted.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(std=0.2 * lora.r**0.5 / lora.lora_alpha, generator=torch.Generator().manual_seed(0))
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)


def towers_of(model: Any) -> Sequence[str]:
    return beside_the_language_model(model) if is_classifier(model) else find_towers(model)


def images_of(folder: Path) -> TinyImages | None:
    if not tiny_vision.image_tokens(folder):
        return None
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    processor = ImageProcessor.of(Model(pretrained_model_name_or_path=str(folder / "model")), tokenizer)
    return TinyImages(processor, processor.token_id, processor.token_id)


def _write_data(recipe: Recipe, degrees: Degrees, folder: Path) -> None:
    def text(ids: list[int]) -> str:
        return "".join(f" w{i}." for i in ids if i != _EOS)

    with open(folder / "rows.jsonl", "w") as file:
        columns = ("chosen", "rejected") if recipe.objective.rows.sequences == 2 else ("response",)
        for rows in make_rows(degrees, recipe.objective.rows):
            for number, row in enumerate(rows):
                answers: dict[str, Any] = dict(zip(columns, map(text, row.answers), strict=True))
                if tiny_vision.image_tokens(folder):  # Two rows share an image, and some have another, both or none.
                    first, second = tiny_vision.IMAGES
                    answers["images"] = [[first], [first], [], [second], [second, first]][number % 5]
                print(json.dumps({"prompt": text(row.prompt), **answers, **row.values}), file=file)


def tiny_recipe(recipe: Recipe, degrees: Degrees, folder: Path) -> Recipe:
    """Keeps the recipe's layout and objective. The rest is fixed, in fp32 without dropout, so results can be equal."""
    keys: dict[str, Any] = recipe.model_dump(mode="json", include=_LAYOUT_KEYS, exclude_unset=True)
    if keys.get("fsdp_config") and isinstance(keys["fsdp_config"].get("mixed_precision"), dict):
        del keys["fsdp_config"]["mixed_precision"]
    keys["objective"] = _tiny_objective(recipe.objective, folder)
    model = {
        "pretrained_model_name_or_path": str(folder / "model"),
        "pretrained_lora_id_or_path": str(folder / "adapter") if recipe.model.uses_lora else None,
        "quantization": recipe.model.quantization,
        "trust_remote_code": recipe.model.trust_remote_code,
        "train_vision": recipe.model.train_vision if tiny_vision.image_tokens(folder) else "none",
    }
    return recipe_from_keys(
        {
            **keys,
            "model": model,
            "tokenizer": {"name": str(folder / "tokenizer")},
            "train_loader": {"dataset": {"path": str(folder / "rows.jsonl"), "shuffle": False}},
            "max_seq_len": _MOST_TOKENS + tiny_vision.image_tokens(folder),
            "max_duration": f"{STEPS}ba",
            "global_train_batch_size": len(make_rows(degrees, recipe.objective.rows)[0]),
            "device_train_microbatch_size": 1,
            "precision": "fp32",
            "optimizer": {"lr": plain_loop.LR, "eps": plain_loop.EPS},
            "algorithms": {"gradient_clipping": {"clipping_threshold": plain_loop.CLIP}},
            "save_folder": str(folder / "run"),
        }
    )


def _tiny_objective(objective: Objective, folder: Path) -> dict[str, Any]:
    keys = objective.model_dump(mode="json")
    if objective.rows == RowKind.CLASS:
        keys["labels"] = _CLASSES
    if objective.teaching:
        keys["teacher"] = str(folder / "teacher")
    if sampling := objective.sampling:
        keys["max_new_tokens"] = 8
        if sampling.is_rewarded:
            # The user's rewards and tools would find nothing to act on in a random model's answers.
            keys |= {"rewards": f"{__name__}:reward", "samples_per_prompt": 3, "tools": [], "environment": None}
            # The plain loop takes one step from each rollout, and all of the tiny model's samples are cut off.
            keys |= {"server": None, "num_iterations": 1, "mask_truncated_completions": False}
            trust_names_in([keys["rewards"]])
    return keys


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [float(sum(ids) % 5) for ids in completion_ids]


def rows_of(tiny: Recipe, degrees: Degrees, folder: Path, run: Path) -> list[list[Row]]:
    """Returns what the tiny recipe's run has trained on, by step. Only the processor knows an image's tokens."""
    data = prepare_data(tiny, load_tokenizer(tiny).tokenizer).train if tiny_vision.image_tokens(folder) else None
    if tiny.objective.sampling:
        return _sampled_rows(run, {data.place(at): data[at][0].images for at in range(len(data))} if data else {})
    steps = make_rows(degrees, tiny.objective.rows)
    if data is None:
        return steps
    firsts = (data[index][0] for index in range(len(data)))

    def with_images(row: Row, tokens: Tokens) -> Row:
        return replace(row, prompt=tokens.ids[~tokens.is_target].tolist(), images=tokens.images)

    return [[with_images(row, next(firsts)) for row in rows] for rows in steps]


def _sampled_rows(run: Path, images: dict[str, tuple[Image, ...]]) -> list[list[Row]]:
    steps: list[list[Row]] = [[] for _ in range(STEPS)]
    for line in map(json.loads, (run / "samples.jsonl").read_text().splitlines()):
        row = Row(line["prompt_ids"], [line["completion_ids"]], {"reward": line["reward"]}, images.get(line["row"], ()))
        steps[line["step"] - 1].append(row)
    return steps


def tiny_job(recipes: dict[str, Recipe], degrees: Degrees, folder: Path) -> Recipe:
    """Returns a recipe that trains several tiny adapters together, each from its files in a folder of its name.

    Their records are alike, which also tests that different adapters never share a prefix.
    """
    solo_recipes = {name: tiny_recipe(recipe, degrees, folder / name) for name, recipe in recipes.items()}
    adapters = {
        name: {
            "model.pretrained_lora_id_or_path": solo.model.pretrained_lora_id_or_path,
            "train_loader.dataset.path": str(folder / name / "rows.jsonl"),
            "objective": solo.objective.model_dump(mode="json"),
        }
        for name, solo in solo_recipes.items()
    }
    common = {key: value for key, value in next(iter(solo_recipes.values())).written.items() if key != "objective"}
    job = {"adapters": adapters, "save_folder": str(folder / "run"), "device_train_microbatch_size": 3}
    return recipe_from_keys(common | job)


def _tiny_model(base: Base, degrees: Degrees, unit: int, adjust: Callable[[Any], None] | None = None) -> Any:
    """Builds a tiny model of the class that the base names, with two blocks a stage and a block of every kind."""
    kinds = getattr(base.config.get_text_config(), "layer_types", None) or [None]
    layers = max(2 * degrees.pipeline, *(kinds.index(kind) + 1 for kind in kinds))
    if getattr(base.config.get_text_config(), "num_kv_shared_layers", 0):
        layers += 1  # Add a block that reuses another block's keys and values.
    problem = ""
    for depth in (layers, None):
        for config in small_configs(base.config, degrees.head_splits, depth, unit):
            try:
                _switch_off_dropout(config)
                if adjust:
                    adjust(config)
                config = type(config).from_dict(config.to_dict())  # The config must also load again once saved.
                require_small(config, base.trust_remote_code, as_wrapper=True)
                model = random_model(config, base.trust_remote_code, as_wrapper=True)
                model(input_ids=torch.arange(3, 20)[None], use_cache=False)
                return model
            except Exception as error:  # The next config is shrunk less, and may work.
                problem = problem or str(error).partition("\n")[0]
    raise ModelError(f"a {base.config.model_type} model cannot be shrunk, so it cannot be verified here ({problem}).")


def _switch_off_dropout(config: PreTrainedConfig) -> None:
    for key, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _switch_off_dropout(value)
        elif isinstance(value, float) and re.search("drop|jitter", key):
            setattr(config, key, 0.0)
