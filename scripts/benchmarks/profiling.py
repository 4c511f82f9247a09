"""Where the time of one llmft step goes, by torch.profiler."""

from dataclasses import replace

from benchmarks.fresh_process import in_fresh_process
from benchmarks.hardware import has_gpu
from benchmarks.trainers import Job, Llmft
from benchmarks.workloads import Workload

_TOP_OPERATORS = 40


def print_profile(workload: Workload) -> None:
    step, job = workload.warmup_steps + 1, workload.job
    job = replace(job, rows=job.rows[: step * job.rows_per_step])
    table = in_fresh_process(profile_step, workload.contenders[0].trainer, job, step)
    print(f"\n### {workload.title}: llmft's step {step}\n\n{table}", flush=True)


def profile_step(trainer: Llmft, job: Job, step: int) -> str:
    """The top operators of a step after the first, by their own time on the device."""
    from torch.profiler import ProfilerActivity, profile, schedule

    activities, sort_by = [ProfilerActivity.CPU], "self_cpu_time_total"
    if has_gpu():
        activities, sort_by = [ProfilerActivity.CPU, ProfilerActivity.CUDA], "self_device_time_total"
    # Tracing starts one step early and drops that step, since starting it is slow.
    one_step = schedule(wait=step - 2, warmup=1, active=1, repeat=1)
    with profile(activities=activities, schedule=one_step) as profiler:
        trainer.train(job, after_step=profiler.step)
    return profiler.key_averages().table(sort_by=sort_by, row_limit=_TOP_OPERATORS, max_name_column_width=80)
