"""Reads a quantised upload as if it were the unquantised model, and decodes only the part of a tensor that is read."""

import importlib.util
import json
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.errors import ModelError, RecipeError
from llmft.io.repository import Repository
from llmft.model.loading.weight_files import StoredTensor, TensorFiles
from llmft.types.shards import Box, shape_of, whole, within

MXFP4 = "MXFP4"
FP8 = "FP8"
BNB_4BIT = "bitsandbytes 4-bit"
MODELOPT_CONFIG = "hf_quant_config.json"
_MXFP4_BLOCK = 32
_FP8_SCALES = ("weight_scale_inv", "scale", "qscale_weight")  # transformers accepts these endings in place of `weight`
_FP8_ACTIVATION_SCALES = ("activation_scale", "qscale_act")


@dataclass(frozen=True)
class Scheme:
    """How an upload is quantised."""

    name: str
    block: tuple[int, ...] | None = None
    """How many rows and columns share one FP8 scale."""

    @classmethod
    def of(cls, keys: dict[str, Any], repository: Repository) -> "Scheme":
        """Reads the scheme from `keys`, which is the `quantization_config` of config.json."""
        method = str(keys.get("quant_method", "")).lower()
        if method == "mxfp4":
            return cls(MXFP4)
        if method == "fp8":
            return cls(FP8, tuple(keys.get("weight_block_size") or ()) or None)
        if method in ("bitsandbytes", "") and (keys.get("load_in_4bit") or keys.get("_load_in_4bit")):
            require_bitsandbytes(f"{repository.key}: '{repository.name}' is in {BNB_4BIT}, so it")
            return cls(BNB_4BIT)
        if method == "bitsandbytes" or keys.get("load_in_8bit"):
            raise unsupported(repository, "bitsandbytes 8-bit")
        raise unsupported(repository, method or ("MLX" if "group_size" in keys else "a scheme that it does not name"))

    def export_note(self, dtype: torch.dtype) -> str:
        kind = f"{8 * dtype.itemsize} bits ({str(dtype).removeprefix('torch.')})"
        return f"The base is quantised with {self.name}. This model is not: its weights are decoded, and in {kind}."


