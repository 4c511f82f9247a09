"""Uploads an export to the Hugging Face Hub. What can be checked is checked before the merge."""

import glob
import json
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from llmft import console
from llmft.errors import ExportError, LlmftError
from llmft.export.adapter import ADAPTER_CONFIG
from llmft.export.base_files import LICENCE_FILES
from llmft.export.card import THIS_FOLDER
from llmft.export.ownership import CARD, is_model_file
from llmft.hub_errors import LOG_IN_TO_WRITE, explain_upload


class HubTarget:
    def __init__(self, repo_id: str, public: bool) -> None:
        """Checks the name and the token, and changes nothing on the Hub."""
        try:
            validate_repo_id(repo_id)
            _, _ = repo_id.split("/")
        except (HFValidationError, ValueError):
            raise ExportError(f"--push: '{repo_id}' is not a repository's name. Write it as USER/REPO.") from None
        self.repo_id, self._public, self._existed = repo_id, public, False
        if not get_token():
            raise ExportError(f"--push needs a Hugging Face token, and none was found. {LOG_IN_TO_WRITE}")
        self._api = HfApi(library_name="llmft")
        with self._explained():
            account = self._api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise ExportError(f"--push: the token of {account.get('name')} may only read. {LOG_IN_TO_WRITE}")

    def open(self) -> None:
        """Create the repository, or check that the existing one is writable and as visible as was asked."""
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
                if error.response.status_code != 404:  # a mirror that lacks this call
                    raise

    def upload(self, folder: Path, names: list[str], message: str, kept_in: str) -> None:
        """Also deletes the files of any earlier model there. The client commits in batches, and resumes by itself."""
        again = shlex.join(["llmft", "export-hf", kept_in, "--push", self.repo_id])
        if self._public:
            again += " --public"
        reassurance = f" The export itself is whole, in {kept_in}. To go on with the upload: {again}"
        with self._explained(reassurance), tempfile.TemporaryDirectory() as view:
            old = self._api.list_repo_files(self.repo_id) if self._existed else []
            for name in set(names) - (set(LICENCE_FILES) & set(old)):  # the repository's own licence stays
                _link_or_rewrite(folder, name, Path(view, name), self.repo_id)
            stale = [name for name in old if (is_model_file(name) or name == "loss.png") and name not in names]
            self._api.upload_folder(
                repo_id=self.repo_id,
                folder_path=view,
                commit_message=message,
                delete_patterns=list(map(glob.escape, stale)) or None,
            )
        console.say(f"Pushed to {self._api.endpoint}/{self.repo_id} ({'public' if self._public else 'private'})")

    @contextmanager
    def _explained(self, reassurance: str = "") -> Iterator[None]:
        try:
            yield
        except LlmftError:
            raise
        except Exception as error:  # the HTTP and Xet clients share no base class
            problem = explain_upload(error, self._api.endpoint)
            raise ExportError(f"cannot push to {self.repo_id}: {problem}{reassurance}") from error


def _link_or_rewrite(folder: Path, name: str, target: Path, repo_id: str) -> None:
    """Puts a file into the folder that is uploaded, which holds nothing of the user's own, and nothing private."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if name == ADAPTER_CONFIG:
        config = json.loads((folder / name).read_text())
        if os.path.isabs(config["base_model_name_or_path"] or ""):  # useless to others, and it may be private
            config["base_model_name_or_path"] = None
        target.write_text(json.dumps(config, indent=2) + "\n")
    elif name == CARD:
        target.write_bytes((folder / name).read_bytes().replace(f'"{THIS_FOLDER}"'.encode(), f'"{repo_id}"'.encode()))
    else:
        target.symlink_to((folder / name).absolute())
