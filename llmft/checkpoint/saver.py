"""Saves in the background. Training waits only for the previous save to finish, and for the copy to host memory."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmft.checkpoint import catalog, manifest, tensor_files
from llmft.checkpoint.manifest import MANIFEST, FileRecord, Manifest, RunState
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import TrainState
from llmft.checkpoint.tensor_files import OTHER, HostPiece
from llmft.distributed.agreement import on_every_rank, on_first_rank
from llmft.distributed.topology import Topology
from llmft.errors import Damage, LlmftError, TrainingError
from llmft.io import console, stalls, storage


@dataclass(frozen=True)
class _Save:
    """All that the background thread needs for one save. It holds copies, so that training can go on meanwhile."""

    slot: catalog.Slot
    tensor_files: dict[tuple[str, int], list[HostPiece]]
    """The pieces in each of this rank's files, by the file's group and number."""
    run_state: RunState
    tokenizer_files: dict[str, bytes]
    reused: dict[str, FileRecord]
    """The files of an earlier save of this step that have not changed, and so are not written again."""
    before_manifest: Callable[[], None] | None
    is_autosave: bool
    is_breaking_off: bool


class Saver:
    """Writes a run's checkpoints, one at a time. Each rank writes its own shards, and rank 0 then the manifest."""

    def __init__(self, run_folder: RunFolder, topology: Topology, keep: int, loaded: str | None = None) -> None:
        """Every rank must make its saver at the same point, since the savers get a channel of their own.

        `keep` is how many checkpoints to keep, or -1 for all. `loaded` is the name of one in this folder that the
        recipe's `load_path` names, which is neither removed nor overwritten.
        """
        self._folder = run_folder
        self._keep = keep
        self.loaded = loaded
        self.channel = topology.new_channel()
        """The channel of the background threads. Others may use it between `wait` and the next `save`."""
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._last: tuple[str, Manifest] | None = None
        """The last save's name and files, once it is whole."""

    def save(
        self,
        state: TrainState,
        before_manifest: Callable[[], None] | None = None,
        *,
        is_autosave: bool = False,
        is_breaking_off: bool = False,
        has_same_weights: bool = False,
    ) -> str:
        """Starts a save, and returns the path that the checkpoint will have. Every rank must call this.

        Rank 0 calls `before_manifest` in the background, when all shards are written. With `has_same_weights`, as after
        the evaluation of a step that was just saved, only the counters and the hooks' state are written again.
        A run that `is_breaking_off` may have been a mistake, so it spares the checkpoints of the run it replaces.
        """
        self.wait()
        progress = state.progress
        tensors = state.tensors
        reused = {}
        name = catalog.checkpoint_name(progress.epoch, progress.step)
        if has_same_weights and self._last and self._last[0] == name:
            _, earlier = self._last
            changing = (earlier.state_file, f"{OTHER}-")
            reused = {file: record for file, record in earlier.files.items() if not file.startswith(changing)}
            tensors = {key: shard for key, shard in tensors.items() if tensor_files.group_of(key) == OTHER}
        with stalls.watched(f"copying its part of {name} to host memory"):
            pieces = tensor_files.copy_to_host(tensors)
        save = _Save(
            slot=catalog.Slot(progress.step, progress.epoch, name, storage.join(self._folder.path, name)),
            tensor_files=tensor_files.into_files(pieces),
            run_state=RunState(identity=state.identity, progress=progress, recipe=state.recipe).model_copy(deep=True),
            tokenizer_files=dict(state.tokenizer_files),
            reused=reused,
            before_manifest=before_manifest,
            is_autosave=is_autosave,
            is_breaking_off=is_breaking_off,
        )
        self._last = None
        # The thread is a daemon so that a run can stop at once. That is safe: a save without its manifest is ignored.
        self._thread = threading.Thread(target=self._write_or_fail, args=(save,), name="llmft-save", daemon=True)
        self._thread.start()
        return save.slot.path

    def check(self) -> None:
        """Raises if a save has failed on any rank, or if the folder is lost. This never waits."""
        if self._failure:
            raise self._failure
        self._folder.require_claim()

    def wait(self) -> None:
        """Returns when the last save is whole, or raises its error. After that, another save may be tried."""
        if self._thread:
            self._thread.join()
            self._thread = None
        failure = self._failure
        self._failure = None
        if failure:
            raise failure

    def _write_or_fail(self, save: _Save) -> None:
        try:
            self._write(save)
        except BaseException as error:
            if self.channel.rank == 0 and self._folder.is_local:  # the disk may be full
                with suppress(Exception):
                    self._folder.require_claim(look=True)
                    catalog.sweep(self._folder.record, save.slot)
            self._failure = error

    def _write(self, save: _Save) -> None:
        path = save.slot.path
        rank = self.channel.rank
        planned = self.channel.gather(list(save.tensor_files))
        take, state_file = on_first_rank(self.channel, lambda: self._prepare(save, planned))

        def write_my_files() -> dict[str, Any]:
            files: dict[str, Any] = {}
            for group, number in list(save.tensor_files):
                data = tensor_files.serialize(save.tensor_files.pop((group, number)))
                files |= _write_file(path, manifest.tensor_file(group, rank, number, take), data)
            if rank == 0:
                files |= _write_file(path, state_file, save.run_state.model_dump_json(indent=1).encode())
            if rank == 0 and not save.reused:
                files |= _write_file(path, manifest.tokenizer_file(take), manifest.pack_files(save.tokenizer_files))
            return files

        written: dict[str, Any] = {}
        for files_of_rank in on_every_rank(self.channel, write_my_files):
            written |= files_of_rank
        listing = Manifest.of(save.reused | written, save.is_autosave)
        on_first_rank(self.channel, lambda: self._complete(save, listing))
        self._last = save.slot.name, listing

    def _prepare(self, save: _Save, planned: list[list[tuple[str, int]]]) -> tuple[int, str]:
        """Creates the checkpoint's folder, and records the files that each rank is about to write.

        Returns the take number for their names, and the name of the state's file.
        """
        slot = save.slot
        record = self._folder.record
        with stalls.watched(f"creating {slot.path}"):
            self._folder.require_claim(look=True)
            if storage.is_link(slot.path):  # writing through it would replace a checkpoint somewhere else
                catalog.set_aside(slot.path, "link")
            elif slot.name == self.loaded and slot in catalog.discarded_slots(self._folder.path):
                target = catalog.set_aside(slot.path, "loaded")
                console.notice(f"this run now saves {slot.path} itself, so load_path's checkpoint is now {target}")
            if not (replaced := catalog.listed_files(slot)):
                record.require_listed([f"{slot.name}/{MANIFEST}"])
            present = [entry.name for entry in storage.list_folder(slot.path)]
            take = manifest.next_take(present)
            # If an evaluation or an export is due, this step will be saved again. This state's file then gets a take
            # number, which leaves the plain name for the final one.
            state_files = map(manifest.state_file, itertools.count(2 if save.run_state.progress.has_work_due else 1))
            state_file = next(name for name in state_files if name not in present)
            names = [MANIFEST, state_file, manifest.tokenizer_file(take)]
            for rank, files in enumerate(planned):
                names += [manifest.tensor_file(group, rank, number, take) for group, number in files]
            record.add([*replaced, *(f"{slot.name}/{name}" for name in names)])
            storage.make_folder(slot.path)
            return take, state_file

    def _complete(self, save: _Save, listing: Manifest) -> None:
        """Writes the manifest, which makes the folder a checkpoint, and then removes what is no longer needed."""
        slot = save.slot
        record = self._folder.record
        with stalls.watched(f"completing {slot.path}"):
            _require_whole_tensors(slot.path, listing)
            self._folder.require_claim(look=True)
            if save.before_manifest:
                save.before_manifest()
            storage.write_bytes(storage.join(slot.path, MANIFEST), listing.model_dump_json(indent=1).encode())
            try:
                catalog.sweep(record, slot)
                if not save.is_breaking_off:
                    catalog.remove_discarded(record, (slot.name, self.loaded))
                catalog.tidy(record, slot.name, self._keep, save.run_state.progress.best_step, self.loaded)
            except LlmftError as error:
                console.warn(f"{slot.name} is saved, but older checkpoints were not removed: {error}")


def _write_file(checkpoint: str, name: str, data: bytes) -> dict[str, Any]:
    path = storage.join(checkpoint, name)
    with stalls.watched(f"writing {path}"):
        storage.write_bytes(path, data)
    return {name: FileRecord.of(data).model_dump()}


def _require_whole_tensors(checkpoint: str, listing: Manifest) -> None:
    """Raises if the ranks' pieces leave a gap in a tensor, which would otherwise show only at the resume."""
    names = [name for name in listing.files if name.endswith(".safetensors")]
    try:
        with ThreadPoolExecutor(8) as pool:
            headers = pool.map(lambda name: tensor_files.read_header(checkpoint, name, listing.files[name].size), names)
            tensor_files.pieces_by_name(checkpoint, (piece for header in headers for piece in header))
    except Damage as damage:
        raise TrainingError(f"the save is not whole: {damage}.") from None
