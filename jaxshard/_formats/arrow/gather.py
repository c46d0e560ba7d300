"""Gathers some values of a column into one Arrow array, from just the bytes that hold them.

It follows Arrow's columnar format down each type, for all the spans at once. Offsets come out 64 bits wide, and views
as plain strings and lists. Every range is checked against its buffer, so damage is a ValueError.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import pyarrow as pa

from jaxshard._formats.arrow.index import CODECS, Node
from jaxshard._formats.arrow.layout import Layout, Spans, bounds, holder
from jaxshard._formats.columnar.schema import dtype_of, storage
from jaxshard._storage.scattered import read_ranges

_NEAR = 1024  # On a disk, reading through a gap of this many bytes costs less than one more read.

_FEW_UNITS = 16  # In a range. Up to this, NumPy picks single units faster than Arrow copies whole ranges.
_INLINE = 12  # A view holds a string of up to this many bytes itself.
_VIEW = np.dtype([("size", "<i4"), ("prefix", "V4"), ("buffer", "<i4"), ("offset", "<i4")])
_LARGE = {
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], pa.large_string()),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], pa.large_binary()),
}


class Buffers(Protocol):
    def read(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[bytes | memoryview, np.ndarray]:
        """Returns bytes that hold these ranges of these buffers, and where each range starts in them."""


class InPlace:
    """Reads ranges of buffers straight from their files."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def read(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[bytes | memoryview, np.ndarray]:
        layout = self._layout
        files = holder(layout.file_buffer_bounds, buffers)
        gap = layout.files[files[0]].store.gap
        if sizes.max() < _NEAR // 8:  # Larger values would then cost too much to copy out from among the gaps.
            gap = max(gap, _NEAR)
        return read_ranges(layout.files, files, layout.buffers["offset"][buffers] + starts, sizes, gap)


class Whole:
    """Takes ranges from whole buffers, as compression needs. `content` gives a buffer, unpacked."""

    def __init__(self, content: Callable[[int], bytes]) -> None:
        self._content = content

    def read(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[bytes | memoryview, np.ndarray]:
        distinct, which = np.unique(buffers, return_inverse=True)
        contents = list(map(self._content, distinct.tolist()))
        return b"".join(contents), bounds(list(map(len, contents)))[which] + starts


def fetched(layout: Layout, buffers: np.ndarray) -> Callable[[int], bytes]:
    """Reads these buffers at once, and gives the function that unpacks one."""
    stored = layout.buffers["stored"][buffers]
    files = holder(layout.file_buffer_bounds, buffers)
    gap = max([_NEAR, *(layout.files[file].store.gap for file in files[:1])])
    data, starts = read_ranges(layout.files, files, layout.buffers["offset"][buffers], stored, gap)
    spans = dict(zip(buffers.tolist(), np.stack([starts, starts + stored], 1).tolist(), strict=True))

    def content(buffer: int) -> bytes:
        start, stop = spans[buffer]
        packed = memoryview(data)[start:stop]
        if codec := CODECS[layout.buffers["codec"][buffer]]:
            return _unpacked(packed, codec, int(layout.buffers["size"][buffer]))
        return bytes(packed)

    return content


def _unpacked(packed: memoryview, codec: str, size: int) -> bytes:
    # As a stream, since `pa.decompress` would fill up what falls short of `size` with whatever is in memory.
    content: bytes = pa.input_stream(pa.py_buffer(packed), compression=codec).read(size + 1)
    if len(content) != size:
        raise ValueError("a compressed buffer has a wrong size")
    return content


def is_readable(column: Node) -> bool:
    kinds = [storage(node.type) for node in column.with_dictionaries()]
    return not any(pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind) for kind in kinds)


