"""What reading some columns takes, by batch, as far as the metadata tells."""

from collections.abc import Sequence

import numpy as np

from jaxshard._formats.arrow.catalog import Catalog, bounds
from jaxshard._formats.arrow.layout import Node
from jaxshard._formats.columnar import schema

_OBJECT = 64  # A string, a dict or the like, without its content.
_ARRAY = 120  # A NumPy array, without its values.


class BatchCosts:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stored_before = bounds(catalog.buffers["stored"])
        self._values_before = bounds(catalog.arrays["length"].clip(0, 1 << 40))

    def of(self, batches: np.ndarray, columns: Sequence[Node]) -> np.ndarray:
        """Three rows: the bytes in memory, the bytes that are read, and the buffers that are."""
        catalog = self._catalog
        costs = np.zeros((3, len(batches)))
        memory, read, buffers = costs
        for column in columns:
            start = catalog.array_bounds[batches] + column.number
            stop = start + len(list(column.walk()))
            first, last = catalog.buffer_bounds[start], catalog.buffer_bounds[stop]
            kind = schema.plain(column.type)
            memory += catalog.sizes_before[last] - catalog.sizes_before[first]
            if schema.is_array(kind):
                is_ragged = schema.nesting(kind)[0][0] is None
                memory += catalog.rows[batches] * _ARRAY * is_ragged
            elif column.values:  # Rows share a dictionary's strings.
                memory += catalog.rows[batches] * 8
            elif not schema.is_number(kind):
                memory += (self._values_before[stop] - self._values_before[start]) * _OBJECT
            read += self._stored_before[last] - self._stored_before[first]
            buffers += (last - first) - (stop - start)  # Most arrays have no nulls.
        return costs
