"""An image's features as named tensors, and the way back to the structure that the model takes.

Each tensor has a row for each of the image's tokens. Its name is its place in what `get_image_features` returns, such
as `pooler_output.0`, or `deepstack_features.2.0` for what Qwen3-VL adds after its third block.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

Tensors = dict[str, Tensor]

_OF_THE_TOWER_ALONE = ("last_hidden_state", "hidden_states", "attentions")


def run_tower(transformer: Any, inputs: Mapping[str, Tensor]) -> Tensors:
    """Returns the features of one image, from the processor's outputs for it."""
    encode = transformer.base_model.get_image_features
    wanted = inspect.signature(encode).parameters
    output = encode(**{name: value for name, value in inputs.items() if name in wanted}, return_dict=True)
    features: Tensors = {}
    for name, value in output.items():
        if name not in _OF_THE_TOWER_ALONE:
            features |= _named(name, value)
    return features


def _named(name: str, value: Any) -> Tensors:
    if isinstance(value, Tensor):
        return {name: in_rows(value)}
    if all(isinstance(item, Tensor) for item in value):  # the model joins these, which are an image's tiles or crops
        return {f"{name}.0": torch.cat(list(map(in_rows, value)), dim=-2)} if value else {}
    return {key: rows for index, item in enumerate(value) for key, rows in _named(f"{name}.{index}", item).items()}


def in_rows(tensor: Tensor) -> Tensor:
    """Moves all tokens into the last dimension but one. The others stay, with a size of 1, as the model expects."""
    return tensor.reshape(*[1] * (tensor.ndim - 2), -1, tensor.shape[-1])


def as_encoder_output(images: Sequence[Tensors]) -> Any:
    """Rebuilds what `get_image_features` returns, with the features of several images joined as if they were one."""
    output = _Output()
    for name in sorted(images[0], key=lambda name: (len(name), name)):
        rows = torch.cat([features[name] for features in images], dim=-2)
        field, *indices = name.split(".")
        if not indices:
            setattr(output, field, rows)
        elif len(indices) == 1:
            setattr(output, field, [rows])
        else:
            setattr(output, field, [*getattr(output, field, ()), [rows]])
    return output


@dataclass
class _Output(BaseModelOutputWithPooling):
    def __getattr__(self, name: str) -> list[Tensor]:
        """An empty list of features has no named tensor, so nothing has set it, but the model may still read it."""
        if name.endswith("_features"):
            return []
        raise AttributeError(name)
