"""A file's index: its schema, and where every buffer of every batch lies. docs/formats.md has the layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._formats.arrow import layout
from jaxshard._formats.arrow.flatbuffer import Table
from jaxshard._formats.arrow.layout import Node
from jaxshard._formats.arrow.messages import DICTIONARY_BATCH, RECORD_BATCH, Message, Messages
from jaxshard._formats.files import blame
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import KeptIndex
from jaxshard._storage.file import File
from jaxshard._storage.scattered import read_ranges

MAX_ROWS = 2**31
CODECS = (None, "lz4", "zstd")
RECORDS, DICTIONARY, DELTA = range(3)  # The kinds of batch. A delta adds to the dictionary before it.
BATCH = np.dtype([("kind", "u1"), ("dictionary", "<i8"), ("rows", "<i8"), ("arrays", "<u4")])
ARRAY = np.dtype([("length", "<i8"), ("nulls", "<i8"), ("buffers", "<u4")])
BUFFER = np.dtype([("offset", "<i8"), ("stored", "<i8"), ("size", "<i8"), ("codec", "u1")])
_MOST_RATIO = 1 << 16  # Neither codec can shrink anything as much.
_SAMPLE = 1024
# The fields of Message.fbs's RecordBatch, and of its DictionaryBatch.
_LENGTH, _NODES, _BUFFERS, _COMPRESSION, _VARIADIC_BUFFER_COUNTS = range(5)
_ID, _DATA, _IS_DELTA = range(3)


class Tables(NamedTuple):
    """Of BATCH, ARRAY and BUFFER, in the file's order. A batch counts its arrays, and an array its buffers."""

    batches: np.ndarray
    arrays: np.ndarray
    buffers: np.ndarray


class _Shape:
    """What the schema says of every record batch, or of every batch of one dictionary."""

    def __init__(self, columns: Sequence[Node]) -> None:
        nodes = [node for column in columns for node in column.walk()]
        self.columns = [column.number for column in columns]
        self.buffers = np.array([node.buffers for node in nodes], np.int64)
        self.views = [node.number for node in nodes if node.is_view]


def _arrays_of(batch: Table, shape: _Shape, rows: int) -> np.ndarray:
    lengths, nulls = batch.array(_NODES, "<2i8").T
    counts = shape.buffers.copy()
    counts[shape.views] += batch.array(_VARIADIC_BUFFER_COUNTS, "<u8").astype(np.uint32)
    buffers = len(batch.array(_BUFFERS, "<2u8"))
    if len(lengths) != len(counts) or buffers != counts.sum() or (lengths[shape.columns] != rows).any():
        raise ValueError("it does not match the schema")
    arrays = np.empty(len(counts), ARRAY)
    arrays["length"] = lengths
    arrays["nulls"] = nulls
    arrays["buffers"] = counts
    return arrays


def _buffers_of(batch: Table, message: Message) -> np.ndarray:
    """A compressed one has its stored size for now."""
    offsets, sizes = batch.array(_BUFFERS, "<2u8").T
    if ((offsets > message.body_size) | (sizes > message.body_size - offsets)).any():
        raise ValueError("a buffer lies outside it")
    buffers = np.zeros(len(sizes), BUFFER)
    buffers["offset"] = message.body_offset + offsets
    buffers["stored"] = buffers["size"] = sizes
    if batch.has(_COMPRESSION):
        if (codec := 1 + batch.table(_COMPRESSION).number(0, "B")) >= len(CODECS):
            raise ValueError("it has an unknown compression")
        buffers["codec"][sizes > 0] = codec
    return buffers


