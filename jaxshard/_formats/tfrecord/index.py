"""Builds a shard's index: the size and checksum of each record, by block.

A file is a row of frames. Each is a length (u64), its checksum, a record, and the record's checksum (u32).

Index `examples` and `tfrecord`, one for each TFRecord shard. The first has a survey of the features in its summary;
TFDS needs none.
- Table, by block: records, bytes, page checksum (u32 each).
- Page, by record: size, checksum (u32 each).
"""

import functools
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import run_starts
from jaxshard._common.threads import pause
from jaxshard._formats.tfrecord import examples
from jaxshard._formats.tfrecord.examples import KINDS, FeaturesByKind
from jaxshard._indexes.index import Index
from jaxshard._storage.compression import is_compressed
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE
from jaxshard._views.view import BLOCK_BYTES

HEAD = 12
OVERHEAD = HEAD + 4
MAX_RECORD = 1 << 30
_SHIFT = 0xA282EAD8
_LOCAL_PIECE = 1 << 20
_HEAD = struct.Struct("<QI")

MAX_FEATURES = 4096
_BYTES_OBJECT = 48

BLOCK = np.dtype([("records", "<u4"), ("bytes", "<u4"), ("page_checksum", "<u4")])
RECORD = np.dtype([("size", "<u4"), ("checksum", "<u4")])


def build(file: File, surveyed: bool, growth: int) -> Index:
    scan = Scan(file)
    survey = Survey(file.name)
    pieces = []
    for scanned in scan:
        piece = np.empty(len(scanned.records), RECORD)
        piece["size"] = list(map(len, scanned.records))
        piece["checksum"] = scanned.checksums
        pieces.append(piece.tobytes())
        if surveyed:
            survey.add(scanned)
    body = b"".join(pieces)
    summary = {
        "unpacked": None,
        "digest": digest(body),
        "cut": scan.cut,
        "features": survey.features,
        "regular": survey.regular,
    }
    return Index(summary, _blocks(np.frombuffer(body, RECORD), BLOCK_BYTES * growth).tobytes(), body)


def is_packed(file: File) -> bool:
    head = file.read(0, HEAD)
    return is_compressed(head) and not starts_with_frame(head)  # A record's length can look like a signature.


