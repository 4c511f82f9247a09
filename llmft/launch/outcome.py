"""How a job ended, as the ranks and the launcher tell each other through the job's store."""

import json
import os
import traceback
from dataclasses import asdict, dataclass

from torch.distributed import Store

from llmft import errors
from llmft.errors import LlmftError, TrainingError


def key(name: str) -> str:
    """torchrun keeps its store when it restarts the ranks, so each attempt has its own keys."""
    return f"llmft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    status: int

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, LlmftError):
            return cls(type(error).__name__, str(error), error.exit_status)
        return cls("TrainingError", f"rank {rank} crashed:\n{''.join(traceback.format_exception(error)).rstrip()}", 1)

    @classmethod
    def posted(cls, store: Store) -> "Failure | None":
        return cls(**json.loads(store.get(key("failure")))) if store.check([key("failure")]) else None

    def post(self, store: Store) -> "Failure":
        """The first failure to be posted is the job's: the later ones are its consequences."""
        return Failure(**json.loads(store.compare_set(key("failure"), "", json.dumps(asdict(self)))))

    def as_error(self) -> LlmftError:
        error = getattr(errors, self.kind, TrainingError)(self.message)
        error.exit_status = self.status
        return error
