"""Classifiers and reward models, against transformers' own sequence-classification model."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from tests.data.support import assistant, user
from tests.support.dpo import PAIRS
from tests.support.layouts import FSDP, PP, SP, TP, extended
from tests.support.reference import (
    LORA,
    Trajectory,
    initial_weights,
    plain_training,
    saved_weights,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, read_metrics, read_samples, write_jsonl

LABELS = ["<b>low", "mid", "top"]
TEXTS = [{"text": f"{row['prompt']} {row['response']}", "label": LABELS[at % 3]} for at, row in enumerate(text_rows())]
CP = "cp_config.context_parallel_degree=2"
EVAL = {"eval_loader": {"dataset": {"path": "train.jsonl"}}}


def write(base, name, lora=LORA, rows=None, **keys):
    return write_recipe(base, lora, rows or (TEXTS if name == "classify" else PAIRS), objective={"name": name}, **keys)


def outputs(model, tokenizer, texts, **options):
    return model(**tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False), **options)


def class_loss(model, tokenizer, rows):
    labels = torch.tensor([LABELS.index(row["label"]) for row in rows])
    return outputs(model, tokenizer, [row["text"] for row in rows], labels=labels).loss


def pair_scores(model, tokenizer, rows):
    sides = ([row["prompt"] + row[side] for row in rows] for side in ("chosen", "rejected"))
    return torch.cat([outputs(model, tokenizer, texts).logits for texts in sides], dim=1)


def pair_loss(model, tokenizer, rows):
    chosen, rejected = pair_scores(model, tokenizer, rows).unbind(1)
    return -F.logsigmoid(chosen - rejected).mean()


def plain_classifier(base, name, lora, recipe):
    options = {"num_labels": 3 if name == "classify" else 1, "attn_implementation": "eager"}
    model = AutoModelForSequenceClassification.from_pretrained(base, **options)
    model.config.pad_token_id = 1
    torch.nn.init.zeros_(model.score.weight)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **lora))
        assert not model.load_state_dict(initial_weights(recipe), strict=False).unexpected_keys
    return model.eval()


def predictions(source, rows, *overrides):
    Path("out.jsonl").unlink(missing_ok=True)
    llmft("generate", source, *overrides, "--input", write_jsonl("in.jsonl", rows), "--output", "out.jsonl").ok()
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "family", "lora", "layout"),
    [
        ("classify", "llama", LORA, []),
        ("classify", "llama", None, [FSDP]),
        ("classify", "gemma2", LORA, [TP, SP]),
        ("classify", "bloom", LORA, []),
        ("reward", "llama", None, []),
        ("reward", "llama", LORA, [FSDP]),
        ("reward", "llama", LORA, [PP]),
        ("reward", "mixtral", None, [CP]),
        extended("classify", "llama", None, [PP]),
        extended("classify", "gpt2", None, ["fsdp_config=null"]),
        extended("reward", "opt", LORA, [FSDP]),
    ],
)
def test_it_trains_as_transformers_own_model_does(tiny, name, family, lora, layout):
    recipe = write(tiny(family), name, lora)
    model = plain_classifier(tiny(family), name, lora, recipe)
    assert "warning" not in llmft("train", recipe, *layout, ranks=2 if layout else 1).ok().stderr
    expected = plain_training(model, tiny(family), class_loss if name == "classify" else pair_loss)
    Trajectory.of_run().assert_matches(expected)


@pytest.mark.parametrize("name", ["classify", "reward"])
def test_a_resume_is_exact_and_a_job_equals_it(tiny, name):
    recipe = write(tiny(), name, save_interval="1ba")
    llmft("train", recipe).ok()
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("*-ba2", "*-ba3"))
    llmft("train", recipe, "save_folder=resumed", "autoresume=true").ok()
    assert Trajectory.of_run("resumed").losses == Trajectory.of_run().losses
    torch.testing.assert_close(saved_weights("resumed"), saved_weights("run"), rtol=0, atol=0)
    llmft("train", recipe, "save_folder=job", "adapters={same: {}, other: {optimizer.lr: 0.1}}").ok()
    Trajectory.of_run("job/same").assert_matches(Trajectory.of_run())


@pytest.mark.parametrize(("name", "keys"), [("classify", ["model.quantization=nf4"]), ("reward", ["model.lora=null"])])
def test_verify_and_plan(tiny, name, keys):
    recipe = write(tiny(), name)
    assert "PASS" in llmft("verify", recipe, *keys, "--nproc", 1).ok().stdout
    planned = json.loads(llmft("plan", recipe, "--json").ok().stdout)
    assert str(sum(weight.numel() for weight in initial_weights(recipe).values())) in json.dumps(planned)


@pytest.mark.parametrize("family", ["llama", "gpt2", "Gemma 3", "Qwen3.5"])
def test_a_classifiers_exports_give_its_probabilities_in_a_padded_batch(tiny, published, family, capsys):
    base = tiny(family) if family.islower() else published(family)
    rows = [*TEXTS[1:], {"text": "It ends with the token that pads.</s>", "label": "top"}]
    llmft("train", write(base, "classify", rows=rows)).ok()
    found = predictions("run", [{"text": row["text"]} for row in rows])
    probabilities = torch.tensor([list(line["probabilities"].values()) for line in found])
    assert probabilities.std(0).min() > 1e-3

    llmft("export-hf", "run", "merged", "--dtype", "float32").ok()
    llmft("export-hf", "run", "adapter", "--adapter").ok()
    merged, loading = AutoModelForSequenceClassification.from_pretrained("merged", output_loading_info=True)
    assert not loading["missing_keys"] and not [key for key in loading["unexpected_keys"] if "head" in key]
    config = AutoConfig.from_pretrained("adapter", subfolder="base_config")
    with_head = AutoModelForSequenceClassification.from_pretrained(base, config=config, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("merged")
    texts = [row["text"] for row in rows]
    for model in (merged, PeftModel.from_pretrained(with_head, "adapter")):
        torch.testing.assert_close(outputs(model, tokenizer, texts).logits.softmax(1), probabilities, atol=2e-5, rtol=0)
    if family == "llama":
        labelled = pipeline("text-classification", "merged", device="cpu")(texts, batch_size=4)
        assert [one["label"] for one in labelled] == [line["prediction"] for line in found]
        for export in ("merged", "adapter"):
            assert predictions(export, rows)[0]["probabilities"] == pytest.approx(found[0]["probabilities"], abs=1e-5)
        assert found[0]["prediction"] in llmft("generate", "run", texts[0]).ok().stdout.splitlines()[0]
        exec(card_code("merged"))
        assert capsys.readouterr().out.split()[-2] in LABELS


def card_code(export):
    code = re.search(r"```python\n(.*?)```", Path(export, "README.md").read_text(), re.DOTALL)[1]
    return code.replace("path/to/this/folder", export)


def test_accuracy_and_macro_f1_are_those_of_the_predictions_in_training_and_in_eval(tiny):
    recipe = write(tiny(), "classify", best_by="eval_accuracy", **EVAL)
    assert "3 classes" in llmft("train", recipe).ok().stdout
    pairs = [(line["label"], line["prediction"]) for line in predictions("run", TEXTS)]
    f1 = [2 * pairs.count((name, name)) / sum(pair.count(name) for pair in pairs) for name in LABELS]
    expected = {"accuracy": sum(wanted == found for wanted, found in pairs) / len(pairs), "macro_f1": sum(f1) / 3}
    logged = read_metrics("run", "eval_loss")[-1]
    llmft("export-hf", "run", "merged").ok()
    Path("merged/llmft.json").unlink()  # as if another program had trained it
    evaluated = json.loads(llmft("eval", "merged", "eval_loader.dataset.path=train.jsonl", "--json").ok().stdout)
    for name, value in expected.items():
        assert logged[f"eval_{name}"] == evaluated["sets"]["eval"]["trained"][name] == pytest.approx(value)
        assert logged[f"eval_{name}_low"] < value < logged[f"eval_{name}_high"]
    unseen = write_jsonl("unseen.jsonl", [TEXTS[0], {"text": "a", "label": "topp"}])
    llmft("eval", "run", f"eval_loader.dataset.path={unseen}").refused("line 2", "'topp'", "Did you mean 'top'")


@pytest.mark.parametrize(
    "start", ["model.pretrained_model_name_or_path=merged", "model.pretrained_lora_id_or_path=adapter"]
)
def test_a_continued_classifier_keeps_its_head_and_its_order_of_classes(tiny, start):
    recipe = write(tiny(), "classify", **EVAL)
    llmft("train", recipe, f"objective.labels={json.dumps(LABELS[::-1])}").ok()
    llmft("export-hf", "run", *(["merged"] if "merged" in start else ["adapter", "--adapter"])).ok()
    write_jsonl("fewer.jsonl", [row for row in TEXTS if row["label"] != "top"])
    keys = [start, "train_loader.dataset.path=fewer.jsonl", "eval_first=true", "max_duration=1ba"]
    keys += ["model.lora=null"]
    llmft("train", recipe, *keys, "save_folder=more").ok()
    before, after = read_metrics("run", "eval_loss")[-1], read_metrics("more", "eval_loss")[0]
    assert after["eval_loss"] == pytest.approx(before["eval_loss"], rel=1e-5)
    anew = llmft("train", recipe, *keys, f"objective.labels={json.dumps(LABELS)}", "save_folder=anew")
    if "merged" in start:
        assert read_metrics("anew", "eval_loss")[0]["eval_loss"] == pytest.approx(torch.tensor(3.0).log().item())
    else:
        anew.refused("objective.labels", "has a head for top")


def test_a_reward_model_scores_conversations_and_rewards_grpo(tiny, capsys):
    dataset = {"path": "train.jsonl", "shuffle": False, "system": "Be brief."}
    llmft("train", write(tiny(), "reward", train_loader={"dataset": dataset}, max_seq_len=200, **EVAL)).ok()
    llmft("export-hf", "run", "judge").ok()
    model = AutoModelForSequenceClassification.from_pretrained("judge")
    tokenizer = AutoTokenizer.from_pretrained("judge")

    def score(prompt, answer):
        messages = [{"role": "system", "content": "Be brief."}, user(prompt), assistant(answer)]
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()

    expected = [[score(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in PAIRS]
    rows = [*PAIRS, {"prompt": PAIRS[0]["prompt"], "response": PAIRS[0]["chosen"]}]
    *of_pairs, single = predictions("run", rows)
    of_pairs = [[line["chosen_score"], line["rejected_score"]] for line in of_pairs]
    torch.testing.assert_close(torch.tensor(of_pairs), torch.tensor(expected), atol=1e-5, rtol=0)
    assert single["score"] == pytest.approx(expected[0][0], abs=1e-5)
    right = sum(chosen > rejected for chosen, rejected in expected) / len(PAIRS)
    assert read_metrics("run", "eval_loss")[-1]["eval_accuracy"] == pytest.approx(right)
    assert "accuracy" in llmft("eval", "run").ok().stdout
    llmft("generate", "run", "Hello").refused("--input")
    exec(card_code("judge"))
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(score("Your question", "Its answer"))

    objective = {"name": "grpo", "rewards": "judge", "samples_per_prompt": 2, "max_new_tokens": 4}
    recipe = write_recipe(
        tiny(), rows=[{"prompt": "Why?"}] * 2, objective=objective, max_duration="1ba", save_folder="rl"
    )
    llmft("train", recipe, ranks=2).ok()
    for line in read_samples("rl")[0]:
        assert line["rewards"] == {"judge": pytest.approx(score("Why?", line["completion"].strip()), abs=1e-5)}
    llmft("train", recipe, f"objective.rewards={tiny()}", "save_folder=other").refused("gives no score")


@pytest.mark.parametrize(
    ("keys", "fragment"),
    [
        (["eval_metrics=llmft.metrics:tool_name"], "needs a model that writes"),
        (["objective.labels=[a]"], "from 2 to"),
        (["adapters={a: {}, b: {objective.labels: [top, mid, <b>low]}}"], "different heads"),
    ],
)
def test_what_cannot_go_with_a_head_is_refused(tiny, keys, fragment):
    llmft("train", write(tiny(), "classify", **EVAL), *keys).refused(fragment)
