"""Builds a file's index: its schema, and where every buffer of every batch lies.

pyarrow does not tell where a batch's buffers lie, so the FlatBuffers metadata is read here: from the footer of an IPC
file, or by stepping through a stream.

Index `arrow`, one for each Arrow file.
- Table, by batch: records, dictionary or delta (u8), dictionary id, rows (i64), arrays (u32). By array: length, nulls
  (i64), buffers (u32). By buffer: offset, stored size, size (i64), codec (u8). Then the schema, as an IPC message.
"""

import dataclasses
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from jaxshard._common.arguments import show_size
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, blame
from jaxshard._common.threads import pause
from jaxshard._formats.columnar.schema import child_fields, storage
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import CachedIndex
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE
from jaxshard._storage.scattered import read_ranges

_MAX_METADATA = 256 << 20
_SCHEMA, _DICTIONARY_BATCH, _RECORD_BATCH = 1, 2, 3
_MAGIC = b"ARROW1"
_MARKER = b"\xff\xff\xff\xff"  # Before a message's length, since Arrow 0.15.
_FOOTER_ENTRY = np.dtype([("offset", "<i8"), ("metadata", "<i4"), ("padding", "<i4"), ("body", "<i8")])
# NumPy would parse a text such as "<2i8" with `ast`, which in Python 3.11 fails if another thread parses meanwhile.
_NODE, _BUFFER = np.dtype(("<i8", 2)), np.dtype(("<u8", 2))
_SMALL_BODY = 256 << 10  # After one of these, a remote stream is read through rather than stepped over.
# The numbers of fields in Arrow's .fbs files.
_MESSAGE_VERSION, _MESSAGE_HEADER_TYPE, _MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = range(4)
_FOOTER_SCHEMA, _FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES = 1, 2, 3
_SCHEMA_ENDIANNESS, _SCHEMA_FIELDS = 0, 1
_FIELD_DICTIONARY, _FIELD_CHILDREN = 4, 5
_DICTIONARY_ID = 0
_V5 = 4  # Of the metadata, since Arrow 1.0.

_MAX_ROWS = 2**31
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


class _FlatTable:
    """Reads a FlatBuffers table, by default the root. Fields go by their number in Arrow's .fbs files."""

    def __init__(self, data: bytes, at: int | None = None) -> None:
        self._data = data
        self._at = self._follow(0) if at is None else at
        fields = self._at - self._number("i", self._at)
        self._offsets = struct.unpack_from(f"<{self._number('H', fields) // 2 - 2}H", data, fields + 4)

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def _follow(self, at: int) -> int:
        return at + self._number("I", at)

    def _place(self, field: int) -> int | None:
        return self._at + self._offsets[field] if field < len(self._offsets) and self._offsets[field] else None

    def _vector(self, field: int) -> tuple[int, int]:
        """Returns a vector's length, and where its elements start."""
        if (place := self._place(field)) is None:
            return 0, 0
        return self._number("I", self._follow(place)), self._follow(place) + 4

    def number(self, field: int, code: str) -> int:
        """Returns a number, or 0 if it is absent. `code` is the struct module's."""
        place = self._place(field)
        return 0 if place is None else self._number(code, place)

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def table(self, field: int) -> "_FlatTable":
        if (place := self._place(field)) is None:
            raise ValueError("a part of its metadata is missing")
        return _FlatTable(self._data, self._follow(place))

    def tables(self, field: int) -> list["_FlatTable"]:
        count, start = self._vector(field)
        return [_FlatTable(self._data, self._follow(start + 4 * number)) for number in range(count)]

    def array(self, field: int, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._data, dtype, *self._vector(field))


class _Message(NamedTuple):
    offset: int
    version: int
    kind: int
    header: _FlatTable
    body_offset: int
    body_size: int


def _prefix(head: bytes) -> tuple[int, int]:
    """Returns where a message's metadata starts and stops in it."""
    start = 8 if head.startswith(_MARKER) else 4
    return start, start + int.from_bytes(head[start - 4 : start], "little")


