"""Imports the functions and classes that a recipe names, and says where they failed."""

import importlib
import os
import sys
import traceback
from typing import Any

from llmft.errors import RecipeError, did_you_mean


def import_named(name: str, key: str, kind: str = "function") -> Any:
    """`name` is `module:attribute`, and the module may lie in the working directory."""
    module_name, _, attribute = name.partition(":")
    sys.path.insert(0, os.getcwd())  # an installed command does not search the working directory
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name.removesuffix(".py").removeprefix("./").replace("/", "."))
    except Exception as error:
        raise RecipeError(
            f"{key}: '{module_name}' cannot be imported: {type(error).__name__}: {error}. It must be installed, or "
            f"lie in {os.getcwd()}."
        ) from None
    finally:
        sys.path.remove(os.getcwd())
        if os.getcwd() not in sys.path:  # last, so it hides no library: the module may import its neighbours later
            sys.path.append(os.getcwd())
    found = getattr(module, attribute, None)
    if not callable(found):
        raise RecipeError(f"{key}: '{module_name}' has no {kind} '{attribute}'.{did_you_mean(attribute, dir(module))}")
    return found


def describe(error: BaseException) -> str:
    """As in `KeyError: 'answer' (rewards.py, line 7)`, by the first frame that is not llmft's."""
    package = os.path.dirname(__file__) + os.sep
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(package)]
    place = f" ({os.path.basename(frames[0].filename)}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error!s:.500}{place}"
