import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llmft.errors import StorageError
from llmft.io import storage
from tests.support.running import free_port

pytest_plugins = ["tests.support.s3"]


@pytest.fixture(params=["local", "s3"])
def root(request):
    return request.getfixturevalue("bucket") + "/root" if request.param == "s3" else "root"


def test_files_are_written_listed_read_and_removed(root):
    for name in ("a.jsonl", "b.txt", "deep/er/c.jsonl"):
        storage.write_bytes(f"{root}/{name}", b"0123456789")
    entries = storage.list_folder(root)
    assert [(entry.name, entry.is_folder) for entry in entries] == [("a.jsonl", 0), ("b.txt", 0), ("deep", 1)]
    assert entries[0].size == 10
    assert storage.is_folder(f"{root}/deep") and not storage.is_folder(f"{root}/b.txt")
    assert storage.glob(f"{root}/*.jsonl") == [f"{root}/a.jsonl"]
    assert storage.glob(f"{root}/**/*.jsonl") == [f"{root}/a.jsonl", f"{root}/deep/er/c.jsonl"]
    assert storage.glob(f"{root}/*") == [f"{root}/a.jsonl", f"{root}/b.txt"]
    assert storage.list_files(root) == [f"{root}/a.jsonl", f"{root}/b.txt", f"{root}/deep/er/c.jsonl"]
    assert storage.read_ranges(f"{root}/b.txt", [(1, 3), (7, 10)]) == [b"12", b"789"]
    with storage.open_file(f"{root}/b.txt") as file:
        file.seek(6)
        assert file.read() == b"6789"
    storage.remove_file(f"{root}/b.txt")
    assert not storage.exists(f"{root}/b.txt")


def test_what_is_not_there(root):
    assert storage.stat(root) is None
    assert storage.list_folder(root) == storage.glob(f"{root}/*") == []
    storage.remove_file(f"{root}/absent")
    with pytest.raises(storage.MissingFile, match="root/absent"):
        storage.read_bytes(f"{root}/absent")
    with pytest.raises(storage.MissingFile, match="root/absent"):
        storage.read_ranges(f"{root}/absent", [(0, 1)])


def test_a_file_is_not_a_folder_that_holds_itself(root):
    storage.write_bytes(f"{root}/file", b"data")
    assert storage.list_folder(f"{root}/file") == []
    assert storage.list_folder(f"{root}/") == [storage.Entry("file", False, 4)]


def test_a_link_counts_as_what_it_leads_to():
    storage.write_bytes("elsewhere/deep/file", b"data")
    os.mkdir("links")
    for name, target in (("broken", "nowhere"), ("file", "elsewhere/deep/file"), ("folder", "elsewhere/deep")):
        os.symlink(f"../{target}", f"links/{name}")
    assert storage.list_files("links") == storage.glob("links/**") == ["links/file", "links/folder/file"]
    assert storage.list_folder("links")[0] == storage.Entry("file", False, 4)
    assert storage.read_bytes("links/folder/../deep/file") == b"data"


@pytest.mark.parametrize("folder", ["local:run", "file:run", "a::b", "run[1]"])
def test_a_local_name_is_taken_literally(folder):
    storage.write_bytes(f"{folder}/only-here", b"data")
    assert storage.list_files(folder) == [f"{folder}/only-here"]
    assert storage.read_bytes(f"{folder}/only-here") == b"data"
    storage.remove_file(f"{folder}/only-here")
    assert os.listdir(folder) == []


def test_a_failed_local_write_leaves_the_old_file_and_nothing_else(monkeypatch):
    storage.write_bytes("folder/file", b"old")

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(StorageError, match=r"folder/file: No space left on device\. Free some space"):
        storage.write_bytes("folder/file", b"new")
    assert os.listdir("folder") == ["file"]
    assert Path("folder/file").read_bytes() == b"old"


