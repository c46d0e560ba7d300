"""The files between the two passes. Each holds one run's records, in a piece for each part that they go to.

A file starts with an entry for its schema and one for each part. A piece is an Arrow stream, whose last column holds
the records' positions in the output.
"""

import struct

import numpy as np
import pyarrow as pa
import xxhash

from jaxshard._errors import StorageError
from jaxshard._storage.file import File
from jaxshard._write.plan import Plan

_ENTRY = struct.Struct("<3Q")  # A piece's offset, size and checksum.


def encode(table: pa.Table, positions: np.ndarray, plan: Plan) -> list[bytes | pa.Buffer]:
    """The bytes of a spill."""
    order = np.argsort(positions)
    cuts = np.searchsorted(positions[order], plan.part_bounds)
    table = table.append_column("position", pa.array(positions))
    pieces = [_stream(table.slice(0, 0))]
    pieces += [_stream(table.take(rows)) if len(rows) else b"" for rows in np.split(order, cuts[1:-1])]
    entries = []
    offset = _ENTRY.size * len(pieces)
    for piece in pieces:
        entries.append(_ENTRY.pack(offset, len(piece), xxhash.xxh3_64_intdigest(piece)))
        offset += len(piece)
    return [b"".join(entries), *pieces]


def _stream(table: pa.Table) -> pa.Buffer:
    def write_to(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    # A buffer that grows as it is written takes up to twice the room.
    write_to(measure := pa.MockOutputStream())
    buffer = pa.allocate_buffer(measure.size())
    write_to(pa.FixedSizeBufferWriter(buffer))
    return buffer


def read_schema(file: File) -> pa.Schema:
    """Of the records, without their positions."""
    schema = pa.ipc.open_stream(_read(file, 0)).schema
    return schema.remove(len(schema) - 1)


def read_piece(file: File, part: int) -> tuple[pa.Table, np.ndarray] | None:
    """The records for a part and their positions, if there are any."""
    if not (data := _read(file, 1 + part)):
        return None
    table = pa.ipc.open_stream(data).read_all()
    last = table.num_columns - 1
    return table.remove_column(last), table.column(last).to_numpy()


def _read(file: File, number: int) -> bytes:
    """The bytes of one entry's piece, checked against its checksum."""
    entry = file.read(number * _ENTRY.size, _ENTRY.size)
    if len(entry) == _ENTRY.size:
        offset, size, checksum = _ENTRY.unpack(entry)
        if xxhash.xxh3_64_intdigest(data := file.read(offset, size)) == checksum:
            return data
    raise StorageError(f"{file.name} is damaged. Remove it, and write again to carry on.")
