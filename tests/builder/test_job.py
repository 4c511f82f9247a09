"""A key that is set to something other than its default shows in what is built."""

import pytest
import torch

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.model.loading.structure import block_list
from tests.support.reference import write_recipe
from tests.support.running import build_task, first_microbatches, on_ranks


def first_step(task):
    return task.order.indices(0).tolist()


def first_adapter(task):
    return next(iter(task.engine.parameters.weights.values())).tolist()


def q_proj(task):
    return block_list(task.engine.scorer.transformer)[0].self_attn.q_proj


def saved_for_backward(task):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        task.engine.scorer(first_microbatches(task)[0])
    return sum(sizes)


def positions_computed(task):
    return sum(microbatch.input_ids.numel() for microbatch in first_microbatches(task))


def seen_with(look, *overrides):
    with build_task(load_recipe("recipe.yaml", overrides), Topology()) as task:
        return look(task)


@pytest.mark.parametrize(
    ("override", "look", "expected"),
    [
        ("model.lora.args.lora_dropout=0.3", lambda t: q_proj(t).lora_dropout.default.p, 0.3),
        ("model.lora.args.use_rslora=true", lambda t: q_proj(t).scaling["default"], 4.0),
        (
            "model.config_overrides.attention_dropout=0.2",
            lambda t: t.engine.scorer.model.config.attention_dropout,
            0.2,
        ),
        (
            "precision=fp16",
            lambda t: (q_proj(t).base_layer.weight.dtype, t.progress.loss_scale),
            (torch.float16, 65536),
        ),
        ("device_train_microbatch_size=3", lambda t: t.engine.placement.eval_microbatch_tokens, 3 * 96),
        ("device_eval_batch_size=7", lambda t: t.engine.placement.eval_microbatch_tokens, 7 * 96),
        ("train_loader.dataset={max_seq_len: 40, overlong: truncate}", lambda t: t.order.lengths.max(), 40),
        ("max_duration=1000tok", lambda t: t.total_steps, 5),
        ("optimizer.betas=[0.5,0.6]", lambda t: t.updater.optimizer.groups[0].betas, (0.5, 0.6)),
        ("optimizer.amsgrad=true", lambda t: "max_exp_avg_sq" in t.updater.optimizer.moments, True),
        (
            "optimizer.param_groups=[{param_str_match: lora_B, lr: 0.5}]",
            lambda t: [len(g.names) for g in t.updater.optimizer.groups],
            [14, 14],
        ),
        ("scheduler={name: linear_decay_with_warmup, t_max: 2ep}", lambda t: t.updater.schedule(3), 0.5),
    ],
)
def test_a_key_has_its_value(tiny, override, look, expected):
    write_recipe(tiny())
    assert seen_with(look, override) == expected


@pytest.mark.parametrize(
    ("override", "look"),
    [
        ("activation_checkpointing=true", saved_for_backward),
        ("fsdp_config.activation_checkpointing=true", saved_for_backward),
        ("share_prefixes=true", positions_computed),
    ],
)
def test_a_saving_saves(tiny, override, look):
    write_recipe(tiny(), share_prefixes=False, device_train_microbatch_size=8)
    assert seen_with(look, override) < 0.9 * seen_with(look)


def test_the_seed_orders_the_data_and_starts_the_adapters_unless_the_data_has_its_own(tiny):
    write_recipe(tiny(), train_loader={"dataset": {"path": "train.jsonl"}})

    def both(task):
        return first_step(task), first_adapter(task)

    default, other = seen_with(both), seen_with(both, "seed=1")
    assert default[0] != other[0] and default[1] != other[1]
    assert seen_with(both, "train_loader.dataset.shuffle_seed=1") == (other[0], default[1])


def wait_for_a_rank_that_never_comes():
    topology = Topology.join(load_recipe("recipe.yaml", ["dist_timeout=0.5"]).layout)
    if topology.is_first:
        with pytest.raises(RuntimeError, match="Timed out waiting 5500ms"):  # the watchdog gets 5 s to act first
            topology.sum(torch.ones(1))
    topology.channel.barrier()


def test_dist_timeout_bounds_a_steps_collectives():
    write_recipe("org/model")
    on_ranks(wait_for_a_rank_that_never_comes, ranks=2).ok()
