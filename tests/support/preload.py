"""What the fork server imports once for all ranks."""

import gc
import importlib

for module in (
    "llmft.cli.main",
    "llmft.builder.job",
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


def fill_the_libraries_caches():
    """Each rank would otherwise do this anew: transformers' table of conversions, and matplotlib's fonts."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from llmft.model.loading.meta_model import empty_transformer
    from llmft.training.hooks import loss_plot
    from tests.support.models import tiny_config

    get_checkpoint_conversion_mapping("llama")
    empty_transformer(tiny_config(), trust_remote_code=False)
    loss_plot.draw([{"step": 1, "loss": 1.0, "lr": 1e-3}], "title")


fill_the_libraries_caches()
gc.freeze()  # or each rank's collector would walk, and so copy, all of it
