"""One rank's bytes through a replayed step: what it holds, the most that it ever held, and what it sends."""

from collections import Counter
from dataclasses import dataclass, field

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers")


@dataclass
class Ledger:
    held: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    at_peak: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    host: int = 0
    """What is offloaded from a GPU."""
    host_peak: int = 0
    sent: Counter[str] = field(default_factory=Counter)

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    def add(self, kind: str, size: int, on_host: bool = False) -> None:
        """A negative size frees."""
        if on_host:
            self.host += size
            self.host_peak = max(self.host_peak, self.host)
        else:
            self.held[kind] += size
            self.briefly()

    def briefly(self, **sizes: int) -> None:
        if sum(self.held.values()) + sum(sizes.values()) > self.peak:
            self.at_peak = {kind: size + sizes.get(kind, 0) for kind, size in self.held.items()}

    def all_reduce(self, purpose: str, size: int, ranks: int) -> None:
        self.sent[purpose] += 2 * size * (ranks - 1) // ranks
