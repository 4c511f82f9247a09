import json
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.engine.sampling import Decoding, KeptCache, Request, Sizes, slots
from llmft.engine.sampling.samples import draw
from llmft.model.adapters.fused_lora import fuse_lora
from llmft.model.forward.heads import TokenHead
from llmft.model.kernels import Kernel, Kernels
from llmft.types.examples import Example, Tokens
from tests.support.layouts import FSDP, HYBRID, PP, SP, TP
from tests.support.reference import LORA, plain_model, write_recipe
from tests.support.running import build_task, build_tasks, on_ranks
from tests.support.stand_ins import TracingRecorder, gpu_attention_on_a_cpu, gpu_kernels

DECODING = Decoding(stop_token_ids=tuple(range(40)), max_new_tokens=10, temperature=1.0)
REQUESTS = [Request(list(range(5, 25)), DECODING, range(4)), Request([9, 8, 7], DECODING, range(4, 8))]


SAMPLES = "callbacks.generate_callback.prompts=[Hello]"


def assert_scored_as_in_training(engine, requests, groups):
    for request, group in zip(requests, groups, strict=True):
        for sample in group:
            ids = np.array(request.prompt + sample.ids, np.int32)
            example = Example((Tokens(ids, np.arange(len(ids)) >= len(request.prompt)),))
            scores = engine.for_adapter(request.adapter).score([example], TokenHead(request.decoding.temperature or 1))
            assert sample.log_probs == pytest.approx(scores.log_probs.tolist(), abs=2e-5)


@contextmanager
def noting_passes(engine):
    """Gives the list of the number of tokens in each pass."""
    sizes = []
    embedding = engine.scorer.transformer.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel())):
        yield sizes


@pytest.mark.parametrize(
    ("family", "settings", "overrides", "has_slots"),
    [
        ("llama", {}, ["model.quantization=nf4"], True),
        ("gemma2", {}, [], True),
        ("gpt_oss", {}, [], True),
        ("bloom", {}, [], False),
        ("qwen3_5_text", HYBRID, [], False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [], False),
    ],
)
def test_samples_are_those_of_the_model_in_training_and_cost_only_their_own_tokens(
    tiny, family, settings, overrides, has_slots
):
    recipe = write_recipe(tiny(family, **settings), LORA | {"init_lora_weights": False})
    with build_task(load_recipe(recipe, [*overrides, SAMPLES]), Topology()) as task:
        with noting_passes(task.engine) as sizes:
            groups = task.sampler.sample(REQUESTS)
        lengths = [len(sample.ids) for group in groups for sample in group]
        assert min(lengths) < max(lengths)
        going_on = [sum(own > step for own in lengths) for step in range(1, max(lengths))]
        assert sizes == [20 + 3 if has_slots else 2 * 20, *going_on]
        assert_scored_as_in_training(task.engine, REQUESTS, groups)

        for changes in ({"memory": 1}, {"cache_use": None}):
            other = replace(task.sampler, **changes).sample(REQUESTS[::-1])
            assert ids_of(other[::-1]) == ids_of(groups)


def random_requests(rng, adapters=1):
    shared = rng.choices(range(50, 90), k=10)
    requests = []
    for index in range(rng.randint(3, 8)):
        prompt = shared * rng.randint(0, 1) + rng.choices(range(50, 90), k=rng.randint(1, 12))
        decoding = Decoding(tuple(range(20)), rng.randint(1, 14), temperature=rng.choice([0.0, 0.7, 1.0]))
        seeds = [rng.randrange(1000) for _ in range(rng.randint(1, 6))]
        requests.append(Request(prompt, decoding, seeds, adapter=index % adapters))
    return requests


JOB = {"a": {}, "b": {"model.lora.args.r": 2, "seed": 1}, "c": {"model.lora.args.target_modules": ["v_proj"]}}


@pytest.mark.parametrize("on_a_gpu", [False, True], ids=["portable", "flash and graphs"])
@pytest.mark.parametrize(("family", "adapters"), [("llama", JOB), ("mistral", None)])
def test_a_sample_depends_only_on_its_seed_however_the_slots_are_refilled(tiny, family, adapters, on_a_gpu):
    keys = {"adapters": adapters} if adapters else {}
    recipe = load_recipe(write_recipe(tiny(family), LORA | {"init_lora_weights": False}, **keys), [SAMPLES])
    kernels = gpu_kernels() if on_a_gpu else Kernels()
    TracingRecorder.recorded = TracingRecorder.replayed = 0
    with (
        gpu_attention_on_a_cpu(),
        patch.object(Kernels, "for_device", return_value=kernels),
        patch.multiple(slots, _FIRST_ANSWER_ROOM=8, _FEWEST_GRAPH_ROWS=3),
        build_tasks(recipe, Topology()) as tasks,
    ):
        sampler = replace(tasks[0].sampler, sizes=Sizes(1, 0, 0))
        for seed, memory in enumerate([120, 10_000]):
            requests = random_requests(random.Random(seed), len(tasks))
            groups = replace(sampler, memory=memory).sample(requests)
            assert ids_of(groups) == ids_of(replace(sampler, cache_use=None).sample(requests))
            assert_scored_as_in_training(sampler.engine, requests, groups)
    assert not any(kernels.problems.values())
    assert (TracingRecorder.replayed > TracingRecorder.recorded > 0) == on_a_gpu
    assert (Kernel.SLOT_FLASH in {kernel for kernel, _ in kernels.problems}) == on_a_gpu