class _Builder:
    """Makes a file's `Tables`, from one message at a time."""

    def __init__(self, file: File, columns: Sequence[Node]) -> None:
        self._file = file
        self._records = _Shape(columns)
        nodes = [node for column in columns for node in column.with_dictionaries()]
        self._dictionaries = {node.dictionary: _Shape([node.values]) for node in nodes if node.values}
        self._batches: list[tuple[int, int, int, int]] = []
        self._arrays = bytearray()
        self._buffers = bytearray()

    def add(self, message: Message) -> None:
        header = message.header
        if message.kind == RECORD_BATCH:
            self._add_batch(message, header, RECORDS, 0, self._records)
        elif message.kind == DICTIONARY_BATCH:
            kind = DELTA if header.number(_IS_DELTA, "?") else DICTIONARY
            dictionary = header.number(_ID, "q")
            self._add_batch(message, header.table(_DATA), kind, dictionary, self._dictionaries[dictionary])
        else:
            raise ValueError("it is not a batch")

    def _add_batch(self, message: Message, batch: Table, kind: int, dictionary: int, shape: _Shape) -> None:
        """`batch` is the message's RecordBatch."""
        rows = batch.number(_LENGTH, "Q")
        if rows > MAX_ROWS:
            raise Error(
                f"The batch at byte {message.offset:,} of {self._file.name} has {rows:,} rows; the limit is "
                f"{MAX_ROWS:,}. Write it again in smaller record batches."
            )
        arrays = _arrays_of(batch, shape, rows)
        self._buffers += _buffers_of(batch, message).tobytes()
        self._arrays += arrays.tobytes()
        self._batches.append((kind, dictionary, rows, len(arrays)))

    def tables(self) -> Tables:
        buffers = np.frombuffer(self._buffers, BUFFER)
        self._read_sizes(buffers)
        return Tables(np.array(self._batches, BATCH), np.frombuffer(self._arrays, ARRAY), buffers)

    def _read_sizes(self, buffers: np.ndarray) -> None:
        """A compressed buffer starts with its size once unpacked, or with -1 if it was left as it is."""
        packed = np.flatnonzero(buffers["codec"])
        file = self._file
        widths = np.minimum(buffers["stored"][packed], 8)
        data, places = read_ranges([file], np.zeros_like(packed), buffers["offset"][packed], widths, file.store.gap)
        sizes = np.frombuffer(data, np.uint8)[places[:, None] + np.arange(8)].view("<i8")[:, 0]
        if (widths < 8).any() or ((sizes < -1) | (sizes // _MOST_RATIO > buffers["stored"][packed])).any():
            raise ValueError("a compressed buffer has a wrong size")
        buffers["offset"][packed] += 8
        buffers["stored"][packed] -= 8
        buffers["size"][packed] = np.where(sizes < 0, buffers["stored"][packed], sizes)
        buffers["codec"][packed[sizes <= 0]] = 0


def _content(file: File, buffers: np.ndarray) -> list[bytes]:
    """The first and the last bytes of the values. In a small file, `File.samples` may see only the metadata."""
    if not len(buffers := buffers[buffers["stored"] > 0]):
        return []
    start = int(buffers["offset"].min())
    stop = int((buffers["offset"] + buffers["stored"]).max())
    size = min(_SAMPLE, stop - start)
    return file.store.read(file, [start, stop - size], [size, size], False)


def build(file: File) -> Index:
    with blame(f"The schema of {file.name}"):
        messages = Messages(file)
        builder = _Builder(file, layout.columns_of(messages.schema, messages.dictionary_ids))
    try:
        for message in messages:
            builder.add(message)
    except Exception:
        with blame(f"The message at byte {messages.offset:,} of {file.name}"):
            raise
    with blame(file.name):
        found = builder.tables()
    table = b"".join(each.tobytes() for each in found)
    summary = {
        "digest": digest(file.samples(), table, *_content(file, found.buffers)),
        "ended": messages.ended,
        "dictionary_ids": messages.dictionary_ids,
        "counts": [len(each) for each in found],
    }
    return Index(summary, table + messages.schema.remove_metadata().serialize().to_pybytes())


def parts(index: KeptIndex) -> tuple[Tables, bytes]:
    """The tables, and the schema as an IPC message."""
    tables = []
    offset = 0
    for dtype, count in zip((BATCH, ARRAY, BUFFER), index.summary["counts"], strict=True):
        tables.append(np.frombuffer(index.table, dtype, count, offset))
        offset += tables[-1].nbytes
    return Tables(*tables), index.table[offset:]
