"""Adds the metrics of llm-foundry's monitors to each step's line, under the names that llm-foundry gives them."""

from collections import deque

from llmft.config.monitoring import Callbacks
from llmft.model.flops import FlopCount
from llmft.training.task import Hook, Metrics, Task

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}


class Monitors(Hook):
    def __init__(self, callbacks: Callbacks, flops: FlopCount, peak_flops: float | None) -> None:
        """`peak_flops` is the peak rate of one device, if that is known."""
        self._callbacks = callbacks
        self._flops = flops
        self._peak_flops = (callbacks.speed_monitor and callbacks.speed_monitor.gpu_flops_available) or peak_flops
        window_size = callbacks.speed_monitor.window_size if callbacks.speed_monitor else 1
        self._window: deque[Metrics] = deque(maxlen=window_size)
        self._steps = 0
        self._seconds = 0.0
        self._timed_seconds = 0.0  # without the first steps, which the runtime estimator skips

    def after_step(self, task: Task, metrics: Metrics) -> None:
        callbacks = self._callbacks
        updater = task.updater
        self._window.append(metrics)
        self._steps += 1
        self._seconds += metrics["step_seconds"]
        if self._peak_flops:
            possible = self._peak_flops * task.engine.placement.degrees.world_size * metrics["step_seconds"]
            done = self._flops.total(task.sequence_lengths, metrics["target_tokens"])
            metrics["throughput/device/mfu"] = done / possible
        if speed := callbacks.speed_monitor:
            counts = {"batches": len(self._window), "samples": self._sum("examples"), "tokens": self._sum("tokens")}
            for name, count in counts.items():
                rate = count / self._sum("step_seconds")
                metrics[f"throughput/{name}_per_sec"] = rate
                metrics[f"throughput/device/{name}_per_sec"] = rate / task.engine.placement.degrees.world_size
            metrics["time/train"] = self._seconds / _SECONDS[speed.time_unit]
        if callbacks.lr_monitor:
            factor = updater.schedule(metrics["step"] - 1)
            metrics |= {f"lr/group{index}": group.lr * factor for index, group in enumerate(updater.optimizer.groups)}
        if callbacks.memory_monitor:
            metrics["memory/peak_allocated_mem"] = task.engine.peak_memory() / 1e9
        if callbacks.optimizer_monitor:
            metrics |= {"l2_norm/grad/global": metrics["grad_norm"], "l2_norm/param/global": task.engine.weight_norm()}
        if (estimator := callbacks.runtime_estimator) and self._steps > estimator.skip_batches:
            self._timed_seconds += metrics["step_seconds"]
            per_step = self._timed_seconds / (self._steps - max(estimator.skip_batches, 0))
            seconds_left = per_step * (task.total_steps - metrics["step"])
            metrics["time/remaining_estimate"] = seconds_left / _SECONDS[estimator.time_unit]

    def _sum(self, key: str) -> float:
        return sum(metrics[key] for metrics in self._window)
