"""Fetches a model's files from a folder or the Hub, and says what to do when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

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
            except hub_errors.RemoteEntryNotFoundError:
                return None
            except hub_errors.LocalEntryNotFoundError:
                if self.revision and filename != "config.json":  # offline, and the cache has the model without it
                    return None
                raise

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise ModelError(f"{self.key}: '{self.name}' has no {filename}. Name a complete Hugging Face folder or id.")
        return path

    @contextmanager
    def _explained(self) -> Iterator[None]:
        start = f"{self.key}: '{self.name}'"
        try:
            yield
        except hub_errors.GatedRepoError:
            raise ModelError(
                f"{start} is gated. Accept its terms at https://huggingface.co/{self.name}, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        except hub_errors.RevisionNotFoundError:
            raise ModelError(f"{start} has no revision '{self.revision}'. Correct model.revision.") from None
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(
                f"{start} is not a folder here, and could not be fetched from the Hub ({cause:.120}). "
                "Check the spelling and the connection. If it is private or gated, get access on huggingface.co and "
                "run `hf auth login` or set HF_TOKEN."
            ) from None
