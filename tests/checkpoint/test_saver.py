import errno
import itertools
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from llmft.checkpoint.reader import newest_checkpoint, open_checkpoint
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saver import Saver
from llmft.distributed.topology import Topology
from llmft.errors import CheckpointError, StorageError, TrainingError
from llmft.io import storage
from llmft.types.shards import Shard
from tests.checkpoint.states import (
    assert_holds,
    files_below,
    join,
    names_in,
    save_steps,
    shard_of,
    state_at,
    tensors_at,
)
from tests.support.running import on_ranks

pytest_plugins = ["tests.support.s3"]


def saver_for(folder="run", keep=-1):
    return Saver(RunFolder(folder, Topology()), Topology(), keep)


def save_by_rows(folder):
    topology = join()
    run_folder = RunFolder(folder, topology)
    run_folder.claim()
    saver = Saver(run_folder, topology, -1)
    for step in (1, 2):
        saver.save(state_at(step, rank=topology.rank, ranks=topology.world_size))
        topology.sum(torch.ones(1))  # training's own collectives go on meanwhile
    saver.wait()
    run_folder.release()


def load_by_columns(folder, step):
    topology = join()
    checkpoint = open_checkpoint(folder, topology.channel)
    for name, expected in tensors_at(step).items():
        wanted, shard = (
            shard_of(tensor, topology.rank, 2, axis=-1) for tensor in (expected, torch.zeros_like(expected))
        )
        checkpoint.read_into(name, shard)
        assert torch.equal(shard.pieces[0].data, wanted.pieces[0].data)


@pytest.mark.parametrize("place", ["local", "s3"])
def test_three_ranks_write_rows_and_two_agree_on_a_whole_checkpoint_and_read_columns(place, request):
    folder = "run" if place == "local" else request.getfixturevalue("bucket") + "/run"
    on_ranks(save_by_rows, folder, ranks=3).ok()
    assert names_in(folder) == ["ep0-ba1", "ep0-ba2"]
    assert len(storage.glob(f"{folder}/ep0-ba2/model-rank*")) == 3
    assert_holds(open_checkpoint(folder), 2)
    damaged = f"{folder}/ep0-ba2/model-rank00002-000.safetensors"
    storage.write_bytes(damaged, storage.read_bytes(damaged)[:-2] + b"??")
    result = on_ranks(load_by_columns, folder, 1, ranks=2).ok()
    assert result.stderr.count(f"{damaged} does not match its checksum") == 1


def test_training_waits_only_for_the_copy():
    saver, state, may_finish, seen = saver_for(), state_at(1), threading.Event(), []

    def before_manifest():
        assert may_finish.wait(30)
        seen.extend(os.listdir("run/ep0-ba1"))

    saver.save(state, before_manifest)
    for shard in state.tensors.values():
        shard.pieces[0].data.zero_()
    saver.check()
    assert newest_checkpoint("run") is None
    may_finish.set()
    saver.wait()
    assert set(os.listdir("run/ep0-ba1")) - set(seen) == {"manifest.json"}
    assert_holds(open_checkpoint("run"), 1)


def test_pieces_that_leave_a_gap_fail_the_save():
    saver = saver_for()
    saver.save(state_at(1, rank=0, ranks=2))
    with pytest.raises(TrainingError, match="values of model/"):
        saver.wait()
    assert not names_in("run")


def fill_the_disk_in_the_second_save():
    saver = saver_for(keep=1)
    saver.save(state_at(1))
    saver.wait()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    saver.save(state_at(2, {"model/a": Shard.of_whole(torch.ones(9)), "optimizer/a": Shard.of_whole(torch.ones(9999))}))
    saver.wait()


def test_keep_one_and_the_disk_fills_during_the_second_save():
    result = on_ranks(fill_the_disk_in_the_second_save)
    assert result.status != 0
    assert "cannot write run/ep0-ba2/optimizer-rank00000-000.safetensors" in result.stderr
    assert names_in("run") == ["ep0-ba1"]
    assert_holds(open_checkpoint("run"), 1)


def fail_on_rank_one(failure, kind):
    topology = join()
    saver = Saver(RunFolder("run", topology), topology, 1)

    def fail(descriptor):
        raise failure

    if topology.rank == 1:
        os.fsync = fail
    saver.save(state_at(1, rank=topology.rank, ranks=2))
    with pytest.raises(kind, match=r"(?s)rank 1.*the writer broke"):
        for _ in range(1000):
            saver.check()
            time.sleep(0.01)
    with pytest.raises(kind):
        saver.save(state_at(2))


