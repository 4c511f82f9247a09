"""Checkpoints of models that stock transformers and PEFT built, so that export is judged apart from the trainer."""

import copy
import json
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saver import Saver
from llmft.checkpoint.state import BaseIdentity, Progress, RunIdentity, TrainState
from llmft.config.model import Model
from llmft.data.encode.tokenizer import tokenizer_files
from llmft.distributed.topology import Topology
from llmft.model.adapters.lora import adapter_config
from llmft.model.loading.base import Base
from llmft.types.shards import Shard
from llmft.version import VERSION

LORA = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
NEW_EOS = {"eos_token_id": 3}
"""In these runs answers end with `<|im_end|>`, at which the tiny bases do not stop."""


def save_run(
    base_folder,
    lora=LORA,
    *,
    folder="run",
    new_token_ids=(),
    vocab_size=None,
    frozen=None,
    tokenizer=None,
    recipe=None,
    base_changes=None,
    prepare=None,
    system=None,
    **model_keys,
):
    """Move every trainable weight at random, save a checkpoint of it, and return the model."""
    base = Base.find(Model(pretrained_model_name_or_path=str(base_folder), **model_keys))
    torch.manual_seed(1)
    trust = {"trust_remote_code": base.trust_remote_code}
    if base.pretrained:
        model = AutoModelForCausalLM.from_pretrained(base_folder, config=base.config, dtype=torch.float32, **trust)
    else:
        model = AutoModelForCausalLM.from_config(base.config, dtype=torch.float32)
    if new_token_ids:
        _add_mean_rows(model, new_token_ids, vocab_size)
    rows = model.get_input_embeddings().weight.shape[0]
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(lora)))  # PEFT edits its lists
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad and not (frozen and re.search(frozen, n))}
    with torch.no_grad():
        for parameter in trained.values():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        if prepare:
            prepare(trained)

    known = {"name": base.name, "revision": None, "fingerprint": base.fingerprint, "pretrained": base.pretrained}
    known |= {"config_overrides": model_keys.get("config_overrides", {}), "quantization": None, **trust}
    known |= {"quantizes_experts": False, "spares_layers": True}
    identity = RunIdentity(
        run_id="abc",
        run_name="test",
        base=BaseIdentity(**known | (base_changes or {})),
        lora=adapter_config(model),
        vocab_size=rows,
        new_token_ids=list(new_token_ids),
        stop_token_ids=[3],
        prompt_format={"kind": "chat", "system": system},
        data_fingerprint="d",
        objective="sft",
        optimizer="adamw",
        llmft_version=VERSION,
        settings={},
    )
    written = {"model": {"pretrained_model_name_or_path": str(base_folder)}, "train_loader": {"dataset": {"path": "a"}}}
    files = tokenizer_files(tokenizer or AutoTokenizer.from_pretrained(base_folder, **trust))
    tensors = {f"model/{name}": Shard.of_whole(parameter) for name, parameter in trained.items()}
    saver = Saver(RunFolder(folder, Topology()), Topology(), -1)
    saver.save(
        TrainState(identity, Progress(step=3, loss=1.25, eval_loss=1.5), written | (recipe or {}), files, tensors)
    )
    saver.wait()
    return model.eval()


def _add_mean_rows(model, new_token_ids, vocab_size):
    old_size = model.get_input_embeddings().weight.shape[0]
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    rows = [*new_token_ids, *range(old_size, vocab_size or 0)]
    with torch.no_grad():
        for table in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
            table[rows] = table[: min(rows)].mean(0)


def load_merged(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def load_as_the_card_says(folder, base_folder=None):
    """Runs the card's own example, as far as its prompt."""
    code = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("path/to/this/folder", str(folder)).replace("path/to/the/base", str(base_folder))
    names = {}
    exec(code.replace("max_new_tokens=128", "max_new_tokens=1"), names)
    return names["model"].eval()


@torch.no_grad()
def assert_same_logits(model, reference):
    vocab_size = reference.config.get_text_config().vocab_size
    ids = torch.cat([torch.arange(4, 16), torch.arange(vocab_size - 16, vocab_size)])[None]
    torch.testing.assert_close(model(input_ids=ids).logits, reference(input_ids=ids).logits, rtol=0, atol=2e-5)


def stored_tensors(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def read_json(*path):
    return json.loads(Path(*path).read_text())
