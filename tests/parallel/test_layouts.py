"""QLoRA, experts, and what tensor and pipeline parallelism add to `test_parity.py`."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from llmft import LayoutError, load_recipe
from llmft.distributed import compat
from llmft.distributed.topology import Degrees, Topology
from llmft.layout.stages import head_cost, stage_blocks
from llmft.model.forward.heads import TOKEN_HEAD
from llmft.model.loading.meta_model import empty_transformer
from llmft.model.loading.structure import block_list
from tests.support.layouts import FSDP, LAYOUTS, PP, SP, TP, extended
from tests.support.qlora import NF4, bitsandbytes_model
from tests.support.reference import (
    LORA,
    Trajectory,
    assert_parity,
    initial_weights,
    plain_model,
    plain_training,
    write_recipe,
)
from tests.support.running import build_task, command_line, first_microbatches, llmft, on_ranks, read_metrics

EXPERTS = LORA | {"target_modules": ["q_proj", "k_proj", "o_proj", "w1", "w2", "w3"]}
_QLORA = {}


def assert_qlora_parity(folder, lora, *overrides, ranks, command=command_line):
    recipe, key = write_recipe(folder, lora), (str(folder), repr(lora))
    if key not in _QLORA:
        _QLORA[key] = plain_training(bitsandbytes_model(folder, lora, initial_weights(recipe, NF4)), folder)
    result = on_ranks(command, "train", recipe, NF4, *overrides, ranks=ranks).ok()
    Trajectory.of_run().assert_matches(_QLORA[key])
    return result


@pytest.mark.parametrize(
    "layout",
    ["one", "fsdp3", "offload", "fsdp-tp-sp", "pp-fsdp", *map(extended, ["ddp", "hsdp", "tp", "pp", "pp-tp-sp"])],
)
def test_qlora_equals_bitsandbytes_own_layers(tiny, layout):
    ranks, *overrides = LAYOUTS[layout]
    assert_qlora_parity(tiny(hidden_size=128, intermediate_size=256), LORA, *overrides, ranks=ranks)


def command_as_on_the_oldest_torch(*arguments):
    compat._FSDP_KNOWS_INTEGERS = False
    command_line(*arguments)


def test_qlora_is_sharded_where_fsdp_sets_up_only_floats(tiny):
    folder = tiny(hidden_size=128, intermediate_size=256)
    assert_qlora_parity(folder, LORA, "fsdp_config={}", ranks=2, command=command_as_on_the_oldest_torch)


def test_qlora_is_refused_where_fsdp_would_cast_its_codes(tiny):
    recipe = write_recipe(tiny(attention_bias=True), LORA | {"bias": "all"}, fsdp_config={})
    on_ranks(command_as_on_the_oldest_torch, "train", recipe, NF4, ranks=2).refused("Install torch 2.13")


def test_qlora_with_dora_on_layers_that_are_narrower_than_a_block(tiny):
    """bitsandbytes' own CPU kernel misreads such layers, so the reference rounds them as rows of one block."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = plain_model(tiny())
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            weight.copy_(dequantize_4bit(*quantize_4bit(weight.view(-1, 64), quant_type="nf4")).view_as(weight))
    model.save_pretrained("rounded")
    lora = LORA | {"use_dora": True}
    expected = plain_training(plain_model("rounded", lora, initial_weights(write_recipe(tiny(), lora), NF4)), tiny())
    llmft("train", "recipe.yaml", NF4, FSDP, ranks=3).ok()
    Trajectory.of_run().assert_matches(expected)
    assert expected.losses[0] == pytest.approx(plain_training(plain_model("rounded"), tiny(), steps=1).losses[0])
    llmft("export-hf", "run", "merged").ok()
    assert "NF4" in Path("merged/README.md").read_text().upper()


def graphs_of_compiled_qlora(*arguments):
    # Where the graphs break is decided before any code is generated for them, which takes most of the time.
    with pytest.raises(SystemExit), torch.compiler.set_stance(force_backend="aot_eager"):
        command_line(*arguments)
    print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])