def _dictionary_ids(fields: Sequence[_FlatTable]) -> Iterator[int]:
    for field in fields:
        if field.has(_FIELD_DICTIONARY):
            yield field.table(_FIELD_DICTIONARY).number(_DICTIONARY_ID, "q")
        yield from _dictionary_ids(field.tables(_FIELD_CHILDREN))


class _Messages:
    """Iterates over a file's batches. `dictionary_ids` has one id for each dictionary in `schema`, depth first."""

    schema: pa.Schema  # Set on reading the footer, or the first message.

    def __init__(self, file: File) -> None:
        self._file = file
        self._last_read = 0, b""  # The bytes that were read last, after their offset.
        self._footer: _FlatTable | None = None  # A stream has none.
        self._after_schema = 0  # Where a stream's batches start.
        self.offset = 0  # Where the message that is being read starts, for errors.
        self.ended = True  # False for a stream without its end mark, once the batches have been seen.
        head = self._read(0, 8)
        if head.startswith(b"FEA1"):
            raise Error(f"{file.name} is Feather version 1. Write it again with pyarrow.feather.write_feather.")
        schema = self._read_footer() if head.startswith(_MAGIC) else self._read_first_message(head)
        if schema.number(_SCHEMA_ENDIANNESS, "h"):
            raise Error(f"{file.name} is big-endian. Read it with pyarrow on this machine, and write it again.")
        self.dictionary_ids = list(_dictionary_ids(schema.tables(_SCHEMA_FIELDS)))

    def _read(self, offset: int, size: int, *, through: bool = False) -> bytes:
        start, data = self._last_read
        if not start <= offset <= start + len(data) - size:
            ahead = (PIECE if through else 64 << 10) if self._file.store.remote else 8 << 10
            start, data = self._last_read = offset, self._file.read(offset, max(size, ahead))
        return data[offset - start : offset - start + size]

    def _cut(self, what: str) -> Error:
        return Error(f"{self._file.name} is cut short: {what}. Fetch it again, or let its writer finish.")

    def _check_size(self, size: int, what: str) -> None:
        if size > _MAX_METADATA:
            raise Error(f"{what} of {self._file.name} has {show_size(size)}; the limit is 256 MiB. It may be damaged.")

    def _read_footer(self) -> _FlatTable:
        file = self._file
        tail = file.read(max(file.size - 10, 0), 10)
        size = int.from_bytes(tail[:4], "little")
        if not tail.endswith(_MAGIC) or size + 18 > file.size:
            raise self._cut(f"it stops at byte {file.size:,} with no footer")
        self._check_size(size, "The footer")
        footer = file.read(file.size - 10 - size, size)
        self.schema = pa.ipc.open_file(_MAGIC + bytes(2) + footer + tail).schema
        self._footer = _FlatTable(footer)
        return self._footer.table(_FOOTER_SCHEMA)

    def _read_first_message(self, head: bytes) -> _FlatTable:
        start, stop = _prefix(head)
        if not head.startswith(_MARKER) and not (start < stop <= min(self._file.size, _MAX_METADATA) and stop % 8 == 0):
            raise Error(f"{self._file.name} is not an Arrow file or stream. If it is compressed, unpack it first.")
        message = self._next(0, through=False)
        if not message or message.kind != _SCHEMA:
            raise Error(f"{self._file.name} does not start with an Arrow schema. Fetch it again.")
        self.schema = pa.ipc.read_schema(pa.py_buffer(self._read(0, stop)))
        self._after_schema = message.body_offset + message.body_size
        return message.header

    def _message(self, offset: int, data: bytes) -> _Message:
        """Parses a message from `data`, which is all of it but the body."""
        table = _FlatTable(data[_prefix(data)[0] :])
        message = _Message(
            offset,
            version=table.number(_MESSAGE_VERSION, "h"),
            kind=table.number(_MESSAGE_HEADER_TYPE, "B"),
            header=table.table(_MESSAGE_HEADER),
            body_offset=offset + len(data),
            body_size=table.number(_MESSAGE_BODY_LENGTH, "Q"),
        )
        if (lacking := message.body_offset + message.body_size - self._file.size) > 0:
            raise self._cut(f"the batch at byte {offset:,} lacks {lacking:,} bytes")
        return message

    def _next(self, offset: int, through: bool) -> _Message | None:
        """Reads the message at an offset, or returns None for the end mark."""
        start, stop = _prefix(self._read(offset, 8, through=through))
        if offset + stop > self._file.size:
            raise self._cut(f"the message at byte {offset:,} lacks {offset + stop - self._file.size:,} bytes")
        if start < stop:
            self._check_size(stop, f"The message at byte {offset:,}")
            return self._message(offset, self._read(offset, stop, through=through))
        if offset + stop < self._file.size:
            raise Error(
                f"{self._file.name} goes on after its stream ends at byte {offset:,}, so it is damaged or was joined "
                "from several. Fetch it again, or keep each stream in a file of its own."
            )
        return None

    def _from_stream(self) -> Iterator[_Message]:
        self.offset = self._after_schema
        through = False
        while self.offset < self._file.size:
            if not (message := self._next(self.offset, through)):
                return
            yield message
            through = message.kind == _RECORD_BATCH and message.body_size < _SMALL_BODY
            self.offset = message.body_offset + message.body_size
        self.ended = False

    def _from_footer(self, footer: _FlatTable) -> Iterator[_Message]:
        file = self._file
        lists = _FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES
        entries = np.concatenate([footer.array(field, _FOOTER_ENTRY) for field in lists])
        offsets = entries["offset"]
        sizes = entries["metadata"].astype(np.int64)
        if ((offsets < 0) | (sizes < 8) | (offsets > file.size - sizes)).any() or sizes.sum() > file.size:
            raise ValueError("its footer points outside it")
        data, places = read_ranges([file], np.zeros_like(sizes), offsets, sizes, file.store.gap)
        for offset, place, size in zip(offsets.tolist(), places.tolist(), sizes.tolist(), strict=True):
            self.offset = offset
            yield self._message(offset, bytes(data[place : place + size]))

    def __iter__(self) -> Iterator[_Message]:
        for message in self._from_footer(self._footer) if self._footer else self._from_stream():
            pause()
            yield message


