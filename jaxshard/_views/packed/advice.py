"""Tells the user of packed rows that are probably not what was meant."""

from typing import TYPE_CHECKING

from jaxshard._common.choices import is_replaying
from jaxshard._common.errors import Error, advise
from jaxshard._views.packed.mixing import LOSS_MASKS

if TYPE_CHECKING:
    from jaxshard._views.packed.rows import PackedRows

_MUCH_PADDING = 0.1
_MUCH_OVERFLOW = 0.03  # Of the documents, or of their tokens.
FEW_ROWS = 20  # In a block.


def advise_on(rows: "PackedRows") -> None:
    """Warns of rows that are probably not what their owner wants, and refuses those that cannot be."""
    for check in (_padding, _overflow, _split_examples, _blank_fields, _not_cached):
        if (message := check(rows)) and not is_replaying():  # A restored run cannot take the advice.
            advise(message)


def _padding(rows: "PackedRows") -> str | None:
    if rows.padding_share <= _MUCH_PADDING or len(rows.block_sizes) < 2:
        return None
    if rows.block_sizes.mean() >= FEW_ROWS:
        return f"{rows.notes[0]} The documents fill rows of {rows.length:,} poorly, so a greater length would help."
    return f"{rows.notes[0]} Rows do not cross blocks, and these hold few documents. Leave out block_documents=."


def _overflow(rows: "PackedRows") -> str | None:
    shortened, lost = rows.counts.tally("shortened"), rows.counts.tally("lost")
    of_documents = shortened / max(rows.packer.documents.source.records, 1)
    of_tokens = lost / max(lost + int(rows.counts.entries["tokens"].sum()), 1)
    if max(of_documents, of_tokens) <= _MUCH_OVERFLOW:
        return None
    tokens = f", and takes {of_tokens:.0%} of all tokens" if lost else ""
    return (
        f"overflow={rows.packer.overflow!r} applies to {shortened:,} documents, which is {of_documents:.0%} of "
        f"them{tokens}. A length above {rows.length:,} would keep more."
    )


def _split_examples(rows: "PackedRows") -> str | None:
    packer = rows.packer
    split = rows.counts.tally("split")
    if not split or not packer.documents.by_token:
        return None
    remedies = ["mode='best_fit'"] if packer.mode == "concat" else []
    remedies += ["overflow='drop' or 'truncate'"] if packer.overflow == "split" else []
    return (
        f"{split:,} documents with the aligned fields {packer.documents.by_token} are split between rows, so an "
        f"answer may be trained on without its prompt. To keep each in one row, pass {' and '.join(remedies)}."
    )


def _not_cached(rows: "PackedRows") -> str | None:
    if not rows.packer.keep_tokens or rows.origin.cacheable:
        return None
    return (
        "The tokens are kept in memory, for this run only, since a later one could not tell that the source is the "
        "same. To keep them on disk, give map() a version=, and a source of your own a fingerprint."
    )


def _blank_fields(rows: "PackedRows") -> str | None:
    """Refuses a loss mask that is never set. Of a field by another name, only its owner knows what it is."""
    documents = rows.packer.documents
    blank = [key for key in documents.keys[1:] if rows.records and rows.counts.is_all_zero(key)]
    if not blank:
        return None
    masks = [key for key in blank if key in LOSS_MASKS]
    message = (
        f"The {(masks or blank)[0]!r} that tokenize returns is zero for every token in the rows, so as a loss mask it "
        "would train on nothing. A chat template gives such assistant_masks if it has no {% generation %} tag."
    )
    if masks:
        raise Error(message)
    return message
