"""`llmft doctor`: prints the installed versions, then runs the checks of `verify/doctor.py` on real ranks."""

import os
import platform
import tempfile
from importlib import metadata

from llmft.errors import LlmftError, RecipeError
from llmft.io import console
from llmft.launch.commands import run_job
from llmft.version import VERSION

_PACKAGES = ("torch", "transformers", "peft", "accelerate", "triton", "bitsandbytes")


def examine_machine(nproc: int | None) -> bool:
    console.say(f"llmft       {VERSION}, Python {platform.python_version()}, {platform.platform()}")
    console.say(f"Packages    {', '.join(f'{name} {_version_of(name)}' for name in _PACKAGES)}")
    os.environ["HF_HUB_OFFLINE"] = "1"  # Libraries look for optional kernels on the Hub as they are imported.
    try:
        from llmft.distributed.device import visible_gpus
        from llmft.verify.doctor import trial_recipe

        if os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
            raise RecipeError("doctor examines one machine. Run it on each node, without torchrun.")
        if nproc is None and "WORLD_SIZE" not in os.environ:
            nproc = visible_gpus() or 2
        with tempfile.TemporaryDirectory(prefix="llmft-doctor-") as folder:
            is_fit = run_job("llmft.verify.doctor:examine", trial_recipe(folder), nproc)
    except Exception as error:  # A broken installation can raise anything, and the report should still end properly.
        if getattr(error, "exit_status", 1) > 128:  # A signal, such as Ctrl-C, stopped the checks.
            raise
        console.say(f"Stopped     {error if isinstance(error, LlmftError) else repr(error)}")
        is_fit = False
    console.say("\nPASS: this machine is fit to train." if is_fit else "\nFAIL: this machine is not fit to train.")
    return is_fit


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"
