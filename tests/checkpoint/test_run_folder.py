import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from llmft.checkpoint import lock, run_folder
from llmft.checkpoint.reader import newest_checkpoint, open_checkpoint
from llmft.checkpoint.run_folder import RunFolder, SpaceNeeds
from llmft.distributed.topology import Topology
from llmft.errors import CheckpointError, StorageError
from llmft.io import storage
from tests.checkpoint.states import assert_holds, files_below, join, names_in, save_steps
from tests.support.running import Job, on_ranks

pytest_plugins = ["tests.support.s3"]


@pytest.fixture(params=["local", "s3"])
def path(request):
    return "runs/one" if request.param == "local" else request.getfixturevalue("bucket") + "/one"


@pytest.fixture
def claim(monkeypatch):
    monkeypatch.setattr(lock, "_DYING_SECONDS", 0.2)
    folders = []

    def claim(path):
        folders.append(RunFolder(path, Topology()))
        folders[-1].claim()
        return folders[-1]

    yield claim
    for folder in folders:
        folder.release()


def hold(path):
    RunFolder(path, Topology()).claim()
    Path("held").touch()
    time.sleep(120)


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(path, claim):
    job = Job(hold, path)
    try:
        while not os.path.exists("held"):
            assert job.processes[0].is_alive()
            time.sleep(0.05)
        with pytest.raises(CheckpointError, match=rf"in use by another run \(process {job.processes[0].pid} on"):
            claim(path)
    finally:
        job.kill()
    start = time.monotonic()
    folder = claim(path)
    assert time.monotonic() - start < lock.BEAT_SECONDS
    folder.release()
    assert storage.list_folder(path) == []


def test_a_suspended_run_keeps_its_folder(path, claim, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)  # so that a wait for a heartbeat would run out
    job = Job(hold, path)
    try:
        while not os.path.exists("held"):
            assert job.processes[0].is_alive()
            time.sleep(0.05)
        os.kill(job.processes[0].pid, signal.SIGSTOP)
        with pytest.raises(CheckpointError, match="in use by another run"):
            claim(path)
    finally:
        job.kill()


def test_a_killed_run_that_nobody_has_waited_for_costs_no_wait(path, claim, capsys):
    storage.make_folder(path)
    script = f"from llmft.checkpoint.lock import FolderLock; FolderLock('{path}').acquire(); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        assert lock.read_holder(path).pid == run.pid
        run.kill()
        os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOWAIT)  # this leaves it a zombie
        claim(path)
    assert lock.read_holder(path).pid == os.getpid()
    assert "waiting" not in capsys.readouterr().err


@pytest.fixture
def without_kernel_locks(monkeypatch):
    def unsupported(*arguments):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_of_two_runs_that_start_together_the_slower_is_refused(
    path, claim, monkeypatch, without_kernel_locks, is_abandoned
):
    if is_abandoned:
        beat_from_another_machine(path, age=3600)
    write_if_absent = storage.write_if_absent
    quicker = []

    def after_another_run_has_started(*arguments):
        monkeypatch.setattr(storage, "write_if_absent", write_if_absent)
        quicker.append(claim(path))
        write_if_absent(*arguments)

    monkeypatch.setattr(storage, "write_if_absent", after_another_run_has_started)
    with pytest.raises(CheckpointError, match="in use by another run"):
        claim(path)
    quicker[0].require_claim(look=True)
    assert [entry.name for entry in storage.list_folder(path)] == [lock.LOCK]


