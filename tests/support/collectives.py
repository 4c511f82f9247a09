"""Counts a rank's collectives."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.bytes, self.dtypes = Counter(), Counter(), {}
        self.all_reduces = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.all_reduces += "allreduce" in str(function)
        for kind, whole in (("allgather_base", 0), ("reduce_scatter_base", 1)):
            if kind in str(function):
                self.calls[kind] += 1
                self.bytes[kind] += args[whole].nbytes
                self.dtypes[kind] = args[whole].dtype
        return function(*args, **(kwargs or {}))
