"""Reading a slice: each leaf's run is fetched, decoded and trimmed, and a column's leaves are put together again."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from jaxshard._formats.columnar import nested, schema
from jaxshard._formats.parquet import thrift
from jaxshard._formats.parquet.fetched import Fetched
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.slices import headers
from jaxshard._formats.parquet.slices.runs import Run, RunFile

RUN = np.dtype(
    [
        ("start", "<i8"),
        ("stop", "<i8"),
        ("dictionary_start", "<i8"),
        ("dictionary_stop", "<i8"),
        ("rows", "<i8"),  # That it decodes to, partial ones included.
        ("skip", "<i8"),  # Of those, the rows before the slice.
        ("share", "<f4"),  # The slice's, of the chunk's decoded bytes.
        ("codec", "u1"),
        ("uses_dictionary", "?"),
        ("starts_inside_row", "?"),
    ]
)


def spans(runs: np.ndarray) -> list[thrift.Span]:
    """The parts of the file that these runs need."""
    dictionaries = runs[runs["uses_dictionary"]][["dictionary_start", "dictionary_stop"]]
    return [*runs[["start", "stop"]].tolist(), *dictionaries.tolist()]


def _headers(pages: bytes, chunk_bytes: int, chunk_values: int) -> list[headers.PageHeader]:
    """Those of some whole pages, checked before pyarrow allocates what they claim."""
    found = []
    offset = 0
    while offset < len(pages):
        reader = thrift.Reader(pages, offset)
        found.append(headers.read_page_header(reader, chunk_bytes, chunk_values))
        offset = reader.position + found[-1].compressed_page_size
    if offset != len(pages):
        raise ValueError("a page's header and the index of pages disagree about its size")
    return found


def _load(source: Fetched, run: np.void, chunk_bytes: int, chunk_values: int) -> Run:
    pages = bytes(source.between(int(run["start"]), int(run["stop"])))
    found = _headers(pages, chunk_bytes, chunk_values)
    dictionary = b""
    if any(header.uses_dictionary for header in found):
        dictionary = bytes(source.between(int(run["dictionary_start"]), int(run["dictionary_stop"])))
        _headers(dictionary, chunk_bytes, chunk_values)
    values = sum(header.num_values for header in found if header.is_data)
    return Run(dictionary, pages, values, int(run["codec"]), bool(run["starts_inside_row"]))


def _trimmed(array: pa.Array, run: np.void, rows: int) -> pa.Array:
    if len(array) != run["rows"]:
        raise ValueError(f"some pages hold {len(array):,} rows where the index of pages says {run['rows']:,}")
    # A copy, or else the block would keep the other rows in memory.
    return array if len(array) == rows else pa.concat_arrays([array.slice(int(run["skip"]), rows)])


def _assembled(kind: pa.DataType, leaves: Sequence[pa.Array]) -> pa.Array:
    """A column of the plain type `kind`, from arrays that each have one of its leaves, as Parquet alone types them."""
    first = leaves[0]
    if len(leaves) == 1 and schema.plain(first.type) == kind:
        return first
    if pa.types.is_timestamp(kind):  # The unit of INT96 is the reader's choice.
        return first.cast(pa.timestamp(first.type.unit, kind.tz))
    if not nested.child_fields(kind):
        return first.cast(kind)
    inside = [nested.children(leaf)[0] for leaf in leaves]
    children = []
    for field in nested.child_fields(kind):
        count = len(nested.leaf_types(field.type))
        children.append(_assembled(field.type, inside[:count]))
        del inside[:count]
    return nested.nest_like(first, children, kind)


def read(
    footer: Footer, group: int, runs: np.ndarray, rows: int, columns: Sequence[str], one_unit: Collection[str]
) -> dict[str, pa.Array]:
    """As `Footer.read`, for the `rows` of one slice. `runs` has one for each leaf of the file."""
    leaves = footer.leaves(columns)
    source = Fetched(footer.file, spans(runs[leaves]))
    loaded = {
        leaf: _load(source, runs[leaf], chunk.total_uncompressed_size, chunk.num_values)
        for leaf, chunk in zip(leaves, footer.chunks(group, columns), strict=True)
    }

    def decode(names: Sequence[str], int96_unit: str) -> dict[str, pa.Array]:
        wanted = footer.leaves(names)
        # With room for one row more, a run that has too many shows it.
        file = RunFile(footer, {leaf: loaded[leaf] for leaf in wanted}, int(runs["rows"][wanted].max()) + 1)
        arrays = file.read([leaf for name in names for leaf in footer.dictionary_leaves(group, name)], int96_unit)
        arrays = {leaf: _trimmed(array, runs[leaf], rows) for leaf, array in arrays.items()}
        return {name: _assembled(footer.type(name), [arrays[leaf] for leaf in footer.leaves([name])]) for name in names}

    return footer.with_exact_times(decode, columns, one_unit)
