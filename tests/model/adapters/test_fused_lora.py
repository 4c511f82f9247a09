import pytest
import torch
from peft import LoraConfig
from peft.tuners import lora

from llmft.model.adapters.fused_lora import FusedLora
from llmft.model.kernels import Kernel, Kernels


def layer_of(kind, dropout=0.0):
    torch.manual_seed(0)
    config = LoraConfig(lora_dropout=dropout, init_lora_weights=False)
    return kind(torch.nn.Linear(192, 320).requires_grad_(False), "default", config, r=8, lora_alpha=24)


def results(layer, forward, tokens=150):
    x = torch.randn(2, tokens, 192, generator=torch.Generator().manual_seed(1), requires_grad=True)
    output = forward(x)
    return output, *torch.autograd.grad(
        output.square().mean(), [x, *(p for p in layer.parameters() if p.requires_grad)]
    )


def test_it_matches_pefts_layer():
    fused, plain = layer_of(FusedLora), layer_of(lora.Linear)
    torch.testing.assert_close(results(fused, fused), results(plain, plain))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("tokens", [50, 200], ids=["added to the output", "merged into the weight"])
def test_it_matches_through_onednn(tokens):
    fused, plain = layer_of(FusedLora), layer_of(lora.Linear)
    fused.kernels = Kernels({Kernel.ONEDNN})
    torch.testing.assert_close(results(fused, fused, tokens), results(plain, plain, tokens))
    assert list(fused.kernels.problems.values()) == [None]


def test_dropout_drops_the_adapters_input_alone():
    layer = layer_of(FusedLora, dropout=0.25)

    def written_out(x):
        kept = torch.empty(300, 192, dtype=torch.bool).bernoulli_(0.75).view_as(x)
        return layer.base_layer(x) + 3 * layer.lora_B.default(layer.lora_A.default(x * kept / 0.75))

    torch.manual_seed(2)
    found = results(layer, layer)
    torch.manual_seed(2)
    torch.testing.assert_close(found, results(layer, written_out))


def test_sibling_layers_keep_no_copy_of_their_input_in_bf16():
    def saved_bytes(kind):
        layer, x, saved = layer_of(kind).bfloat16(), torch.randn(500, 192).bfloat16().requires_grad_(), []
        layer.lora_A.float(), layer.lora_B.float()
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        with hooks, torch.autocast("cpu", torch.bfloat16):
            layer(x)
        shared = {x.data_ptr(), layer.base_layer.weight.data_ptr()}
        return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in shared)

    assert saved_bytes(FusedLora) < saved_bytes(lora.Linear) / 5
