"""Calls the kernel's routines for JPEGs. The structs are jpeg.h's."""

import ctypes
import enum
import functools
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from jaxshard._native import library

_GREY_JPEG = bytes.fromhex(  # 8 by 8 pixels, all 128.
    "ffd8"
    f"ffdb 0043 00 {'01' * 64}"  # The quantization table.
    "ffc0 000b 08 0008 0008 01 011100"  # The frame.
    f"ffc4 0014 00 01 {'00' * 16} ffc4 0014 10 01 {'00' * 16}"  # Two Huffman tables, each with one code.
    "ffda 0008 01 0100 003f00 3f"  # The scan.
    "ffd9"
)


class Kind(enum.IntEnum):
    RANDOM = 0
    CENTRE = 1
    WHOLE = 2


class Recipe(ctypes.Structure):
    """A crop, and the flip that follows it."""

    _fields_ = (
        ("kind", c_int),
        ("place", c_int),
        ("size", c_int * 2),
        ("shorter_side", c_int),
        ("antialias", c_bool),
        ("upright", c_bool),
        ("scale", c_double * 2),
        ("ratio", c_double * 2),
        ("flip_place", c_int),
        ("flip_probability", c_double),
        ("most_pixels", c_int64),
    )


_ROW = np.dtype(
    [
        ("file", np.uintp, 2),
        ("factor", np.intc),
        ("edges", np.double, 4),  # Top, left, bottom and right.
        ("size", np.intc, 2),
        ("antialias", bool),
        ("turn", bool, 3),  # As in an `Orientation`.
        ("out", np.uintp),
    ],
    align=True,
)

_plan_crops = library.routine(
    "jaxshard_plan_crops", None, *[c_void_p] * 3, c_uint64, c_void_p, c_void_p, c_int, c_void_p
)
_crop = library.routine("jaxshard_crop", None, c_void_p, c_int, c_bool, c_void_p)
_has_avx2 = library.routine("jaxshard_has_avx2", c_bool)


@functools.cache
def _check() -> None:
    """Raises OSError, with the reason, unless the library decodes JPEGs."""
    if not hasattr(library.load(), "jaxshard_crop"):
        raise OSError("it was built without libjpeg-turbo")
    # It must be tried, since it leaves to Python, without a word, every file that libjpeg refuses.
    (pixels,) = Crops(Recipe(Kind.WHOLE, size=(8, 8), most_pixels=64), [_GREY_JPEG], 0, [0], [0]).arrays()
    if pixels is None or (pixels != 128).any():
        raise OSError(
            "it fails on a sample JPEG, as when the headers that it was built with are of another libjpeg than the "
            "one that it loads (CPPFLAGS and LDFLAGS must name the same)"
        )


def why_not() -> str | None:
    """Says why JPEGs do not go through the kernel, and how to change that. None if they do."""
    return library.why_not(_check)


def status() -> str:
    """Says which way JPEGs go, and how to get the other."""
    if reason := why_not():
        return f"Python. {reason}"
    instructions = "AVX2" if _has_avx2() else "portable C"
    return f"the compiled kernel, with {instructions}. {library.SWITCH}=0 turns it off."


def _array(kind: Any, values: Sequence[Any]) -> Any:
    array = (kind * len(values))()
    array[:] = values
    return array


class Crops:
    """Holds what a recipe makes of some files, with each record's own draws. At first only headers are read."""

    def __init__(
        self, recipe: Recipe, files: Sequence[bytes], key: int, epochs: Sequence[int], numbers: Sequence[int]
    ) -> None:
        assert len(files) == len(epochs) == len(numbers)
        self.files = files  # The rows point into them.
        self.rows = np.zeros(len(files), _ROW)  # The size is 0 where the kernel does not take the file.
        self._address = self.rows.ctypes.data
        stored = _array(c_char_p, files), _array(c_size_t, list(map(len, files)))
        records = key, _array(c_uint64, epochs), _array(c_uint64, numbers)
        _plan_crops(ctypes.byref(recipe), *stored, *records, len(files), self._address)

    def aim(self, some: slice, column: np.ndarray, places: np.ndarray) -> None:
        """Gives some crops the column's rows at `places`, if they have its shape. It must outlive their `run`."""
        assert column.dtype == np.uint8 and column.shape[3:] == (3,) and column.flags.carray
        rows = self.rows[some]
        starts = column.ctypes.data + np.arange(len(column)) * column[0].nbytes
        rows["out"] = starts[places] * (rows["size"] == column.shape[1:3]).all(1)

    def run(self, some: slice, *, portable: bool = False) -> list[bool]:
        """Writes some crops where they are aimed, and says which it could. `portable` forgoes AVX2, for tests."""
        start, stop, _ = some.indices(len(self.rows))
        done = (c_bool * (stop - start))()
        _crop(self._address + start * _ROW.itemsize, stop - start, portable, done)
        return done[:]

    def arrays(self, *, portable: bool = False) -> list[np.ndarray | None]:
        """Returns each crop as a new array, or None where the kernel cannot make it."""
        arrays = [np.empty((*size, 3), np.uint8) for size in self.rows["size"].tolist()]
        self.rows["out"] = [ctypes.addressof(ctypes.c_char.from_buffer(a.data)) if a.size else 0 for a in arrays]
        done = self.run(slice(None), portable=portable)
        return [array if is_done else None for array, is_done in zip(arrays, done, strict=True)]
