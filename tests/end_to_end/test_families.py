"""Today's families as they are published, against their own classes."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from llmft import LayoutError, load_recipe
from llmft.distributed.topology import Topology
from llmft.layout.model_spec import specify_model
from llmft.layout.trials import prove_layout
from llmft.model.loading.base import Base
from tests.support.published import FAMILIES, named_class
from tests.support.reference import (
    LORA,
    Trajectory,
    plain_model,
    plain_training,
    saved_weights,
    sft_loss,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, on_ranks, read_metrics, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "error:.*missing adapter keys")
_TOWER = re.compile(r"vis(ion|ual)|audio|projector")
_LAYOUTS = {
    "tensor": ["tp_config.tensor_parallel_degree=2"],
    "sequence": ["tp_config.tensor_parallel_degree=2", "tp_config.sequence_parallel=true"],
    "pipeline": ["pp_config.pipeline_parallel_degree=2"],
}
# Each family's rows, its other layouts, and whether `all-linear` adapts its experts and its routers.
SUPPORT = {
    "Qwen3-MoE": ("packed", "tensor, sequence, pipeline", "yes", "yes"),
    "Qwen3.5": ("packed", "tensor, sequence, pipeline", "", ""),
    "Qwen3.5-MoE": ("packed", "tensor, sequence, pipeline", "no", "no"),
    "Qwen3-VL": ("packed", "tensor, sequence, pipeline", "", ""),
    "Gemma 3": ("packed", "tensor, sequence, pipeline", "", ""),
    "Gemma 4 E2B": ("packed", "", "", ""),
    "Gemma 4 26B": ("packed", "tensor, pipeline", "no", "yes"),
    "Mistral 3": ("packed", "tensor, sequence, pipeline", "", ""),
    "Llama 4": ("packed", "pipeline", "no", "no"),
    "gpt-oss": ("packed", "pipeline", "no", "no"),
    "DeepSeek V3": ("packed", "tensor, sequence, pipeline", "yes", "yes"),
    "GLM-5": ("padded", "tensor, sequence", "yes", "yes"),
    "Granite 4 H": ("packed", "tensor, sequence, pipeline", "no", "no"),
    "Nemotron 3": ("packed", "pipeline", "no", "no"),
    "LFM2": ("packed", "tensor, sequence, pipeline", "", ""),
}


def test_the_docs_show_this_table():
    lines = (Path(__file__).parents[2] / "docs/reference/models.md").read_text().splitlines()
    shown = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| **")]
    assert shown == [[family, *cells] for family, cells in SUPPORT.items()]


@torch.no_grad()
def loss_of(model, base):
    return sft_loss(model, AutoTokenizer.from_pretrained(base), text_rows()[:5]).item()


def assert_generates_as_stock_transformers(source, export):
    """The prompts differ in length, and are longer than the models' sliding windows."""
    rows = [{"prompt": row["prompt"]} for row in text_rows()[:3]]
    llmft(
        "generate", source, "--input", write_jsonl("in.jsonl", rows), "--output", "out.jsonl", "--max-new-tokens=6"
    ).ok()
    model = named_class(export)
    tokenizer = AutoTokenizer.from_pretrained(export)
    for line in map(json.loads, Path("out.jsonl").read_text().splitlines()):
        prompt = tokenizer(line["prompt"], return_tensors="pt").input_ids
        stop = tokenizer.eos_token_id
        answer = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=6, eos_token_id=stop)[
            0, prompt.shape[1] :
        ]
        assert line["prediction"] == tokenizer.decode(answer[answer != stop])


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_trains_the_text_model_and_its_exports_work_on_the_named_class(published, family):
    base, (rows, _, experts, routers) = published(family), SUPPORT[family]
    result = llmft("train", write_recipe(base, max_duration="1ba")).ok()
    assert read_metrics("run")[0]["loss"] == pytest.approx(loss_of(named_class(base), base), rel=2e-6)
    assert f"in {rows} microbatches" in result.stdout
    assert "full logits" not in result.stderr
    assert ("never reached" in result.stderr) == (family == "GLM-5")  # its indexer only chooses among tokens
    assert not any(map(_TOWER.search, saved_weights("run")))
    adapted, left = (re.search(rf"^{row} +(.*)", result.stdout, re.MULTILINE)[1] for row in ("Adapted", "Not adapted"))
    for kind, stated in (("experts", experts), ("routers", routers)):
        assert stated == ("yes" if kind in adapted.split(", ") else "no" if kind in left.split(", ") else "")
    assert ("towers" in left) == ("vision_config" in FAMILIES[family][1])

    assert "warning" not in llmft("export-hf", "run", "adapter", "--adapter").ok().stderr
    llmft("export-hf", "run", "merged", "--dtype", "float32").ok()
    trained = loss_of(named_class("merged"), base)
    assert trained < read_metrics("run")[0]["loss"] - 0.01
    for load in (named_class, plain_model) if family.startswith(("Qwen3.5", "Llama 4")) else (named_class,):
        assert loss_of(PeftModel.from_pretrained(load(base), "adapter"), base) == pytest.approx(trained, rel=2e-6)
    assert_generates_as_stock_transformers("run", "merged")
    before, after = load_file(base / "model.safetensors"), load_file("merged/model.safetensors")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].float(), after[name]) for name in filter(_TOWER.search, before))