@pytest.mark.parametrize(
    ("failure", "kind"),
    [(OSError(errno.EIO, "the writer broke"), StorageError), (MemoryError("the writer broke"), TrainingError)],
)
def test_every_rank_raises_the_error_of_one_ranks_writer(failure, kind):
    on_ranks(fail_on_rank_one, failure, kind, ranks=2).ok()
    assert newest_checkpoint("run") is None


@pytest.mark.parametrize("place", ["local", "s3"])
def test_retention_keeps_the_newest_and_the_best(place, request):
    folder = "run" if place == "local" else request.getfixturevalue("bucket") + "/run"
    save_steps(folder, 7, 8, 9, 10, 11, keep=2, best_step=8)
    assert set(names_in(folder)) == {"ep0-ba8", "ep0-ba10", "ep0-ba11"}


def test_retention_does_not_count_a_broken_checkpoint():
    save_steps("run", 1, 2)
    os.truncate("run/ep0-ba2/run_state.json", 5)
    save_steps("run", 3, keep=2)
    assert_holds(open_checkpoint("run/ep0-ba1"), 1)


def test_retention_touches_only_what_llmft_wrote():
    save_steps("run", 1)
    save_steps("elsewhere", 2, 4)
    theirs = [
        "ep0-ba1/notes.txt",
        "ep0-ba1/model.safetensors",
        "ep0-ba0/manifest.json",
        "ep0-ba0/__0_0.distcp",
        "a.txt",
    ]
    for name in theirs:
        storage.write_bytes(f"run/{name}", b"mine")
    shutil.copytree("elsewhere/ep0-ba2", "run/ep0-ba1-copy")
    for name in ("ep0-ba2", "ep0-ba4"):
        os.symlink(f"../elsewhere/{name}", f"run/{name}")
    elsewhere = files_below("elsewhere")
    save_steps("run", 3, 4, keep=1)
    assert [name for name in files_below("run") if not name.startswith(("ep0-ba4", "ep0-ba1-"))] == sorted(theirs)
    assert files_below("elsewhere") == elsewhere
    assert_holds(open_checkpoint("run/ep0-ba1-copy"), 2)


def test_a_store_that_refuses_removal_does_not_fail_the_run(bucket, s3_server, capsys):
    s3_server.denied_methods = ("DELETE",)
    save_steps(f"{bucket}/run", 1, 2, keep=1)
    assert "ep0-ba2 is saved, but older checkpoints were not removed" in capsys.readouterr().err
    assert_holds(open_checkpoint(f"{bucket}/run"), 2)


def test_the_folder_is_sound_at_every_moment_of_a_run(monkeypatch):
    """A copy before each rename and removal is what a kill at that moment would leave."""
    save_steps("run", 1, 2, 3, loss=9.0)
    moments = itertools.count()

    def after_a_copy(operation):
        def run(*arguments):
            shutil.copytree("run", f"killed/{next(moments):03}")
            operation(*arguments)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "remove", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        RunFolder("run", Topology()).discard_after(1)
        save_steps("run", 2, keep=1, loss=2.0)
        save_steps("run", 2, 4, keep=1, loss=1.0)

    newest = []
    for folder in sorted(map(str, Path("killed").iterdir())):
        for manifest in Path(folder).glob("*/manifest.json"):
            assert_holds(open_checkpoint(manifest.parent), int(manifest.parent.name.removeprefix("ep0-ba")))
        progress = newest_checkpoint(folder).progress
        newest.append((progress.step, progress.loss))
        RunFolder(folder, Topology()).discard_after(progress.step)
        save_steps(folder, 5, keep=1)
        assert files_below(folder) == [name.replace("ba4", "ba5") for name in files_below("run")]
    assert [key for key, _ in itertools.groupby(newest)] == [(3, 9.0), (1, 9.0), (2, 2.0), (2, 1.0), (4, 1.0)]


def test_a_run_that_lost_its_folder_saves_nothing():
    folder = RunFolder("run", Topology())
    folder.claim()
    lock = Path("run/.llmft-lock.json")
    lock.write_text(lock.read_text().replace('"token":"', '"token":"another'))
    saver = Saver(folder, Topology(), 1)
    saver.save(state_at(1))
    with pytest.raises(CheckpointError, match="has taken over run"):
        saver.wait()
    folder.release()
    assert os.listdir("run") == [lock.name]
