import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.engine.sampler import Decoding, Request, draw
from llmft.types.examples import Example, Tokens
from tests.support.layouts import FSDP, HYBRID, PP, SP, TP
from tests.support.reference import LORA, plain_model, write_recipe
from tests.support.running import build_task, on_ranks

DECODING = Decoding(stop_token_ids=tuple(range(40)), max_new_tokens=10, temperature=1.0)
REQUESTS = [Request(list(range(5, 25)), DECODING, range(4)), Request([9, 8, 7], DECODING, range(4, 8))]


@pytest.mark.parametrize(
    ("family", "settings", "overrides"),
    [
        ("llama", {}, ["model.quantization=nf4"]),
        ("gemma2", {}, []),
        ("bloom", {}, []),
        ("qwen3_5_text", HYBRID, []),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, []),
    ],
)
def test_samples_are_those_of_the_model_in_training_and_cost_only_their_own_tokens(tiny, family, settings, overrides):
    recipe = write_recipe(tiny(family, **settings), LORA | {"init_lora_weights": False})
    room_for_all = "device_train_microbatch_size=8"  # which sizes the cache
    overrides = [*overrides, room_for_all, "callbacks.generate_callback.prompts=[Hello]"]
    with build_task(load_recipe(recipe, overrides), Topology()) as task:
        engine, shapes = task.engine, []
        engine.scorer.register_forward_pre_hook(lambda _, args: shapes.append(args[0].input_ids.shape))
        groups = task.sampler.sample(REQUESTS)
        lengths = [len(sample.ids) for group in groups for sample in group]
        assert min(lengths) < max(lengths)
        assert shapes == [(2, 20), *((sum(own > step for own in lengths), 1) for step in range(1, max(lengths)))]

        for prompt, group in zip((request.prompt for request in REQUESTS), groups, strict=True):
            for sample in group:
                ids = np.array(prompt + sample.ids, np.int32)
                scores = engine.score([Example((Tokens(ids, np.arange(len(ids)) >= len(prompt)),))])
                assert sample.log_probs == pytest.approx(scores.log_probs.tolist(), abs=2e-5)

        for changes in ({"capacity": 1}, {"cache_use": None}):
            other = replace(task.sampler, **changes).sample(REQUESTS[::-1])
            assert ids_of(other[::-1]) == ids_of(groups)


def ids_of(groups):
    return [[generation.ids for generation in group] for group in groups]


def test_tokens_are_drawn_with_their_probabilities():
    logits = torch.tensor([0.0, 2, -1, -torch.inf, 1, 0.5, -3]).expand(20_000, -1)
    shares = draw(logits, list(map(np.random.PCG64, range(len(logits))))).bincount(minlength=7) / len(logits)
    expected = logits[0].softmax(0)
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / len(logits)).sqrt()).all()


def sample_on_ranks(*overrides):
    recipe = load_recipe("recipe.yaml", [*overrides, "callbacks.generate_callback.prompts=[Hello]"])
    with build_task(recipe, Topology.join(recipe.layout)) as task:
        groups = task.sampler.sample(REQUESTS)
        if task.engine.topology.is_first:
            print(json.dumps([ids_of(groups), task.sampler.cache_use is not None]))


@pytest.mark.parametrize(
    ("overrides", "ranks", "uses_cache"),
    [([TP], 2, True), ([TP, SP, FSDP], 4, True), ([PP], 2, False), (["cp_config.context_parallel_degree=2"], 2, False)],
)
def test_no_layout_changes_the_samples(tiny, overrides, ranks, uses_cache):
    write_recipe(tiny(), LORA | {"init_lora_weights": False})
    alone, _ = json.loads(on_ranks(sample_on_ranks).ok().stdout.splitlines()[-1])
    split = json.loads(on_ranks(sample_on_ranks, *overrides, ranks=ranks).ok().stdout.splitlines()[-1])
    assert split == [alone, uses_cache]


def test_long_rope_starts_its_cache_anew_where_the_positions_change(tiny):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    threshold = {"original_max_position_embeddings": 24}
    folder = tiny("phi3", **threshold, rope_parameters=rope | threshold)
    recipe = write_recipe(folder, callbacks={"generate_callback": {"prompts": ["Hello"]}})
    prompt = REQUESTS[0].prompt
    with build_task(load_recipe(recipe), Topology()) as task:
        assert task.sampler.cache_use
        ((sample,),) = task.sampler.sample([Request(prompt, Decoding((), max_new_tokens=8))])
    model = plain_model(folder)
    for at, token in enumerate(sample.ids):
        logits = model(input_ids=torch.tensor([prompt + sample.ids[:at]])).logits[0, -1]
        assert sample.log_probs[at] == pytest.approx(logits.log_softmax(-1)[token].item(), abs=2e-5)
