import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from llmft.model.flops import FlopCount
from tests.support.reference import LORA, plain_model, write_recipe
from tests.support.running import llmft, read_metrics

TOKENS = 24


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("llama", LORA), ("mixtral", None)])
def test_the_count_is_that_of_torchs_counter(tiny, family, lora):
    model = plain_model(tiny(family), lora)
    model.set_experts_implementation("eager")
    inputs = torch.randn(1, TOKENS, model.config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=inputs).logits.sum().backward()
    count = FlopCount.of(model.get_base_model() if lora else model)
    masked = sum(count.per_pair.values()) * TOKENS**2 / 2  # eager attention computes these pairs too
    assert count.total([TOKENS], TOKENS) + masked == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_window_limits_the_pairs():
    assert FlopCount(0, 0, {10: 1.0}).total([4, 100], 0) == 4 * 4 / 2 + 100 * 10 - 10 * 10 / 2


def test_the_share_of_the_peak_is_logged_only_where_that_is_known(tiny):
    recipe = write_recipe(tiny(), max_duration="1ba")
    llmft("train", recipe, "save_folder=unknown").ok()
    assert not read_metrics("unknown", "throughput/device/mfu")
    llmft("train", recipe, "callbacks.speed_monitor.gpu_flops_available=1e9", ranks=2).ok()
    (line,), count = read_metrics("run"), FlopCount.of(plain_model(tiny(), LORA).get_base_model())
    done = line["throughput/device/mfu"] * 2e9 * line["step_seconds"]
    in_matrices = count.per_token * line["tokens"] + count.per_target * line["target_tokens"]
    assert in_matrices < done < in_matrices + sum(count.per_pair.values()) * line["tokens"] * 96 / 2
