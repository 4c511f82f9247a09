import time

import torch

from llmft.config.loader import recipe_from_keys
from llmft.distributed import device as devices
from llmft.distributed.topology import Degrees, Topology
from llmft.launch.rank import run_rank
from llmft.plan.advice import out_of_memory_advice
from llmft.plan.hardware import GIB
from tests.support.running import on_ranks


def test_on_a_gpu_it_names_the_changes_that_fit(recipe, monkeypatch):
    monkeypatch.setattr(devices, "dedicated_memory", lambda device: int(1.5 * GIB))
    advice = out_of_memory_advice(
        recipe("model.lora=null"), Topology(Degrees(replicate=8), device=torch.device("cuda"))
    )
    changes = advice.partition("1.3 GiB are usable. Each of these would fit:\n")[2].splitlines()
    assert len(changes) == 3
    for change in changes:
        recipe("model.lora=null", *change.partition("(")[0].split())  # they can be pasted


def test_it_still_helps_when_no_plan_can_be_made(recipe, tmp_path):
    advice = out_of_memory_advice(recipe(f"model.pretrained_model_name_or_path={tmp_path}"), Topology())
    assert "may help" in advice and "activation_checkpointing=true" in advice
    thrifty = ["activation_checkpointing=true", "model.quantization=nf4", "max_seq_len=128"]
    assert "more ranks" in out_of_memory_advice(recipe(*thrifty, "tp_config.tensor_parallel_degree=2"), Topology())


def _second_rank_runs_out(recipe, topology):
    if topology.rank == 1:
        raise RuntimeError("as a pipeline stage wraps it") from torch.OutOfMemoryError()
    time.sleep(60)  # it answers no collective


def _job(keys):
    run_rank(_second_rank_runs_out, recipe_from_keys(keys, ["tp_config.tensor_parallel_degree=2"]))


def test_a_failing_rank_gives_figures_while_the_others_do_not_answer(keys):
    started = time.monotonic()
    result = on_ranks(_job, keys, ranks=2)
    result.refused("rank 1 ran out of memory", "a rank needs about", "tp_config.sequence_parallel=true  (")
    assert time.monotonic() - started < 55
