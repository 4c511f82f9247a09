"""Reads the files of an offline wandb run."""

import struct

from wandb.proto import wandb_internal_pb2


def records(path):
    """wandb's file is a LevelDB log: 32 KiB blocks of fragments, each with a checksum, a length and a kind."""
    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(parts)
            parts = b""
