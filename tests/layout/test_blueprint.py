"""What the builder makes of a recipe: the loading, the adapters and the wrapping."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig

from llmft import RecipeError, load_recipe
from llmft.distributed.topology import Topology
from llmft.layout.blueprint import Blueprint, Machine
from llmft.layout.engine_loader import load_engine
from llmft.layout.memory import cpu_tokens, largest_that_fits
from llmft.layout.model_spec import specify_model
from llmft.model.loading.base import Base
from llmft.types.microbatch import PackingRules
from tests.support.reference import (
    LORA,
    Trajectory,
    assert_parity,
    initial_weights,
    plain_model,
    plain_training,
    saved_weights,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, on_ranks, read_metrics

FSDP = "fsdp_config={}"


def build(*overrides):
    recipe = load_recipe("recipe.yaml", overrides)
    topology = Topology.join(recipe.layout)
    spec = specify_model(recipe.model, Base.find(recipe.model), topology.degrees)
    return load_engine(Blueprint.of(recipe, spec), Machine.of(recipe.layout, topology), PackingRules(), topology)[1]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_load_into_nan_storage(folder):
    torch.use_deterministic_algorithms(True)  # fills fresh storage with NaN
    assert torch.empty(3).isnan().all()
    model, plain = build(FSDP).scorer.model, plain_model(folder, LORA)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=0, rtol=0)
    for name, parameter in model.named_parameters():
        value = whole(parameter)
        if "lora_A" in name:
            assert value.abs().min() > 0 and value.abs().max() <= value.shape[1] ** -0.5
        else:
            assert torch.equal(value, plain.get_parameter(name)), name


def test_a_meta_load_on_two_ranks_equals_a_plain_load(tiny):
    write_recipe(tiny("gemma2"))
    on_ranks(check_load_into_nan_storage, tiny("gemma2"), ranks=2).ok()


@pytest.mark.parametrize(
    "options",
    [
        {
            "use_dora": True,
            "use_rslora": True,
            "init_lora_weights": "gaussian",
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"v_proj": 3},
        },
        {"modules_to_save": ["lm_head", "norm"], "bias": "all", "lora_bias": True},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "init_lora_weights": "orthogonal"},
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "trainable_token_indices": [1, 68, 69]},
        {"target_modules": ["v_proj"], "layer_replication": [[0, 2], [1, 2]]},
    ],
    ids=["dora", "saved-modules", "embeddings", "tokens", "replication"],
)
def test_lora_options_under_fsdp(tiny, options):
    folder = tiny(attention_bias=True, mlp_bias=True)
    assert_parity(folder, LORA | options, FSDP, ranks=2)
    if "layer_replication" not in options:  # it starts as the base model, whatever the option
        assert read_metrics("run")[0]["loss"] == pytest.approx(
            plain_training(plain_model(folder), folder, steps=1).losses[0]
        )


@pytest.mark.parametrize(
    "lora", [LORA, None, LORA | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}]
)
def test_tied_embeddings_stay_tied_under_fsdp(tiny, lora):
    assert_parity(tiny(tie_word_embeddings=True), lora, FSDP, ranks=3)
    assert not any("lm_head" in name for name in saved_weights("run"))


def test_an_existing_adapter_is_continued(tiny):
    torch.manual_seed(0)
    options = LORA | {"init_lora_weights": False, "use_dora": True, "modules_to_save": ["norm"]}
    saved = plain_model(tiny(), options)
    with torch.no_grad():
        for parameter in saved.parameters():
            parameter += parameter.requires_grad * 0.01 * torch.randn_like(parameter)
    saved.save_pretrained("adapter")
    llmft("train", write_recipe(tiny(), None), "model.pretrained_lora_id_or_path=adapter", FSDP, ranks=2).ok()
    plain = PeftModel.from_pretrained(plain_model(tiny()), "adapter", is_trainable=True)
    Trajectory.of_run().assert_matches(plain_training(plain, tiny()))


def test_an_adapter_without_its_weights_is_planned_and_never_trained(tiny):
    plain_model(tiny(), LORA).save_pretrained("adapter")
    Path("adapter/adapter_model.safetensors").unlink()
    arguments = write_recipe(tiny(), None), "model.pretrained_lora_id_or_path=adapter"
    llmft("plan", *arguments).ok()
    llmft("train", *arguments).refused("has no adapter_model.safetensors")


def test_an_embedding_that_came_with_the_adapter_reaches_the_export(tiny):
    saved = plain_model(tiny(), LORA)
    saved.get_input_embeddings().weight.data += 0.05
    saved.save_pretrained("adapter", save_embedding_layers=True)
    recipe, keys = write_recipe(tiny(), None, autoresume=True), ["model.pretrained_lora_id_or_path=adapter"]
    llmft("train", recipe, *keys, "max_duration=1ba", FSDP, ranks=2).ok()
    llmft("train", recipe, *keys).ok()
    assert [name for name in saved_weights("run") if ".lora_" not in name] == [
        "base_model.model.model.embed_tokens.weight"
    ]
    llmft("export-hf", "run", "merged").ok()
    assert torch.equal(plain_model("merged").get_input_embeddings().weight, saved.get_input_embeddings().weight)


def test_a_router_that_peft_cannot_adapt_is_named(tiny):
    write_recipe(tiny("phimoe", num_local_experts=4))
    with pytest.raises(RecipeError, match=r"exclude_modules: \[router\]"):
        build("model.lora.args.target_modules=[q_proj,router]")
    assert {name.split(".")[-4] for name in build().parameters.weights if "experts" not in name} == {
        f"{kind}_proj" for kind in "qkvo"
    }


def test_dora_on_both_of_gpt2s_kinds_of_layer(tiny):
    assert_parity(
        tiny("gpt2", tie_word_embeddings=False), LORA | {"target_modules": ["c_fc", "lm_head"], "use_dora": True}
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("target_modules=[q_proj,v_porj]", "'v_porj' matches nothing.*k_proj, v_proj"),
        ("target_modules=[Wqkv,out_proj]", "'Wqkv', 'out_proj' matches nothing.*q_proj, k_proj"),
        ("target_modules=q_proj", "regular expression"),
        ("modules_to_save=[lm_hed]", "modules_to_save: 'lm_hed'.*Did you mean 'lm_head'"),
    ],
)
def test_a_name_that_matches_nothing_lists_the_real_ones(tiny, override, expected):
    write_recipe(tiny())
    with pytest.raises(RecipeError, match=expected):
        build(f"model.lora.args.{override}")


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_tiny_updates_to_a_bf16_model_add_up_in_fp32(tiny, lora):
    recipe, keys = write_recipe(tiny(dtype="bfloat16"), lora), ["precision=amp_bf16", "optimizer.eps=1e-8"]
    start = initial_weights(recipe, *keys)
    llmft(
        "train", recipe, *keys, "optimizer.lr=1e-6", "max_duration=20ba", "fsdp_config.mixed_precision=PURE", ranks=2
    ).ok()
    for name, weight in saved_weights("run").items():
        assert 0 < (weight - start[name]).abs().max() < 1e-4, name
    assert {t.dtype for file in Path("run").glob("ep*/*.safetensors") for t in load_file(file).values()} == {
        torch.float32
    }
    dtypes = {(p.requires_grad, p.dtype) for p in build(*keys).parameters.by_name.values()}
    assert dtypes == {(True, torch.float32), *([(False, torch.bfloat16)] if lora else [])}


def test_random_weights_follow_the_seed_and_not_the_layout(tiny):
    recipe = write_recipe(tiny("mixtral"), None)
    alone = initial_weights(recipe, "model.pretrained=false")
    llmft("train", recipe, "model.pretrained=false", "optimizer.lr=0", "max_duration=1ba", FSDP, ranks=2).ok()
    torch.testing.assert_close(saved_weights("run"), alone, atol=0, rtol=0)
    assert alone["model.layers.1.mlp.experts.down_proj"].std() == pytest.approx(0.1, rel=0.1)
    assert alone["model.norm.weight"].eq(1).all()
    assert not torch.equal(
        initial_weights(recipe, "model.pretrained=false", "seed=1")["lm_head.weight"], alone["lm_head.weight"]
    )


def test_frozen_parameters_of_a_full_fine_tune_are_not_saved(tiny):
    llmft("train", write_recipe(tiny(), None), "optimizer.disable_grad=[embed_tokens,layers.0]").ok()
    assert {name.split(".")[2] for name in saved_weights("run") if "layers" in name} == {"1"}
    assert "model.embed_tokens.weight" not in saved_weights("run")


@pytest.mark.parametrize(("count", "rows"), [(2, 264), (10, 270)])
def test_added_tokens_start_at_the_mean_and_train_under_fsdp(tiny, count, rows):
    tokens = [f"<tool{i}>" for i in range(count)]
    data = [{"prompt": row["prompt"] + "".join(tokens), "response": "".join(tokens)} for row in text_rows()]
    recipe = write_recipe(tiny(), rows=data, tokenizer={"add_tokens": tokens})
    start, plain = initial_weights(recipe), plain_model(tiny())
    llmft("train", recipe, FSDP, ranks=2).ok()
    for table in (plain.get_input_embeddings(), plain.get_output_embeddings()):
        name = next(n for n in start if "trainable_tokens" in n and ("lm_head" in n) == (table is plain.lm_head))
        torch.testing.assert_close(start[name], table.weight[:260].mean(0).expand(count, -1))
        assert (saved_weights("run")[name] - start[name]).abs().amax(1).min() > 1e-4
    llmft("export-hf", "run", "merged").ok()
    assert plain_model("merged").lm_head.weight.shape[0] == rows


def test_more_tokens_than_learned_positions_is_refused(tiny):
    recipe = write_recipe(tiny("gpt2"), rows=[{"prompt": "a" * 300, "response": "b"}], max_seq_len=512)
    llmft("train", recipe).refused("max_seq_len: 256")


def test_long_rope_runs_each_example_alone(tiny):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    folder = tiny(
        "phi3", original_max_position_embeddings=50, rope_parameters=rope | {"original_max_position_embeddings": 50}
    )
    assert "each example runs alone" in assert_parity(folder, LORA).stderr


@pytest.mark.parametrize(("each", "most", "expected"), [(7, 1000, 12), (7, 5, 5), (60, 1000, 1), (500, 1000, 0)])
def test_the_automatic_microbatch_is_the_largest_that_fits_and_never_tries_more(each, most, expected):
    tried = []

    def headroom_after(size):
        tried.append(size)
        return 100 - 10 - each * size

    assert largest_that_fits(headroom_after, most) == expected
    assert max(tried) == max(expected, 1)


@pytest.mark.parametrize(
    ("width", "layers", "longest", "expected"),
    [(64, 2, 100, 4096), (64, 2, 5000, 5000), (2048, 16, 100, 1280), (4096, 32, 100, 256), (8192, 80, 100, 100)],
)
def test_the_automatic_microbatch_on_a_cpu_shrinks_as_the_model_grows(width, layers, longest, expected):
    assert cpu_tokens(LlamaConfig(hidden_size=width, num_hidden_layers=layers), longest) == expected
