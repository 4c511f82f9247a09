import pytest
import torch
from peft import LoraConfig
from peft.tuners import lora

from llmft.model.forward import softmax_head as heads
from llmft.model.forward.softmax_head import LogitTransform, score_hidden
from llmft.model.kernels import Kernels


@pytest.mark.parametrize("kind", ["frozen", "trainable", "adapted"])
def test_the_head_runs_in_chunks_and_keeps_no_logits(kind):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 70_000), torch.randn(600, 8, requires_grad=True)
    head.requires_grad_(kind == "trainable")
    if kind == "adapted":
        head = lora.Linear(head, "default", LoraConfig(init_lora_weights=False), r=2)
    labels, transform, saved = torch.randint(70_000, (600,)), LogitTransform(70_000, 0.5, 1.5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = score_hidden(head, transform, Kernels(), hidden, labels)[:, 0]
    assert sum(x.numel() for x in saved if not isinstance(x, torch.nn.Parameter)) < 70_000
    expected = (torch.tanh(head(hidden) / 3) * 1.5).log_softmax(-1).gather(1, labels[:, None])[:, 0]
    torch.testing.assert_close(found, expected)
    weights, leaves = torch.randn(600), [hidden, *(p for p in head.parameters() if p.requires_grad)]
    torch.testing.assert_close(*(torch.autograd.grad(values @ weights, leaves) for values in (found, expected)))


def test_a_bf16_heads_gradient_is_rounded_once_however_many_chunks_there_are(monkeypatch):
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(heads, "_FEWEST_16_BIT_ROWS", 1)
    torch.manual_seed(0)
    head, hidden, labels = torch.nn.Linear(8, 16, bias=False), 1 + torch.randn(2000, 8) / 10, torch.zeros(2000).long()

    def gradient(dtype):
        scores = score_hidden(head.to(dtype), LogitTransform(16), Kernels(), hidden.to(dtype), labels)
        return torch.autograd.grad(scores[:, 0].sum(), head.weight)[0].float()

    exact, rounded = gradient(torch.float32), gradient(torch.bfloat16)
    assert (rounded - exact).norm() < 0.01 * exact.norm()


def test_recomputing_an_adapted_head_restores_its_devices_random_state(monkeypatch):
    """`checkpoint` looks for that device among its tensor arguments, and a CPU's state is restored regardless."""
    calls = []
    monkeypatch.setattr(heads, "checkpoint", lambda function, *args, **_: calls.append(args) or function(*args))
    head = lora.Linear(torch.nn.Linear(8, 16), "default", LoraConfig(lora_dropout=0.5), r=2)
    score_hidden(head, LogitTransform(16), Kernels(), torch.randn(5, 8), torch.zeros(5).long())
    assert [[type(arg) for arg in args] for args in calls] == [[torch.Tensor, torch.Tensor]]
