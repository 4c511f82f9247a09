"""From `llmft train` to stock transformers: the export has the loss that the trainer measured."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from llmft.export.exporter import export_hf
from tests.export.reference import load_as_the_card_says, load_merged, read_json, stored_tensors
from tests.support.reference import LORA, sft_loss, text_rows, write_recipe
from tests.support.running import llmft, read_metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FSDP = "fsdp_config={}"
NEW_WORDS = ["ab", "cde", "ghij", "kl", "Answer", "kindly"]


def train(base, lora, *overrides, ranks=1):
    recipe = write_recipe(base, lora, eval_loader={"dataset": {"path": "train.jsonl"}})
    llmft("train", recipe, *overrides, ranks=ranks).ok()
    return read_metrics("run", "eval_loss")[-1]["eval_loss"]


@torch.no_grad()
def loss_of(model, folder):
    return sft_loss(model, AutoTokenizer.from_pretrained(folder), text_rows()).item()


@pytest.mark.parametrize(
    ("family", "settings", "lora", "ranks", "overrides"),
    [
        ("llama", {}, {**LORA, "use_dora": True}, 3, [FSDP, "activation_checkpointing=true"]),
        ("llama", {"tie_word_embeddings": True}, None, 2, [FSDP]),
        ("llama", {"tie_word_embeddings": True}, LORA, 2, [f"tokenizer.add_tokens={json.dumps(NEW_WORDS)}"]),
        ("llama", {}, LORA, 2, [FSDP, f"tokenizer.add_tokens={json.dumps(NEW_WORDS)}"]),
        ("mixtral", {}, {**LORA, "target_modules": ["q_proj", "w1", "w2", "w3"]}, 2, [FSDP]),
        ("llama", {}, LORA, 2, ["tp_config.tensor_parallel_degree=2"]),
        ("llama", {"tie_word_embeddings": True}, None, 2, ["pp_config.pipeline_parallel_degree=2"]),
    ],
    ids=["fsdp-recompute-dora", "fsdp-full-tied", "ddp-tokens-tied", "fsdp-tokens", "fsdp-experts", "tp", "pp-tied"],
)
def test_exports_have_the_trainers_eval_loss(tiny, family, settings, lora, ranks, overrides):
    base = tiny(family, **settings)
    expected = pytest.approx(train(base, lora, *overrides, ranks=ranks), rel=2e-6)
    merged = export_hf("recipe.yaml", "merged")
    assert loss_of(load_merged(merged), merged) == expected
    assert set(stored_tensors(merged)) == set(stored_tensors(base))
    assert read_json(merged, "config.json")["tie_word_embeddings"] == bool(settings)
    assert Path(merged, "loss.png").read_bytes() == Path("run/loss.png").read_bytes()
    if lora:
        adapter = export_hf("run", "adapter", adapter=True)
        assert loss_of(load_as_the_card_says(adapter, base), adapter) == expected


def test_the_hf_checkpointer_callback_exports_during_a_run(tiny):
    callback = "callbacks.hf_checkpointer={save_folder: exports, save_interval: 2ba}"
    expected = train(tiny(), None, FSDP, callback, ranks=2)
    assert sorted(path.name for path in Path("exports/huggingface").iterdir()) == ["ba2", "ba3"]
    last = "exports/huggingface/ba3"
    assert loss_of(load_merged(last), last) == pytest.approx(expected, rel=2e-6)
