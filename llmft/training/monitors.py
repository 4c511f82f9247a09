"""The extra columns that llm-foundry's monitors add to a step's line, under the names that it gives them."""

from collections import deque
from typing import Any

from llmft import device as devices
from llmft.config.monitoring import Callbacks
from llmft.training.step import Stepper

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}


class Monitors:
    def __init__(self, callbacks: Callbacks, stepper: Stepper, total_steps: int) -> None:
        self._callbacks, self._stepper, self._total_steps = callbacks, stepper, total_steps
        self._window: deque[dict[str, Any]] = deque(
            maxlen=speed.window_size if (speed := callbacks.speed_monitor) else 1
        )
        self._steps, self._seconds, self._timed_seconds = 0, 0.0, 0.0

    def columns(self, line: dict[str, Any]) -> dict[str, float]:
        """Collective."""
        callbacks, topology, columns = self._callbacks, self._stepper.passes.topology, {}
        self._window.append(line)
        self._steps, self._seconds = self._steps + 1, self._seconds + line["step_seconds"]
        if speed := callbacks.speed_monitor:
            seconds = sum(seen["step_seconds"] for seen in self._window)
            counts = {"batches": len(self._window), "samples": self._sum("examples"), "tokens": self._sum("tokens")}
            for name, count in counts.items():
                columns[f"throughput/{name}_per_sec"] = count / seconds
                columns[f"throughput/device/{name}_per_sec"] = count / seconds / topology.world_size
            columns["time/train"] = self._seconds / _SECONDS[speed.time_unit]
        if callbacks.lr_monitor:
            factor = self._stepper.schedule(line["step"] - 1)
            columns |= {f"lr/group{i}": group.lr * factor for i, group in enumerate(self._stepper.optimizer.groups)}
        if callbacks.memory_monitor:
            columns["memory/peak_allocated_mem"] = (
                max(topology.channel.gather(devices.peak_memory(topology.device))) / 1e9
            )
        if callbacks.optimizer_monitor:
            columns |= {
                "l2_norm/grad/global": line["grad_norm"],
                "l2_norm/param/global": self._stepper.parameters.norm_of_weights(),
            }
        if (estimator := callbacks.runtime_estimator) and self._steps > estimator.skip_batches:
            self._timed_seconds += line["step_seconds"]
            each = self._timed_seconds / (self._steps - max(estimator.skip_batches, 0))
            columns["time/remaining_estimate"] = (
                each * (self._total_steps - line["step"]) / _SECONDS[estimator.time_unit]
            )
        return columns

    def _sum(self, key: str) -> int:
        return sum(line[key] for line in self._window)
