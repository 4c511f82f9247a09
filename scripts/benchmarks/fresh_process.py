"""Calls a function in a new interpreter, so that no measurement inherits the memory or the patches of another."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent.parent
_OUT_OF_MEMORY_STATUS = 42


class ProcessFailed(Exception):
    """The function did not return. The message has the end of its standard error."""


class OutOfMemory(ProcessFailed):
    pass


def child_environment() -> dict[str, str]:
    """Children run in other folders, where a relative `PYTHONPATH` such as `.` would no longer find llmft."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {**os.environ, "PYTHONPATH": os.pathsep.join([*paths, str(SCRIPTS)]), "HF_HUB_DISABLE_TELEMETRY": "1"}


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, run in an empty folder, with an empty llmft cache and at most one GPU."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call.pickle").write_bytes(pickle.dumps((function, arguments)))
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment = child_environment() | {"LLMFT_CACHE": folder, "CUDA_VISIBLE_DEVICES": first_gpu}
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        # When the host's memory runs out, Linux sends SIGKILL and there is no exception to catch.
        if done.returncode in (_OUT_OF_MEMORY_STATUS, -signal.SIGKILL):
            raise OutOfMemory(f"{function.__name__} ran out of memory.")
        if done.returncode:
            raise ProcessFailed(f"{function.__name__} failed:\n{done.stderr[-3000:]}")
        return pickle.loads(Path(folder, "result.pickle").read_bytes())


def _is_out_of_memory(error: BaseException) -> bool:
    from llmft.distributed.device import is_out_of_memory

    # llmft replaces torch's error with advice of its own, which leaves the original as the context.
    return is_out_of_memory(error) or (error.__context__ is not None and is_out_of_memory(error.__context__))


def _run_call() -> None:
    function, arguments = pickle.loads(Path("call.pickle").read_bytes())
    try:
        result = function(*arguments)
    except Exception as error:
        if _is_out_of_memory(error):
            sys.exit(_OUT_OF_MEMORY_STATUS)
        raise
    Path("result.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _run_call()
