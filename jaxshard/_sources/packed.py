"""`js.Packed`."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Literal, SupportsIndex

from jaxshard import _arguments
from jaxshard._columns import Columns
from jaxshard._errors import Error, OutOfRange, log, unknown
from jaxshard._fetch.view import View
from jaxshard._formats.own import with_small_blocks
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.mixture import Mixture
from jaxshard._sources.source import Source, view_of
from jaxshard._storage.stores import PathLike, Stores
from jaxshard._views.packed.advice import advise_on
from jaxshard._views.packed.documents import Documents
from jaxshard._views.packed.layout import MODES
from jaxshard._views.packed.merged import MergedBlocks
from jaxshard._views.packed.overflow import OVERFLOWS
from jaxshard._views.packed.packer import Packer
from jaxshard._views.packed.rows import MARKS, Marked, PackedRows
from jaxshard._views.packed.tokenizing import Tokenize
from jaxshard._views.packed.tracing import Document, documents_of


class Packed(Source):
    """Rows of `length` tokens, with `segment_ids` (from 1; 0 is padding) and `positions` (from 0 in each segment).

    No token is repeated, and none is lost but by `overflow`. The first use reads the source once to count its tokens,
    and keeps the counts.

    Args:
      source: The documents, one a record.
      field: Lists of integers, `.npy` bytes or, with `tokenize`, text, messages or any other value.
      length: The tokens in a row.
      mode: `"concat"` cuts documents at row ends. `"best_fit"` keeps whole every document that fits in a row.
      aligned: Fields with one value for each token, such as a loss mask, to pack alongside. No other field is read.
      end_token: Added after each document.
      tokenize: A pure, thread-safe function from the field's value to tokens; or to a dict of `"tokens"` and aligned
        fields, whose names the rows then have.
      overflow: What becomes of a document that, with its end token, is longer than a row: `"split"`, `"drop"`,
        `"truncate"` or `"error"`.
      block_documents: Packs neighbouring blocks together, about so many documents at a time. It is for sparse
        subsets, whose blocks would each end in a nearly empty row.
      keep_tokens: Keeps the tokens with the counts, so that the source is read and tokenized once in all.
      index_dir: Where the counts are kept; by default with the source's own indexes.
      version: Change it when `tokenize` changes, so that the tokens are counted again.

    Attributes:
      padding_share: The share of all places that hold no token.
      skipped: Counts, by reason, the documents that `overflow` has dropped or truncated.

    Example:
      >>> row = js.Packed([{"tokens": [7, 8]}, {"tokens": [9]}], "tokens", length=4)[0]
      >>> row["tokens"].tolist(), row["segment_ids"].tolist()
      ([7, 8, 9, 0], [1, 1, 2, 0])
    """

    def __init__(
        self,
        source: object,
        field: str,
        *,
        length: int,
        mode: Literal["concat", "best_fit"] = "concat",
        aligned: Iterable[str] = (),
        end_token: int | None = None,
        tokenize: Tokenize | None = None,
        overflow: Literal["split", "drop", "truncate", "error"] = "split",
        block_documents: int | None = None,
        keep_tokens: bool = False,
        index_dir: PathLike | None = None,
        version: str | int | None = None,
    ) -> None:
        if isinstance(source, Mixture):
            raise Error("A Mixture cannot be packed. Pack each of its sources, and mix those.")
        view = with_small_blocks(view_of(source))
        aligned = _arguments.names("aligned", aligned)
        length = _arguments.whole("length", length, 1, 2**24)
        _arguments.choice("mode", mode, MODES)
        _arguments.choice("overflow", overflow, OVERFLOWS)
        end_token = None if end_token is None else _arguments.whole("end_token", end_token, 0, 2**31 - 1)
        if block_documents is not None:
            block_documents = _arguments.whole("block_documents", block_documents)
        if tokenize is not None and not callable(tokenize):
            raise Error("tokenize must be a function from text to tokens, such as a Hugging Face tokenizer's encode.")
        if not isinstance(keep_tokens, bool):
            raise Error(f"keep_tokens must be True or False, not {keep_tokens!r}. index_dir= says where they are kept.")
        if not isinstance(version, str | int | None):
            raise Error(f"version must be text or a whole number, not {version!r}.")
        _check_names([*_arguments.names("field", [field]), *aligned])
        store = None
        if view.origin.lasting:  # Otherwise nothing would tell when the counts had gone stale.
            store = view.origin.indexes or IndexStore(None, Stores())
            store = store if index_dir is None else store.elsewhere(index_dir)

        documents, first = _documents(view, field, aligned, end_token, tokenize)
        if block_documents and view.records:
            documents = dataclasses.replace(documents, source=MergedBlocks(documents.source, block_documents))
        self._rows = PackedRows(Packer(documents, length, mode, overflow, keep_tokens), first, version, store)
        super().__init__(Marked(self._rows))
        self.padding_share = self._rows.padding_share
        self.skipped = dict(self._rows.skipped)
        log.info("%s", " ".join(self._rows.notes))
        advise_on(self._rows)

    def documents(self, row: SupportsIndex) -> list[Document]:
        """The documents in a row, from left to right. It reads the row's block, unless it has lately done so.

        Each has its `file`, its `index` there and its `key` in a tar; its id in the source, as `record`; and the
        `start` and `stop` of its tokens in the row.

        Args:
          row: Its id, such as `Loader.records` gives.

        Example:
          >>> packed = js.Packed([{"tokens": [7, 8]}, {"tokens": [9]}], "tokens", length=4)
          >>> [(document.index, document.start, document.stop) for document in packed.documents(0)]
          [(0, 0, 2), (1, 2, 3)]
        """
        row = operator.index(row)
        if not 0 <= row < self._rows.records:
            raise OutOfRange(f"There is no row {row}: the source has {self._rows.records:,} rows.")
        return documents_of(self._rows, row)


def _check_names(fields: list[str]) -> None:
    if len({*fields, *MARKS}) < len(fields) + len(MARKS):
        raise Error(f"The fields {fields} must differ from each other, and from 'segment_ids' and 'positions'.")


def _documents(
    view: View, field: str, aligned: Sequence[str], end_token: int | None, tokenize: Tokenize | None
) -> tuple[Documents, Columns]:
    """With a tokenizer, also the first few, which show what it gives."""
    absent = [name for name in aligned if view.forms and name not in view.forms]
    if tokenize and absent:
        raise Error(f"{unknown('field', absent[0], view.forms)} A field that tokenize returns needs no aligned=.")
    documents = Documents(view.narrowed([field, *aligned]), field, aligned, end_token, tokenize)
    if tokenize is None:
        return documents, {}
    first = documents.first_columns()
    documents = documents.with_keys(first)
    _check_names([documents.token_field, *documents.other_fields])
    return documents, first