def test_a_run_that_is_killed_while_it_takes_a_folder_over_costs_no_wait(path, claim, capsys):
    beat_from_another_machine(path, age=3600)
    script = (
        "import os; from llmft.io import storage; from llmft.checkpoint.lock import FolderLock; "
        f"storage.write_bytes = lambda *_: os._exit(9); FolderLock('{path}').acquire()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert len(storage.list_folder(path)) == 2
    claim(path)
    assert lock.read_holder(path).pid == os.getpid()
    assert [entry.name for entry in storage.list_folder(path)] == [lock.LOCK]
    assert "waiting" not in capsys.readouterr().err


def test_a_run_whose_claim_is_sent_twice_gets_the_folder(bucket, s3_server, claim):
    s3_server.lost_upload_answers = 1
    claim(f"{bucket}/run").require_claim(look=True)
    assert [method for method, *_ in s3_server.requests].count("PUT") >= 2
    assert lock.read_holder(f"{bucket}/run").pid == os.getpid()


def test_a_copy_of_a_live_runs_folder_is_free(claim):
    claim("run")
    save_steps("run", 1)
    shutil.copytree("run", "copy")
    start = time.monotonic()
    assert claim("copy").has_checkpoints()
    assert time.monotonic() - start < lock.BEAT_SECONDS
    os.symlink("run", "alias")
    with pytest.raises(CheckpointError, match="in use"):
        claim("alias")


def beat_from_another_machine(path, age=0.0):
    holder = {"token": "t", "folder": path, "host": "node7", "boot": "b", "pid_namespace": "n", "pid": 1, "started": 0}
    storage.write_bytes(f"{path}/{lock.LOCK}", json.dumps({**holder, "beat": time.time() - age}).encode())


def test_a_run_on_another_machine_holds_the_folder_while_it_beats(path, claim, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    stopped = threading.Event()

    def keep_beating():
        while not stopped.wait(0.1):
            beat_from_another_machine(path)

    beat_from_another_machine(path)
    other = threading.Thread(target=keep_beating)
    other.start()
    try:
        with pytest.raises(CheckpointError, match="process 1 on node7"):
            claim(path)
    finally:
        stopped.set()
        other.join()
    folder = claim(path)
    first = lock.read_holder(path)
    assert first.pid == os.getpid()
    assert lock._happens_within(10, lambda: lock.read_holder(path).beat > first.beat)

    with pytest.raises(CheckpointError, match=r"node7\) has taken over"):
        for _ in range(100):
            beat_from_another_machine(path)
            time.sleep(0.1)
            folder.write_file("metrics.jsonl", b"")


def test_an_old_or_unreadable_lock_costs_no_wait(claim, capsys):
    beat_from_another_machine("old", age=3600)
    storage.write_bytes(f"garbled/{lock.LOCK}", b"{")
    for path in ("old", "garbled"):
        claim(path)
        assert lock.read_holder(path).pid == os.getpid()
    assert "waiting" not in capsys.readouterr().err


def test_a_file_system_without_locks_still_keeps_two_runs_apart(claim, without_kernel_locks):
    claim("run")
    with pytest.raises(CheckpointError, match="in use"):
        claim("run")


def claim_on_disks_of_their_own():
    topology = join()
    os.mkdir(f"node{topology.rank}")
    os.chdir(f"node{topology.rank}")
    run_folder.VISIBLE_WITHIN_SECONDS = 0.3
    with pytest.raises(CheckpointError, match=r"do not share run.*by rank 1 .*shared file system or s3://"):
        RunFolder("run", topology).claim()


def test_ranks_that_do_not_share_the_folder_are_told():
    on_ranks(claim_on_disks_of_their_own, ranks=2).ok()
    assert os.listdir("node0") == os.listdir("node1") == []


def test_a_destination_that_cannot_be_written_is_reported(claim, bucket, s3_server):
    Path("file").touch()
    s3_server.denied_methods = ("PUT",)
    for path, message in (
        ("file", "file is a file"),
        ("file/run", "cannot create file/run"),
        ("s3://mistyped/run", "the bucket 'mistyped' does not exist"),
        (f"{bucket}/run", "cannot write .* Access Denied"),
    ):
        with pytest.raises(StorageError, match=f"save_folder: .*{message}"):
            claim(path)


def test_space_counts_the_checkpoints_that_are_there(claim, monkeypatch):
    folder = claim("run")
    (saved,) = save_steps("run", 1)
    size = sum(file.stat().st_size for file in Path(saved).iterdir() if file.name != "manifest.json")
    usage = shutil.disk_usage(".")._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert folder.check_space(SpaceNeeds(size, 0, saves=2, keep=5)) == size
    for needs in (
        SpaceNeeds(size, 0, 3, keep=5),
        SpaceNeeds(size, 0, 3, keep=-1),
        SpaceNeeds(size, 0, 2, -1, autosaves=True),
    ):
        with pytest.raises(StorageError, match=r"to hold 3 checkpoints .* save_num_checkpoints_to_keep to 1 or less"):
            folder.check_space(needs)
    folder.check_space(SpaceNeeds(size, 0, 3, keep=1, autosaves=True))
    with pytest.raises(StorageError, match="to hold 1 checkpoint of"):
        folder.check_space(SpaceNeeds(size + 1, 0, 1, 5))
    with pytest.raises(StorageError, match="for the adapters before it"):
        folder.check_space(SpaceNeeds(size, 0, 1, 5), taken=1)


def test_starting_anew_destroys_nothing_until_the_first_save_is_whole(path, claim):
    old = save_steps(path, 0, 1, 5, loss=9.0)
    folder = claim(path)
    assert folder.has_checkpoints()
    for _ in range(2):  # as if killed and started again
        folder.discard_after(0)
        assert not folder.has_checkpoints() and newest_checkpoint(path) is None
    assert_holds(open_checkpoint(old[2]), 5)
    with pytest.raises(CheckpointError, match=f"discarded those there.*{old[2]}"):
        open_checkpoint(path)
    save_steps(path, 1, loss=1.0)
    folder.release()
    assert names_in(path) == ["ep0-ba1"]
    assert len(storage.list_folder(old[1])) == 5
    assert open_checkpoint(path).progress.loss == 1.0


def test_a_resume_clears_leftovers_and_sets_damaged_checkpoints_aside(claim, capsys):
    save_steps("run", 1, 2, 3)
    os.truncate("run/ep0-ba2/run_state.json", 1)
    os.remove("run/ep0-ba3/manifest.json")
    for name in ("ep0-ba3/.run_state.json.0123abcd.partial", ".llmft-files.json.0123abcd.partial", "ep0-ba3/notes.txt"):
        Path("run", name).touch()
    folder = claim("run")
    folder.discard_after(1)
    notices = capsys.readouterr().err
    assert "ep0-ba2 in run will be removed at" in notices and "an unfinished save left in run/ep0-ba3" in notices
    assert_holds(newest_checkpoint("run"), 1)
    assert "ep0-ba2" not in capsys.readouterr().err
    save_steps("run", 4)
    folder.release()
    assert [name for name in files_below("run") if not name.startswith(("ep0-ba1", "ep0-ba4"))] == ["ep0-ba3/notes.txt"]
    assert_holds(open_checkpoint("run/ep0-ba1"), 1)


def test_small_files(path, claim):
    folder = claim(path)
    assert folder.is_local == (path == "runs/one")
    assert folder.read_file("metrics.jsonl") is None
    folder.write_file("metrics.jsonl", b"{}\n")
    assert folder.read_file("metrics.jsonl") == b"{}\n"
