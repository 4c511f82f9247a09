"""Recomputation and offloading."""

import random
import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.parallel import blocks
from llmft.parallel.offload import offload_activations, piece_sizes
from tests.support.reference import write_recipe
from tests.support.running import build_task, first_microbatches


@pytest.mark.parametrize(
    ("overrides", "on_gpu", "on_cpu"),
    [
        ([], "auto", False),
        (["activation_checkpointing=auto"], "auto", "auto"),
        (["activation_checkpointing=false"], False, False),
        (["fsdp_config.activation_checkpointing=false"], False, False),
        (["activation_checkpointing=false", "fsdp_config.activation_checkpointing=true"], True, True),
        (["fsdp_config.activation_checkpointing=auto"], "auto", "auto"),
        (["fsdp_config.activation_cpu_offload=true"], True, False),
    ],
)
def test_what_a_recipe_means_by_activation_checkpointing(overrides, on_gpu, on_cpu):
    recipe = load_recipe(write_recipe("org/model"), overrides)
    assert (recipe.recomputation(is_gpu=True), recipe.recomputation(is_gpu=False)) == (on_gpu, on_cpu)


def test_auto_on_a_cpu_recomputes_what_would_not_fit_in_half_of_its_memory(tiny, capsys):
    recipe = load_recipe(write_recipe(tiny(num_hidden_layers=3)), ["activation_checkpointing=auto"])
    one_block = 20 * 4 * 32 * 96
    with patch("psutil.virtual_memory", **{"return_value.total": 3 * one_block}), build_task(recipe, Topology()):
        assert "activation checkpointing in 2 of 3 blocks" in capsys.readouterr().out


def test_recomputation_skips_the_last_matmul_of_a_block(tiny):
    def weights_multiplied(*overrides):
        with build_task(load_recipe(write_recipe(tiny()), overrides), Topology()) as task:
            kernels, calls = task.engine.scorer.kernels, []
            multiply = kernels.sum_of_linears
            kernels.sum_of_linears = lambda x, weight, *rest: calls.append(weight.shape) or multiply(x, weight, *rest)
            task.updater.update(task.feed.step(0).examples, task.progress)
        return calls

    plain, recomputing = weights_multiplied(), weights_multiplied("activation_checkpointing=true")
    assert len(recomputing) > len(plain)
    assert recomputing.count((32, 48)) == plain.count((32, 48)) > 0


class ByKeyword(nn.Module):
    def forward(self, hidden_states, factor):
        return hidden_states * factor


def test_hidden_states_that_come_by_keyword_still_tell_checkpoint_their_device():
    block, hidden = ByKeyword(), torch.ones(3, requires_grad=True)
    blocks.recompute_in_backward(block)
    with patch.object(blocks, "checkpoint", side_effect=blocks.checkpoint) as checkpoint:
        block(hidden_states=hidden, factor=2).sum().backward()
    assert checkpoint.call_args.args[1] is hidden
    assert hidden.grad.tolist() == [2, 2, 2]


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block, *saved):
        ctx.save_for_backward(*saved)
        ctx.block = block
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.block.restored = ctx.saved_tensors
        return grad, None, *[None] * len(ctx.saved_tensors)


class Block(nn.Module):
    """Saves what CUDA's attention does: a mask whose rows are padded, and that is expanded over the heads."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        padded = torch.arange(40.0).view(1, 5, 8).bfloat16()
        self.storage = weakref.ref(padded.untyped_storage())
        return Saving.apply(x, self, padded[..., :5].expand(4, 5, 5), padded[0, 2:], self.weight[None])


def test_offloaded_tensors_leave_and_come_back_as_they_were():
    chain = nn.Sequential(Block(), Block(), Block())
    offload_activations(list(chain))
    output = chain(torch.ones(2, requires_grad=True))
    assert [block.storage() for block in chain] == [None] * 3
    output.sum().backward()
    for block in chain:
        mask, rows, weight = block.restored
        assert (mask.stride(), mask[3, 4].tolist()) == ((0, 8, 1), [32, 33, 34, 35, 36])
        assert rows.data_ptr() == mask.data_ptr() + 2 * 16, "what shared a storage still does"
        assert weight.data_ptr() == block.weight.data_ptr(), "weights stay where they are"


def test_the_key_takes_a_real_models_activations_off_the_device(tiny):
    def stays(*overrides):
        with build_task(load_recipe(write_recipe(tiny()), overrides), Topology()) as task:
            scorer, seen = task.engine.scorer, []
            layer = scorer.transformer.model.layers[0].mlp.down_proj
            layer.register_forward_pre_hook(lambda _, args: seen.append(weakref.ref(args[0].untyped_storage())))
            scores = scorer(first_microbatches(task)[0])
        return scores["log_probs"].requires_grad and seen[0]() is not None

    assert stays() and not stays("fsdp_config.activation_cpu_offload=true")


def test_pinned_pieces_are_of_one_size_but_for_a_small_last_one():
    rng = random.Random(0)
    for size in [1, 5 * 2**30, *(rng.randrange(1, 2**34) for _ in range(500))]:
        *pieces, last = piece_sizes(size)
        assert sum(pieces) + last == size and set(pieces) <= {2**24} and 0 < last <= 2**24
