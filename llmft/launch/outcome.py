"""How a job ended, as the ranks and the launcher tell each other through the job's store."""

import json
import os
from dataclasses import asdict

from torch.distributed import Store

from llmft.errors import Failure


def key(name: str) -> str:
    """torchrun keeps its store when it restarts the ranks, so each attempt has its own keys."""
    return f"llmft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def posted_failure(store: Store) -> Failure | None:
    return Failure(**json.loads(store.get(key("failure")))) if store.check([key("failure")]) else None


def post_failure(store: Store, failure: Failure) -> Failure:
    """Returns the first failure to be posted, which is the job's: the later ones are its consequences."""
    return Failure(**json.loads(store.compare_set(key("failure"), "", json.dumps(asdict(failure)))))
