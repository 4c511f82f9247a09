"""What stands in for newer torch on 2.11, run on whichever torch is installed."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from llmft import load_recipe
from llmft.distributed import compat
from llmft.distributed.topology import Topology
from tests.support.reference import LORA, assert_parity, write_recipe
from tests.support.running import command_line, on_ranks


class Experts(nn.ModuleList):
    def forward(self, x, chosen):
        return self[chosen](x)


def each_rank_reaches_another_expert(protect):
    topology = Topology.join(load_recipe("recipe.yaml").layout)
    model = nn.Module()
    model.experts, model.forward = (
        Experts([nn.Linear(4, 2, bias=False) for _ in range(2)]),
        lambda *a: model.experts(*a),
    )
    fully_shard(model, mesh=topology.mesh["shard"])
    getattr(compat, protect)(model, list(model.experts))
    model(torch.full((1, 4), topology.rank + 1.0), topology.rank).sum().backward()
    means = [expert.weight.grad.full_tensor().unique().tolist() for expert in model.experts]
    Path(f"rank{topology.rank}").write_text(str(means))
    topology.channel.barrier()


@pytest.mark.parametrize("protect", ["reduce_unused_parameters", "start_gradients_at_zero"])
def test_ranks_that_reach_different_parameters_keep_their_gradients_apart(protect):
    write_recipe("org/model", fsdp_config={})
    on_ranks(each_rank_reaches_another_expert, protect, ranks=2).ok()
    assert Path("rank0").read_text() == Path("rank1").read_text() == "[[0.5], [1.0]]"


def command_as_on_the_oldest_torch(*arguments):
    with patch.object(compat, "reduce_unused_parameters", compat.start_gradients_at_zero):
        command_line(*arguments)


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_gradients_that_start_at_zero_change_no_result(tiny, lora):
    overrides = ["fsdp_config={}", "activation_checkpointing=true"]
    assert_parity(tiny(), lora, *overrides, ranks=3, command=command_as_on_the_oldest_torch)