def _joined(data: bytes | memoryview | np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns these ranges of `data`, end to end."""
    flat = np.frombuffer(data, np.uint8)
    if (starts[1:] == (starts + sizes)[:-1]).all():
        return flat[starts[0] : starts[0] + sizes.sum()]
    unit = int(np.gcd.reduce(sizes))
    if sizes.sum() <= _FEW_UNITS * unit * len(sizes):
        picks = np.repeat(starts - bounds(sizes)[:-1], sizes // unit) + np.arange(0, sizes.sum(), unit)
        return np.ndarray(len(flat) - unit + 1, f"V{unit}", flat, strides=[1])[picks].view(np.uint8)
    return np.asarray(pa.LargeListViewArray.from_arrays(starts, sizes, flat).flatten().to_numpy())


def _bitmap(flags: np.ndarray | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


class Gatherer:
    """Gathers arrays. `buffers` gives the bytes of the wanted spans, and `dictionaries` those of dictionary batches."""

    def __init__(self, layout: Layout, buffers: Buffers, dictionaries: Buffers) -> None:
        self.layout = layout
        self.buffers = buffers
        self.dictionaries = dictionaries

    def array(self, node: Node, spans: Spans) -> pa.Array:
        array = _Array(self, node, spans.where(spans.counts > 0)).build()
        # Arrow's own extension types, such as UUIDs, shape the values. Other libraries' do not.
        if isinstance(node.type, pa.BaseExtensionType) and not isinstance(node.type, pa.ExtensionType):
            return node.type.wrap_array(array) if array.type == node.type.storage_type else array
        return array


class _Array:
    """Makes one array. Its buffers go by their number in the format, of which the first tells the nulls."""

    def __init__(self, gatherer: Gatherer, node: Node, spans: Spans) -> None:
        self._gatherer = gatherer
        self._layout = layout = gatherer.layout
        self._node = node
        self._kind = storage(node.type)
        self._spans = spans
        self._length = int(spans.counts.sum())
        self._arrays = layout.array_bounds[spans.batches] + node.number  # By span.
        if ((spans.starts < 0) | (spans.counts > layout.arrays["length"][self._arrays] - spans.starts)).any():
            raise ValueError("an offset lies outside its array")
        self._first_buffers = layout.buffer_bounds[self._arrays]
        self._valid = None if pa.types.is_null(self._kind) else self._read_validity()

    def _bytes(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Returns ranges of buffers, end to end."""
        if not sizes.all():
            buffers, starts, sizes = (each[sizes != 0] for each in (buffers, starts, sizes))
        if not len(sizes):
            return np.empty(0, np.uint8)
        if ((starts < 0) | (sizes < 0) | (sizes > self._layout.buffers["size"][buffers] - starts)).any():
            raise ValueError("a value lies outside its buffer")
        return _joined(*self._gatherer.buffers.read(buffers, starts, sizes), sizes)

    def _fixed(self, buffer: int, width: int, extra: int = 0) -> np.ndarray:
        """Returns the bytes of each span's values in a buffer, and of `extra` more after each span."""
        spans = self._spans
        return self._bytes(self._first_buffers + buffer, spans.starts * width, (spans.counts + extra) * width)

    def _integers(self, buffer: int, width: int, extra: int = 0) -> np.ndarray:
        return self._fixed(buffer, width, extra).view(f"<i{width}").astype(np.int64)

    def _bits(self, buffers: np.ndarray, spans: Spans) -> np.ndarray:
        skips = spans.starts % 8
        sizes = (skips + spans.counts + 7) // 8
        bits = np.unpackbits(self._bytes(buffers, spans.starts // 8, sizes), bitorder="little")
        return (_joined(bits, bounds(sizes)[:-1] * 8 + skips, spans.counts) if len(bits) else bits).view(bool)

    def _read_validity(self) -> np.ndarray | None:
        has_nulls = self._layout.arrays["nulls"][self._arrays] != 0
        if not has_nulls.any():
            return None
        valid = np.ones(self._length, bool)
        bits = self._bits(self._first_buffers[has_nulls], self._spans.where(has_nulls))
        valid[np.repeat(has_nulls, self._spans.counts)] = bits
        return valid

    def _by_value(self, by_span: np.ndarray) -> np.ndarray:
        return np.repeat(by_span, self._spans.counts)

    def _or_zero(self, by_value: np.ndarray) -> np.ndarray:
        """Returns the values with 0 for each null, under which anything may be stored."""
        return by_value.astype(np.int64) if self._valid is None else np.where(self._valid, by_value, np.int64(0))

    def _offsets(self, large: bool) -> tuple[np.ndarray, Spans]:
        """Returns the new offsets, and the spans of what the stored ones point to."""
        stored = self._integers(1, 8 if large else 4, extra=1)
        edges = bounds(self._spans.counts + 1)
        lengths = np.delete(np.diff(stored), edges[1:-1] - 1)
        if (lengths < 0).any() or (stored < 0).any():
            raise ValueError("its offsets are out of order")
        starts = stored[edges[:-1]]
        return bounds(lengths), Spans(self._spans.batches, starts, stored[edges[1:] - 1] - starts)

    def _of(self, kind: pa.DataType, *buffers: np.ndarray, children: list[pa.Array] | None = None) -> pa.Array:
        all_buffers = [_bitmap(self._valid), *map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(kind, self._length, all_buffers, children=children)

    def _strings(self) -> pa.Array:
        offsets, inside = self._offsets(self._kind == _LARGE[self._kind])
        return self._of(_LARGE[self._kind], offsets, self._bytes(self._first_buffers + 2, inside.starts, inside.counts))

    def _string_views(self) -> pa.Array:
        stored = self._fixed(1, _VIEW.itemsize)
        views = stored.view(_VIEW)
        sizes = self._or_zero(views["size"])
        apart = sizes > _INLINE
        firsts = self._by_value(self._first_buffers + 2)[apart]
        buffers = firsts + views["buffer"][apart]
        stops = self._by_value(self._layout.buffer_bounds[self._arrays + 1])[apart]
        if (sizes < 0).any() or ((buffers < firsts) | (buffers >= stops)).any():
            raise ValueError("a view points outside its buffers")
        data = self._bytes(buffers, views["offset"][apart].astype(np.int64), sizes[apart])
        if not apart.all():
            starts = np.arange(self._length) * _VIEW.itemsize + len(data) + 4
            starts[apart] = bounds(sizes[apart])[:-1]
            data = _joined(np.append(data, stored), starts, sizes) if sizes.any() else data
        return self._of(_LARGE[self._kind], bounds(sizes), data)

    def _lists(self, offsets: np.ndarray, inside: Spans) -> pa.Array:
        values = self._gatherer.array(self._node.children[0], inside)
        if pa.types.is_map(self._kind):
            narrow = pa.array(offsets, pa.int32()).to_numpy()
            return self._of(pa.map_(*values.type), narrow, children=[values])
        return self._of(pa.large_list(self._kind.value_field.with_type(values.type)), offsets, children=[values])

    def _list_views(self) -> pa.Array:
        width = 8 if pa.types.is_large_list_view(self._kind) else 4
        sizes = self._or_zero(self._integers(2, width))
        if (sizes < 0).any():
            raise ValueError("a list has a negative size")
        return self._lists(bounds(sizes), Spans(self._by_value(self._spans.batches), self._integers(1, width), sizes))

    def _fixed_lists(self) -> pa.Array:
        size = self._kind.list_size
        batches, starts, counts = self._spans
        values = self._gatherer.array(self._node.children[0], Spans(batches, starts * size, counts * size))
        return self._of(pa.list_(self._kind.value_field.with_type(values.type), size), children=[values])

    def _structs(self) -> pa.Array:
        children = [self._gatherer.array(child, self._spans) for child in self._node.children]
        fields = [field.with_type(child.type) for field, child in zip(self._kind, children, strict=True)]
        return self._of(pa.struct(fields), children=children)

    def _dictionary(self, number: int, values: Node) -> pa.Array:
        """Returns a dictionary array with only the entries that are used."""
        index_type = self._kind.index_type
        stored = self._fixed(1, index_type.byte_width).view(dtype_of(index_type)).astype(np.int64)
        valid = slice(None) if self._valid is None else self._valid
        entries, places = self._layout.entries(number, self._by_value(self._spans.batches)[valid], stored[valid])
        indices = np.zeros(self._length, np.int64)
        indices[valid] = places
        buffers = self._gatherer.dictionaries
        dictionary = Gatherer(self._layout, buffers, buffers).array(values, entries)
        return pa.DictionaryArray.from_arrays(self._of(pa.int64(), indices), dictionary)

    def build(self) -> pa.Array:
        kind = self._kind
        node = self._node
        if pa.types.is_null(kind):
            return pa.nulls(self._length)
        if node.values and node.dictionary is not None:
            return self._dictionary(node.dictionary, node.values)
        if kind in _LARGE:
            return self._string_views() if node.is_view else self._strings()
        if pa.types.is_struct(kind):
            return self._structs()
        if pa.types.is_fixed_size_list(kind):
            return self._fixed_lists()
        if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
            return self._list_views()
        if node.children:
            return self._lists(*self._offsets(pa.types.is_large_list(kind)))
        if pa.types.is_boolean(kind):
            return self._of(kind, np.packbits(self._bits(self._first_buffers + 1, self._spans), bitorder="little"))
        return self._of(kind, self._fixed(1, kind.bit_width // 8))
