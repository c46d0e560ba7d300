"""Shrinks the sizes by which files are cut, so that a few records make several blocks, pieces and seek points."""

import contextlib
from unittest import mock

SIZES = {
    "jaxshard._formats.jsonl.index.BLOCK_BYTES": 800,
    "jaxshard._formats.tar.index.BLOCK_BYTES": 30_000,
    "jaxshard._formats.tar.index.SEEK_BYTES": 15_000,
    "jaxshard._formats.tfrecord.index.BLOCK_BYTES": 8000,
    "jaxshard._formats.lerobot.source._BLOCK_BYTES": 2000,
    "jaxshard._formats.framed.Framed.seek_bytes": 100_000,  # gzip has a point every 64 KiB, so some keep no lead.
    "jaxshard._formats.tar.format.Tar.seek_bytes": 100_000,
    "jaxshard._indexes.pieces.PIECE_BYTES": 1500,
    "jaxshard._indexes.pieces._KEPT_SHARE": 10,
    "jaxshard._write.plan.LEAST_TASK_BYTES": 1,
    "jaxshard._write.plan.PIECE_BYTES": 1000,
    "jaxshard._write.plan.GROUP_BYTES": 2000,
}


@contextlib.contextmanager
def sizes():
    with contextlib.ExitStack() as stack:
        for name, size in SIZES.items():
            stack.enter_context(mock.patch(name, size))
        yield
