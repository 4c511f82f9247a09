"""Plans a small run for the CPU, then trains it and tracks the bytes of all live tensors.

`python -m tests.plan.measuring` prints the figures in docs/reference/evidence.md.
"""

import gc
import json
import os
import tempfile
import weakref
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.models import save_tiny_model
from tests.support.running import on_ranks, write_jsonl, write_yaml

_WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "vocab_size": 2048}
MODELS = {
    "llama": _WIDE,
    "larger llama": {**_WIDE, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 7},
    "gemma2": {**_WIDE, "head_dim": 32},
    "mixtral": {**_WIDE, "num_hidden_layers": 4},
    "bloom": {"hidden_size": 128, "n_layer": 5, "vocab_size": 2048},
}
FULL, FSDP, RECOMPUTE = "model.lora=null", "fsdp_config={}", "activation_checkpointing=true"
TP, SP = "tp_config.tensor_parallel_degree=2", "tp_config.sequence_parallel=true"
PP, BF16 = "pp_config.pipeline_parallel_degree=2", "precision=bf16"
CP, CP4 = "cp_config.context_parallel_degree=2", "cp_config.context_parallel_degree=4"
CASES = {
    "LoRA": ("llama", 1),
    "LoRA, bf16, checkpointing": ("llama", 1, BF16, RECOMPUTE),
    "LoRA, automatic microbatch": ("llama", 1, "device_train_microbatch_size=auto"),
    "LoRA, DPO": ("llama", 1, "objective.name=dpo", "train_loader.dataset.path=pairs.jsonl"),
    "LoRA, FSDP, checkpointing": ("llama", 2, FSDP, RECOMPUTE),
    "LoRA, FSDP, base kept gathered": ("llama", 2, "fsdp_config.keep_base_gathered=true", RECOMPUTE),
    "LoRA, SHARD_GRAD_OP": ("llama", 2, "fsdp_config.sharding_strategy=SHARD_GRAD_OP", RECOMPUTE),
    "LoRA, both offloads": ("llama", 2, "fsdp_config={cpu_offload: true, activation_cpu_offload: true}"),
    "LoRA, tensor parallel": ("llama", 2, TP),
    "LoRA, pipeline": ("llama", 2, PP),
    "LoRA, soft caps and windows": ("gemma2", 1),
    "LoRA, experts, tensor and sequence parallel": ("mixtral", 2, TP, SP),
    "QLoRA, FSDP, checkpointing": ("llama", 2, "model.quantization=nf4", FSDP, RECOMPUTE),
    "Full, DDP, bf16": ("llama", 2, FULL, BF16),
    "Full, Lion, checkpointing": ("llama", 1, FULL, "optimizer.name=decoupled_lionw", RECOMPUTE),
    "Full, FSDP, bf16, checkpointing": ("llama", 2, FULL, FSDP, BF16, RECOMPUTE),
    "Full, FSDP, summed each microbatch": ("larger llama", 2, FULL, FSDP, RECOMPUTE),
    "LoRA, four stages": ("llama", 4, "pp_config.pipeline_parallel_degree=4", "global_train_batch_size=8"),
    "LoRA on the experts, FSDP": ("mixtral", 2, FSDP, "model.lora.args.target_modules=[q_proj, w1, w2, w3]"),
    "LoRA and a trained head, FSDP": ("llama", 2, FSDP, RECOMPUTE, "model.lora.args.modules_to_save=[lm_head]"),
    "Full, HSDP": ("llama", 4, FULL, "fsdp_config.data_parallel_replicate_degree=2"),
    "Full, FSDP, tensor and sequence parallel": ("llama", 4, FULL, FSDP, TP, SP),
    "Full, pipeline, FSDP": ("llama", 4, FULL, PP, FSDP),
    "Full, FSDP, padded rows, tied head": ("bloom", 2, FULL, FSDP),
    "LoRA, context parallel": ("llama", 2, CP),
    "LoRA, context parallel over 4, FSDP, checkpointing": ("llama", 4, CP4, FSDP, RECOMPUTE),
    "Full, context and tensor parallel": ("llama", 4, FULL, CP, TP),
    "Full, context parallel, pipeline": ("llama", 4, FULL, CP, PP),
}


