"""Fetches a model's files from a folder or the Hub, and says what to do when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from llmft import hub_errors
from llmft.errors import ModelError


@dataclass(frozen=True)
class Repository:
    name: str
    """A Hub id or a folder."""
    key: str
    """The recipe key that named it, for messages."""
    revision: str | None = None
    token: bool | str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the repository has no such file."""
        if self.is_local:
            return path if (path := Path(self.name, filename)).is_file() else None
        with self._explained():
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.revision, token=self.token or None))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError:
                if self.revision and filename != "config.json":  # offline, and the cache has the model without it
                    return None
                raise

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise ModelError(f"{self.key}: '{self.name}' has no {filename}. Name a complete Hugging Face folder or id.")
        return path

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, HfHubHTTPError) as error:
            fix = f"Check the spelling and the connection. If it is private or gated, {hub_errors.LOG_IN}."
            reason = hub_errors.explain_download(error, self.name, "model.revision", fix)
            raise ModelError(
                f"{self.key}: '{self.name}' is not a folder here, and could not be fetched from the Hub: {reason}"
            ) from None