def require_bitsandbytes(what: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise RecipeError(f"{what} needs bitsandbytes. Install llmft's `qlora` extra: pip install '.[qlora]'")


def unsupported(repository: Repository, scheme: str) -> ModelError:
    return ModelError(
        f"{repository.key}: '{repository.name}' is quantised with {scheme}, which llmft cannot decode. It reads "
        f"{MXFP4}, transformers' {FP8} and {BNB_4BIT}. Name such an upload or the 16-bit original, and set "
        "model.quantization: nf4 if memory is short."
    )


def refuse_modelopt(path: Path | None, repository: Repository) -> None:
    """Refuses NVIDIA's older uploads, which declare their quantisation only in a separate file, at `path`."""
    if path and (algorithm := json.loads(path.read_text()).get("quantization", {}).get("quant_algo")):
        raise unsupported(repository, f"modelopt {algorithm}")


class DecodedFiles(TensorFiles):
    """Presents the tensors with the names and shapes of the unquantised model.

    Decoded values are exact, so `read` may return them in fp32.
    """

    def __init__(self, files: TensorFiles, scheme: Scheme, dtype: torch.dtype) -> None:
        """`dtype` is the 16-bit dtype that the decoded tensors are reported to have."""
        self._files = files
        self._scheme = scheme
        self._bnb_state = lru_cache(maxsize=1)(self._read_bnb_state)
        super().__init__([])
        self.paths = files.paths
        self._parts: dict[str, list[str]] = {}
        """For each decoded tensor, the stored ones that it is made from: its codes, and then its scales."""
        if scheme.name == MXFP4:
            quantized = self._find_mxfp4()
        elif scheme.name == FP8:
            quantized = self._find_fp8()
        else:
            quantized = self._find_bnb()
        decoded = {name: replace(stored, dtype=dtype) for name, stored in quantized.items()}
        used = {part for parts in self._parts.values() for part in parts}
        if scheme.name == FP8:  # a 16-bit model does not quantise its activations
            used |= {name for name in files.tensors if name.endswith(_FP8_ACTIVATION_SCALES)}
        self.tensors = {name: stored for name, stored in files.tensors.items() if name not in used} | decoded
        self.close()

    def read(self, name: str, box: Box | None = None) -> Tensor:
        if name not in self._parts:
            return self._files.read(name, box)
        if self._scheme.name == MXFP4:
            decode = self._decode_mxfp4
        elif self._scheme.name == FP8:
            decode = self._decode_fp8
        else:
            decode = self._decode_bnb
        return decode(name, box or whole(self.tensors[name].shape)).to(self.read_dtype(name)).contiguous()

    def is_spared(self, name: str) -> bool:
        """Whether a 4-bit upload's maker left this tensor in 16 bits, as is done for layers that 4 bits would harm."""
        return self._scheme.name == BNB_4BIT and name not in self._parts

    def read_dtype(self, name: str) -> torch.dtype:
        if name not in self._parts:
            return self.tensors[name].dtype
        # Each of these dtypes holds its scheme's decoded values exactly.
        return torch.bfloat16 if self._scheme.name == MXFP4 else torch.float32

    def close(self) -> None:
        self._bnb_state.cache_clear()
        self._files.close()

    def _find_mxfp4(self) -> dict[str, StoredTensor]:
        """Experts are stored as (experts, outputs, inputs / 32, 16 bytes), and decode to (experts, inputs, outputs)."""
        found = {}
        for name, stored in self._files.tensors.items():
            decoded_name = name.removesuffix("_blocks")
            if decoded_name != name and f"{decoded_name}_scales" in self._files.tensors:
                experts, outputs, blocks, _ = stored.shape
                self._parts[decoded_name] = [name, f"{decoded_name}_scales"]
                found[decoded_name] = replace(stored, shape=(experts, blocks * _MXFP4_BLOCK, outputs))
        return found

    def _decode_mxfp4(self, name: str, box: Box) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, inputs, outputs = box
        codes, scales = self._parts[name]
        blocks = _blocks_over(inputs, _MXFP4_BLOCK)
        decoded = convert_moe_packed_tensors(
            self._files.read(codes, (experts, outputs, blocks, slice(0, _MXFP4_BLOCK // 2))),
            self._files.read(scales, (experts, outputs, blocks)),
            rows_per_chunk=1 << 20,
        )
        return decoded[within((experts, _elements_of(blocks, _MXFP4_BLOCK), outputs), box)]

    def _find_fp8(self) -> dict[str, StoredTensor]:
        found = {}
        for name, stored in self._files.tensors.items():
            candidates = [f"{name}_scale_inv", *(name.removesuffix("weight") + ending for ending in _FP8_SCALES)]
            scales = next((candidate for candidate in candidates if candidate in self._files.tensors), None)
            if scales and stored.dtype.itemsize == 1 and len(stored.shape) > 1:
                self._parts[name] = [name, scales]
                found[name] = replace(stored, shape=(*stored.shape[:-1], stored.shape[-1] * _per_byte(stored)))
        return found

    def _decode_fp8(self, name: str, box: Box) -> Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        *outer, rows, columns = box
        shape = self.tensors[name].shape
        scales = self._parts[name][1]
        grid = self._files.tensors[scales].shape
        per_byte = _per_byte(self._files.tensors[name])
        decode = Fp8Dequantize(None)._dequantize_one
        if math.prod(grid) == 1 and per_byte == 1:
            return decode(self._files.read(name, box), self._files.read(scales).view(()), torch.float32)

        height, width = self._fp8_block(name, shape, grid)
        blocks = (_blocks_over(rows, height), _blocks_over(columns, width))
        rows = _elements_of(blocks[0], height)
        columns = _elements_of(blocks[1], width)
        stored_columns = slice(columns.start // per_byte, min(columns.stop, shape[-1]) // per_byte)
        codes = self._files.read(name, (*outer, slice(rows.start, min(rows.stop, shape[-2])), stored_columns))
        # The last blocks may be cut short, as in DeepSeek's 576 rows, and transformers decodes only whole ones.
        all_rows, all_columns = shape_of((rows, columns))
        padding = (0, all_columns // per_byte - codes.shape[-1], 0, all_rows - codes.shape[-2])
        codes = F.pad(codes.view(torch.uint8), padding).view(codes.dtype)
        decoded = decode(codes, self._files.read(scales, (*outer, *blocks)), torch.float32)
        return decoded[within((*outer, rows, columns), box)]

    def _fp8_block(self, name: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, ...]:
        """The config's block shape if it gives this grid of scales, or else the one that divides the matrix evenly."""
        sizes = list(zip(shape[-2:], grid[-2:], strict=False))
        even_block = tuple(size // count for size, count in sizes if size % count == 0)
        for block in (self._scheme.block or (), even_block):
            fits = [math.ceil(size / side) == count for (size, count), side in zip(sizes, block, strict=False)]
            if fits == [True, True] and grid[:-2] == shape[:-2]:
                return block
        raise ModelError(
            f"{self.tensors[name].path}: {name} is {shape} and its FP8 scales are {grid}, which fits no size of block. "
            "Name the 16-bit original."
        )

    def _find_bnb(self) -> dict[str, StoredTensor]:
        found = {}
        for key in self._files.tensors:
            name, is_state, _ = key.partition(".quant_state.bitsandbytes__")
            if is_state:
                endings = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
                candidates = [f"{name}.{ending}" for ending in endings]
                statistics = [candidate for candidate in candidates if candidate in self._files.tensors]
                self._parts[name] = [name, key, *statistics]
                shape = json.loads(self._files.read(key).numpy().tobytes())["shape"]
                found[name] = replace(self._files.tensors[name], shape=tuple(shape))
        return found

    def _read_bnb_state(self, name: str) -> Any:
        """Reads a tensor's quantisation state, with its scales decoded. They are only a 64th of the tensor.

        With double quantisation, the scales are themselves stored in quantised blocks.
        """
        from bitsandbytes.functional import QuantState, dequantize_blockwise

        state = QuantState.from_dict({key: self._files.read(key) for key in self._parts[name][1:]}, torch.device("cpu"))
        if state.nested:
            state.absmax = (dequantize_blockwise(state.absmax, state.state2) + state.offset).float()
        return state

    def _decode_bnb(self, name: str, box: Box) -> Tensor:
        """bitsandbytes' blocks run through the flattened tensor, so whole rows are decoded and then cut to the box."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = self._bnb_state(name)
        stored = self._files.tensors[name]
        rows, *rest = box
        row_size = math.prod(state.shape[1:])
        codes_per_item = 2 * stored.dtype.itemsize  # the codes may be stored in a wider dtype, such as bf16
        wanted = slice(rows.start * row_size, rows.stop * row_size)
        blocks = _blocks_over(wanted, state.blocksize)
        elements = _elements_of(blocks, state.blocksize)
        items = slice(elements.start // codes_per_item, min(elements.stop // codes_per_item, stored.shape[0]))
        codes = self._files.read(name, (items, *whole(stored.shape[1:]))).flatten().view(torch.uint8)
        codes = F.pad(codes, (0, (elements.stop - elements.start) // 2 - len(codes)))
        shape = torch.Size((blocks.stop - blocks.start, state.blocksize))
        partial_state = QuantState(
            state.absmax[blocks], shape, state.code, state.blocksize, state.quant_type, state.dtype
        )
        decoded = dequantize_4bit(codes.view(-1, 1), partial_state).flatten()[within((elements,), (wanted,))]
        return decoded.view(-1, *state.shape[1:])[(slice(None), *rest)]


def _per_byte(stored: StoredTensor) -> int:
    """How many weights a stored byte holds. An FP8 upload may keep its experts in FP4, packed into int8."""
    return 2 if stored.dtype == torch.int8 else 1


def _blocks_over(elements: slice, block: int) -> slice:
    """The range of blocks that covers this range of elements."""
    return slice(elements.start // block, math.ceil(elements.stop / block))


def _elements_of(blocks: slice, block: int) -> slice:
    return slice(blocks.start * block, blocks.stop * block)
