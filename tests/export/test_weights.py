"""Both kinds of export give the logits of the stock PEFT model that was saved."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from llmft.errors import ExportError
from llmft.export import merged_weights
from llmft.export.exporter import export_hf
from tests.export.reference import (
    LORA,
    NEW_EOS,
    assert_same_logits,
    load_as_the_card_says,
    load_merged,
    read_json,
    save_run,
    stored_tensors,
)
from tests.support.models import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIED = {"tie_word_embeddings": True}
ATTENTION = {**LORA, "target_modules": ["q_proj", "v_proj"]}
TABLES = ["embed_tokens", "lm_head"]


def check_both_exports(base, model, added=()):
    merged = export_hf("run", "merged")
    assert_same_logits(load_merged(merged), model)
    assert set(stored_tensors(merged)) == {*stored_tensors(base), *added}
    if hasattr(model, "peft_config"):
        assert_same_logits(load_as_the_card_says(export_hf("run", "adapter", adapter=True), base), model)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_neox", "phi3", "gemma3_text"])
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_families(tiny, family, lora):
    base = tiny(family)
    check_both_exports(base, save_run(base, lora))
    exported = read_json("merged/config.json")
    if family == "gpt_oss":  # its YaRN settings are also written as transformers 4 spells them
        assert exported.pop("rope_scaling")["rope_type"] == "yarn"
        assert exported.pop("rope_theta") == exported["rope_parameters"]["rope_theta"]
    assert exported == read_json(base, "config.json") | NEW_EOS


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj", *TABLES]}),
        ("llama", {"target_modules": ["q_proj", *TABLES]}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"], "init_lora_weights": "orthogonal"}),
        ("llama", {**ATTENTION, "modules_to_save": ["mlp"], "layers_to_transform": [1]}),
        ("llama", {"trainable_token_indices": [5, 6]}),
        ("gpt2", {"use_dora": True, "bias": "lora_only"}),
        ("opt", {**ATTENTION, "lora_bias": True, "bias": "all"}),
        ("mixtral", {**ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    ],
    ids=str,
)
def test_lora_options(tiny, family, settings):
    check_both_exports(tiny(family), save_run(tiny(family), {**LORA, **settings}))


@pytest.mark.parametrize(
    ("family", "settings", "stays_tied"),
    [
        ("llama", None, True),
        ("llama", {"trainable_token_indices": [5, 6]}, True),
        ("llama", {"modules_to_save": TABLES, "ensure_weight_tying": True}, True),
        ("llama", {"modules_to_save": TABLES}, False),
        ("llama", {"modules_to_save": ["embed_tokens"]}, False),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("gemma2", {"target_modules": TABLES}, False),
        ("gpt2", {"target_modules": ["wte"]}, False),
    ],
    ids=str,
)
def test_the_tie_flag_agrees_with_the_tensors(tiny, family, settings, stays_tied):
    base = tiny(family, **TIED)
    check_both_exports(
        base, save_run(base, settings and {**LORA, **settings}), added=["lm_head.weight"] * (not stays_tied)
    )
    assert read_json("merged/config.json")["tie_word_embeddings"] is stays_tied


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("trains", ["rows", "tables", "everything", "nothing"])
def test_added_tokens_never_shrink_the_table(tiny, tied, count, trains):
    """The tokenizer has 260 tokens and the table 264 rows."""
    base, ids = tiny(tie_word_embeddings=tied), list(range(260, 260 + count))
    lora = {
        "rows": {**LORA, "trainable_token_indices": dict.fromkeys(TABLES[: 2 - tied], ids)},
        "tables": {**LORA, "modules_to_save": TABLES, "ensure_weight_tying": tied},
        "everything": None,
        "nothing": LORA,
    }[trains]
    check_both_exports(base, save_run(base, lora, new_token_ids=ids, vocab_size=270 if count == 10 else None))
    assert read_json("merged/config.json")["vocab_size"] == max(264, 260 + count)
    if trains == "rows":
        assert all(len(tensor) < 264 for tensor in stored_tensors("adapter").values())


def test_added_tokens_with_a_head_bias_and_spare_rows(tiny):
    lora = {**ATTENTION, "trainable_token_indices": {table: [264, 265] for table in TABLES}}
    check_both_exports(tiny("phi"), save_run(tiny("phi"), lora, new_token_ids=[264, 265], vocab_size=272))


def test_a_legacy_file_with_prefixless_names_and_strays(tiny):
    base = Path(shutil.copytree(tiny("gpt2"), "base"))
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in stored_tensors(base).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4).tril()
    (base / "model.safetensors").unlink()
    torch.save(tensors, base / "pytorch_model.bin")
    model = save_run(base, {**LORA, "target_modules": ["c_attn", "lm_head"]})
    assert_same_logits(load_merged(export_hf("run", "merged")), model)
    assert set(stored_tensors("merged")) == {*tensors, "lm_head.weight"}


def test_a_base_whose_tied_tensors_differ(tiny):
    base = Path(shutil.copytree(tiny(**TIED), "base"))
    save_file(stored_tensors(base) | {"lm_head.weight": torch.randn(264, 32) / 10}, base / "model.safetensors")
    check_both_exports(base, save_run(base))
    assert read_json("merged/config.json")["tie_word_embeddings"] is False


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_shards_follow_the_bases(tiny, family, monkeypatch):
    base = tiny(family, max_shard_size="20KB")
    model = save_run(base, {**LORA, "target_parameters": ["gate_up_proj"]} if family == "mixtral" else LORA)
    check_both_exports(base, model)
    index = "model.safetensors.index.json"
    assert read_json("merged", index)["weight_map"] == read_json(base, index)["weight_map"]
    monkeypatch.setattr(merged_weights, "SHARD_BYTES", 8000)
    assert_same_logits(load_merged(export_hf("run", "small")), model)
    assert len(list(Path("small").glob("model-*"))) > len(list(base.glob("model-*")))


def test_the_merge_is_in_fp32_and_rounded_once(tiny):
    base = tiny(dtype="bfloat16")
    expected = save_run(base).merge_and_unload().state_dict()
    for dtype, wanted in ((None, "bfloat16"), ("float32", "float32"), ("float16", "float16")):
        out = export_hf("run", wanted, dtype=dtype)
        assert read_json(out, "config.json")["dtype"] == wanted
        for name, tensor in stored_tensors(out).items():
            assert tensor.dtype == getattr(torch, wanted)
            towards = (expected[name] - tensor).sign().mul(60_000).to(tensor.dtype)
            is_a_neighbour = (torch.nextafter(tensor, towards) - expected[name]) * (tensor - expected[name]) < 0
            assert (is_a_neighbour | (tensor == expected[name])).all()
    for dtype, wanted in ((None, torch.float32), ("bfloat16", torch.bfloat16)):
        out = export_hf("run", "adapter", adapter=True, dtype=dtype, overwrite=True)
        assert {tensor.dtype for tensor in stored_tensors(out).values()} == {wanted}


def test_the_adapter_has_the_names_that_peft_gives(tiny):
    settings = {**LORA, "use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [5]}
    save_run(tiny(), settings).save_pretrained("stock")
    torch.testing.assert_close(stored_tensors(export_hf("run", "ours", adapter=True)), stored_tensors("stock"))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_model_from_random_weights_needs_only_the_config(tiny, family):
    base = Path(shutil.copytree(tiny(family), "base"))
    (base / "model.safetensors").unlink()
    model = save_run(base, None, pretrained=False)
    assert_same_logits(load_merged(export_hf("run", "merged")), model)
    assert set(stored_tensors("merged")) == set(stored_tensors(tiny(family)))
    assert "from random weights" in Path("merged/README.md").read_text()


@pytest.mark.parametrize("lora", [None, {**LORA, "modules_to_save": TABLES}], ids=["full", "lora"])
def test_frozen_parameters_come_from_the_base(tiny, lora):
    check_both_exports(tiny(), save_run(tiny(), lora, frozen="embed_tokens"))


def test_a_parameter_that_is_split_on_loading_is_joined_again(tiny):
    base = tiny("hrm_text", head_dim=8)
    check_both_exports(base, save_run(base))


@pytest.mark.parametrize("settings", [{"layer_replication": [(0, 2), (1, 2)]}, {"lora_bias": True}], ids=str)
def test_what_cannot_be_merged_is_refused_by_name_and_exports_as_an_adapter(tiny, settings):
    model = save_run(tiny(), {**LORA, **settings})
    with pytest.raises(ExportError, match=f"{next(iter(settings))}.*--adapter"):
        export_hf("run", "merged")
    assert not Path("merged").exists()
    assert_same_logits(load_as_the_card_says(export_hf("run", "adapter", adapter=True), tiny()), model)


@pytest.mark.parametrize(("value", "message"), [(1e6, "too large for torch.float16"), (torch.nan, "not finite")])
def test_weights_that_would_not_be_finite_are_refused(tiny, value, message):
    save_run(tiny(), None, prepare=lambda trained: trained["model.norm.weight"][3].fill_(value))
    with pytest.raises(ExportError, match=f"model.norm.weight .*{message}"):
        export_hf("run", "merged", dtype="float16")
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_checkpoint_that_lacks_an_adapter_weight_is_refused(tiny):
    save_run(tiny(), frozen="layers.1.mlp.up_proj.lora_B")
    with pytest.raises(ExportError, match=r"layers\.1\.mlp\.up_proj\.lora_B.* is missing"):
        export_hf("run", "merged")


def test_qlora_merges_into_the_original_and_says_so(tiny, capsys):
    check_both_exports(tiny(), save_run(tiny(), base_changes={"quantization": "nf4"}))
    assert "merged into the original, unquantised weights" in capsys.readouterr().err
    assert "merged into the original, unquantised weights" in Path("merged/README.md").read_text()
