"""Reads parts of tensors from safetensors and legacy `.bin` files without loading the files."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from llmft.errors import ModelError, first_line
from llmft.types.shards import SAFETENSORS_DTYPES, Box

_FP8_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
_DTYPES = SAFETENSORS_DTYPES | _FP8_DTYPES
_REMAP_AFTER_BYTES = 32 << 20  # pages that were read count as this process's memory until the file is unmapped


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class TensorFiles:
    """The tensors of several weight files, by name."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.tensors: dict[str, StoredTensor] = {}
        self.bytes_read = 0
        self._open: tuple[Path, Any] | None = None
        self._remap_at = 0
        for path in paths:
            try:
                self.tensors |= self._list(path)
            except Exception as error:
                raise ModelError(
                    f"{path} is damaged, or holds more than plain tensors ({first_line(error):.100}). "
                    "Download or save it again, as safetensors."
                ) from None
        self.close()

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        """Returns a copy of the tensor, or of one box of it."""
        file = self._file(self.tensors[name].path)
        if isinstance(file, dict):
            tensor = file[name][box or ...]
        else:
            tensor = file.get_slice(name)[box] if box else file.get_tensor(name)
        self.bytes_read += tensor.nbytes
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def read_dtype(self, name: str) -> torch.dtype:
        """The dtype of the tensor that `read` returns."""
        return self.tensors[name].dtype

    def close(self) -> None:
        self._open = None

    def _list(self, path: Path) -> dict[str, StoredTensor]:
        file = self._file(path)
        if isinstance(file, dict):
            tensors = {name: value for name, value in file.items() if isinstance(value, torch.Tensor)}
            return {name: StoredTensor(path, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: StoredTensor(path, tuple(s.get_shape()), _DTYPES[s.get_dtype()]) for name, s in slices.items()}

    def _file(self, path: Path) -> Any:
        """Returns the open file. Only one is kept open, and it is reopened now and then to release its mapped pages."""
        if self._open is None or self._open[0] != path or self.bytes_read > self._remap_at:
            self.close()
            if path.suffix == ".safetensors":
                self._open = (path, safe_open(path, "pt"))
                budget = _REMAP_AFTER_BYTES
            else:
                can_map = zipfile.is_zipfile(path)  # files from before torch 1.6 can only be loaded whole
                self._open = path, dict(torch.load(path, map_location="cpu", weights_only=True, mmap=can_map))
                budget = _REMAP_AFTER_BYTES if can_map else 1 << 62
            self._remap_at = self.bytes_read + budget
        return self._open[1]
