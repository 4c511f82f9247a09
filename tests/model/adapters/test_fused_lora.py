import random
from itertools import accumulate, pairwise, starmap

import pytest
import torch
from peft import LoraConfig
from peft.tuners import lora

from llmft.model.adapters.fused_lora import FusedLora, fuse_lora
from llmft.model.adapters.low_rank import AdapterRows
from llmft.model.kernels import Kernel, Kernels


def layer_of(kind, dropout=0.0, kernels=None):
    torch.manual_seed(0)
    config = LoraConfig(lora_dropout=dropout, init_lora_weights=False)
    layer = kind(torch.nn.Linear(192, 320).requires_grad_(False), "default", config, r=8, lora_alpha=24)
    fuse_lora(layer, kernels or Kernels())
    return layer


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
    kernels = Kernels({Kernel.ONEDNN})
    fused, plain = layer_of(FusedLora, kernels=kernels), layer_of(lora.Linear)
    torch.testing.assert_close(results(fused, fused, tokens), results(plain, plain, tokens))
    assert list(kernels.problems.values()) == [None]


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


def random_siblings(rng, adapters, kernels):
    """Three layers on one input. Each has some of the adapters, with ranks and scales of their own."""
    torch.manual_seed(rng.randrange(1000))
    config, layers = LoraConfig(init_lora_weights=False), torch.nn.ModuleDict()
    for name in "qkv":
        base = torch.nn.Linear(160, rng.choice([96, 200]), bias=rng.random() < 0.5).requires_grad_(False)
        first, *others = rng.sample(adapters, rng.randint(1, len(adapters)))
        layers[name] = FusedLora(base, first, config, r=4, lora_alpha=rng.choice([4, 12]))
        for other in others:
            layers[name].update_layer(other, r=rng.choice([2, 8, 200]), lora_alpha=rng.choice([4, 12]), config=config)
        layers[name].lora_A.requires_grad_(), layers[name].lora_B.requires_grad_()
    fuse_lora(layers, kernels, [("q", "k", "v")])
    return layers


@pytest.mark.parametrize("seed", range(24))
def test_layers_on_one_input_give_what_each_gives_alone_however_their_adapters_are_stacked(seed):
    rng = random.Random(seed)
    adapters = list("abcd")[: rng.randint(1, 4)]
    onednn = {Kernel.ONEDNN} if seed % 3 == 0 and torch.backends.mkldnn.is_available() else set()
    layers = random_siblings(rng, adapters, Kernels(onednn, stacks_adapters=seed % 2 == 0))
    edges = list(accumulate((rng.randint(1, 400) for _ in adapters), initial=0))
    rows = AdapterRows(dict(zip(adapters, starmap(slice, pairwise(edges)), strict=True)))
    x = torch.randn(1, edges[-1], 160, requires_grad=True)

    def written_out(layer):
        output = layer.base_layer(x)
        for name in layer.r:
            own = rows.slices[name]
            output[:, own] += layer.scaling[name] * layer.lora_B[name](layer.lora_A[name](x[:, own]))
        return output

    def results(forward):
        outputs = [forward(layer) for layer in layers.values()]
        loss = sum(output.sin().mean() * 100 for output in outputs)
        return outputs, torch.autograd.grad(loss, [x, *(p for p in layers.parameters() if p.requires_grad)])

    found = results(lambda layer: layer.siblings.output_of(layer, x, rows))
    torch.testing.assert_close(found, results(written_out))
    assert len({output.grad_fn for output in found[0]}) == 1


def test_a_layer_that_gets_another_input_than_its_siblings_computes_its_own_output():
    layers = random_siblings(random.Random(0), ["a"], Kernels())
    x, other = torch.randn(2, 5, 160)
    layers["q"](x)
    torch.testing.assert_close(layers["k"](other), lora.Linear.forward(layers["k"], other))
    layers["q"](x)
    x.mul_(2)
    torch.testing.assert_close(layers["v"](x), lora.Linear.forward(layers["v"], x))