@pytest.mark.long
def test_4_bit_layers_stay_inside_a_compiled_blocks_graphs(tiny):
    folder, lora = tiny(hidden_size=128, intermediate_size=256), LORA | {"target_modules": ["q_proj", "up_proj"]}
    result = assert_qlora_parity(folder, lora, "compile=true", ranks=1, command=graphs_of_compiled_qlora)
    assert 0 < int(result.stdout.rpartition("graphs:")[2]) <= 8  # up to four a block, with and without input gradients
    assert "recompile_limit" not in result.stderr


@pytest.mark.parametrize(("lora", "layout"), [(EXPERTS, "fsdp3"), (EXPERTS, "fsdp-tp-sp"), (None, "tp")])
def test_experts(tiny, lora, layout):
    ranks, *overrides = LAYOUTS[layout]
    assert_parity(tiny("mixtral"), lora, *overrides, ranks=ranks)


def test_the_router_loss_is_transformers_own_on_each_example(tiny):
    def loss_of(model, tokenizer, rows):
        total, targets = 0, 0
        for row in rows:
            prompt, answer = tokenizer(row["prompt"]).input_ids, tokenizer(row["response"] + "</s>").input_ids[1:]
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += model(torch.tensor([prompt + answer]), labels=labels, output_router_logits=True).loss * len(answer)
            targets += len(answer)
        return total / targets

    folder = tiny("mixtral", router_aux_loss_coef=0.5)
    llmft("train", write_recipe(folder, None), "model.router_aux_loss_coef=0.5", TP, SP, ranks=2).ok()
    Trajectory.of_run().assert_matches(plain_training(plain_model(folder), folder, loss_of))


@pytest.mark.parametrize(
    ("family", "settings", "lora"),
    [("llama", {"attention_bias": True, "mlp_bias": True}, None), ("qwen3", {}, None), ("phi3", {}, LORA)],
    ids=["biases", "head-norms", "fused-projections"],
)
def test_tensor_parallel_plans(tiny, family, settings, lora):
    assert_parity(tiny(family, **settings), lora, TP, SP, ranks=2)


@pytest.mark.parametrize(("family", "lora", "ranks"), [("gpt2", None, 2), ("bloom", LORA, 2), ("gemma2", None, 3)])
def test_pipelines_with_tied_embeddings(tiny, family, lora, ranks):
    folder = tiny(family, num_hidden_layers=3) if ranks == 3 else tiny(family)
    assert_parity(folder, lora, f"pp_config.pipeline_parallel_degree={ranks}", ranks=ranks)


def check_stage_holds_only_its_layers():
    recipe = load_recipe("recipe.yaml", [PP])
    topology = Topology.join(recipe.layout)
    with build_task(recipe, topology) as task:
        names = " ".join(task.engine.parameters.by_name)
        held = [part in names for part in ("embed_tokens", "layers.0.", "layers.1.", "lm_head")]
        assert held == ([True, True, False, False] if topology.is_first else [False, False, True, True])
        topology.channel.barrier()


def test_a_stage_loads_only_its_own_layers(tiny):
    write_recipe(tiny())
    on_ranks(check_stage_holds_only_its_layers, ranks=2).ok()


def check_replicated_activations_agree():
    recipe = load_recipe("recipe.yaml", [TP])
    topology = Topology.join(recipe.layout)
    with build_task(recipe, topology) as task:
        outputs = []
        last = block_list(task.engine.scorer.transformer)[-1]
        last.register_forward_hook(lambda *call: outputs.append(call[2].double().sum().item()))
        task.engine.runner.train(
            first_microbatches(task)[:1] * 2, TOKEN_HEAD, lambda _, outputs: outputs["log_probs"].sum(), [1, 2]
        )
        assert outputs[0] != outputs[1], "dropout is off"
        assert topology.channel.gather(outputs) == [outputs, outputs]


def test_dropout_agrees_across_tensor_parallel_ranks(tiny):
    write_recipe(tiny("phi3", resid_pdrop=0.3, embd_pdrop=0.3), LORA | {"lora_dropout": 0.3})
    on_ranks(check_replicated_activations_agree, ranks=2).ok()


