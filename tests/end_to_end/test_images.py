"""Training on images, against each model's own forward on its own processor's output, one example at a time."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoProcessor

from llmft.io.console import printable
from llmft.model.vision import tower
from tests.support.layouts import FSDP, PP, RECOMPUTE, SP, TP, extended
from tests.support.published import named_class
from tests.support.reference import LORA, Trajectory, initial_weights, plain_training, saved_weights
from tests.support.running import command_line, llmft, on_ranks, read_metrics, read_samples, write_jsonl
from tests.support.vision import (
    FAMILIES,
    answer_log_probs,
    image_loss,
    image_rows,
    noise,
    plain_inputs,
    plain_processor,
    plain_vlm,
    write_image_recipe,
)

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "error:.*missing adapter keys")
CP = "cp_config.context_parallel_degree=2"
_OF_THE_TEXT_MODEL = r".*(language|text)_model.*_proj(_\w+)?"
_ON_EVERY_LAYER = LORA | {"target_modules": _OF_THE_TEXT_MODEL, "init_lora_weights": False, "lora_alpha": 1}


def with_an_adapter(base, folder="adapter", seed=0):
    """The plain model with a random adapter, which is also saved for a run to continue."""
    torch.manual_seed(seed)
    model = get_peft_model(named_class(base), LoraConfig(task_type="CAUSAL_LM", **_ON_EVERY_LAYER))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def loss_on(model, base, rows):
    return image_loss(base)(model, None, rows).item()


def stock_answer(model, processor, messages, tokens=5):
    inputs = plain_inputs(processor, messages, add_generation_prompt=True)
    options = {"eos_token_id": [1, 3], "suppress_tokens": [model.config.image_token_id], "do_sample": False}
    answer = model.generate(**inputs, max_new_tokens=tokens, **options)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode([token for token in answer.tolist() if token not in (1, 3)])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_the_plain_loop_does_and_answers_as_its_export_does(vlm, family):
    base = vlm(family)
    plain = with_an_adapter(base)
    recipe = write_image_recipe(base, None)
    result = llmft("train", recipe, "model.pretrained_lora_id_or_path=adapter").ok()
    assert "in packed microbatches" in result.stdout and "tiny copy" not in result.stderr
    Trajectory.of_run().assert_matches(plain_training(plain, base, image_loss(base)))

    rows = image_rows(5)
    llmft("export-hf", "run", "merged", "--dtype", "float32").ok()
    merged = named_class("merged")
    assert loss_on(merged, "merged", rows) == pytest.approx(loss_on(plain, base, rows), rel=2e-6)
    llmft("generate", "run", "--input", write_jsonl("in.jsonl", rows), "--output=out.jsonl", "--max-new-tokens=5").ok()
    found = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]
    assert found == [stock_answer(merged, plain_processor("merged"), row["messages"][:-1]) for row in rows]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("Qwen3-VL", [FSDP, RECOMPUTE]),
        ("Qwen3-VL", [PP]),
        ("Qwen3-VL", [CP]),
        ("Gemma 3", [TP, SP]),
        ("Gemma 3", [CP]),
        extended("Qwen3-VL", [TP]),
        extended("Qwen3.5", [TP]),
        extended("Qwen3.5", [PP]),
        extended("Gemma 3", [PP]),
        extended("Gemma 4 26B", [TP]),
        extended("Gemma 4 E2B", [FSDP]),
        extended("Mistral 3", [PP]),
        extended("SmolVLM", []),
        extended("SmolVLM", ["compile=true"]),
    ],
    ids=str,
)
def test_a_layout_changes_nothing_though_a_rank_has_no_image(vlm, family, layout):
    base = vlm(family)
    plain = with_an_adapter(base)
    llmft("train", write_image_recipe(base, None), "model.pretrained_lora_id_or_path=adapter", *layout, ranks=2).ok()
    Trajectory.of_run().assert_matches(plain_training(plain, base, image_loss(base)))


def test_a_layout_that_cannot_take_the_images_is_refused_by_name(vlm):
    llmft("train", write_image_recipe(vlm("Qwen3-VL")), TP, SP, ranks=2).refused("tp_config.sequence_parallel")


@pytest.mark.parametrize(
    ("family", "trained", "lora", "layout"),
    [
        ("Qwen3-VL", "projector", LORA, [FSDP]),
        ("Gemma 4 26B", "all", LORA, []),
        ("SmolVLM", "all", None, [FSDP, RECOMPUTE]),
        ("Gemma 3", "projector", None, [CP]),
        extended("Gemma 3", "all", LORA, [TP]),
        extended("Qwen3-VL", "all", None, [PP]),
        extended("Qwen3.5", "all", LORA, []),
        extended("Gemma 4 E2B", "projector", LORA, []),
        extended("Mistral 3", "projector", LORA, [FSDP]),
        extended("SmolVLM", "projector", LORA | {"layers_to_transform": [1], "target_modules": ["q_proj"]}, [FSDP]),
    ],
    ids=str,
)
def test_train_vision(vlm, family, trained, lora, layout):
    base = vlm(family)
    recipe = write_image_recipe(base, lora)
    key = f"model.train_vision={trained}"
    start = initial_weights(recipe, key)
    in_tower = [name for name in start if re.search(r"vis(ual|ion)|connector|projector", name)]
    is_projector = [bool(re.search("merger|connector|projector|embed_vision", name)) for name in in_tower]
    assert any(is_projector) and all(is_projector) == (trained == "projector")
    if lora:
        llmft("export-hf", "start", "adapter", "--adapter").ok()
    expected = plain_training(plain := plain_vlm(base, lora and "adapter", start), base, image_loss(base))

    llmft("train", recipe, key, "autoresume=true", "max_duration=1ba").ok()
    llmft("train", recipe, "autoresume=true", *layout, ranks=2 if layout else 1).ok()
    Trajectory.of_run().assert_matches(expected)
    llmft("export-hf", "run", "merged", "--dtype", "float32").ok()
    rows = image_rows()
    assert loss_on(named_class("merged"), base, rows) == pytest.approx(loss_on(plain, base, rows), rel=5e-6)
    found = json.loads(llmft("eval", "run", "eval_loader.dataset.path=train.jsonl", "--json").ok().stdout)
    expected_losses = [loss_on(model, base, rows) for model in (named_class(base), plain)]
    assert [found["sets"]["eval"][name]["loss"] for name in ("base", "trained")] == pytest.approx(
        expected_losses, rel=5e-6
    )


def counting_the_towers_passes(*arguments):
    """Those of the tiny copy, whose vocabulary is smaller, are left out."""
    run_tower = tower.run_tower

    def counted(transformer, inputs):
        if transformer.config.get_text_config().vocab_size > 96:
            print("TOWER")
        return run_tower(transformer, inputs)

    tower.run_tower = counted
    command_line(*arguments)


@pytest.mark.parametrize("trained", ["none", "projector"])
def test_an_image_is_computed_once_and_a_changed_one_again(vlm, trained, monkeypatch, tmp_path):
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path / "cache"))
    recipe = write_image_recipe(vlm("Gemma 3"), max_duration="2ep")

    def passes(folder, *overrides):
        keys = (f"model.train_vision={trained}", f"save_folder={folder}", *overrides)
        return on_ranks(counting_the_towers_passes, "train", recipe, *keys).ok().stdout.count("TOWER")

    assert passes("run") == 4
    for entry in sorted(Path("cache/images").glob("*.features"))[:1]:
        entry.write_bytes(entry.read_bytes()[:-1] + b"x")
    assert passes("again") == 1
    assert Trajectory.of_run("again").losses == Trajectory.of_run().losses

    noise(9).save("images/0.png")
    llmft("train", recipe, "autoresume=true", "max_duration=3ep").refused("the training data has changed", "images")
    assert passes("changed") == 1
    assert read_metrics("changed")[0]["loss"] != read_metrics("run")[0]["loss"]


def test_dpo_with_a_column_of_images_and_a_second_adapter(vlm):
    base = vlm("Qwen3-VL")
    image_rows()
    rows = [
        {"prompt": "ab " * (1 + at % 2), "chosen": "cde", "rejected": "f f", "images": [f"images/{at % 3}.png"]}
        for at in range(13)
    ]
    models = {name: with_an_adapter(base, name, seed) for seed, name in enumerate("ab")}
    adapters = {name: {"model.pretrained_lora_id_or_path": name} for name in models}
    llmft("train", write_image_recipe(base, None, rows, objective={"name": "dpo", "beta": 0.5}, adapters=adapters)).ok()
    processor = plain_processor(base)

    def margin(model, row):
        question = [{"type": "image", "path": row["images"][0]}, {"type": "text", "text": row["prompt"]}]
        answers = ({"role": "assistant", "content": row[side]} for side in ("chosen", "rejected"))
        chosen, rejected = (
            answer_log_probs(model, processor, [{"role": "user", "content": question}, answer]).double().sum()
            for answer in answers
        )
        return chosen - rejected

    for name, model in models.items():
        start = copy.deepcopy(model).requires_grad_(False)

        def loss_of(model, tokenizer, rows, start=start):
            return -F.logsigmoid(0.5 * torch.stack([margin(model, row) - margin(start, row) for row in rows])).mean()

        expected = plain_training(model, base, loss_of)
        found = Trajectory.of_run(f"run/{name}")
        # A margin is the difference of four sums of about 20 each, whose rounding it keeps.
        assert found.losses == pytest.approx(expected.losses, abs=1e-5)
        Trajectory(expected.losses, found.norms, found.weights).assert_matches(expected)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("Qwen3-VL", ["objective={name: grpo, rewards: [llmft.rewards:valid_json]}", FSDP]),
        ("Gemma 3", ["objective.name=kto", "model.quantization=nf4", "model.train_vision=all"]),
        extended("Qwen3.5", ["objective={name: grpo, rewards: [llmft.rewards:valid_json]}"]),
        extended("SmolVLM", ["model.lora=null", "model.train_vision=projector", PP]),
    ],
    ids=str,
)
def test_verify_has_images_if_the_data_has(vlm, family, keys):
    rows = [row | {"label": at % 2 == 0} for at, row in enumerate(image_rows())] if "kto" in keys[0] else None
    ranks = 2 if {FSDP, PP} & set(keys) else 1
    result = llmft("verify", write_image_recipe(vlm(family), rows=rows), *keys, ranks=ranks).ok()
    assert "with images" in result.stdout and "PASS" in result.stdout


def test_grpo_samples_with_the_images_and_resumes_between_two_updates(vlm):
    base = vlm("Qwen3-VL")
    Path("judge.py").write_text(
        "def reward(prompts, completion_ids, **columns):\n"
        "    assert all(set(part) <= {'type', 'text'} for part in prompts[0][0]['content'] if isinstance(part, dict))\n"
        "    return [float(sum(ids) % 5) for ids in completion_ids]\n"
    )
    objective = {"name": "grpo", "rewards": ["judge:reward"], "samples_per_prompt": 3, "max_new_tokens": 4}
    recipe = write_image_recipe(base, objective=objective | {"num_iterations": 2})
    llmft("train", recipe, "save_folder=whole").ok()
    llmft("train", recipe, "autoresume=true", "max_duration=1ba").ok()
    llmft("train", recipe, "autoresume=true").ok()
    torch.testing.assert_close(saved_weights("run"), saved_weights("whole"), atol=0, rtol=0)

    model = named_class(base)
    processor = plain_processor(base)
    lines = read_samples("run")[0][::3]
    assert "(image 0.png, 24x16, 6 tokens)" in lines[0]["prompt"]
    for line, row in zip(lines, image_rows(5), strict=True):
        inputs = plain_inputs(processor, row["messages"][:-1], add_generation_prompt=True)
        assert inputs["input_ids"][0].tolist() == line["prompt_ids"]
        answer = torch.tensor([line["completion_ids"]])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], answer], dim=1)
        inputs["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, answer.shape[1]))
        del inputs["attention_mask"]
        log_probs = model(**inputs).logits[0, -answer.shape[1] - 1 : -1].log_softmax(-1)
        assert line["log_probs"] == pytest.approx(log_probs.gather(1, answer.T)[:, 0].tolist(), abs=2e-5)


@pytest.mark.parametrize("flags", [[], ["--adapter"]], ids=str)
def test_an_export_has_the_processor_of_training_and_its_card_runs(vlm, flags, capsys):
    base = vlm("SmolVLM")
    llmft("train", write_image_recipe(base), "model.processor_kwargs.do_image_splitting=false").ok()
    llmft("export-hf", "run", "out", "--dtype", "float32", *flags).ok()
    processor = AutoProcessor.from_pretrained("out")
    assert not processor.image_processor.do_image_splitting
    model = PeftModel.from_pretrained(named_class(base), "out") if flags else named_class("out")
    content = [{"type": "image", "path": f"images/{number}.png"} for number in (3, 0)]
    expected = stock_answer(model, processor, [{"role": "user", "content": [*content, {"type": "text", "text": "f"}]}])
    for source in ("run", "out"):
        images = ("--image=images/3.png", "--image=images/0.png")
        base_key = [f"model.pretrained_model_name_or_path={base}"] if flags else []
        assert (
            llmft("generate", source, "f", *images, "--max-new-tokens=5").ok().stdout.strip()
            == printable(expected).strip()
        )
        result = llmft("eval", source, "eval_loader.dataset.path=train.jsonl", *base_key, "--json").ok()
        loss = json.loads(result.stdout)["sets"]["eval"]["trained"]["loss"]
        assert loss == pytest.approx(loss_on(model, "out", image_rows()), rel=2e-6)

    noise(0).save("image.png")
    code = Path("out/README.md").read_text().split("```python")[1].split("```")[0]
    code = re.sub(r'name = ".*"', 'name = "out"', code).replace("path/to/the/base", str(base)).replace("=128", "=2")
    exec(code, variables := {})
    assert variables["inputs"]["pixel_values"].shape[1] == 1


def test_plan_counts_the_whole_tower_on_every_rank(vlm):
    recipe = write_image_recipe(base := vlm("SmolVLM"))

    def weights(*keys):
        result = llmft(
            "plan", recipe, FSDP, "fsdp_config.keep_base_gathered=false", *keys, "--world-size=2", "--json"
        ).ok()
        return json.loads(result.stdout)["peak_bytes_by_kind"]["weights"]

    model = named_class(base).model
    in_tower = sum(p.nbytes for part in (model.vision_model, model.connector) for p in part.parameters())
    write_jsonl("text.jsonl", image_rows()[5:9])
    assert weights() - weights("train_loader.dataset.path=text.jsonl") == in_tower


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["objective={name: distill, teacher: other}"], "distill takes no images"),
        (["model.processor_kwargs.do_image_spliting=false"], "Did you mean 'do_image_splitting'"),
        (["model.train_vision=all", "adapters={a: {}, b: {}}"], "Give it a job of its own"),
    ],
    ids=["distill", "misspelled", "job"],
)
def test_what_cannot_go_with_images_is_refused(vlm, keys, message):
    llmft("train", write_image_recipe(vlm("SmolVLM")), *keys).refused(message)


def test_the_samples_during_training_see_their_images(vlm):
    base = vlm("Gemma 3")
    keys = {
        "eval_loader": {"dataset": {"path": "train.jsonl"}},
        "callbacks": {"generate_callback": {"max_new_tokens": 5}},
    }
    rows = [row for row in image_rows() if len(row["messages"]) == 2 and "path" in str(row)][:2]
    output = (
        llmft("train", write_image_recipe(base, rows=rows, max_duration="1ba", **keys), "optimizer.lr=0").ok().stdout
    )
    for row in rows:
        answer = stock_answer(named_class(base), plain_processor(base), row["messages"][:-1])
        assert f"-> {printable(answer.strip())}" in output
