"""What the fork server imports once for all ranks."""

import gc
import importlib

for module in (
    "llmft.cli.main",
    "llmft.builder.run",
    "llmft.launch.launcher",
    "bitsandbytes",
    "peft.tuners.lora.bnb",
    "peft.utils.transformers_weight_conversion",
    "datasets",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "transformers.models.llama.modeling_llama",
    "tests.support.reference",
):
    importlib.import_module(module)
gc.freeze()  # or each rank's collector would walk, and so copy, all of it
