"""Saves in the background. Training waits only for the previous save to finish, and for the copy to host memory."""

import os
import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from llmft import console, stalls, storage
from llmft.checkpoint import catalog, manifest, tensor_files
from llmft.checkpoint.agreement import on_every_rank, on_first_rank
from llmft.checkpoint.manifest import MANIFEST, FileRecord, Manifest, RunState
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import TrainState
from llmft.checkpoint.tensor_files import HostPiece
from llmft.errors import Damage, LlmftError, TrainingError
from llmft.topology import Topology


class Saver:
    def __init__(self, run_folder: RunFolder, topology: Topology, keep: int, loaded: str | None = None) -> None:
        """Collective.

        `keep` is how many checkpoints to keep, or -1 for all. `loaded` is the name of one in this folder that the
        recipe's `load_path` names, which is neither removed nor overwritten.
        """
        self._folder = run_folder
        self._keep, self.loaded = keep, loaded
        self._channel = topology.new_channel()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def save(self, state: TrainState, before_manifest: Callable[[], None] | None = None) -> str:
        """Start a save, and return the path that the checkpoint will have. Collective.

        Rank 0 calls `before_manifest` in the background, when all shards are written.
        """
        self.wait()
        progress = state.progress
        name = catalog.checkpoint_name(progress.epoch, progress.step)
        with stalls.watched(f"copying its part of {name} to host memory"):
            pieces = tensor_files.copy_to_host(state.tensors)
        run_state = RunState(identity=state.identity, progress=progress, recipe=state.recipe).model_copy(deep=True)
        arguments = (name, pieces, run_state, dict(state.tokenizer_files), before_manifest)
        # The thread is a daemon so that a run can stop at once. That is safe: a save without its manifest is ignored.
        self._thread = threading.Thread(target=self._write_or_fail, args=arguments, name="llmft-save", daemon=True)
        self._thread.start()
        return storage.join(self._folder.path, name)

    def check(self) -> None:
        """Raise if a save has failed on any rank. Not collective, and never waits."""
        if self._failure:
            raise self._failure
        self._folder.require_claim()

    def wait(self) -> None:
        """Return when the last save is whole, or raise its error."""
        if self._thread:
            self._thread.join()
            self._thread = None
        self.check()

    def _write_or_fail(self, name: str, *arguments: Any) -> None:
        try:
            self._write(name, *arguments)
        except BaseException as error:
            if self._channel.rank == 0 and self._folder.is_local:  # the disk may be full
                with suppress(Exception):
                    self._folder.require_claim(look=True)
                    catalog.sweep(storage.join(self._folder.path, name))
            self._failure = error

    def _write(
        self,
        name: str,
        pieces: list[HostPiece],
        run_state: RunState,
        tokenizer_files: dict[str, bytes],
        before_manifest: Callable[[], None] | None,
    ) -> None:
        path = storage.join(self._folder.path, name)
        take = on_first_rank(self._channel, lambda: self._prepare(path))

        def write_my_files() -> dict[str, Any]:
            files: dict[str, Any] = {}
            for group, number, data in tensor_files.serialize(pieces):
                files |= _write_file(path, manifest.tensor_file(group, self._channel.rank, number, take), data)
            pieces.clear()
            if self._channel.rank == 0:
                files |= _write_file(path, manifest.state_file(take), run_state.model_dump_json(indent=1).encode())
                files |= _write_file(path, manifest.tokenizer_file(take), manifest.pack_files(tokenizer_files))
            return files

        files_by_rank = on_every_rank(self._channel, write_my_files)

        @stalls.watched(f"completing {path}")
        def finish() -> None:
            listing = Manifest.of({file: record for files in files_by_rank for file, record in files.items()})
            _require_whole_tensors(path, listing)
            self._folder.require_claim(look=True)
            if before_manifest:
                before_manifest()
            storage.write_bytes(storage.join(path, MANIFEST), listing.model_dump_json(indent=1).encode())
            try:
                catalog.sweep(path)
                catalog.tidy(self._folder.path, name, self._keep, run_state.progress.best_step, self.loaded)
            except LlmftError as error:
                console.warn(f"{name} is saved, but older checkpoints were not removed: {error}")

        on_first_rank(self._channel, finish)

    def _prepare(self, path: str) -> int:
        """Creates the checkpoint's folder, and returns the take number for this save's file names."""
        with stalls.watched(f"creating {path}"):
            self._folder.require_claim(look=True)
            if os.path.islink(path):  # writing through it would replace a checkpoint somewhere else
                os.rename(path, f"{path}.link")
            elif posixpath.basename(path) == self.loaded:
                catalog.set_aside_if_discarded(self._folder.path, self.loaded)
            storage.make_folder(path)
            return manifest.next_take([entry.name for entry in storage.list_folder(path)])


def _write_file(checkpoint: str, name: str, data: bytes) -> dict[str, Any]:
    path = storage.join(checkpoint, name)
    with stalls.watched(f"writing {path}"):
        storage.write_bytes(path, data)
    return {name: FileRecord.of(data).model_dump()}


def _require_whole_tensors(checkpoint: str, listing: Manifest) -> None:
    """Find out now, and not at the resume, if the ranks' pieces leave a gap."""
    names = [name for name in listing.files if name.endswith(".safetensors")]
    try:
        with ThreadPoolExecutor(8) as pool:
            headers = pool.map(lambda name: tensor_files.read_header(checkpoint, name, listing.files[name].size), names)
            tensor_files.pieces_by_name(checkpoint, (piece for header in headers for piece in header))
    except Damage as damage:
        raise TrainingError(f"the save is not whole: {damage}.") from None