@pytest.mark.parametrize(
    ("family", "targets", "layout"),
    [
        ("Qwen3.5", "all-linear", "fsdp_config={}"),
        (
            "Qwen3.5-MoE",
            r".*language_model.*_proj\w*",
            "tp_config={tensor_parallel_degree: 2, sequence_parallel: true}",
        ),
        ("Gemma 4 E2B", r".*language_model.*_proj", "fsdp_config={}"),
        ("Granite 4 H", "all-linear", "fsdp_config={}"),
        ("Llama 4", ["q_proj", "down_proj"], "pp_config.pipeline_parallel_degree=2"),
    ],
)
def test_an_adapter_from_peft_goes_on_as_in_the_plain_loop_on_two_ranks(published, family, targets, layout):
    torch.manual_seed(0)
    base, options = published(family), LORA | {"target_modules": targets, "init_lora_weights": False, "lora_alpha": 1}
    plain = get_peft_model(named_class(base), LoraConfig(task_type="CAUSAL_LM", **options))
    plain.save_pretrained("adapter")
    keys = ["model.pretrained_lora_id_or_path=adapter", "activation_checkpointing=true", layout]
    llmft("train", write_recipe(base, None), *keys, ranks=2).ok()
    Trajectory.of_run().assert_matches(plain_training(plain, base))  # whatever it has in a tower is still there


def try_layout(layout, folders):
    allowed, topology = [], Topology.join(load_recipe("recipe.yaml", _LAYOUTS[layout]).layout)
    for family, folder in folders.items():
        model = load_recipe("recipe.yaml", [f"model.pretrained_model_name_or_path={folder}"]).model
        try:
            spec = specify_model(model, Base.find(model), topology.degrees)
            for name in ("tensor", "sequence") if layout == "tensor" else (layout,):
                prove_layout(spec.tiny, spec.shortcuts, spec.head_cost, name == "sequence", topology)
                allowed.append([family, name])
        except LayoutError:
            continue
    if topology.is_first:
        Path("allowed.json").write_text(json.dumps(allowed))


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_the_supported_layouts_are_those_that_pass_their_trial(published, layout):
    write_recipe("none")
    on_ranks(try_layout, layout, {family: published(family) for family in FAMILIES}, ranks=2).ok()
    names = ("tensor", "sequence") if layout == "tensor" else (layout,)
    stated = [(family, name) for family in FAMILIES for name in names if name in SUPPORT[family][1]]
    assert set(map(tuple, json.loads(Path("allowed.json").read_text()))) == set(stated)


@pytest.mark.parametrize("family", ["Mistral 3", "Gemma 4 E2B", "Qwen3.5"])
def test_a_wrappers_card_runs_and_llmft_tries_out_what_it_trained(published, family):
    base = published(family)
    llmft("train", write_recipe(base, max_duration="1ba"), "train_loader.dataset.eval_fraction=0.3").ok()
    llmft("export-hf", "run", "adapter", "--adapter").ok()
    snippet = Path("adapter/README.md").read_text().split("```")[1].removeprefix("python")
    exec(
        snippet.replace("path/to/this/folder", "adapter").replace("path/to/the/base", str(base)).replace("128", "2"), {}
    )
    assert llmft("generate", "adapter", "ab", "--max-new-tokens", 2).ok().stdout
    assert f"{read_metrics('run', 'eval_loss')[-1]['eval_loss']:.4f}" in llmft("eval", "run").ok().stdout
