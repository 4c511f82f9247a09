"""What the kernels share: a way to compile one, and a way to check one.

`fused` turns a small function of tensors into one kernel, with `torch.compile`. `require_match` compares a kernel's
outputs and gradients with those of the portable path, on random inputs.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from llmft.io.progress import waiting_for

CHECKED_ROWS = 128  # enough for the compiler to choose its loops as it would for a real microbatch
_MOST_LAUNCHES = 256  # nearly every microbatch has another length


def fused(
    function: Callable[..., Any], overwrites: tuple[str, ...] = (), **inductor_options: Any
) -> Callable[..., Any]:
    """Compiles the function into one kernel, without autograd. The first dimension of its tensors counts tokens."""
    return _Fused(function, overwrites, inductor_options)


class _Launch(NamedTuple):
    """How to call a compiled kernel directly, for arguments of exactly one kind and shape."""

    kernel: Callable[..., Sequence[Any]]
    inputs: Sequence[tuple[int | None, Any]]
    """For each of the kernel's inputs, its place among the function's arguments, or else its value."""
    outputs: int | list[int] | None
    """The places of the function's results among the kernel's outputs."""

    def __call__(self, args: Sequence[Any]) -> Any:
        outputs = self.kernel(*[value if place is None else args[place] for place, value in self.inputs])
        if isinstance(self.outputs, list):
            return tuple(outputs[place] for place in self.outputs)
        return None if self.outputs is None else outputs[self.outputs]


class _Fused:
    """A call through `torch.compile` costs the host ten times as much as launching the kernel.

    So only the first call with each shape goes that way, and lets torch choose or compile the kernel. The other blocks
    of the model have the same shapes, and launch that kernel directly.
    """

    def __init__(self, function: Callable[..., Any], overwrites: tuple[str, ...], options: dict[str, Any]) -> None:
        self._function = function
        self._overwrites = overwrites
        self._options = options
        self._launches: dict[Hashable, _Launch] = {}
        self._last_call: tuple[Callable[..., Any], Sequence[Any], Sequence[Any]] | None = None

    def __call__(self, *args: Any) -> Any:
        if type(args[0]) is not Tensor or torch.compiler.is_compiling():
            return self._operator(*args)
        key = tuple([(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in args])
        if launch := self._launches.get(key):
            return launch(args)
        return self._compile_and_run(key, args)

    def _compile_and_run(self, key: Hashable, args: Sequence[Any]) -> Any:
        args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
        for arg in args:
            if isinstance(arg, Tensor):  # one kernel serves all lengths, while fixed widths let it use wide loads
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        self._last_call = None
        # Any change in autocast's settings, even its cache's, would compile the kernel again.
        with torch.no_grad(), torch.autocast(args[0].device.type, torch.bfloat16, enabled=False, cache_enabled=False):
            result = self._compiled(*args)
        if self._last_call and (launch := _launch_of(args, result, *self._last_call)):
            if len(self._launches) == _MOST_LAUNCHES:
                self._launches.clear()
            self._launches[key] = launch
        self._last_call = None
        return result

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
            from torch import _inductor  # this takes seconds to import

            with waiting_for("compiling the fused kernels"):
                kernel = _inductor.compile(graph, example_inputs, self._options)

            def run_and_note(*inputs: Any) -> Any:
                outputs = kernel(*inputs)
                self._last_call = kernel, inputs, outputs
                return outputs

            return run_and_note

        return torch.compile(self._function, dynamic=False, backend=compile_graph)

    @cached_property
    def _operator(self) -> Callable[..., Any]:
        """The function as a torch operator, so that a trace on fake tensors sees it as the single kernel that it is."""
        schema = torch.library.infer_schema(self._function, mutates_args=self._overwrites)
        name = f"llmft::{self._function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, self._function, mutates_args=self._overwrites, schema=schema)
        operator.register_fake(self._function)
        return operator


def _launch_of(
    args: Sequence[Any], result: Any, kernel: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> _Launch | None:
    """Matches a call of the function with the call of the kernel that torch has made of it, which also takes sizes.

    It returns None if that kernel is not the whole function.
    """
    argument_places = {id(arg): place for place, arg in enumerate(args) if isinstance(arg, Tensor)}
    sources = [(argument_places[id(x)], None) if id(x) in argument_places else (None, x) for x in inputs]
    output_places = {id(output): place for place, output in enumerate(outputs)}
    results = [] if result is None else result if isinstance(result, tuple) else [result]
    if any(isinstance(value, Tensor) for _, value in sources) or any(id(x) not in output_places for x in results):
        return None
    if isinstance(result, tuple):
        return _Launch(kernel, sources, [output_places[id(part)] for part in result])
    return _Launch(kernel, sources, None if result is None else output_places[id(result)])


class Mismatch(Exception):
    """A kernel's results differ from the portable path's."""


def random_like(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Random values with the device and dtype of the tensor `like`. The run's random state is left alone."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(like.device, like.dtype)


def require_match(
    fast: Callable[..., Tensor], portable: Callable[..., Tensor], inputs: Sequence[Tensor], has_backward: bool = True
) -> None:
    """Raises `Mismatch` unless both functions agree. `fast` gets the inputs as they are, and `portable` in fp32."""
    tolerance = 1e-4 if all(x.dtype == torch.float32 for x in inputs) else 2e-2  # bf16 rounds by 4e-3 each time
    fast_results = _results(fast, [x.detach() for x in inputs], has_backward)
    portable_results = _results(portable, [x.detach().float() for x in inputs], has_backward)
    for index, (actual, expected) in enumerate(zip(fast_results, portable_results, strict=True)):
        error = ((actual.float() - expected).norm() / expected.norm()).item()
        if not error <= tolerance:
            raise Mismatch(f"its {'gradient' if index else 'output'} is {error:.1%} off the portable path's")


def _results(function: Callable[..., Tensor], inputs: list[Tensor], has_backward: bool) -> list[Tensor]:
    output = function(*(x.requires_grad_(has_backward) for x in inputs))
    if not has_backward:
        return [output]
    return [output, *torch.autograd.grad(output, inputs, random_like(output, *output.shape, seed=99))]
