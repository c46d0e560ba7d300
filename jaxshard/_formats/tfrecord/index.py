"""A shard's index: the size and checksum of each record, by block. docs/formats.md has the layout."""

import itertools
import zlib

import numpy as np

from jaxshard._digest import digest
from jaxshard._formats.format import BLOCK_BYTES
from jaxshard._formats.tfrecord import frames
from jaxshard._formats.tfrecord.survey import Survey
from jaxshard._indexes.file import Index
from jaxshard._integers import run_starts
from jaxshard._storage.compression import is_compressed, is_zlib
from jaxshard._storage.file import File
from jaxshard._storage.unpacking import unpacked

BLOCK = np.dtype([("records", "<u4"), ("bytes", "<u4"), ("checksum", "<u4")])
RECORD = np.dtype([("size", "<u4"), ("checksum", "<u4")])


def _is_packed(file: File) -> bool:
    head = file.read(0, frames.HEAD)
    looks_packed = is_compressed(head) or is_zlib(head)  # So can a record's length.
    return looks_packed and not frames.starts_with_frame(head)


def _blocks(records: np.ndarray) -> np.ndarray:
    """A block is the records whose frames start in the same `BLOCK_BYTES` of the unpacked file."""
    bounds = np.append(0, np.cumsum(records["size"].astype(np.int64) + frames.OVERHEAD))
    cuts = [*run_starts(bounds[:-1] // BLOCK_BYTES).tolist(), len(records)]
    blocks = [
        (stop - start, bounds[stop] - bounds[start], zlib.crc32(records[start:stop].tobytes()))
        for start, stop in itertools.pairwise(cuts)
    ]
    return np.array(blocks, BLOCK)


def build(file: File, max_unpacked: int | None, allow_truncated: bool, surveyed: bool) -> Index:
    packed = _is_packed(file)
    plain = unpacked(file, max_unpacked, allow_truncated=allow_truncated) if packed else file
    scan = frames.Scan(plain, file.name)
    survey = Survey(file.name)
    pieces = []
    for run in scan:
        piece = np.empty(len(run.records), RECORD)
        piece["size"] = list(map(len, run.records))
        piece["checksum"] = run.checksums
        pieces.append(piece.tobytes())
        if surveyed:
            survey.add(run)
    body = b"".join(pieces)
    summary = {
        "unpacked": plain.size if packed else None,
        "digest": digest(body),
        "cut": scan.cut,
        "features": survey.features,
        "regular": survey.regular,
    }
    return Index(summary, _blocks(np.frombuffer(body, RECORD)).tobytes(), body)