@dataclasses.dataclass(frozen=True)
class Node:
    """Stands for one array of every batch: which column it holds, and how many buffers it has."""

    type: pa.DataType
    number: int  # Among its batch's arrays.
    children: list["Node"]
    dictionary: int | None = None  # The id, if this holds indices.
    values: "Node | None" = None  # Then, the first array of that dictionary's batches.

    def walk(self) -> Iterator["Node"]:
        """Yields this array and those inside it, in the batch's order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def with_dictionaries(self) -> Iterator["Node"]:
        for node in self.walk():
            yield node
            yield from node.values.with_dictionaries() if node.values else ()

    @property
    def is_view(self) -> bool:
        """Returns whether it has further buffers, as many as each batch says."""
        return storage(self.type) in (pa.string_view(), pa.binary_view())

    @property
    def buffers(self) -> int:
        kind = storage(self.type)
        if pa.types.is_null(kind) or pa.types.is_run_end_encoded(kind):
            return 0
        return int(kind.num_buffers - pa.types.is_union(kind))  # A file leaves out a union's unused first one.


def _nodes(types: Iterable[pa.DataType], first: int, ids: Iterator[int]) -> list[Node]:
    nodes = []
    for kind in types:
        if pa.types.is_dictionary(storage(kind)):
            dictionary = next(ids)
            node = Node(kind, first, [], dictionary, *_nodes([storage(kind).value_type], 0, ids))
        else:
            node = Node(kind, first, _nodes([field.type for field in child_fields(kind)], first + 1, ids))
        nodes.append(node)
        first += len(list(node.walk()))
    return nodes


def columns_of(schema: pa.Schema, dictionary_ids: Sequence[int]) -> list[Node]:
    return _nodes(schema.types, 0, iter(dictionary_ids))


class Tables(NamedTuple):
    """Holds BATCH, ARRAY and BUFFER rows in file order. A batch counts its arrays, and an array its buffers."""

    batches: np.ndarray
    arrays: np.ndarray
    buffers: np.ndarray


class _Shape:
    """Holds what the schema says of every record batch, or of every batch of one dictionary."""

    def __init__(self, columns: Sequence[Node]) -> None:
        nodes = [node for column in columns for node in column.walk()]
        self.columns = [column.number for column in columns]
        self.buffers = np.array([node.buffers for node in nodes], np.int64)
        self.views = [node.number for node in nodes if node.is_view]
        # Before version 5 of the metadata, these had a validity bitmap too.
        kinds = [storage(node.type) for node in nodes]
        self.old_bitmaps = np.array([pa.types.is_union(k) or pa.types.is_run_end_encoded(k) for k in kinds], bool)


def _arrays_of(batch: _FlatTable, shape: _Shape, rows: int, version: int) -> np.ndarray:
    lengths, nulls = batch.array(_NODES, _NODE).T
    counts = shape.buffers + shape.old_bitmaps * (version < _V5)
    counts[shape.views] += batch.array(_VARIADIC_BUFFER_COUNTS, "<u8").astype(np.uint32)
    buffers = len(batch.array(_BUFFERS, _BUFFER))
    if len(lengths) != len(counts) or buffers != counts.sum() or (lengths[shape.columns] != rows).any():
        raise ValueError("it does not match the schema")
    arrays = np.empty(len(counts), ARRAY)
    arrays["length"] = lengths
    arrays["nulls"] = nulls
    arrays["buffers"] = counts
    return arrays


def _buffers_of(batch: _FlatTable, message: _Message) -> np.ndarray:
    """Returns a batch's buffers. A compressed one has its stored size for now."""
    offsets, sizes = batch.array(_BUFFERS, _BUFFER).T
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

    def add(self, message: _Message) -> None:
        header = message.header
        if message.kind == _RECORD_BATCH:
            self._add_batch(message, header, RECORDS, 0, self._records)
        elif message.kind == _DICTIONARY_BATCH:
            kind = DELTA if header.number(_IS_DELTA, "?") else DICTIONARY
            dictionary = header.number(_ID, "q")
            self._add_batch(message, header.table(_DATA), kind, dictionary, self._dictionaries[dictionary])
        else:
            raise ValueError("it is not a batch")

    def _add_batch(self, message: _Message, batch: _FlatTable, kind: int, dictionary: int, shape: _Shape) -> None:
        """Adds the rows for `batch`, which is the message's RecordBatch."""
        rows = batch.number(_LENGTH, "Q")
        if rows > _MAX_ROWS:
            raise Error(
                f"The batch at byte {message.offset:,} of {self._file.name} has {rows:,} rows; the limit is "
                f"{_MAX_ROWS:,}. Write it again in smaller record batches."
            )
        arrays = _arrays_of(batch, shape, rows, message.version)
        self._buffers += _buffers_of(batch, message).tobytes()
        self._arrays += arrays.tobytes()
        self._batches.append((kind, dictionary, rows, len(arrays)))

    def tables(self) -> Tables:
        buffers = np.frombuffer(self._buffers, BUFFER)
        self._read_sizes(buffers)
        return Tables(np.array(self._batches, BATCH), np.frombuffer(self._arrays, ARRAY), buffers)

    def _read_sizes(self, buffers: np.ndarray) -> None:
        """Fills in unpacked sizes. A compressed buffer starts with its size, or with -1 if it was left as it is."""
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
    """Returns the first and the last bytes of the values. In a small file, `File.samples` may see only the metadata."""
    if not len(buffers := buffers[buffers["stored"] > 0]):
        return []
    start = int(buffers["offset"].min())
    stop = int((buffers["offset"] + buffers["stored"]).max())
    size = min(_SAMPLE, stop - start)
    return file.store.read(file, [start, stop - size], [size, size], False)


def read_schema(file: File) -> pa.Schema:
    return _Messages(file).schema


def build(file: File) -> Index:
    with blame(f"The schema of {file.name}"):
        messages = _Messages(file)
        builder = _Builder(file, columns_of(messages.schema, messages.dictionary_ids))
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


def parts(index: CachedIndex) -> tuple[Tables, bytes]:
    """Returns an index's tables, and its schema as an IPC message."""
    tables = []
    offset = 0
    for dtype, count in zip((BATCH, ARRAY, BUFFER), index.summary["counts"], strict=True):
        tables.append(np.frombuffer(index.table, dtype, count, offset))
        offset += tables[-1].nbytes
    return Tables(*tables), index.table[offset:]
