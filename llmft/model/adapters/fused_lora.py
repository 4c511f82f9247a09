"""Runs a frozen linear layer and its LoRA adapters with one hand-written backward, to save memory.

PEFT's forward makes three more tensors of the output's size, and under mixed precision or dropout it keeps a copy of
the input for each adapter. This layer keeps only the input itself, which sibling layers share, and a one-byte dropout
mask.
"""

import copy
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from llmft.distributed.device import working_dtype
from llmft.model.kernels import Kernels


class FusedLora(lora.Linear):
    def __init__(self, layer: nn.Module, name: str, config: LoraConfig, **kwargs: Any) -> None:
        # The config has one `fan_in_fan_out` flag for all layers, and GPT-2's Conv1D layers set it.
        layer_config = copy.copy(config)
        layer_config.fan_in_fan_out = False
        super().__init__(layer, name, config=layer_config, **kwargs)
        self.kernels = Kernels()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if args or kwargs or not names or not self.fuses(names) or torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        return self.forward_by_rows(x, {names[0]: slice(None)})

    def forward_by_rows(self, x: Tensor, rows_of: dict[str, slice]) -> Tensor:
        """Each adapter acts on its own rows of the flattened input, and the frozen weight on all of them at once."""
        dtype = working_dtype(x)
        base = self.base_layer
        kernels = self.kernels
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        paths = [self._low_rank_path(name, rows, span) for name, span in rows_of.items()]

        def compute_output() -> Tensor:
            weight = base.weight.to(dtype)
            first = paths[0]
            if not first.takes_all_rows:
                output = kernels.linear(rows, weight)
                for path in paths:
                    output[path.rows].addmm_(path.low_rank, path.up.T)
            elif first.kept is None and kernels.prefers_merged_weight(rows, weight):
                output = kernels.linear(rows, torch.addmm(weight, first.up, first.down, alpha=first.scale))
            else:
                output = kernels.sum_of_linears(rows, weight, first.low_rank, first.up)
            return output if base.bias is None else output.add_(base.bias)

        if not torch.is_grad_enabled():  # in sampling, two autograd nodes would cost as much as a small matmul
            return compute_output().view(*x.shape[:-1], len(paths[0].up))
        # Recomputation stops at the last tensor that a block saves. Saving before the output is computed lets it skip
        # the block's last matmul.
        placeholder = _SaveForBackward.apply(self, rows, *(part for path in paths for part in path))
        return _ComputeOutput.apply(placeholder, compute_output).view(*x.shape[:-1], placeholder.shape[1])

    def fuses(self, names: Iterable[str]) -> bool:
        """Whether these adapters are plain LoRA on a frozen linear layer."""
        base = self.base_layer
        is_linear = type(base) is nn.Linear or getattr(base, "is_plain_linear", False)
        is_frozen = not any(parameter.requires_grad for parameter in base.parameters())
        is_lora = not any(name in self.lora_variant or self.lora_bias[name] for name in names)
        return is_linear and is_frozen and is_lora and not (self.merged or self.disable_adapters)

    def _low_rank_path(self, name: str, x: Tensor, rows: slice) -> "_LowRankPath":
        dropout = getattr(self.lora_dropout[name], "p", 0.0) if self.training else 0.0
        down, up = self.lora_A[name].weight.to(x.dtype), self.lora_B[name].weight.to(x.dtype)
        with torch.no_grad():
            inputs = x[rows]
            scale = self.scaling[name] / (1 - dropout)
            kept = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
            low_rank = self.kernels.linear(inputs if kept is None else inputs * kept, down).mul_(scale)
        return _LowRankPath(down, up, low_rank, kept, scale, rows)


class _LowRankPath(NamedTuple):
    """One adapter's part of a pass. `down` and `up` are LoRA's A and B."""

    down: Tensor
    up: Tensor
    low_rank: Tensor
    """The adapter's input rows, multiplied by `down` and by `scale`."""
    kept: Tensor | None
    """The dropout mask, or None without dropout."""
    scale: float
    rows: slice

    @property
    def takes_all_rows(self) -> bool:
        return self.rows == slice(None)


_PATH_FIELDS = len(_LowRankPath._fields)
_TENSOR_FIELDS = 4  # the first four fields are tensors, which go through `save_for_backward`


class _SaveForBackward(torch.autograd.Function):
    """Holds the layer's whole backward. Its forward only saves tensors, and returns a placeholder with no memory."""

    @staticmethod
    def forward(ctx: Any, layer: FusedLora, x: Tensor, *parts: Any) -> Tensor:
        """`parts` holds the fields of each path in turn, since autograd does not look inside a tuple."""
        paths = [_LowRankPath(*parts[start : start + _PATH_FIELDS]) for start in range(0, len(parts), _PATH_FIELDS)]
        ctx.save_for_backward(x, *(tensor for path in paths for tensor in path[:_TENSOR_FIELDS]))
        ctx.layer = layer
        ctx.settings = [path[_TENSOR_FIELDS:] for path in paths]
        return x.new_empty_strided((len(x), len(paths[0].up)), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        grad = grad.contiguous()
        kernels = ctx.layer.kernels
        x = next(saved)
        paths = [_LowRankPath(*islice(saved, _TENSOR_FIELDS), *settings) for settings in ctx.settings]
        grads_low_rank = []
        grad_parts = []
        for _, up, low_rank, kept, scale, rows in paths:
            grads_low_rank.append(kernels.linear(grad[rows], up.T).mul_(scale))
            grad_down = kernels.linear(grads_low_rank[-1].T, (x[rows] if kept is None else x[rows] * kept).T)
            grad_up = kernels.linear(low_rank.T, grad[rows].T).T.contiguous()
            grad_parts += [grad_down, grad_up, *[None] * (_PATH_FIELDS - 2)]
        grad_x = _input_gradient(ctx.layer, grad, paths, grads_low_rank) if ctx.needs_input_grad[1] else None
        return None, grad_x, *grad_parts


def _input_gradient(layer: Any, grad: Tensor, paths: list[_LowRankPath], grads_low_rank: list[Tensor]) -> Tensor:
    # The weight is looked up again: FSDP has gathered it anew, and NF4 decodes it anew.
    weight = layer.base_layer.weight.to(grad.dtype)
    kernels = layer.kernels
    first = paths[0]
    if first.takes_all_rows and first.kept is None:
        if kernels.prefers_merged_weight(grad, weight):
            return kernels.linear(grad, torch.addmm(weight, first.up, first.down, alpha=first.scale).T)
        return kernels.sum_of_linears(grad, weight.T, grads_low_rank[0], first.down.T)
    grad_x = kernels.linear(grad, weight.T)
    for path, grad_low_rank in zip(paths, grads_low_rank, strict=True):
        if path.kept is None:
            grad_x[path.rows].addmm_(grad_low_rank, path.down)
        else:
            grad_x[path.rows].addcmul_(kernels.linear(grad_low_rank, path.down.T), path.kept)
    return grad_x


class _ComputeOutput(torch.autograd.Function):
    """Swaps the placeholder for the real output, and passes the gradient straight back to `_SaveForBackward`."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute_output: Callable[[], Tensor]) -> Tensor:
        return compute_output()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
