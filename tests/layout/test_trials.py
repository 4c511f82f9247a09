"""A shortcut is used exactly where it gives the model's own results."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llmft import ModelError
from llmft.config.model import Model
from llmft.distributed.topology import Degrees
from llmft.engine.packing import pack
from llmft.layout.model_spec import specify_model
from llmft.layout.trials import _scoring_with, prove_shortcuts, run_trial
from llmft.model.forward.attention import PACKED
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.forward.softmax_head import LogitTransform
from llmft.model.forward.speedups import replace_forwards
from llmft.model.kernels import Kernels
from llmft.model.loading.base import Base
from llmft.model.probing.head_transform import measure_head
from llmft.model.probing.tiny_config import small_configs
from llmft.model.probing.tiny_model import TinyModel
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules
from llmft.types.scores import Scores
from tests.support.layouts import extended
from tests.support.models import tiny_config
from tests.support.real_sizes import REAL_SIZES, real_config

LLAMA4 = {"head_dim": 8, "attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 48}
LLAMA4 |= {"num_hidden_layers": 4}


SLOW_TO_BUILD = {"meta-llama/Llama-4-Scout-17B-16E-Instruct", "Qwen/Qwen3.6-27B", "google/gemma-4-31B-it"}


def prove(config):
    return prove_shortcuts(config, TinyModel.of(config, False))


def sequences():
    rng = np.random.default_rng(1)
    stem, other = rng.integers(4, 200, 20), rng.integers(4, 200, 31)
    rows = [np.concatenate([stem, other[:9]]), np.concatenate([stem, other[3:7]]), other]
    return [Tokens(row.astype(np.int32), np.arange(len(row)) % 3 == 1) for row in rows]


def models(config, attention):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(config.__class__.from_dict(config.to_dict()), attn_implementation="eager")
    fast = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    fast.load_state_dict(plain.state_dict())
    return plain.eval(), fast.eval()


@pytest.mark.parametrize(
    ("family", "settings", "packs"),
    [
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}, True),
        ("cohere", {"logit_scale": 0.3}, True),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 5, "num_hidden_layers": 6}, True),
        ("gpt_oss", {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}, True),
        ("llama4_text", LLAMA4 | {"floor_scale": 5}, True),  # it scales queries by their place in the row
        ("llama4_text", {**LLAMA4, "attn_temperature_tuning": False}, True),
        ("phi3", {}, True),
        ("gpt_neox", {}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, True),
        ("mamba", {"state_size": 4}, True),
        ("bloom", {}, False),
    ],
)
def test_other_families_keep_their_own_log_probabilities_and_gradients(family, settings, packs):
    config = tiny_config(family, **settings)
    shortcuts, notices = prove(config)
    assert (shortcuts.packs, bool(notices)) == (packs, not packs)
    assert shortcuts.head is not None
    plain, fast = models(config, shortcuts.attention)
    microbatch = pack(
        [(sequence,) for sequence in sequences()], range(3), PackingRules(packed=packs, length_multiple=8)
    )
    replace_forwards(fast, shortcuts, Kernels(), is_compiled=False)
    found = Scorer(fast, fast, shortcuts, Kernels())(microbatch)["log_probs"]
    expected = []
    for sequence in sequences():
        ids = torch.tensor(sequence.ids).long()
        log_probs = plain(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        expected.append(log_probs.gather(1, ids[1:, None])[sequence.is_target[1:], 0])
    torch.testing.assert_close(found, torch.cat(expected))
    found.mean().backward()
    torch.cat(expected).mean().backward()
    torch.testing.assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (fast, plain)))


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "qwen3", "gpt2", "deepseek_v3"])
def test_a_full_size_config_is_shrunk_and_keeps_every_shortcut(family):
    config = AutoConfig.for_model(family)
    shortcuts, notices = prove(config)
    assert (shortcuts.packs, notices) == (True, [])
    assert shortcuts.head == LogitTransform(config.vocab_size, cap=30.0 if family == "gemma2" else None)


def test_a_head_that_is_more_than_a_scale_and_a_cap_falls_back_and_says_so():
    shortcuts, notices = prove(tiny_config("bert", is_decoder=True, pad_token_id=0))
    assert shortcuts.head is None
    assert any("full logits" in notice for notice in notices)


def test_changing_one_packed_example_leaves_the_other_bit_for_bit():
    shortcuts, _ = prove(tiny_config())
    _, model = models(tiny_config(), shortcuts.attention)
    first, _, second = sequences()

    def scores_of_second(first):
        microbatch = pack([(first,), (second,)], range(2), PackingRules(shares_prefixes=False))
        log_probs = Scorer(model, model, shortcuts, Kernels())(microbatch)["log_probs"]
        return log_probs[microbatch.target_sequence == 1]

    assert torch.equal(scores_of_second(first), scores_of_second(Tokens(first.ids + 1, first.is_target)))


@pytest.mark.parametrize("name", [extended(name) if name in SLOW_TO_BUILD else name for name in REAL_SIZES])
def test_a_current_model_at_its_real_size_keeps_every_shortcut(name):
    shortcuts, notices = prove(real_config(name))
    assert (shortcuts.packs, bool(shortcuts.head), shortcuts.replaces_layers, notices) == (True, True, True, [])


def test_a_deep_models_rounding_is_told_from_a_mistake():
    tiny = TinyModel.of(real_config("Qwen/Qwen3.6-27B"), False)
    rounded = Scores([tiny.example], {"log_probs": tiny.expected + 2 * tiny.noise})
    assert tiny.noise > 2e-4 and tiny.matches(rounded)
    assert not _scoring_with(Shortcuts(PACKED))(tiny)  # its mixers leak


def test_a_model_that_sees_later_tokens_is_refused_with_the_fix(tiny):
    model = Model(pretrained_model_name_or_path=str(tiny("bert", pad_token_id=0)))
    with pytest.raises(ModelError, match=r"lets a token see those after it.*is_decoder: true"):
        specify_model(model, Base.find(model), Degrees())


@pytest.mark.parametrize(
    ("family", "towers"),
    [
        ("granite_docling", ["vision_model"]),  # it reads its device from the tower's first weight
        ("nemotron_h_omni", ["vision_model", "multi_modal_projector"]),  # only its language model knows the head
        ("minimax_m3_vl", ["vision_tower", "multi_modal_projector"]),  # its projector has sizes of its own
    ],
)
def test_another_wrappers_towers_and_head_are_found(family, towers):
    config = next(small_configs(AutoConfig.for_model(family), layers=4))
    tiny = TinyModel.of(config, False)
    assert [name.rpartition(".")[2] for name in tiny.observed.towers] == towers
    assert measure_head(config, tiny)


def test_a_wrapper_that_needs_an_image_is_refused_by_name(tmp_path):
    next(small_configs(AutoConfig.for_model("blip"), layers=1)).save_pretrained(tmp_path)
    model = Model(pretrained_model_name_or_path=str(tmp_path))
    with pytest.raises(ModelError, match="this blip model did not run on text alone"):
        specify_model(model, Base.find(model), Degrees())


def test_a_trial_keeps_its_reason_and_tells_a_bug_of_ours_from_a_models_quirk(capsys):
    tiny = TinyModel.of(tiny_config("gpt2"), trust_remote_code=False)

    def fails_on_gpt2(model):
        return {"llama": True}[model.config.model_type]

    assert run_trial("a toy", fails_on_gpt2, tiny).problem == "KeyError: 'gpt2'"
    assert not capsys.readouterr().err
    assert not run_trial("a toy", lambda model: model.misspelt, tiny)
    assert "a bug in llmft" in capsys.readouterr().err