class _Tracker(TorchDispatchMode):
    """Asks every storage for its size after every operation, since FSDP frees by resizing."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.is_measuring = weakref.WeakValueDictionary(), 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if type(t) in (torch.Tensor, torch.nn.Parameter)]
        for tensor in tensors:
            if tensor.is_cpu:
                self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        if self.is_measuring and not func.is_view:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages.values()))
        return result


def _plan_and_train(overrides):
    from llmft import load_recipe
    from llmft.distributed.topology import Topology
    from llmft.plan.hardware import Hardware
    from llmft.plan.report import make_plan
    from tests.support.running import build_task

    recipe = load_recipe("recipe.yaml", overrides)
    is_first, world_size = os.environ.get("RANK", "0") == "0", int(os.environ.get("WORLD_SIZE", 1))
    plan = make_plan(recipe, Hardware(world_size, is_gpu=False)).as_json() if is_first else None
    topology = Topology.join(recipe.layout)
    with _Tracker() as tracker, build_task(recipe, topology) as task:
        gc.collect()  # the layout's trial leaves its tiny copy as garbage, which counts beside a model this small
        first, second = task.feed.step(0).examples, task.feed.step(1).examples
        task.updater.update(first, task.progress)  # a base that stays gathered is gathered in the first
        tracker.is_measuring = True
        task.updater.update(second, task.progress)
    peaks = topology.channel.gather(tracker.peak)
    if is_first:
        Path("result.json").write_text(json.dumps([plan, max(peaks)]))


def planned_and_tracked(model, ranks, overrides):
    """The plan, and the fullest rank's tracked peak. Writes into the working directory."""
    texts = [(chr(65 + index) + "abcdefg" * 20)[:125] for index in range(16)]
    write_jsonl("train.jsonl", [{"prompt": text[0], "response": text} for text in texts])
    write_jsonl("pairs.jsonl", [{"prompt": t[0], "chosen": t, "rejected": t[::-1]} for t in texts])
    keys = {
        "model": {"pretrained_model_name_or_path": model, "lora": {"args": {"target_modules": "all-linear"}}},
        "train_loader": {"dataset": {"path": "train.jsonl", "chat": False}},
        "max_seq_len": 128,
        "max_duration": "2ba",
        "global_train_batch_size": 2 * ranks,
        "device_train_microbatch_size": 1,
    }
    write_yaml("recipe.yaml", keys)
    on_ranks(_plan_and_train, list(overrides), ranks=ranks).ok()
    return json.loads(Path("result.json").read_text())


def main():
    import sys

    from tests.plan import measuring  # the ranks must be able to import the function by name

    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=os.getcwd())
    with tempfile.TemporaryDirectory() as root:
        os.environ["LLMFT_CACHE"] = f"{root}/cache"
        print("| Run | Model | Ranks | Planned MiB | Tracked MiB | Error |\n|---|---|--:|--:|--:|--:|")
        for name, (family, ranks, *overrides) in CASES.items():
            if sys.argv[1:] and name not in sys.argv[1:]:
                continue
            if not (model := Path(root, family)).exists():
                save_tiny_model(model, family.split()[-1], **MODELS[family])
            os.chdir(tempfile.mkdtemp(dir=root))
            plan, tracked = measuring.planned_and_tracked(model, ranks, overrides)
            planned = plan["peak_bytes_per_rank"]
            figures = f"{planned / 2**20:.1f} | {tracked / 2**20:.1f} | {planned / tracked - 1:+z.1%}"
            print(f"| {name} | {family} | {ranks} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
