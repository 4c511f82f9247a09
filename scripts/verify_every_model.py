"""Runs `llmft verify` on transformers' default config of every causal LM, in one process, and counts the outcomes.

    python scripts/verify_every_model.py [--wrappers] [MODEL_TYPE ...]

It trains LoRA on `all-linear`, downloads nothing, and exits with 1 if any model is wrong or crashes.
"""

import argparse
import io
import os
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch a tower's

from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from llmft.config.loader import recipe_from_keys
from llmft.distributed.topology import Topology
from llmft.errors import LlmftError
from llmft.model.probing.tiny_model import quietly
from llmft.verify.verdict import verify

_FAULTS = ("WRONG", "CRASHED")


def outcome_of(model_type: str) -> tuple[str, str]:
    """The outcome, and what there is to say about it."""
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, quietly(), redirect_stdout(output), redirect_stderr(output):
        try:
            AutoConfig.for_model(model_type).save_pretrained(folder)
        except Exception as error:
            return "no default config", str(error)
        model = {"pretrained_model_name_or_path": folder, "lora": {"args": {"target_modules": "all-linear"}}}
        # The fused kernels have checks of their own, and would be compiled anew for each model.
        recipe = recipe_from_keys({"model": model, "train_loader": {"dataset": {"path": "-"}}, "kernels": "portable"})
        try:
            is_equal = verify(recipe, Topology.join(recipe.layout))
        except LlmftError as error:
            return "refused", str(error).replace(folder, model_type)
        except Exception:
            return "CRASHED", traceback.format_exc(limit=-2)
    text = output.getvalue()
    if is_equal:
        return "equal", "padded" if "padded" in text else "packed"
    return "undecided" if "UNDECIDED" in text else "WRONG", text.partition("Largest difference")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--wrappers", action="store_true", help="the multimodal models that are not also causal LMs")
    arguments = parser.parse_args()
    causal = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    wrappers = [name for name in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES if name not in causal]
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types or (wrappers if arguments.wrappers else causal):
        outcome, detail = outcome_of(model_type)
        counts[outcome] += 1
        print(f"{model_type:<28}{outcome:<19}{' '.join(detail.split()):.600}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(any(counts[fault] for fault in _FAULTS))


if __name__ == "__main__":
    main()
