"""A plan's figures against arithmetic that is done here, and the changes that it proposes."""

import pytest

from llmft.distributed.device import USABLE_SHARE
from llmft.errors import ModelError
from llmft.plan import trace
from llmft.plan.alternatives import Search
from llmft.plan.estimate import open_planner
from llmft.plan.hardware import GIB, Hardware
from llmft.plan.report import make_plan
from llmft.plan.sketch import Sketch
from llmft.plan.workload import Inputs
from tests.support.models import tiny_config

BLOCK = 4 * 1024**2 + 3 * 1024 * 4096 + 2 * 1024
OUTSIDE = 2 * 8192 * 1024 + 1024
BASE = 8 * BLOCK + OUTSIDE
ADAPTERS = 8 * 2 * 8 * 2 * 1024
FULL, FSDP = "model.lora=null", "fsdp_config={}"


@pytest.fixture(scope="module")
def planner(recipe):
    with open_planner(recipe(), Inputs(), world_size=8) as planner:
        yield planner


@pytest.fixture
def estimate(planner, recipe):
    return lambda *overrides, ranks=4, gib=None: planner.estimate(
        recipe(*overrides), Hardware(ranks, gib and int(gib * GIB))
    )


def test_lora_keeps_a_16_bit_base_and_sums_only_the_adapters(estimate):
    found = estimate()
    assert (found.model.trainable_parameters, found.model.total_parameters) == (ADAPTERS, BASE + ADAPTERS)
    assert found.memory["weights"] == 2 * BASE + 4 * ADAPTERS
    assert found.memory["optimizer"] == 8 * ADAPTERS
    assert found.sent == {"gradients": 2 * 4 * ADAPTERS * 3 // 4}
    assert found.checkpoint_bytes == 12 * ADAPTERS
    assert estimate("save_weights_only=true").checkpoint_bytes == 4 * ADAPTERS
    assert estimate("precision=fp32").memory["weights"] == 4 * (BASE + ADAPTERS)


def test_nf4_takes_four_and_a_half_bits(estimate):
    matrices = 8 * (BLOCK - 2048)
    expected = matrices * 9 // 16 + 2 * (BASE - matrices) + 4 * ADAPTERS
    assert estimate("model.quantization=nf4").memory["weights"] == expected


def test_each_strategy_gathers_as_often_as_it_should(estimate):
    once = 2 * 3 / 4 * 4  # bytes, the others' share, microbatches
    full_shard, zero2 = estimate(FULL, FSDP), estimate(FULL, "fsdp_config.sharding_strategy=SHARD_GRAD_OP")
    assert full_shard.sent == {"gathers": once * (BASE + 8 * BLOCK), "gradients": 2 * once * BASE}
    assert zero2.sent["gathers"] == once * BASE
    assert zero2.peak > full_shard.peak
    assert (full_shard.memory["weights"], full_shard.memory["optimizer"]) == (BASE, 2 * BASE)
    hybrid = estimate(FULL, "fsdp_config.sharding_strategy=HYBRID_SHARD", ranks=32)
    assert (hybrid.placement.degrees.replicate, hybrid.placement.degrees.shard, hybrid.memory["optimizer"]) == (
        4,
        8,
        BASE,
    )


def test_the_base_stays_gathered_where_it_clearly_fits(estimate):
    roomy, tight = estimate(FSDP, gib=2), estimate(FSDP, gib=0.9)
    assert (roomy.placement.fsdp.keeps_base_gathered, tight.placement.fsdp.keeps_base_gathered) == (True, False)
    assert roomy.memory["weights"] - tight.memory["weights"] == 2 * BASE
    assert roomy.sent["gathers"] == 4 * ADAPTERS * 3 / 4


def test_blocks_that_share_weights_get_no_unit_of_their_own(recipe):
    repeated = recipe(FSDP, "model.lora.args.layer_replication=[[0, 8], [6, 8]]")
    assert "a unit for each of 6 blocks" in make_plan(repeated, Hardware(2)).as_json()["wrapping"]


def test_offloading_moves_bytes_to_the_host(estimate):
    state = estimate(FULL, "fsdp_config.cpu_offload=true")
    assert (state.memory["weights"], state.memory["optimizer"], state.host_bytes) == (0, 0, 16 * BASE // 4)
    kept, moved = estimate(FSDP), estimate("fsdp_config.activation_cpu_offload=true")
    assert moved.memory["activations"] < kept.memory["activations"] / 2 < moved.host_bytes


def test_an_automatic_microbatch_is_the_largest_that_fits(estimate):
    grown = estimate("device_train_microbatch_size=auto", ranks=1, gib=2)
    size = grown.microbatch_tokens // 1024
    assert grown.fits and size > 1
    assert not estimate(f"device_train_microbatch_size={size + 1}", ranks=1, gib=2).fits


def test_an_automatic_microbatch_stays_at_one_example_when_activations_go_to_the_host(estimate):
    offloaded = estimate("device_train_microbatch_size=auto", "fsdp_config.activation_cpu_offload=true", gib=80)
    assert offloaded.microbatch_tokens == 1024


def test_auto_recomputes_only_as_many_blocks_as_memory_demands(estimate):
    none, every = (estimate(f"activation_checkpointing={value}") for value in ("false", "true"))
    assert (none.placement.recomputed_count, every.placement.recomputed_count) == (0, 8)
    block, counts = (none.peak - every.peak) / 7, []
    for limit in (none.peak + 1e4, none.peak - block / 2, none.peak - 3.5 * block, every.peak - 1e4):
        found = estimate("activation_checkpointing=null", gib=limit / USABLE_SHARE / GIB)
        assert found.fits == (limit > every.peak)
        counts.append(found.placement.recomputed_count)
    assert counts == [0, 1, 4, 8]


def test_the_fused_kernels_keep_less(estimate):
    assert estimate().memory["activations"] < 0.8 * estimate("kernels=portable").memory["activations"]


def test_replicas_sum_a_steps_gradients_once(estimate):
    hybrid = estimate(FULL, "fsdp_config.data_parallel_replicate_degree=2")
    over_shards, over_replicas = 4 * (4 * BASE // 2), 4 * BASE // 2  # in each of four microbatches; once
    assert hybrid.sent["gradients"] == over_shards + over_replicas


def test_a_preference_pair_is_never_split(estimate):
    assert (estimate().microbatch_tokens, estimate("objective.name=dpo").microbatch_tokens) == (1024, 2048)


def test_tensor_parallelism_splits_the_blocks_and_sums_their_outputs(recipe):
    plain, sequence = (
        make_plan(
            recipe(FULL, f"tp_config={{tensor_parallel_degree: 2, sequence_parallel: {on}}}"), Hardware(2)
        ).estimate
        for on in ("false", "true")
    )
    assert plain.memory["weights"] == 4 * (BASE - 8 * (BLOCK - 2048) // 2)
    sums = 16 * 8 * 4  # microbatches, blocks, and attention and MLP in each direction
    assert plain.sent["tensor"] == pytest.approx(sums * 2 * 1024 * 1024, rel=0.01)
    assert sequence.peak < plain.peak


def test_a_stage_holds_its_own_blocks(recipe):
    found = make_plan(recipe(FULL, "pp_config.pipeline_parallel_degree=2"), Hardware(2)).estimate
    assert found.memory["weights"] == 4 * (4 * BLOCK + 8192 * 1024 + 1024)
    assert found.sent["pipeline"] == 16 * 4 * 1024 * 1024


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_skipping_like_blocks_changes_nothing(recipe, monkeypatch, family):
    tiny_config(family, num_hidden_layers=7).save_pretrained(family)
    own = recipe(
        f"model.pretrained_model_name_or_path={family}", "max_seq_len=128", "model.lora.args.target_modules=all-linear"
    )
    quick = make_plan(own, Hardware()).estimate.peak
    monkeypatch.setattr(trace, "_first_of_each_kind", lambda model: list(range(7)))
    assert quick == pytest.approx(make_plan(own, Hardware()).estimate.peak, rel=0.01)


def test_a_model_whose_shapes_depend_on_its_weights_is_refused(recipe):
    tiny_config("jetmoe", kv_channels=8).save_pretrained("jetmoe")  # it splits the tokens by each expert's count
    with pytest.raises(ModelError, match="cannot be planned"):
        make_plan(recipe(FULL, "model.pretrained_model_name_or_path=jetmoe"), Hardware())


@pytest.mark.parametrize(
    ("overrides", "ranks", "gib"), [(["device_train_microbatch_size=4"], 4, 1.2), ([FULL], 8, 1.5), ([FULL], 4, 1.1)]
)
def test_changes_fit_and_the_quickest_comes_first(planner, estimate, overrides, ranks, gib):
    found = estimate(*overrides, ranks=ranks, gib=gib)
    changes = Search(planner, found).changes_that_fit()
    assert found.fits is False and changes and not changes[0].option.effects
    assert all(estimate(*overrides, *change.option.overrides, ranks=ranks, gib=gib).fits for change in changes)
    seconds = [change.step_seconds for change in changes if not change.option.effects]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [FULL, FSDP, "activation_checkpointing=true"],
        [FULL, "tp_config={tensor_parallel_degree: 4, sequence_parallel: true}"],
        [FSDP, "cp_config.context_parallel_degree=2", "pp_config.pipeline_parallel_degree=2"],
        [FSDP, "model.quantization=nf4", "fsdp_config.activation_cpu_offload=true"],
    ],
)
def test_a_sketch_never_rules_out_a_layout_that_fits(estimate, overrides):
    found = estimate(*overrides, gib=80)
    sketch = Sketch(found, found.recipe, found.hardware)
    assert 0.3 * found.peak < sketch.peak <= found.peak and sketch.host_bytes <= found.host_bytes


@pytest.mark.extended
def test_nothing_is_proposed_when_nothing_is_enough(planner, estimate):
    hopeless = estimate("max_seq_len=128", "model.quantization=nf4", gib=0.01)
    assert Search(planner, hopeless, deadline=0).changes_that_fit() == []
