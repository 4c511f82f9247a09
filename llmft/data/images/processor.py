"""The model's own processor, which makes an image's pixels and says which tokens stand for it.

A chat template writes one placeholder for each image. The processor replaces that with a text that depends on the
image's size, and the model puts the image's features in the places of that text's image tokens:

    rendered   User:<image>What is it?
    expanded   User:<start><image><image><row><image><image><end>What is it?
                           └───── `Image.start` to `stop` ──┘
"""

import copy
import hashlib
import inspect
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow

from llmft.config.model import Model
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images import files
from llmft.data.readers.rows import BadRow
from llmft.errors import DataError, ModelError, RecipeError, did_you_mean
from llmft.io.repository import Repository
from llmft.types.examples import Image, ImageSource, Tokens

if TYPE_CHECKING:
    from torch import Tensor

FILES = ("processor_config.json", "preprocessor_config.json")
_USED_PARTS = ("tokenizer", "image_processor")
_MOST_SHAPE_NUMBERS = 16
_PROBE_SIZES = ((256, 64), (64, 192))  # narrow images make few tiles, and so few tokens


class _Layout(NamedTuple):
    """What all images of one size have in common."""

    text: str
    ids: NDArray[np.int32]
    shapes: dict[str, Any]


class ImageProcessor:
    """Nothing is fetched or loaded until it is needed, so a run without images never asks for a processor."""

    def __init__(self, repository: Repository, tokenizer: HfTokenizer, kwargs: dict[str, Any]) -> None:
        self._repository = repository
        self.tokenizer = tokenizer
        self._kwargs = kwargs
        self._layout = lru_cache(maxsize=1024)(self._find_layout)

    @classmethod
    def of(cls, model: Model, tokenizer: HfTokenizer) -> "ImageProcessor":
        return cls(Repository.of_base(model), tokenizer, model.processor_kwargs)

    @cached_property
    def exists(self) -> bool:
        return any("image_processor" in path.read_text(encoding="utf-8") for path in self._files)

    @cached_property
    def digest(self) -> str:
        """Changes with whatever could change an image's pixels or tokens."""
        if not self.exists:
            return ""
        processor = self._processor
        settings = [type(processor.image_processor).__name__, processor.to_dict(), self._kwargs, Pillow.__version__]
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()

    @property
    def placeholder(self) -> str:
        return str(self._processor.image_token)

    @cached_property
    def token_id(self) -> int:
        """The token in whose places the model puts an image's features."""
        return int(self._config.image_token_id)

    def open(self, source: ImageSource) -> Image:
        """Decodes the whole file, so that a damaged one is found before training. Raises `BadRow`."""
        content = files.read(source)
        size = files.decode(content, files.name_of(source)).size
        try:
            shapes = self._layout(size).shapes
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise BadRow(f"the model's processor refuses {files.name_of(source)}: {reason:.200}. Crop it.") from None
        return Image(_digest_of(content), source, size, shapes)

    def texts_for(self, text: str, images: Sequence[Image]) -> list[tuple[int, str]]:
        """Returns where each image's placeholder is in a rendered text, and the text that replaces it."""
        *parts, _ = text.split(self.placeholder)
        if len(parts) > len(images):
            raise BadRow(f"the text spells out {self.placeholder}, which stands for an image in this model. Remove it.")
        if len(parts) < len(images):
            raise BadRow(
                f"the chat template writes {len(parts)} of the row's {len(images)} images. Put them into a user's "
                f"message, or set tokenizer.chat_template to a Jinja file that writes {self.placeholder} for each."
            )
        ends = np.cumsum([len(part) + len(self.placeholder) for part in parts]).tolist()
        pairs = zip(ends, images, strict=True)
        return [(end - len(self.placeholder), self._layout(image.size).text) for end, image in pairs]

    def expand(self, text: str, images: Sequence[Image]) -> str:
        for start, replacement in reversed(self.texts_for(text, images) if images else []):
            text = text[:start] + replacement + text[start + len(self.placeholder) :]
        return text

    def place(self, ids: Sequence[int] | NDArray[np.int32], images: Sequence[Image]) -> tuple[Image, ...]:
        """Finds the images among the tokens of an expanded text."""
        if not images:
            return ()
        found = np.flatnonzero(np.asarray(ids) == self.token_id)
        counts = [int(np.count_nonzero(self._layout(image.size).ids == self.token_id)) for image in images]
        if len(found) != sum(counts):
            token = self.tokenizer.convert_ids_to_tokens(self.token_id)
            raise BadRow(f"the text spells out {token}, which stands for an image in this model. Remove it.")
        by_image = zip(images, np.split(found, np.cumsum(counts)), strict=False)
        return tuple(replace(image, start=int(places[0]), stop=int(places[-1]) + 1) for image, places in by_image)

    def inputs(self, *images: Image) -> "dict[str, Tensor]":
        """Returns all that the processor makes of a text of these images. Any thread may call this."""
        pictures = []
        for image in images:
            name = files.name_of(image.source)
            try:
                content = files.read(image.source)
            except BadRow as fault:
                raise DataError(f"{fault} It was there when the run started.") from None
            if _digest_of(content) != image.digest:
                raise DataError(f"{name} has changed since the run started. Restore it.")
            pictures.append(files.decode(content, name))
        return dict(self._process(pictures))

    @cached_property
    def probes(self) -> list[Tokens]:
        """Two images of noise, each with its tokens, for trying a tiny copy of the model."""
        random = np.random.default_rng(0)
        probes = []
        for width, height in _PROBE_SIZES:
            noise = Pillow.fromarray(random.integers(0, 256, (height // 8, width // 8, 3), np.uint8))
            image = self.open(files.as_png(noise.resize((width, height))))
            ids = self._layout(image.size).ids
            probes.append(Tokens(ids, np.zeros(len(ids), np.bool_), images=self.place(ids, [image])))
        return probes

    def as_files(self) -> dict[str, bytes]:
        """Returns the base's processor files, with whatever `processor_kwargs` has changed written into them."""
        found = {path.name: path.read_bytes() for path in self._files}
        if not self._kwargs:
            return found
        before = self._load({}).to_dict()
        after = self._processor.to_dict()
        of_pixels = _changes(before.pop("image_processor"), after.pop("image_processor"))
        whole, pixels = (json.loads(found.get(name, b"{}")) for name in FILES)
        whole |= _changes(before, after)
        for section in filter(None, (pixels, whole.get("image_processor"))):
            # Qwen's older files have these two, which would overrule the `size` that they have become.
            section |= of_pixels | {key: self._kwargs[key] for key in section.keys() & self._kwargs.keys()}
            for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                if key in section and "size" in of_pixels:
                    section[key] = section["size"][edge]
        pairs = zip(FILES, (whole, pixels), strict=True)
        return {name: (json.dumps(keys, indent=2) + "\n").encode() for name, keys in pairs if keys}

    def _find_layout(self, size: tuple[int, int]) -> _Layout:
        outputs = self._process([Pillow.new("RGB", size, "gray")], return_text_replacement_offsets=True)
        if not (replacements := outputs.pop("text_replacement_offsets", None)):
            raise self._unusable("it does not say which tokens stand for an image")
        ids = outputs["input_ids"][0].numpy().astype(np.int32)
        if self.token_id not in ids:
            raise self._unusable(f"it gives an image no token {self.token_id}, which is the config's image_token_id")
        shapes = {
            name: value.tolist()
            for name, value in outputs.items()
            if value.numel() <= _MOST_SHAPE_NUMBERS and not value.is_floating_point() and value.shape != (1, len(ids))
        }
        return _Layout(replacements[0][0]["replacement"], ids, shapes)

    def _process(self, pictures: list[Pillow.Image], **options: Any) -> Any:
        processor = self._processor
        # Some processors overrule their own settings at each call, so they are given again.
        settings = {key: value for key, value in self._kwargs.items() if key in _pixel_keys(processor)}
        text = [self.placeholder * len(pictures)]
        return processor(
            text=text, images=[pictures], add_special_tokens=False, return_tensors="pt", **settings, **options
        )

    @cached_property
    def _files(self) -> list[Path]:
        return [path for path in map(self._repository.find, FILES) if path]

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self._repository.require("config.json").parent, trust_remote_code=False)
        except (OSError, ValueError):
            raise self._unusable("transformers does not know this model, or it has its own code") from None

    @cached_property
    def _processor(self) -> Any:
        plain = self._load({})
        if not (getattr(plain, "image_token", None) and getattr(self._config, "image_token_id", None) is not None):
            raise self._unusable("it has no token that stands for an image")
        known = _pixel_keys(plain) | inspect.signature(type(plain)).parameters.keys()
        known -= {*plain.get_attributes(), "chat_template", "kwargs", "return_tensors", "device"}
        for key in sorted(self._kwargs.keys() - known):
            raise RecipeError(
                f"model.processor_kwargs.{key}: this model's processor has no such setting."
                + (did_you_mean(key, known) or f" It has: {', '.join(sorted(known))}.")
            )
        if not self._kwargs:
            return plain
        try:
            processor = self._load(self._kwargs)
            processor(text=[plain.image_token], images=[[Pillow.new("RGB", _PROBE_SIZES[0])]])
        except Exception as error:  # the processor checks its settings in many ways, most of them when it is called
            raise RecipeError(f"model.processor_kwargs: {' '.join(str(error).split()):.300}") from None
        return processor

    def _load(self, kwargs: dict[str, Any]) -> Any:
        import transformers

        names = (json.loads(path.read_text(encoding="utf-8")).get("processor_class") for path in self._files)
        try:
            named = getattr(transformers, next(filter(None, names), ""), None)
            processor_class = _for_images_only(named or transformers.PROCESSOR_MAPPING[type(self._config)])
            unused = {part: False for part in processor_class.get_attributes() if part not in _USED_PARTS}
            tokenizer = copy.deepcopy(self.tokenizer)  # some processors add tokens to theirs
            return processor_class.from_pretrained(
                self._files[0].parent, tokenizer=tokenizer, trust_remote_code=False, **unused, **copy.deepcopy(kwargs)
            )
        except ImportError as error:
            reason = " ".join(str(error).split()).partition(". ")[0]
            raise ModelError(f"{reason}. Install it with: pip install 'llmft[vision]'") from None
        except (KeyError, OSError, ValueError, TypeError, AttributeError) as error:
            raise self._unusable(f"{type(error).__name__}: {' '.join(str(error).split()):.200}") from None

    def _unusable(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._repository.key}: the processor of '{self._repository.name}' cannot be used for images: {reason}."
        )


def _for_images_only(processor_class: Any) -> Any:
    """Returns a subclass that does without its parts for video and audio, which need libraries of their own."""

    class ImagesOnly(processor_class):
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> Any:
            return argument is False or super().check_argument_for_proper_class(argument_name, argument)

    return ImagesOnly


def _pixel_keys(processor: Any) -> set[str]:
    return set(processor.image_processor.valid_kwargs.__annotations__)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if before.get(key) != value}


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