def test_a_slot_is_refilled_as_soon_as_its_sample_ends_and_the_prompt_runs_once(tiny):
    with build_task(load_recipe(write_recipe(tiny()), [SAMPLES]), Topology()) as task:
        sampler = replace(task.sampler, sizes=Sizes(1, 0, 0), memory=4 * 12)
        with noting_passes(task.engine) as sizes:
            (group,) = sampler.sample([Request(REQUESTS[0].prompt, DECODING, range(40))])
    assert sizes[0] == 20 and sum(sizes[1:]) == sum(len(sample.ids) - 1 for sample in group)
    assert sizes[1] == 4 and sizes[1:] == sorted(sizes[1:], reverse=True)


def test_all_adapters_share_each_pass_and_one_that_has_diverged_spoils_no_other(tiny):
    recipe = load_recipe(write_recipe(tiny(), LORA | {"init_lora_weights": False}, adapters=JOB), [SAMPLES])
    requests = [Request([9, 8, 7], Decoding((), 4, temperature=1.0), range(2), adapter) for adapter in range(3)]
    with build_tasks(recipe, Topology()) as tasks:
        sampler = tasks[0].sampler
        with noting_passes(sampler.engine) as sizes:
            sound = sampler.sample(requests)
        assert sizes == [9, 6, 6, 6]
        for weight in tasks[1].engine.parameters.weights.values():
            weight.fill_(torch.nan)
        for stacks in (False, True):
            sampler.engine.scorer.kernels.stacks_adapters = stacks
            fuse_lora(sampler.engine.scorer.transformer, sampler.engine.scorer.kernels)
            assert ids_of(sampler.sample(requests)[::2]) == ids_of(sound[::2])


def test_a_pass_that_reads_a_value_is_not_recorded(tiny, capsys):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    recipe = load_recipe(write_recipe(tiny(rope_parameters=rope)), [SAMPLES])
    with (
        gpu_attention_on_a_cpu(),
        patch.object(Kernels, "for_device", return_value=gpu_kernels()),
        build_task(recipe, Topology()) as task,
    ):
        assert_scored_as_in_training(task.engine, REQUESTS, task.sampler.sample(REQUESTS))
    assert capsys.readouterr().err.count("CUDA graph for sampling is not used") == 1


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
        # With no memory to spare, FSDP gathers the weights for each pass, and the ranks must keep in step.
        assert ids_of(replace(task.sampler, memory=1).sample(REQUESTS)) == ids_of(groups)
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


@pytest.mark.parametrize(
    ("family", "on_a_gpu"),
    [("llama", False), ("llama", True), ("mistral", False), ("gemma2", False), ("gpt_oss", False)],
)
def test_a_later_turn_runs_only_its_new_tokens_and_samples_the_same(tiny, family, on_a_gpu):
    recipe = load_recipe(write_recipe(tiny(family), LORA | {"init_lora_weights": False}), [SAMPLES])
    kernels = gpu_kernels() if on_a_gpu else Kernels()
    with (
        gpu_attention_on_a_cpu(),
        patch.object(Kernels, "for_device", return_value=kernels),
        build_task(recipe, Topology()) as task,
    ):
        decoding = replace(DECODING, stop_token_ids=(), max_new_tokens=4)
        kept = [KeptCache() for _ in range(3)]
        prompt = list(range(50, 62))
        (group,) = task.sampler.sample([Request(prompt, decoding, range(3), kept=kept)])
        # Two go on from their answers, and the third has had its history rewritten after 7 tokens.
        prompts = [[*prompt, *group[0].ids, 70, 71], [*prompt, *group[1].ids, 72], [*prompt[:7], 73, 74]]
        requests = [Request(own, decoding, [9], kept=[cache]) for own, cache in zip(prompts, kept, strict=True)]
        with noting_passes(task.engine) as sizes:
            groups = task.sampler.sample(requests)
        assert sizes[0] == 3 + 2 + 2
        assert_scored_as_in_training(task.engine, requests, groups)
        assert ids_of(groups) == ids_of(task.sampler.sample([replace(request, kept=()) for request in requests]))
