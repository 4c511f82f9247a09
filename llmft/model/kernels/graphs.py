"""Records a pass as a CUDA graph, so that the host launches it once instead of launching a thousand kernels."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import Mismatch

Pass = Callable[[], Tensor]


class Graphs:
    """The recorded passes of one sampling call. They share their memory, so a result lasts only until the next pass."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._replays: dict[Hashable, Pass | None] = {}
        self._recorder = Recorder()

    @property
    def are_usable(self) -> bool:
        return Kernel.GRAPH in self._kernels.enabled and not self._kernels.problem_with(Kernel.GRAPH)

    def run(self, shape: Hashable, run: Pass) -> Tensor:
        """Passes of one `shape` must read the same tensors, and running one twice must do no harm.

        The first runs as it is, which compiles and checks its kernels. The second is recorded.
        """
        if replay := self._replays.get(shape):
            return replay()
        if shape not in self._replays:
            self._replays[shape] = None
        elif self.are_usable and self._kernels.allows(Kernel.GRAPH, shape, lambda: self._check(shape, run)):
            replay = self._replays[shape] = self._replays[shape] or self._recorder.record(run)
            return replay()
        return run()

    def _check(self, shape: Hashable, run: Pass) -> None:
        expected = self._recorder.rehearse(run)
        replay = self._recorder.record(run)
        # The same kernels have run on the same inputs, so only the order of a sum may differ.
        if (~replay().isclose(expected, rtol=0.02, atol=0.02, equal_nan=True)).any():
            raise Mismatch("its output differs from that of the same pass without a graph")
        self._replays[shape] = replay


class Recorder:
    """CUDA's side of `Graphs`."""

    def __init__(self) -> None:
        self._memory: Any = None

    def rehearse(self, run: Pass) -> Tensor:
        """Raises if the pass waits for the device. Its kernels would then depend on values, which a graph cannot do.

        Finding that out by a failed recording could leave CUDA's allocator and its random state unusable.
        """
        before = torch.cuda.get_sync_debug_mode()
        with _on_the_recording_stream(), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return run()
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def record(self, run: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        self._memory = self._memory or torch.cuda.graph_pool_handle()
        with _on_the_recording_stream():
            # Other threads may use CUDA meanwhile, such as one that writes a checkpoint.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()

        def replay(inputs: Pass = run) -> Tensor:  # holding `run` keeps alive the tensors that the graph reads
            graph.replay()
            return output

        return replay


@contextmanager
def _on_the_recording_stream() -> Iterator[None]:
    usual = torch.cuda.current_stream()
    stream = _recording_stream(usual.device)
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


@cache
def _recording_stream(device: torch.device) -> Any:
    """CUDA cannot record the default stream. One other stream is reused, since cuBLAS keeps memory for each stream."""
    return torch.cuda.Stream(device)
