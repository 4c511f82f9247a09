"""Gives an image's features. Whatever training leaves unchanged is computed once, and then read from a cache.

    what trains        the cache holds              each pass runs
    neither            the features                 nothing
    the projector      the projector's inputs       the projector
    the tower too      nothing                      both, and again in backward

Every rank holds the whole tower, outside FSDP, so no rank waits for another's images. An image always runs alone, which
keeps its features the same on every layout.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmft.model.kernels import Kernels
from llmft.model.loading.structure import is_within
from llmft.model.vision.feature_cache import FeatureCache
from llmft.model.vision.features import Tensors, in_rows, run_tower
from llmft.types.examples import Image, Tokens

_IMAGES_AHEAD = 8  # the pixels of one can take 50 MB
_READING_THREADS = 4


class Processor(Protocol):
    """See `data/images/processor.py`."""

    @property
    def digest(self) -> str: ...

    @property
    def probes(self) -> list[Tokens]: ...

    def inputs(self, *images: Image) -> Tensors: ...


@dataclass(frozen=True)
class TowerParts:
    """The names of the modules that an image goes through, as a tiny copy of the model has shown them."""

    modules: tuple[str, ...]
    projectors: dict[str, str]
    """For each tensor of the features, the module that makes it. It is empty if some tensor has no such module."""

    def trained(self, train_vision: str) -> tuple[str, ...]:
        """The modules that train under this value of `model.train_vision`."""
        if train_vision == "all":
            return self.modules
        return tuple(self.projectors.values()) if train_vision == "projector" else ()


class _Loaded(NamedTuple):
    tensors: Tensors
    is_from_cache: bool


class Tower:
    def __init__(
        self, transformer: Any, parts: TowerParts, processor: Processor, kernels: Kernels, cache: FeatureCache | None
    ) -> None:
        """Create this after the model has got its adapters, and after its parameters have been frozen."""
        self._transformer = transformer
        self.parts = parts
        self._processor = processor
        self.parameters = {name: p for name, p in transformer.named_parameters() if is_within(name, parts.modules)}
        trainable = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self.trains = bool(trainable)
        self.is_frozen_up_to_the_projector = all(is_within(name, parts.projectors.values()) for name in trainable)
        self._cache = cache if self.is_frozen_up_to_the_projector else None
        self._upcoming: deque[Image] = deque()
        self._loading: dict[str, Future[_Loaded]] = {}
        self._threads = ThreadPoolExecutor(_READING_THREADS, "llmft-images")
        self._replace_forwards(kernels)

    def read_ahead(self, images: Iterable[Image]) -> None:
        """Names the images of the coming passes, in order. Threads read them while the model runs."""
        self._upcoming = deque({image.digest: image for image in images}.values())
        self._loading = {}
        self._keep_reading()

    def features(self, image: Image) -> Tensors:
        reading = self._loading.pop(image.digest, None)
        self._keep_reading()
        loaded = reading.result() if reading else self._load(image, self._key_of(image))
        device = next(iter(self.parameters.values())).device
        tensors = {name: tensor.to(device, non_blocking=True) for name, tensor in loaded.tensors.items()}
        if not self.is_frozen_up_to_the_projector:
            if not torch.is_grad_enabled():
                return run_tower(self._transformer, tensors)
            # A microbatch's images would together keep far more activations than its text.
            return dict(checkpoint(run_tower, self._transformer, tensors, use_reentrant=False))
        if not loaded.is_from_cache:
            tensors = self._frozen_part(tensors)
            if self._cache:
                self._cache.write(self._key_of(image), tensors)
        return self._project(tensors) if self.trains else tensors

    def _keep_reading(self) -> None:
        while self._upcoming and len(self._loading) < _IMAGES_AHEAD:
            image = self._upcoming.popleft()
            self._loading[image.digest] = self._threads.submit(self._load, image, self._key_of(image))

    def _load(self, image: Image, key: str) -> _Loaded:
        if self._cache and (tensors := self._cache.read(key)):
            return _Loaded(tensors, is_from_cache=True)
        return _Loaded(self._processor.inputs(image), is_from_cache=False)

    @torch.no_grad()
    def _frozen_part(self, inputs: Tensors) -> Tensors:
        """Returns the features or, if the projectors train, their arguments as `FEATURE/POSITION_OR_KEYWORD`."""
        arguments: Tensors = {}

        def note(feature: str, module: nn.Module, args: tuple[Tensor, ...], kwargs: Tensors) -> None:
            arguments.update({f"{feature}/{key}": value for key, value in (*enumerate(args), *kwargs.items())})

        with ExitStack() as settings:
            for module in self._modules():
                settings.callback(module.train, module.training)
                module.eval()  # features that were computed with dropout could not be cached
            for feature, name in self.parts.projectors.items() if self.trains else ():
                projector = self._transformer.get_submodule(name)
                settings.enter_context(projector.register_forward_pre_hook(partial(note, feature), with_kwargs=True))
            features = run_tower(self._transformer, inputs)
        if not self.trains:
            return features
        # An empty tensor carries each feature's shape to `_project`, since the cache holds only tensors.
        return arguments | {f"{feature}.shape": torch.empty(*rows.shape[:-1], 0) for feature, rows in features.items()}

    def _project(self, stored: Tensors) -> Tensors:
        features = {}
        for feature, name in self.parts.projectors.items():
            given = {key.partition("/")[2]: value for key, value in stored.items() if key.startswith(f"{feature}/")}
            args = [given.pop(key) for key in sorted(filter(str.isdigit, given), key=int)]
            output = self._transformer.get_submodule(name)(*args, **given)
            features[feature] = in_rows(output).reshape(*stored[f"{feature}.shape"].shape[:-1], -1)
        return features

    def _modules(self) -> list[nn.Module]:
        return [module for name, module in self._transformer.named_modules() if name in self.parts.modules]

    def _key_of(self, image: Image) -> str:
        return hashlib.sha256(f"{self._fingerprint} {image.digest}".encode()).hexdigest() if self._cache else ""

    @cached_property
    def _fingerprint(self) -> str:
        """A digest of all that the features depend on. It hashes the weights in memory, which may not be the base's."""
        frozen = [parameter for parameter in self.parameters.values() if not parameter.requires_grad]
        config = self._transformer.config.to_dict()
        settings = {key: value for key, value in config.items() if key not in ("text_config", "_name_or_path")}
        versions = (transformers.__version__, torch.__version__, frozen[0].device.type)
        digest = hashlib.sha256(repr([self._processor.digest, settings, self.trains, versions]).encode())
        for tensor in (*frozen, *(buffer for module in self._modules() for buffer in module.buffers())):
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        for module in self._modules():  # an adapter's scale changes the features, but is not a tensor
            digest.update(repr([vars(layer).get("scaling") for layer in module.modules()]).encode())
        return digest.hexdigest()

    def _replace_forwards(self, kernels: Kernels) -> None:
        for layer in (layer for module in self._modules() for layer in module.modules()):
            if type(layer) is nn.Linear:
                layer.forward = partial(_linear, layer, kernels)  # type: ignore[method-assign]
            elif type(layer) is nn.Conv3d and layer.groups == 1 and not any(layer.padding):
                layer.forward = partial(_patch_embedding, layer, layer.forward)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, kernels: Kernels, x: Tensor) -> Tensor:
    if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
        return F.linear(x, layer.weight, layer.bias)
    return kernels.linear(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias).view(*x.shape[:-1], -1)


def _patch_embedding(layer: nn.Conv3d, convolve: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A convolution over inputs of its kernel's size is a matmul, and cuDNN is very slow at it on some GPUs."""
    if x.shape[1:] != layer.weight.shape[1:]:
        return convolve(x)
    return F.linear(x.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None, None]
