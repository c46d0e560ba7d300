"""`inspect --verify`: every record is read and transformed, and those that fail are listed."""

import contextlib
import dataclasses

import numpy as np

from jaxshard._columns import records_of
from jaxshard._errors import Error, StorageError
from jaxshard._fetch.request import Request
from jaxshard._loader.collate import BadRecord, Collator, Forms
from jaxshard._loader.probe import probe
from jaxshard._loader.row_writer import RowWriter
from jaxshard._progress import progress
from jaxshard._threads import default_threads, parallel
from jaxshard._transforms.check import with_checks


def bad_records(collator: Collator, *, batched: bool) -> list[str]:
    """With `batched`, a record must also have the first record's forms."""
    forms: Forms | None = None
    with contextlib.suppress(BadRecord, StorageError):  # Then the first records are among those listed below.
        forms = probe(collator) if batched else None
    collator = dataclasses.replace(collator, transforms=with_checks(collator.transforms, from_config=batched))

    def check(part: int, ids: np.ndarray) -> list[str]:
        try:
            stored = records_of(Request(collator.job.parts[part].view, ids).fetch(), len(ids))
        except Error as error:
            if len(ids) > 1 and not collator.job.parts[part].footprint.cached:
                return [problem for half in np.array_split(ids, 2) for problem in check(part, half)]
            return [f"Cannot read {len(ids):,} records from id {ids[0]} on: {error}"]
        problems = []
        row = RowWriter(forms.records if forms else {}, 1)
        for number, record in zip(ids.tolist(), stored, strict=True):
            try:
                if forms:
                    collator.fill(row, 0, forms, part, record, 0, number)
                else:
                    with collator.blame(part, number):
                        collator.transformed(part, collator.decoded(part, record), 0, number)
            except BadRecord as error:
                problems.append(str(error))
        return problems

    blocks = [
        (number, start, start + size)
        for number, part in enumerate(collator.job.parts)
        for start, size in zip(part.view.block_starts, part.view.block_sizes, strict=True)
    ]
    with progress("Verifying", len(blocks)) as advance:

        def block(span: tuple[int, int, int]) -> list[str]:
            problems = check(span[0], np.arange(*span[1:]))
            advance(1)
            return problems

        return [problem for problems in parallel(block, blocks, default_threads()) for problem in problems]
