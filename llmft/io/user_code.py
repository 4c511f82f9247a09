"""Decides which of the user's functions and classes may be imported, and guards each call of them.

Only a recipe file that the user names, or the command line, can vouch for code. A checkpoint or an export may come from
anyone, so the recipe inside it vouches for nothing.
"""

import base64
import importlib
import os
import pickle
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from llmft.errors import Interrupted, RecipeError, did_you_mean
from llmft.io import console

TRUST_FLAG = "--trust-remote-code"
HOW_TO_TRUST = (
    f"If you trust that code, set model.trust_remote_code: true in your recipe, or give {TRUST_FLAG} to eval, "
    "generate or export-hf."
)
_NAME = re.compile(r"[\w./-]+:\w+")
_ADDRESS = re.compile(r"""wss?://[^\s"',}]+""")
_ANY_NAME = "*"
_trusted: set[str] = set()
IN_MEMORY = "in_memory"
"""This takes the module's place in the name of an object that cannot be imported, such as a notebook's function."""
_in_memory: dict[str, Callable[..., Any]] = {}


def trust_names_in(texts: Iterable[str]) -> None:
    """Allows the import of each `module:attribute` in these texts, and a connection to each environment's address.

    The user must have written the texts.
    """
    _trusted.update(name for text in texts for name in _NAME.findall(text) + _ADDRESS.findall(text))


@contextmanager
def using_objects(objects: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, each of these names stands for its object. Another recipe may use the same names for others."""
    global _in_memory
    before = _in_memory
    _in_memory = objects
    try:
        yield
    finally:
        _in_memory = before


def pack_objects() -> dict[str, Any]:
    """Returns what a rank needs to find the same code as this process does, as JSON for `unpack_objects`."""
    import cloudpickle

    # They are pickled together, so that functions that share a variable here also do so there.
    try:
        pickled = cloudpickle.dumps(_in_memory)
    except Exception as error:
        raise RecipeError(
            f"{', '.join(_in_memory)} cannot be sent to other processes ({describe(error)}). Open files and clients "
            "inside the function, define it in a module, or use nproc=1."
        ) from None
    return {"objects": base64.b64encode(pickled).decode(), "path": list(map(str, sys.path))}


def unpack_objects(packed: dict[str, Any]) -> None:
    """Call this only with what the launcher has sent, since unpickling runs code."""
    sys.path += [folder for folder in packed["path"] if folder not in sys.path]
    _in_memory.update(pickle.loads(base64.b64decode(packed["objects"])))


def _from_memory(name: str, key: str) -> Any:
    if name not in _in_memory:
        raise RecipeError(
            f"{key}: {name} was given as an object in Python, so a run folder does not have it. In Python, give the "
            f"recipe as the source; or put it in a file, and name it with {key}=module:{name.partition(':')[2]}."
        )
    return _in_memory[name]


def trust_every_name() -> None:
    _trusted.add(_ANY_NAME)


def is_built_in(name: str) -> bool:
    return name.partition(":")[0] in ("llmft.rewards", "llmft.metrics")


def is_in_memory(name: str) -> bool:
    return name.startswith((f"{IN_MEMORY}:", f"{IN_MEMORY}."))


def is_trusted(name: str) -> bool:
    return is_built_in(name) or not _trusted.isdisjoint([name, _ANY_NAME])


def import_named(name: str, key: str, kind: str = "function") -> Any:
    """Imports `module:attribute`, which the recipe gives under `key`. The module may lie in the working directory."""
    if not _NAME.fullmatch(name):
        raise RecipeError(f"{key}: '{name:.80}' is not module:{kind}. Write a name such as my_code:my_{kind}.")
    if is_in_memory(name):  # these need no trust, as the user has handed them over
        return _from_memory(name, key)
    if not is_trusted(name):
        raise RecipeError(
            f"{key}: {name} is code, which llmft never imports on the word of a checkpoint or an export. If you trust "
            f"it, add {TRUST_FLAG}, or name your recipe as the source."
        )
    module_name, _, attribute = name.partition(":")
    folder = os.getcwd()

    def failure(error: BaseException) -> RecipeError:
        return RecipeError(
            f"{key}: '{module_name}' cannot be imported: {type(error).__name__}: {error}. It must be installed, or lie "
            f"in {folder}."
        )

    sys.path.insert(0, folder)  # an installed command does not search the working directory
    importlib.invalidate_caches()
    try:
        with calling(failure):
            module = importlib.import_module(module_name.removesuffix(".py").removeprefix("./").replace("/", "."))
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:  # the module may import its neighbours later
            sys.path.append(folder)  # at the end, so that it hides no library
    found = getattr(module, attribute, None)
    if not callable(found):
        raise RecipeError(f"{key}: '{module_name}' has no {kind} '{attribute}'.{did_you_mean(attribute, dir(module))}")
    return found


@contextmanager
def calling(failure: Callable[[BaseException], BaseException]) -> Iterator[None]:
    """Wraps every call of the user's code. However that code fails, the error raised is what `failure` makes of it.

    That includes `sys.exit` and a cancelled coroutine, which are not an `Exception`. The working directory is restored
    afterwards, since a recipe's paths are relative to it.
    """
    folder = os.getcwd()
    try:
        yield
    except BaseException as error:
        # While a run handles Ctrl-C itself, a KeyboardInterrupt can only come from the user's code.
        is_ctrl_c = (
            isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if is_ctrl_c or isinstance(error, Interrupted) or (explained := failure(error)) is error:
            raise
        raise explained from error
    finally:
        with suppress(OSError):
            os.chdir(folder)


def describe(error: BaseException) -> str:
    """Formats an error as `KeyError: 'answer' (rewards.py, line 7)`, with the first frame outside llmft and Python."""
    package = os.path.dirname(os.path.dirname(__file__))
    skipped_folders = (package + os.sep, os.path.dirname(os.__file__) + os.sep)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(skipped_folders)
    ]
    place = f" ({os.path.basename(frames[0].filename)}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {console.without_secrets(str(error)):.500}{place}"