@pytest.mark.parametrize("path", ["s3://mistyped", "s3://mistyped/run"])
def test_a_missing_bucket_is_an_error_and_is_not_created(bucket, s3_server, path):
    for action in (
        storage.make_folder,
        storage.exists,
        storage.list_folder,
        lambda path: storage.glob(f"{path}/*.jsonl"),
        lambda path: storage.read_bytes(f"{path}/file"),
        lambda path: storage.write_bytes(f"{path}/file", b"x"),
    ):
        with pytest.raises(StorageError, match="the bucket 'mistyped' does not exist"):
            action(path)
    assert "mistyped" not in [found["Name"] for found in s3_server.client().list_buckets()["Buckets"]]


def test_transient_errors_are_retried(bucket, s3_server):
    s3_server.outages = 2
    storage.write_bytes(f"{bucket}/file", b"data")
    assert [method for method, *_ in s3_server.requests] == ["PUT"] * 3
    s3_server.outages = 1
    assert storage.read_bytes(f"{bucket}/file") == b"data"


def test_a_refusal_or_an_outage_is_not_an_empty_folder(bucket, s3_server, monkeypatch):
    s3_server.denied_methods = ("GET", "HEAD")
    for action in (storage.exists, storage.list_folder, lambda path: storage.glob(f"{path}/*")):
        with pytest.raises(StorageError, match="Check your AWS credentials"):
            action(f"{bucket}/run")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(StorageError, match="Could not connect"):
        storage.list_folder(f"{bucket}/run")


def test_missing_credentials_get_the_fix(bucket, tmp_path):
    kept = ("PATH", "AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED", "AWS_DEFAULT_REGION")
    environment = {name: os.environ[name] for name in kept} | {"HOME": str(tmp_path)}
    script = f"from llmft.io import storage; storage.exists('{bucket}/file')"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "Set AWS_ACCESS_KEY_ID" in done.stderr.splitlines()[-1]


def test_missing_s3fs_and_other_schemes_get_the_fix(bucket):
    # fsspec imports s3fs only once, so this needs a new process.
    script = f"import sys; sys.modules['s3fs'] = None; from llmft.io import storage; storage.exists('{bucket}/file')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.search(r"StorageError: .*pip install 'llmft\[s3\]'", done.stderr.splitlines()[-1])
    with pytest.raises(StorageError, match="gs:// is not supported"):
        storage.write_bytes("gs://bucket/file", b"")
    assert not os.listdir()


def test_s3_is_tried_as_often_as_the_docs_say(bucket, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setattr("tests.support.s3._BUSY", b"<Error><Code>SlowDown</Code><Message>Slow</Message></Error>")
    s3_server.outages = 100
    with pytest.raises(StorageError):
        storage.write_bytes(f"{bucket}/file", b"")
    assert len(s3_server.requests) == 2


def test_the_attempts_of_a_read_do_not_multiply(bucket, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setattr("tests.support.s3._BUSY", b"<Error><Code>SlowDown</Code><Message>Slow</Message></Error>")
    s3_server.outages = 100
    with pytest.raises(StorageError):
        storage.read_bytes(f"{bucket}/file")
    assert len(s3_server.requests) == 2


def test_only_the_first_create_only_write_counts(root):
    storage.make_folder(root)
    storage.write_if_absent(f"{root}/file", b"first")
    storage.write_if_absent(f"{root}/file", b"second")
    assert storage.read_bytes(f"{root}/file") == b"first"


@pytest.mark.parametrize("run", ["run", "run[1]"])
def test_a_folder_moves_on_s3(bucket, run):
    start = f"{bucket}/{run}/ep0-ba1"
    for name in ("/a", "/b", "0/a"):
        storage.write_bytes(start + name, b"x")
    storage.move_folder(start, f"{start}.loaded")
    assert storage.list_files(bucket) == [start + name for name in (".loaded/a", ".loaded/b", "0/a")]


def test_a_download_that_breaks_off_is_fetched_again(bucket, s3_server):
    storage.write_bytes(f"{bucket}/file", b"0123456789")
    s3_server.cut_answers = 2
    assert storage.read_bytes(f"{bucket}/file") == b"0123456789"
    s3_server.cut_answers = 2
    assert storage.read_ranges(f"{bucket}/file", [(2, 6)]) == [b"2345"]
    s3_server.cut_answers = 2
    assert storage.sha256(f"{bucket}/file") == hashlib.sha256(b"0123456789").hexdigest()
