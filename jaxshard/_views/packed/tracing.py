"""Traces packed rows back to their documents, for `Packed.documents` and `jaxshard show`."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxshard._common.columns import fresh, take, values_of
from jaxshard._views.packed.rows import PackedRows
from jaxshard._views.skipping import Faults


@dataclasses.dataclass(frozen=True)
class Document:
    """A document in a packed row, or the piece of it that lies there."""

    record: int  # Its id in the source that was packed.
    file: str | None  # These three are as `locate` gives them.
    index: int
    key: str | None
    start: int  # Its tokens are `row[start:stop]`, with any end token.
    stop: int


def documents_of(rows: PackedRows, row: int) -> list[Document]:
    """Returns the documents in a row, from left to right."""
    found = []
    for _, record, start, stop in rows.segments(row).tolist():
        place = rows.packer.documents.source.locate(record)
        found.append(Document(record, place.file, place.index, place.key, start, stop))
    return found


def values_of_documents(rows: PackedRows, ids: Iterable[int]) -> Iterator[tuple[int, list[Any]]]:
    """Yields each of these rows, in ascending order, with its documents' packed field. Each block is read once."""
    documents = rows.packer.documents
    for block, in_block in itertools.groupby(sorted(set(ids)), rows.blocks_of):
        records = rows.documents_in(block)
        stored = documents.stored(records)
        to_tokenize = take(stored, np.arange(len(records)))
        read = documents.read(records, stored, Faults(rows.packer.skips))
        by_record = dict(zip(read.records, values_of(read.columns[documents.field]), strict=True))
        for row in in_block:
            values = []
            for record in rows.segments(row, to_tokenize)["record"].tolist():
                values.append(documents.decoded(record, documents.field, fresh(by_record[record])))
            yield row, values
