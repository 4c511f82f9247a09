"""Fetches a model's files from a folder or the Hub, and says what to do when that fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from llmft.errors import ModelError
from llmft.io import hub_errors

_REVISION_KEYS = {
    "model.pretrained_lora_id_or_path": "model.pretrained_lora_revision",
    "objective.teacher": "objective.teacher_revision",
}


class HubUnreachable(ModelError):
    """A file is not in the cache, and the Hub could not say whether the repository has it."""


@dataclass(frozen=True)
class Repository:
    name: str
    """A Hub id or a folder."""
    key: str
    """The recipe key that named the repository, for messages."""
    revision: str | None = None
    token: bool | str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, filename: str) -> Path | None:
        """Returns the file's local path, after a download if need be, or None if the repository has no such file."""
        if self.is_local:
            path = Path(self.name, filename)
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