def test_a_checkpoint_moves_through_every_layout(tiny):
    folder = tiny("mixtral")
    recipe = write_recipe(folder, EXPERTS, autoresume=True, eval_loader={"dataset": {"path": "train.jsonl"}})
    llmft("train", recipe, "max_duration=4ba", "save_folder=unbroken").ok()
    for steps, layout in enumerate(["fsdp-tp-sp", "pp-fsdp", "hsdp", "tp"], 1):
        ranks, *overrides = LAYOUTS[layout]
        llmft("train", recipe, f"max_duration={steps}ba", *overrides, ranks=ranks).ok()
    Trajectory.of_run().assert_matches(Trajectory.of_run("unbroken"))
    evals = [[line["eval_loss"] for line in read_metrics(run, "eval_loss")][-2:] for run in ("run", "unbroken")]
    assert evals[0] == pytest.approx(evals[1], rel=2e-6)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("tp_config.tensor_parallel_degree=4", "tensor_parallel_degree: 4 .* Values that work: 1, 2, 3, 6"),
        ("pp_config.pipeline_parallel_degree=5", "pipeline_parallel_degree: 5 .* Values that work: 1, 2, 3, 6"),
        ("fsdp_config.data_parallel_shard_degree=4", "data_parallel_shard_degree: 4"),
        ("fsdp_config={data_parallel_shard_degree: 2, data_parallel_replicate_degree: 2}", "Set it to 3"),
    ],
)
def test_degrees_that_do_not_divide_the_ranks(override, expected):
    with pytest.raises(LayoutError, match=expected):
        Degrees.of(load_recipe(write_recipe("org/model"), [override]).layout, 6)


def test_a_hybrid_strategy_shards_within_a_node():
    recipe = load_recipe(write_recipe("org/model"), ["fsdp_config.sharding_strategy=HYBRID_SHARD", TP])
    assert Degrees.of(recipe.layout, 16, ranks_per_node=8) == Degrees(replicate=2, shard=4, tensor=2)


@pytest.mark.parametrize(
    ("family", "settings", "overrides", "expected"),
    [
        ("llama", {"num_key_value_heads": 1}, [TP], "1 key-value heads. Values that work: 1."),
        ("bloom", {}, [TP], "no tensor-parallel plan"),
        ("llama", {}, [TP, "model.lora.args.use_dora=true"], "use_dora"),
        ("llama", {"num_hidden_layers": 1}, [PP], "1 blocks"),
    ],
)
def test_an_impossible_layout_is_refused_once(tiny, family, settings, overrides, expected):
    result = llmft("train", write_recipe(tiny(family, **settings)), *overrides, ranks=2).refused(
        expected, "_parallel_degree"
    )
    assert result.statuses == [2, 2]


def test_the_head_counts_when_blocks_are_divided_among_stages():
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    llama_3_8b = empty_transformer(AutoConfig.for_model("llama", **sizes), trust_remote_code=False)
    cost = head_cost(llama_3_8b)
    assert [len(stage) for stage in stage_blocks(32, 4, cost)] == [8, 9, 8, 7]


@pytest.mark.parametrize("cost", [0, 0.4, 1.8, 7, 100])
def test_every_block_is_in_one_stage_and_every_stage_has_one(cost):
    for blocks in range(1, 20):
        for stages in range(1, blocks + 1):
            split = stage_blocks(blocks, stages, cost)
            assert len(split) == stages and all(split)
            assert [block for stage in split for block in stage] == list(range(blocks))


def test_stages_of_different_depths(tiny):
    folder = tiny(num_hidden_layers=4, vocab_size=640)
    cost = head_cost(empty_transformer(AutoConfig.from_pretrained(folder), trust_remote_code=False))
    assert stage_blocks(4, 2, cost) == [range(3), range(3, 4)]
    result = assert_parity(folder, None, PP, "activation_checkpointing=true", ranks=2)
    assert "4 of 4 blocks" in result.stdout
