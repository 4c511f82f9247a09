"""Which of a recipe's values are secrets, and a copy of its keys without them."""

import re
from typing import Any

from llmft.config.environment import leaves
from llmft.config.expansion import KeyPath, interpolated_paths

_SECRET_KEY = re.compile(
    r"(^|_)((auth|hf|hub|access|api|session)_token|secret|password|(api|access|account)_key)|^(token|key)$",
    re.IGNORECASE,
)
_HUB_TOKEN = re.compile(r"hf_\w{30,}")


def is_secret_key(dotted_key: str) -> bool:
    return bool(_SECRET_KEY.search(dotted_key.rpartition(".")[2]))


def without_secrets(written: dict[str, Any]) -> dict[str, Any]:
    """`${oc.env:...}` stays unresolved. A secret that was written out is dropped, also from a helper that holds it."""
    values = dict(leaves(written))
    secret_keys = [key for key in values if is_secret_key(key)]
    for key in secret_keys:  # which grows
        targets = (".".join(path) for path in interpolated_paths(values[key], tuple(key.split("."))))
        secret_keys += [target for target in targets if target in values and target not in secret_keys]

    def cleaned(node: Any, path: KeyPath) -> Any:
        if isinstance(node, dict):
            return {name: cleaned(value, (*path, str(name))) for name, value in node.items()}
        if isinstance(node, list):
            return [cleaned(item, (*path, str(index))) for index, item in enumerate(node)]
        is_written_out = isinstance(node, str) and "${" not in node
        return None if is_written_out and (".".join(path) in secret_keys or _HUB_TOKEN.fullmatch(node)) else node

    return dict(cleaned(written, ()))
