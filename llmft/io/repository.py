"""Fetches a model's files from a folder, the Hub or a run of llmft's, and says what to do when that fails."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from llmft.errors import ModelError
from llmft.io import hub_errors, records, storage

if TYPE_CHECKING:
    from llmft.config.model import Model

RUN_REVISION = re.compile(r"ep\d+-ba\d+-[0-9a-f]{12}")
"""A run's checkpoint, and a digest of its weights."""
_ADAPTER_KEY = "model.pretrained_lora_id_or_path"
_OF_A_RUN = ("ep*-ba*", "run_state*.json", records.NAME)
_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer_config.json")
_REVISION_KEYS = {
    _ADAPTER_KEY: "model.pretrained_lora_revision",
    "objective.teacher": "objective.teacher_revision",
}


class HubUnreachable(ModelError):
    """A file is not in the cache, and the Hub could not say whether the repository has it."""


@dataclass(frozen=True)
class Repository:
    name: str
    """A Hub id, a model's folder, a run folder or a checkpoint."""
    key: str
    """The recipe key that named the repository, for messages."""
    revision: str | None = None
    token: bool | str | None = None
    trusts_code: bool = False
    """Whether exporting a run may run the code that comes with its model."""

    @classmethod
    def of_base(cls, model: "Model") -> "Repository":
        name = os.path.expanduser(model.pretrained_model_name_or_path)
        key = "model.pretrained_model_name_or_path"
        return cls(name, key, model.revision, model.use_auth_token, model.trust_remote_code)

    @classmethod
    def of_adapter(cls, model: "Model") -> "Repository | None":
        if not model.pretrained_lora_id_or_path:
            return None
        name = os.path.expanduser(model.pretrained_lora_id_or_path)
        return cls(name, _ADAPTER_KEY, model.pretrained_lora_revision, model.use_auth_token, model.trust_remote_code)

    @property
    def is_adapter(self) -> bool:
        return self.key == _ADAPTER_KEY

    @cached_property
    def is_run(self) -> bool:
        """A folder that holds a model counts as that model, even if a run has also saved there."""
        if storage.is_remote(self.name) or RUN_REVISION.fullmatch(self.revision or ""):
            return True

        def holds(patterns: tuple[str, ...]) -> bool:
            return any(any(Path(self.name).glob(pattern)) for pattern in patterns)

        return holds(_OF_A_RUN) and not holds(_OF_A_MODEL)

    @property
    def is_on_hub(self) -> bool:
        return not (self.is_run or Path(self.name).is_dir())

    @cached_property
    def location(self) -> str:
        """The name that transformers' `from_pretrained` takes. A run is exported when this is first asked for."""
        if not self.is_run:
            return self.name
        # This is the one import that goes up: an export loads its run's base, which may be a run in turn.
        from llmft.export.named_runs import exported

        return str(exported(self))

    def pinned(self, config: str) -> "Repository":
        """Returns the repository by a name and revision that always mean these files. `config` is one of them."""
        folder = self.require(config).parent
        if self.is_on_hub:
            return replace(self, revision=folder.name)
        name = self.name if storage.is_remote(self.name) else os.path.abspath(self.name)
        return replace(self, name=name, revision=folder.name if self.is_run else None)

    def find(self, filename: str) -> Path | None:
        """Returns the file's local path, after a download if need be, or None if the repository has no such file."""
        if not self.is_on_hub:
            path = Path(self.location, filename)
            return path if path.is_file() else None
        with self._explaining_errors():
            if self._is_pinned and self._is_known_to_lack(filename):
                return None
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.revision, token=self.token or None))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError as error:
                # A mirror's 404 may lack the header by which the client knows that the file is missing.
                cause = error.__cause__
                is_not_found = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
                if is_not_found or self._is_known_to_lack(filename):
                    return None
                raise HubUnreachable(
                    f"{self.key}: {filename} of '{self.name}' is not in the cache, and the Hub cannot be reached: "
                    + hub_errors.explain_outage(error)
                ) from None

    def find_first(self, *filenames: str) -> Path | None:
        """Returns the first of these files that exists. If the Hub cannot be reached, any one in the cache will do."""
        try:
            return next(filter(None, map(self.find, filenames)), None)
        except HubUnreachable:
            if path := next(filter(None, map(self.cached, filenames)), None):
                return path
            raise

    def cached(self, filename: str) -> Path | None:
        found = try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise ModelError(f"{self.key}: '{self.name}' has no {filename}. Name a complete Hugging Face folder or id.")
        return path

    @property
    def _is_pinned(self) -> bool:
        """Whether the revision is a commit hash, whose files can never change."""
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    def _is_known_to_lack(self, filename: str) -> bool:
        """The client notes in its cache each file that the Hub has said is missing."""
        return not isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str | None)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, HfHubHTTPError) as error:
            fix = f"Check the spelling and the connection. If it is private or gated, {hub_errors.LOG_IN}."
            reason = hub_errors.explain_download(error, self.name, _REVISION_KEYS.get(self.key, "model.revision"), fix)
            raise ModelError(
                f"{self.key}: '{self.name}' is not a folder here, and could not be fetched from the Hub: {reason}"
            ) from None


def is_hub_id(pinned_name: str) -> bool:
    """Tells the name of a pinned repository on the Hub, which may be published, from a place of the user's."""
    return not (os.path.isabs(pinned_name) or storage.is_remote(pinned_name))
