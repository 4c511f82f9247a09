"""As much of the Hugging Face Hub as its real client needs to download, and to upload through LFS or Xet.

A test module gets the fixture with `pytest_plugins = ["tests.support.hub"]`. It has no assertions for pytest to
rewrite, so it may be imported first: PYTEST_DONT_REWRITE
"""

import base64
import hashlib
import json
import logging
import re
import threading
import time
from dataclasses import dataclass, field

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

USER = "ada"
WRITE_TOKEN, READ_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34
COMMIT = "c0" * 20
_FILE_ADDRESS = "/{repo_id}/resolve/{revision}/{filename}"
_REPO = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes | str] = field(default_factory=dict)
    """A file that came through Xet is only its SHA-256, since its chunks are not put together again."""
    commits: int = 0


@dataclass
class Hub:
    url: str = ""
    repos: dict[str, Repo] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    xet_bytes: int = 0
    refuses_commits: bool = False
    outage: int | None = None
    """The status of every answer, while the Hub is down."""

    def answer(self, request):
        if self.outage:
            return _json({"error": "Down"}, self.outage)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        routes = (
            (None, r"PUT /blobs/(\w+)", self._put_blob),
            (None, r"POST /cas/v1/(xorbs|shards).*", self._put_xet),
            (None, r"POST /api/validate-yaml", lambda request: {"errors": [], "warnings": []}),
            (None, rf"(?:GET|HEAD) /{_REPO}/resolve/\w+/(.+)", self._download),
            ("read", r"GET /api/whoami-v2", lambda request: _account("write" if token == WRITE_TOKEN else "read")),
            ("read", rf"GET /api/models/{_REPO}", self._describe),
            ("read", rf"GET /api/models/{_REPO}/tree/\w+", self._list),
            ("write", r"POST /api/repos/create", self._create),
            ("write", rf"GET /api/models/{_REPO}/auth-check/write", lambda request, name: {}),
            ("write", rf"POST /api/models/{_REPO}/preupload/main", self._preupload),
            ("write", rf"POST /{_REPO}\.git/info/lfs/objects/batch", self._lfs_batch),
            ("write", rf"GET /api/models/{_REPO}/xet-write-token/main", self._xet_token),
            ("write", rf"POST /api/models/{_REPO}/commit/main", self._commit),
        )
        for access, pattern, handler in routes:
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                if access and token not in (WRITE_TOKEN, READ_TOKEN):
                    return _json({"error": "Invalid credentials"}, 401)
                if access == "write" and (token != WRITE_TOKEN or not all(map(_is_own, match.groups()))):
                    return _json({"error": "Forbidden"}, 403)
                result = handler(request, *match.groups())
                return result if isinstance(result, Response) else _json(result)
        return _json({"error": "Not found"}, 404, {"X-Error-Code": "EntryNotFound"})

    def _create(self, request):
        name = f"{request.json['organization']}/{request.json['name']}"
        if not _is_own(name):
            return _json({"error": "You don't have the rights to create a model under this namespace"}, 403)
        if name in self.repos:
            return _json({"error": "You already created this model repo"}, 409)
        self.repos[name] = Repo(private=request.json.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    def _describe(self, request, name):
        if name not in self.repos:
            return _json({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        return {"id": name, "private": self.repos[name].private, "sha": COMMIT}

    def _list(self, request, name):
        return [{"type": "file", "path": path, "size": 1, "oid": COMMIT} for path in self.repos[name].files]

    def _download(self, request, name, path):
        if path not in self.repos[name].files:
            return _json({"error": "Not found"}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = self.repos[name].files[path]
        return Response(data, headers={"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    def _preupload(self, request, name):
        modes = {file["path"]: file["path"].endswith((".safetensors", ".png")) for file in request.json["files"]}
        files = [{"path": path, "uploadMode": "lfs" if is_lfs else "regular"} for path, is_lfs in modes.items()]
        return {"files": [{**file, "shouldIgnore": False} for file in files]}

    def _lfs_batch(self, request, name):
        blobs = json.loads(request.data)["objects"]
        uploads = [{**blob, "actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}} for blob in blobs]
        return {"transfer": "basic", "objects": uploads}

    def _put_blob(self, request, digest):
        self.blobs[digest] = request.get_data()
        return {}

    def _xet_token(self, request, name):
        url, expiry = f"{self.url}/cas", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": str(expiry)}
        return _json({"casUrl": url, "accessToken": "xet", "exp": expiry}, headers=headers)

    def _put_xet(self, request, kind):
        self.xet_bytes += len(request.get_data())
        return {"was_inserted": True} if kind == "xorbs" else {"result": 1}

    def _commit(self, request, name):
        if self.refuses_commits:
            return _json({"error": "Storage limit reached"}, 400)
        repo = self.repos[name]
        for line in map(json.loads, request.get_data().splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self.blobs.get(value["oid"], value["oid"])
            elif line["key"] == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        return {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}


def _is_own(name):
    return name.startswith(f"{USER}/")


def _account(role):
    return {"name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}}


def _json(value, status=200, headers=None):
    return Response(json.dumps(value), status, headers, content_type="application/json")


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty Hub and a write token. This process uploads through LFS; `fresh_llmft` uses Xet, as users do."""
    from huggingface_hub import constants

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    hub, home = Hub(), tmp_path_factory.mktemp("hf_home")
    listener = make_server("127.0.0.1", 0, Request.application(lambda request: hub.answer(request)), threaded=True)
    hub.url = f"http://127.0.0.1:{listener.server_port}"
    threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in (("HF_ENDPOINT", hub.url), ("HF_HOME", str(home)), ("HF_TOKEN", WRITE_TOKEN)):
        monkeypatch.setenv(name, value)
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    # The client read its environment when it was imported.
    settings = {"ENDPOINT": hub.url, "HF_TOKEN_PATH": str(home / "token"), "HF_HUB_DISABLE_XET": True}
    settings |= {"HF_HUB_CACHE": str(home / "hub"), "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + _FILE_ADDRESS}
    for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    yield hub
    listener.shutdown()
