"""Warnings about rows that are correct, but probably not what their owner wants."""

import math

from jaxshard._errors import advise
from jaxshard._views.packed.rows import PackedRows

_MUCH_PADDING = 0.1
_ENOUGH_ROWS = 100  # In a block, for its last row's padding not to matter.
_FEW_ROWS = 20


def advise_on(rows: PackedRows) -> None:
    """Gives each warning that applies."""
    for message in filter(None, [_padding(rows), _split_examples(rows), _blank_fields(rows), _not_kept(rows)]):
        advise(message)


def _padding(rows: PackedRows) -> str | None:
    if rows.padding_share <= _MUCH_PADDING or len(rows.block_sizes) < 2:
        return None
    if rows.block_sizes.mean() >= _FEW_ROWS:
        return f"{rows.notes[0]} The documents fill rows of {rows.length:,} poorly, so a greater length would help."
    tokens_per_document = rows.counts.entries["tokens"].sum() / rows.packer.documents.source.records
    enough = _ENOUGH_ROWS * rows.length / tokens_per_document
    return (
        f"{rows.notes[0]} Rows do not cross blocks, and these hold few documents. "
        f"Pass block_documents={10 ** math.ceil(math.log10(max(enough, 1)))} to pack several blocks together."
    )


def _split_examples(rows: PackedRows) -> str | None:
    packer = rows.packer
    split = rows.counts.tally("split")
    if not split or not packer.documents.other_fields:
        return None
    remedies = ["mode='best_fit'"] if packer.mode == "concat" else []
    remedies += ["overflow='drop', 'truncate' or 'error'"] if packer.overflow == "split" else []
    return (
        f"{split:,} documents with the aligned fields {packer.documents.other_fields} are split between rows, so an "
        f"answer may be trained on without its prompt. To keep each in one row, pass {' and '.join(remedies)}."
    )


def _not_kept(rows: PackedRows) -> str | None:
    if not rows.packer.keep_tokens or rows.origin.indexes:
        return None
    return (
        "The tokens are kept in memory, for this run only, since a later one could not tell that the source is the "
        "same. To keep them on disk, give map() a version=, or a source of your own a fingerprint."
    )


def _blank_fields(rows: PackedRows) -> str | None:
    documents = rows.packer.documents
    blank = [key for key in documents.keys[1:] if rows.counts.is_all_zero(key)]
    if not blank or not rows.records:
        return None
    return (
        f"The {blank[0]!r} that tokenize returns is zero for every token in the rows, so as a loss mask it would train "
        "on nothing. A chat template gives such assistant_masks if it has no {% generation %} tag."
    )
