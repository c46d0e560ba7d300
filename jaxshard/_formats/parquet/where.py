"""Works out which rows of a file pass `where=`, and caches that as an index.

Index `where`, one for each Parquet file, its place, and expression.
- Table, by block: passing rows, page offset (u64), page size, page checksum (u32).
- Page: one bit a row.
"""

import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxshard._common.arguments import show_size
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, blame
from jaxshard._common.machine import ram
from jaxshard._formats.columnar import schema
from jaxshard._formats.columnar.fields import Field
from jaxshard._formats.parquet.blocks import FileBlocks
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.footer_cache import FooterHandle
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import CachedIndex, Pages
from jaxshard._storage.file import File

_BLOCK = np.dtype([("rows", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u4")])
_BATCH_BYTES = 32 << 20  # An expression needs its own copy of a string for each row that has it.
_GROUP_BYTES = 256 << 20
_ROW = "__jaxshard_row__"


def columns_of(where: pc.Expression, known: Sequence[str], type_of: Callable[[str], pa.DataType]) -> list[str]:
    """Returns the columns that an expression needs. pyarrow does not tell, so each is taken away in turn."""
    if not isinstance(where, pc.Expression):
        raise Error(f"where must be a pyarrow expression, such as pc.field('score') > 0.5, not {where!r}.")
    text = str(where)
    columns = {}
    conflicts = {}
    for name in filter(text.__contains__, known):
        try:
            columns[name] = pa.nulls(0, type_of(name))
        except Error as conflict:  # It matters only if the expression needs the column.
            conflicts[name] = conflict
    table = pa.table(columns)

    def failure(without: list[str]) -> Exception | None:
        try:
            pickle.dumps(where)  # It fails for a column that is given by its position.
            table.drop_columns(without).filter(where)
        except (pa.ArrowException, TypeError) as error:
            return error
        return None

    if error := failure([]):
        for name in conflicts:
            if f"FieldRef.Name({name})" in str(error):
                raise conflicts[name]
        reason = str(error).partition(" in ")[0].splitlines()[0]
        remedy = f"The columns are: {', '.join(known)}."
        if "no kernel matching" in str(error):
            kinds = ", ".join(f"{field.name} is {field.type}" for field in table.schema)
            remedy = f"Compare each column with a value of its type ({kinds}), or give it another in types=. {remedy}"
        raise Error(f"where={where} cannot be applied: {reason}. {remedy}") from error
    return [name for name in columns if failure([name])]


def _comparable(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts to the field's type, so that all files are judged alike. Times keep their unit, lest they overflow."""
    has_times = any(map(pa.types.is_temporal, schema.leaf_types(kind)))
    kind = schema.plain(array.type) if has_times else kind
    return array if array.type == kind else array.cast(schema.storage(kind))


def _longest_shared(stored: Mapping[str, pa.Array]) -> int:
    """Returns the bytes of the longest string that rows share."""
    leaves = [leaf for array in stored.values() for leaf in schema.leaves(array)]
    texts = [leaf.dictionary for leaf in leaves if pa.types.is_dictionary(leaf.type)]
    return max([1, *(pc.max(pc.binary_length(each)).as_py() or 0 for each in texts if schema.is_text(each.type))])


def _passing(
    footer: Footer, blocks: FileBlocks, block: int, where: pc.Expression, fields: Sequence[Field]
) -> np.ndarray:
    """Returns whether each row of a block passes."""
    rows = int(blocks.table["rows"][block])
    if not rows:
        return np.zeros(0, bool)
    place = f"{blocks.describe(block)} of {footer.file.name}"
    with blame(f"The footer of {footer.file.name}"):
        size = rows + blocks.memory(footer, block, [field.name for field in fields])
    if size > ram() // 3:
        raise Error(
            f"The columns of where={where} take {show_size(size)} in {place}, over a third of this machine's RAM. "
            "Write the file again with smaller row groups or, if its pages are small, give a small block_bytes=."
        )
    names = [field.name for field in fields if field.constant is None]
    stored = blocks.read(footer, block, names, one_unit=names)
    step = max(_BATCH_BYTES // _longest_shared(stored), 1)
    passing = np.zeros(rows, bool)
    for start in range(0, rows, step):
        numbers = np.arange(start, min(start + step, rows))
        some = {name: array[start : start + step] for name, array in stored.items()}
        try:
            columns = {field.name: _comparable(field.array(some, len(numbers)), field.type) for field in fields}
            passing[pa.table({**columns, _ROW: numbers}).filter(where)[_ROW].to_numpy()] = True
        except pa.ArrowException as error:
            raise Error(f"where={where} fails on {place}: {error}") from error
    return passing


def _is_small(footer: Footer, groups: FileBlocks, group: int, fields: Sequence[Field]) -> bool:
    """Returns whether these fields of a row group can well be read at once."""
    try:
        with blame(f"The footer of {footer.file.name}"):
            return groups.memory(footer, group, [field.name for field in fields]) < min(_GROUP_BYTES, ram() // 8)
    except Error:  # They are beyond pyarrow's limit.
        return False


def _passing_by_block(
    footer: Footer, blocks: FileBlocks, where: pc.Expression, fields: Sequence[Field]
) -> Iterator[np.ndarray]:
    """Yields `_passing` of each block. The columns of a test are mostly narrow, so slices are judged together."""
    groups = FileBlocks.of_row_groups(footer)
    bounds = np.searchsorted(blocks.table["group"], np.arange(len(groups.table) + 1)).tolist()
    for group, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if stop - start > 1 and _is_small(footer, groups, group, fields):
            passing = _passing(footer, groups, group, where, fields)
            yield from np.split(passing, blocks.table["first_row"][start + 1 : stop])
        else:
            yield from (_passing(footer, blocks, block, where, fields) for block in range(start, stop))


def _build(handle: FooterHandle, blocks: FileBlocks, where: pc.Expression, fields: Sequence[Field]) -> Index:
    footer = handle.parse()
    pages = []
    offset = 0
    table = np.zeros(len(blocks.table), _BLOCK)
    for block, passing in enumerate(_passing_by_block(footer, blocks, where, fields)):
        pages.append(page := np.packbits(passing).tobytes())
        table[block] = passing.sum(), offset, len(page), zlib.crc32(page)
        offset += len(page)
    summary = {"stamp": handle.file.stamp, "digest": digest(*pages)}
    return Index(summary, table.tobytes(), b"".join(pages))


def task(handle: FooterHandle, blocks: FileBlocks, where: pc.Expression, fields: Sequence[Field]) -> IndexTask:
    # An expression's text abbreviates long lists, so its pickle names the index. It is never loaded.
    settings = [blocks.table["rows"].tobytes(), pickle.dumps(where, 5), *fields]
    return handle.task("where", settings, functools.partial(_build, handle, blocks, where, fields))


class Passing:
    """The rows of a file that pass. `counts` has their number in each block."""

    def __init__(self, file: File, index: CachedIndex) -> None:
        table = np.frombuffer(index.table, _BLOCK)
        self.digest: str = index.summary["digest"]
        self.counts = table["rows"].astype(np.int64)
        self._pages = Pages([index], [table["size"]], [table["checksum"]], file.changed)

    def rows(self, block: int) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(np.frombuffer(self._pages.read(block), np.uint8)))


def to_bytes(where: pc.Expression) -> bytes:
    """Returns the expression in Arrow's IPC format. pyarrow gives it only to pickle, which is not used here."""
    _, (buffer,) = where.__reduce__()
    return bytes(buffer.to_pybytes())


def from_bytes(data: bytes) -> pc.Expression:
    parse, _ = pc.scalar(True).__reduce__()
    return parse(pa.py_buffer(data))