def _blocks(records: np.ndarray, block_bytes: int) -> np.ndarray:
    """Returns the table. A block has the records whose frames start in the same `block_bytes` of the unpacked file."""
    bounds = np.append(0, np.cumsum(records["size"].astype(np.int64) + OVERHEAD))
    cuts = [*run_starts(bounds[:-1] // block_bytes).tolist(), len(records)]
    blocks = [
        (stop - start, bounds[stop] - bounds[start], zlib.crc32(records[start:stop].tobytes()))
        for start, stop in itertools.pairwise(cuts)
    ]
    return np.array(blocks, BLOCK)


def checksums(records: Sequence[bytes]) -> np.ndarray:
    """Returns each record's CRC-32C, rotated and shifted as TFRecord stores it."""
    plain = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    return (plain >> 15 | plain << 17) + np.uint32(_SHIFT)


def unmasked(stored: np.ndarray) -> np.ndarray:
    """Returns the plain CRC-32C of each of these `checksums`."""
    rotated = stored - np.uint32(_SHIFT)
    return rotated << 15 | rotated >> 17


@functools.lru_cache(1 << 16)
def _length_checksum(length: int) -> int:
    plain = google_crc32c.value(length.to_bytes(8, "little"))
    return ((plain >> 15 | plain << 17) + _SHIFT) % 2**32


def starts_with_frame(head: bytes) -> bool:
    if len(head) < HEAD:
        return False
    length, checksum = _HEAD.unpack_from(head)
    return bool(checksum == _length_checksum(length))


class Scanned(NamedTuple):
    """Holds the consecutive records of one read, whose checksums are right."""

    first: int
    records: list[bytes]
    checksums: np.ndarray


class Scan:
    """Iterates over a file's records. Afterwards, `cut` says where the file stops short, if it does."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._name = file.name
        self.cut: str | None = None

    def __iter__(self) -> Iterator[Scanned]:
        file = self._file
        piece = PIECE if file.store.remote else _LOCAL_PIECE
        data = b""
        offset = 0  # Of `data` in the file.
        count = 0
        needed = OVERHEAD  # The least that the next frame takes.
        while file.reach(offset + needed) == offset + needed:
            pause()
            data += file.read(offset + len(data), max(piece, needed - len(data)))
            scanned, used, needed = self._whole_frames(data, offset, count)
            yield scanned
            data = data[used:]
            offset += used
            count += len(scanned.records)
        if offset < (size := file.reach(offset + needed)):
            self.cut = f"record {count:,}, at byte {offset:,}, lacks {offset + needed - size:,} bytes or more"

    def _whole_frames(self, data: bytes, offset: int, first: int) -> tuple[Scanned, int, int]:
        """Returns the whole frames in `data`, the bytes that they take, and the least that the next one does."""
        records: list[bytes] = []
        stored = []
        at = 0
        needed = OVERHEAD
        while at + HEAD <= len(data):
            length, checksum = _HEAD.unpack_from(data, at)
            if checksum != _length_checksum(length):
                raise self._damaged(first + len(records), offset + at, "its length")
            if length > MAX_RECORD:
                raise Error(
                    f"Record {first + len(records):,} of {self._name} has {show_size(length)}; the limit is 1 GiB. "
                    "Write it as several records."
                )
            stop = at + HEAD + length
            if stop + 4 > len(data):
                needed += length
                break
            records.append(data[at + HEAD : stop])
            stored.append(data[stop : stop + 4])
            at = stop + 4
        found = checksums(records)
        for wrong in np.flatnonzero(found != np.frombuffer(b"".join(stored), "<u4")).tolist():
            start = offset + sum(map(len, records[:wrong])) + wrong * OVERHEAD
            raise self._damaged(first + wrong, start, "its content")
        return Scanned(first, records, found), at, needed

    def _damaged(self, record: int, offset: int, part: str) -> Error:
        if not offset and part == "its length":
            return Error(
                f"{self._name} is not a TFRecord file, or its first bytes are damaged. Check the paths and format=."
            )
        return Error(
            f"Record {record:,} of {self._name}, at byte {offset:,}, is damaged: {part} fails its checksum. "
            "Fetch the file again."
        )


class Survey:
    """Tallies what a shard's records hold. An Example has no schema, so this stands in for one.

    `features` has a tally for each name in each of `examples.PARTS`, as JSON values:

    records: How many have it.
    least, most: The values in one of its Features. Without any Feature, `least` is None.
    bytes: What all those values take in memory.
    kinds: For each kind of list that it has, the first record with such values, or None if all are empty.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self.features: dict[str, dict[str, dict[str, Any]]] = {part: {} for part in examples.PARTS}
        self.regular = True

    def add(self, scanned: Scanned) -> None:
        records: list[Any] = list(map(examples.regular, scanned.records))
        if None in records:
            raise examples.another_message(f"Record {scanned.first + records.index(None):,} of {self._file}")
        self.regular &= list(map(len, records)) == list(map(len, scanned.records))
        for part, found in examples.parts_of(examples.BOUNDARY.join(records)).items():
            for name in found.names():
                rows, features = found.find(name)
                numbers = (scanned.first + rows).tolist()
                tally = self._tally(part, name)
                tally["records"] += len(numbers)
                if part == "feature_lists":
                    steps = list(map(examples.steps_of, features))
                    numbers = [number for number, ours in zip(numbers, steps, strict=True) for _ in ours]
                    features = list(itertools.chain.from_iterable(steps))
                _add_features(tally, numbers, features)

    def _tally(self, part: str, name: str) -> dict[str, Any]:
        examples.check_name(name, self._file)
        tallies = self.features[part]
        if name not in tallies and len(tallies) == MAX_FEATURES:
            raise Error(
                f"{self._file} has more than {MAX_FEATURES:,} different features, such as {name!r}. "
                "Write it again with the same names in all records."
            )
        return tallies.setdefault(name, {"records": 0, "least": None, "most": 0, "bytes": 0, "kinds": {}})


def _kind_number(feature: bytes) -> int:
    """Returns its kind's place in `KINDS`, from 1, which protobuf's first tag holds. It is 0 if it has no kind."""
    return feature[0] >> 3 if feature else 0


def _add_features(tally: dict[str, Any], records: list[int], features: list[bytes]) -> None:
    """`records` has the number of each Feature's record."""
    lists = FeaturesByKind.FromString(b"".join(features))
    counts = [0] if b"" in features else []
    for number, kind in enumerate(KINDS, 1):
        if not (ours := [len(each.value) for each in getattr(lists, kind)]):
            continue
        if tally["kinds"].setdefault(kind, None) is None and any(ours):
            holders = [record for record, each in zip(records, features, strict=True) if _kind_number(each) == number]
            tally["kinds"][kind] = next(itertools.compress(holders, ours))
        if kind == "bytes_list":
            tally["bytes"] += sum(map(len, features)) + _BYTES_OBJECT * sum(ours)
        else:
            tally["bytes"] += sum(ours) * (4 if kind == "float_list" else 8)
        counts += ours
    if counts:
        tally["least"] = min(counts) if tally["least"] is None else min(tally["least"], min(counts))
        tally["most"] = max(tally["most"], max(counts))
