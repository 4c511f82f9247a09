"""What `llmft verify` adds to its tiny run for data with images: the real processor's settings, and two images."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import load_tokenizer
from llmft.data.images.processor import ImageProcessor
from llmft.data.preparation import prepare_data
from llmft.errors import LlmftError
from llmft.model.probing.tiny_config import VOCAB_SIZE
from llmft.model.probing.tiny_images import give_media_their_own_ids

IMAGES = ("first.png", "second.png")
_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}w1. {% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %} PLACEHOLDER w3. {% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %} "
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w1. {% endif %}"
)
_STANDARD_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "sep_token", "cls_token")


def processor_of(recipe: Recipe) -> ImageProcessor | None:
    """Returns the model's processor if the data has images. If the data cannot be read, the recipe's keys decide."""
    if not ImageProcessor.of(recipe.model, None).exists:
        return None
    run = recipe.runs[0]
    tokenizer = load_tokenizer(run).tokenizer
    with suppress(LlmftError):
        return prepare_data(run, tokenizer).processor
    return ImageProcessor.of(run.model, tokenizer) if run.model.has_keys_for_images else None


def tokenizer_for(processor: ImageProcessor, **arguments: Any) -> PreTrainedTokenizerFast:
    """Makes the tiny tokenizer, with the real one's special tokens that the processor writes or looks up by name."""
    real = processor.tokenizer
    named = {name: token for name, token in real.special_tokens_map.items() if name not in _STANDARD_SPECIAL_TOKENS}
    tokenizer = PreTrainedTokenizerFast(**arguments, extra_special_tokens=named)
    written = sorted({int(id_) for probe in processor.probes for id_ in probe.ids} & real.added_tokens_decoder.keys())
    tokenizer.add_tokens([processor.placeholder, *real.convert_ids_to_tokens(written)], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", processor.placeholder)
    assert len(tokenizer) < VOCAB_SIZE - 10
    return tokenizer


def fit_config(config: PreTrainedConfig, processor: ImageProcessor, tokenizer: PreTrainedTokenizerFast) -> None:
    """Points the tiny config's image token at the id that this token has in the tiny tokenizer."""
    give_media_their_own_ids(config)
    token = processor.tokenizer.convert_ids_to_tokens(processor.token_id)
    config.image_token_id = tokenizer.convert_tokens_to_ids(token)


def write_files(processor: ImageProcessor, folder: Path) -> None:
    for name, content in processor.as_files().items():
        (folder / "model" / name).write_bytes(content)
    for name, probe in zip(IMAGES, processor.probes, strict=True):
        (folder / name).write_bytes(probe.images[0].source)  # type: ignore[arg-type]
    (folder / "image_tokens").write_text(str(sum(len(probe.ids) for probe in processor.probes)))


def image_tokens(folder: Path) -> int:
    """The most tokens that a row's images take in the tiny run in this folder, which is 0 if it has none."""
    path = folder / "image_tokens"
    return int(path.read_text()) if path.exists() else 0
