"""Finding a file's schema and batches: from the footer of an IPC file, or by stepping through a stream."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxshard._arguments import show_size
from jaxshard._errors import Error
from jaxshard._formats.arrow.flatbuffer import Table
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE
from jaxshard._storage.scattered import read_ranges
from jaxshard._threads import pause

MAX_METADATA = 256 << 20
SCHEMA, DICTIONARY_BATCH, RECORD_BATCH = 1, 2, 3
_MAGIC = b"ARROW1"
_MARKER = b"\xff\xff\xff\xff"  # Before a message's length, since Arrow 0.15.
_FOOTER_ENTRY = np.dtype([("offset", "<i8"), ("metadata", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_SMALL_BODY = 256 << 10  # After one of these, a remote stream is read through rather than stepped over.
# The numbers of fields in Arrow's .fbs files.
_MESSAGE_HEADER_TYPE, _MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 1, 2, 3
_FOOTER_SCHEMA, _FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES = 1, 2, 3
_SCHEMA_ENDIANNESS, _SCHEMA_FIELDS = 0, 1
_FIELD_DICTIONARY, _FIELD_CHILDREN = 4, 5
_DICTIONARY_ID = 0


class Message(NamedTuple):
    offset: int
    kind: int
    header: Table
    body_offset: int
    body_size: int


def _prefix(head: bytes) -> tuple[int, int]:
    """Where a message's metadata starts and stops in it."""
    start = 8 if head.startswith(_MARKER) else 4
    return start, start + int.from_bytes(head[start - 4 : start], "little")


def _dictionary_ids(fields: Sequence[Table]) -> Iterator[int]:
    for field in fields:
        if field.has(_FIELD_DICTIONARY):
            yield field.table(_FIELD_DICTIONARY).number(_DICTIONARY_ID, "q")
        yield from _dictionary_ids(field.tables(_FIELD_CHILDREN))


class Messages:
    """`dictionary_ids` has one for each dictionary in `schema`, depth first. Iterating gives the batches."""

    schema: pa.Schema  # Set on reading the footer, or the first message.

    def __init__(self, file: File) -> None:
        self._file = file
        self._window = 0, b""  # The bytes that were read last, after their offset.
        self._footer: Table | None = None  # A stream has none.
        self._after_schema = 0  # Where a stream's batches start.
        self.offset = 0  # Of the message that is being read, for errors.
        self.ended = True  # False for a stream without its end mark, once the batches have been seen.
        head = self._read(0, 8)
        if head.startswith(b"FEA1"):
            raise Error(f"{file.name} is Feather version 1. Write it again with pyarrow.feather.write_feather.")
        schema = self._read_footer() if head.startswith(_MAGIC) else self._read_first_message(head)
        if schema.number(_SCHEMA_ENDIANNESS, "h"):
            raise Error(f"{file.name} is big-endian. Read it with pyarrow on this machine, and write it again.")
        self.dictionary_ids = list(_dictionary_ids(schema.tables(_SCHEMA_FIELDS)))

    def _read(self, offset: int, size: int, *, through: bool = False) -> bytes:
        start, data = self._window
        if not start <= offset <= start + len(data) - size:
            ahead = (PIECE if through else 64 << 10) if self._file.store.remote else 8 << 10
            start, data = self._window = offset, self._file.read(offset, max(size, ahead))
        return data[offset - start : offset - start + size]

    def _cut(self, what: str) -> Error:
        return Error(f"{self._file.name} is cut short: {what}. Fetch it again, or let its writer finish.")

    def _check_size(self, size: int, what: str) -> None:
        if size > MAX_METADATA:
            raise Error(f"{what} of {self._file.name} has {show_size(size)}; the limit is 256 MiB. It may be damaged.")

    def _read_footer(self) -> Table:
        file = self._file
        tail = file.read(max(file.size - 10, 0), 10)
        size = int.from_bytes(tail[:4], "little")
        if not tail.endswith(_MAGIC) or size + 18 > file.size:
            raise self._cut(f"it stops at byte {file.size:,} with no footer")
        self._check_size(size, "The footer")
        footer = file.read(file.size - 10 - size, size)
        self.schema = pa.ipc.open_file(_MAGIC + bytes(2) + footer + tail).schema
        self._footer = Table(footer)
        return self._footer.table(_FOOTER_SCHEMA)

    def _read_first_message(self, head: bytes) -> Table:
        start, stop = _prefix(head)
        if not head.startswith(_MARKER) and not (start < stop <= min(self._file.size, MAX_METADATA) and stop % 8 == 0):
            raise Error(f"{self._file.name} is not an Arrow file or stream. If it is compressed, unpack it first.")
        message = self._next(0, through=False)
        if not message or message.kind != SCHEMA:
            raise Error(f"{self._file.name} does not start with an Arrow schema. Fetch it again.")
        self.schema = pa.ipc.read_schema(pa.py_buffer(self._read(0, stop)))
        self._after_schema = message.body_offset + message.body_size
        return message.header

    def _message(self, offset: int, data: bytes) -> Message:
        """`data` is all of it but the body."""
        table = Table(data[_prefix(data)[0] :])
        message = Message(
            offset,
            kind=table.number(_MESSAGE_HEADER_TYPE, "B"),
            header=table.table(_MESSAGE_HEADER),
            body_offset=offset + len(data),
            body_size=table.number(_MESSAGE_BODY_LENGTH, "Q"),
        )
        if (lacking := message.body_offset + message.body_size - self._file.size) > 0:
            raise self._cut(f"the batch at byte {offset:,} lacks {lacking:,} bytes")
        return message

    def _next(self, offset: int, through: bool) -> Message | None:
        """None for the end mark."""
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

    def _of_stream(self) -> Iterator[Message]:
        self.offset = self._after_schema
        through = False
        while self.offset < self._file.size:
            if not (message := self._next(self.offset, through)):
                return
            yield message
            through = message.kind == RECORD_BATCH and message.body_size < _SMALL_BODY
            self.offset = message.body_offset + message.body_size
        self.ended = False

    def _of_file(self, footer: Table) -> Iterator[Message]:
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

    def __iter__(self) -> Iterator[Message]:
        for message in self._of_file(self._footer) if self._footer else self._of_stream():
            pause()
            yield message
