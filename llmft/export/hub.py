"""Uploads an export to the Hugging Face Hub. Whatever can be checked is checked before the slow merge begins."""

import json
import shlex
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from llmft.data.prompt_format import PromptFormat
from llmft.errors import ExportError, LlmftError
from llmft.export import usage
from llmft.export.adapter import ADAPTER_CONFIG
from llmft.export.base_files import LICENCE_FILES
from llmft.export.card import THIS_FOLDER
from llmft.export.destination import CARD, is_model_file, listed, record_of
from llmft.io import console
from llmft.io.hub_errors import LOG_IN_TO_WRITE, explain_upload
from llmft.io.repository import is_hub_id


class HubTarget:
    def __init__(self, repo_id: str, public: bool) -> None:
        """Checks the name and the token, and changes nothing on the Hub."""
        try:
            validate_repo_id(repo_id)
            _, _ = repo_id.split("/")
        except (HFValidationError, ValueError):
            raise ExportError(f"--push: '{repo_id}' is not a repository's name. Write it as USER/REPO.") from None
        self.repo_id = repo_id
        self._public = public
        self._existed = False
        self._present: set[str] = set()
        self._ours: set[str] = set()
        """The files in the repository that an earlier push has listed as its own."""
        if not get_token():
            raise ExportError(f"--push needs a Hugging Face token, and none was found. {LOG_IN_TO_WRITE}")
        self._api = HfApi(library_name="llmft")
        with self._explained():
            account = self._api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise ExportError(f"--push: the token of {account.get('name')} may only read. {LOG_IN_TO_WRITE}")

    def open(self) -> None:
        """Creates the repository, or checks that the existing one is writable and has the visibility asked for."""
        with self._explained():
            try:
                self._api.create_repo(self.repo_id, private=not self._public)
                return
            except HfHubHTTPError as error:
                # A token that is limited to one repository may write to it and still not create it.
                status = error.response.status_code
                if status != 409 and not (status == 403 and self._api.repo_exists(self.repo_id)):
                    raise
            self._existed = True
            is_private = self._api.model_info(self.repo_id).private
            if is_private is False and not self._public:
                raise ExportError(
                    f"--push: {self.repo_id} already exists and is public. Add --public to publish this model there, "
                    "or name another repository."
                )
            if is_private and self._public:
                raise ExportError(
                    f"--push: {self.repo_id} already exists and is private, and --public would also publish its "
                    "history. Make it public in its settings on the Hub first, or name another repository."
                )
            try:
                self._api.auth_check(self.repo_id, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:  # A mirror of the Hub may lack this call.
                    raise

    def require_free(self, names: Collection[str]) -> None:
        """Refuses to replace or mix with files that no earlier push has listed, as `Destination` does for a folder."""
        with self._explained():
            self._present = set(self._api.list_repo_files(self.repo_id)) if self._existed else set()
            self._ours = set()
            if usage.NAME in self._present:
                with tempfile.TemporaryDirectory() as folder:
                    self._api.hf_hub_download(self.repo_id, usage.NAME, local_dir=folder)
                    self._ours = set(record_of(folder).names()) & self._present
        in_the_way = {name for name in self._present if name in names or is_model_file(name)}
        if foreign := in_the_way - self._ours - set(LICENCE_FILES):
            raise ExportError(
                f"--push: {self.repo_id} holds files that no export lists as its own, and that this one would replace "
                f"or be mixed up with: {listed(foreign)}. Name another repository, or remove them there."
            )

    def upload(self, folder: Path, names: list[str], message: str, kept_in: str) -> None:
        """Uploads in one commit, which also deletes an earlier export's leftovers. Until then, that export is intact.

        The client sends the large files first, and skips those that an earlier attempt has sent.
        """
        retry_command = shlex.join(
            ["llmft", "export-hf", kept_in, "--push", self.repo_id, *["--public"] * self._public]
        )
        self.require_free(names)  # Check again, since a merge can take an hour.
        kept_licences = set(LICENCE_FILES) & self._present  # The repository's licence files are never replaced.
        names = sorted(set(names) - kept_licences)
        stale = sorted(self._ours - {*names, *kept_licences})
        self._announce(folder, names, stale)
        with self._explained(f" The export itself is whole, in {kept_in}. To go on with the upload: {retry_command}"):
            added = [CommitOperationAdd(name, _as_published(folder, name, names, self.repo_id)) for name in names]
            self._api.create_commit(self.repo_id, [*added, *map(CommitOperationDelete, stale)], commit_message=message)
        console.say(f"Pushed to {self._api.endpoint}/{self.repo_id} ({'public' if self._public else 'private'})")

    def _announce(self, folder: Path, names: list[str], stale: list[str]) -> None:
        """Says what is being pushed, since text from the recipe is easy to forget and may not be meant for others."""
        console.say(f"Pushing to {self.repo_id}, {'which anyone can read' if self._public else 'which is private'}:")
        for name in names:
            console.say(f"  {name} ({console.format_bytes((folder / name).stat().st_size)})")
        prompt_format = PromptFormat.from_json(usage.read_usage(folder).get("prompt_format", {}))
        for key, noun in (("system", "the system message"), ("chat_template_kwargs", "the chat template's variables")):
            if value := getattr(prompt_format, key):
                console.say(f"They hold {noun} of training: {json.dumps(value, ensure_ascii=False)}")
        if CARD in names:
            console.say(f"{CARD} gives the base model, the data files' names, the main settings and the losses")
        if stale:
            console.say(f"This removes what is left of the earlier export there: {listed(stale)}")

    @contextmanager
    def _explained(self, reassurance: str = "") -> Iterator[None]:
        try:
            yield
        except LlmftError:
            raise
        except Exception as error:  # The errors of the HTTP and Xet clients share no base class.
            problem = explain_upload(error, self._api.endpoint)
            raise ExportError(f"cannot push to {self.repo_id}: {problem}{reassurance}") from error


def _as_published(folder: Path, name: str, names: list[str], repo_id: str) -> Path | bytes:
    """Returns a file's path, or its content if that must differ on the Hub. `names` are all the pushed files."""
    if name == CARD:
        return (folder / name).read_bytes().replace(f'"{THIS_FOLDER}"'.encode(), f'"{repo_id}"'.encode())
    if name not in (ADAPTER_CONFIG, usage.NAME):
        return folder / name
    keys = json.loads((folder / name).read_bytes())
    if name == usage.NAME:
        keys["files"] = names
    elif not is_hub_id(keys["base_model_name_or_path"] or ""):  # A path is useless to others, and may be private.
        keys["base_model_name_or_path"] = None
    return (json.dumps(keys, indent=2) + "\n").encode()
