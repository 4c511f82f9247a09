"""QLoRA on fused experts is the plain loop on experts that were rounded to NF4."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoTokenizer

from llmft import load_recipe
from llmft.checkpoint.reader import open_checkpoint
from llmft.distributed.topology import Degrees
from llmft.layout.model_spec import specify_model
from llmft.model.loading.base import Base
from tests.support.reference import (
    LORA,
    Trajectory,
    initial_weights,
    loss_by_llmft_eval,
    plain_model,
    plain_training,
    sft_loss,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft

ADAPTER = LORA | {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}


def rounded_to_nf4(model):
    for name, weight in model.named_parameters():
        is_matrix = weight.ndim == 3 or (weight.ndim == 2 and name.endswith(("_proj.weight", "base_layer.weight")))
        if is_matrix and not weight.requires_grad:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data.contiguous(), blocksize=64, quant_type="nf4"))
    return model


@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [
        ("gpt-oss", ["fsdp_config={}", "activation_checkpointing=true"], 2),  # transposed, and with biases
        ("Llama 4", [], 1),  # its experts run their own forward
        ("mixtral", ["tp_config.tensor_parallel_degree=2"], 2),
    ],
)
def test_parity(published, tiny, family, layout, ranks):
    base = tiny(family, hidden_size=128, intermediate_size=128) if family == "mixtral" else published(family)
    recipe = write_recipe(base, ADAPTER)
    plain = rounded_to_nf4(plain_model(base, ADAPTER, initial_weights(recipe)))
    llmft("train", recipe, "model.quantization=nf4", *layout, ranks=ranks).ok()
    Trajectory.of_run().assert_matches(plain_training(plain, base))

    if family == "gpt-oss":  # `eval` and `generate` see what training saw
        expected = sft_loss(plain, AutoTokenizer.from_pretrained(base), text_rows()).item()
        assert loss_by_llmft_eval("run")[1] == pytest.approx(expected, rel=2e-6)


def test_a_run_that_began_with_unquantised_experts_keeps_them_so(published):
    recipe = load_recipe(write_recipe(published("gpt-oss")), ["model.quantization=nf4"])
    old = open_checkpoint(str(Path(__file__).parents[2] / "checkpoint/format_v1/run"))
    quantised = old.identity.base.model_copy(update={"quantization": "nf4"})
    checkpoint = SimpleNamespace(identity=old.identity.model_copy(update={"base": quantised}), weight_shapes={})
    for start, expected in ((None, True), (checkpoint, False)):
        spec = specify_model(recipe.model, Base.find(recipe.model), Degrees(), checkpoint=start)
        assert spec.quantizes_experts == expected
