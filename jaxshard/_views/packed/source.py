"""`js.Packed`: it checks the arguments and settles the defaults. `rows.py` makes the rows."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

from jaxshard._common import arguments
from jaxshard._common.by_value import digest_function
from jaxshard._common.choices import choose, is_replaying, remakeable
from jaxshard._common.errors import Error, OutOfRange, log, unknown
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.stores import PathLike, Stores
from jaxshard._views import passes
from jaxshard._views.mixture import Mixture
from jaxshard._views.packed import blocks, hugging_face, labels
from jaxshard._views.packed.advice import FEW_ROWS, advise_on
from jaxshard._views.packed.counts import caching_of
from jaxshard._views.packed.documents import Documents, Read, Tokenize
from jaxshard._views.packed.layout import MODES, OVERFLOWS
from jaxshard._views.packed.packer import Packer
from jaxshard._views.packed.rows import MARKS, Marked, PackedRows
from jaxshard._views.packed.tracing import Document, documents_of
from jaxshard._views.skipping import allowed_share
from jaxshard._views.source import Sifted, view_of
from jaxshard._views.user_source import with_small_blocks
from jaxshard._views.view import View

# By default, blocks are packed together if they have fewer than `FEW_ROWS` on average, and this much padding.
_SOME_PADDING = 0.04
_ENOUGH_ROWS = 32  # In a block, for its last row's padding not to matter. More would have more hosts read it.


class NoEndToken(Error):
    """Text was to be packed with nothing to end its documents, and the user did not say so."""

    @property
    def problem(self) -> str:
        return str(self).partition(" Pass ")[0]


class Packed(Sifted):
    """Rows of `length` tokens, with `segment_ids` (from 1; 0 is padding) and `positions` (from 0 in each segment).

    No token is repeated, and none is lost but by `overflow`. The first use reads the source once to count its tokens,
    and caches the counts.

    Args:
      source: The documents, one a record.
      field: Lists of integers, `.npy` bytes or, with `tokenize`, text, messages or any other value.
      length: The tokens in a row.
      mode: `"concat"` cuts documents at row ends. `"best_fit"` keeps whole every document that fits in a row, and
        is the default if an aligned field has a value for each token.
      aligned: Fields to pack alongside: with a value for each token, such as a loss mask, or with one number for the
        document, such as a weight. No other field is read.
      end_token: Added after each document. Plain text needs one, or `False` for none, unless `tokenize` adds it.
        With a tokenizer's own `encode`, the default is its end of text, such as `<|endoftext|>`, if it has just one.
      padding: By field, what it holds where there is no token. By default that is -100 for labels, and otherwise 0.
      tokenize: A pure, thread-safe function from the field's value to tokens; or to a dict of `"tokens"` and aligned
        fields, whose names the rows then have. Bytes are first decoded by the field's extension, or else as UTF-8.
        A list of integers is packed as it is, unless the function makes a dict of it.
      overflow: What becomes of a document that, with its end token, is longer than a row: `"split"`, `"drop"`,
        `"truncate"` or `"error"`. By default it is split or, under `"best_fit"` with aligned fields, an error.
        A truncated one loses its end token, so that no model learns to stop there.
      block_documents: Packs neighbouring blocks together, about so many documents at a time. By default that is done
        where blocks average under 20 rows and over 4% of padding, as in a sparse subset. With 1, each block is packed
        alone.
      on_error: `"skip"` leaves out the documents that are broken, null or missing, or that cannot be tokenized.
      max_skipped: The share of the documents that may be left out so. More is an error, and so is a source whose
        first 1,000 are all bad.
      keep_tokens: True keeps all tokens with the counts, and never holds them against `tokenize` again. False keeps
        none. By default up to 4 GiB are kept, and only of a `tokenizers` tokenizer's own `encode`.
      index_dir: Where the counts are cached; by default with the source's own indexes.
      version: Change it when a file or a library that `tokenize` uses changes, so that the tokens are counted again.

    Attributes:
      padding_share: The share of all places that hold no token. Above 10% there is a warning.
      skipped: Counts, by reason, the documents that `overflow` or `on_error` has left out, or truncated. There is a
        warning if `overflow` takes over 3% of the documents or the tokens.

    Example:
      >>> row = js.Packed([{"tokens": [7, 8]}, {"tokens": [9]}], "tokens", length=4)[0]
      >>> row["tokens"].tolist(), row["segment_ids"].tolist()
      ([7, 8, 9, 0], [1, 1, 2, 0])
    """

    @remakeable
    def __init__(
        self,
        source: object,
        field: str,
        *,
        length: int,
        mode: Literal["concat", "best_fit"] | None = None,
        aligned: Iterable[str] = (),
        end_token: int | Literal[False] | None = None,
        padding: Mapping[str, float] | None = None,
        tokenize: Tokenize | None = None,
        overflow: Literal["split", "drop", "truncate", "error"] | None = None,
        block_documents: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.01,
        keep_tokens: bool | None = None,
        index_dir: PathLike | None = None,
        version: str | int | None = None,
    ) -> None:
        if isinstance(source, Mixture):
            raise Error("A Mixture cannot be packed. Pack each of its sources, and mix those.")
        view = with_small_blocks(view_of(source))
        aligned = arguments.names("aligned", aligned)
        length = arguments.whole("length", length, 1, 2**24)
        if mode is not None:
            arguments.choice("mode", mode, MODES)
        if overflow is not None:
            arguments.choice("overflow", overflow, OVERFLOWS)
        end = None if end_token is None or end_token is False else arguments.whole("end_token", end_token, 0, 2**31 - 1)
        may_skip = allowed_share(on_error, max_skipped)
        skips = may_skip is not None
        if block_documents is not None:
            block_documents = arguments.whole("block_documents", block_documents)
        if tokenize is not None and not callable(tokenize):
            raise Error("tokenize must be a function from text to tokens, such as a Hugging Face tokenizer's encode.")
        if not isinstance(keep_tokens, bool | None):
            raise Error(f"keep_tokens must be True or False, not {keep_tokens!r}. index_dir= says where they are kept.")
        if not isinstance(version, str | int | None):
            raise Error(f"version must be text or a whole number, not {version!r}.")
        _check_names([*arguments.names("field", [field]), *aligned])
        store = None
        if view.origin.cacheable:  # Otherwise nothing would tell when the counts had gone stale.
            store = view.origin.indexes or IndexStore(None, Stores())
            store = store if index_dir is None else store.elsewhere(index_dir)
        if tokenize:
            passes.warn_unless_cacheable(view, "count of the tokens")

        has_limits = tokenize is not None and hugging_face.has_limits(tokenize)
        if choose("pack_whole_texts", None, lambda: has_limits) and tokenize and has_limits:
            tokenize = hugging_face.without_limits(tokenize)
        documents, first = _documents(view, field, aligned, end, tokenize, skips)
        padding = labels.checked_padding(padding, [documents.token_field, *documents.other_fields])
        store, function, tokenizers = _digested(tokenize, store)
        documents = dataclasses.replace(documents, plain_specials=hugging_face.PlainSpecials(tokenizers))
        needs_end = end_token is None and documents.lacks_an_end(first)
        found = choose("pack_end_token", None, lambda: hugging_face.default_end_token(tokenize) if needs_end else None)
        if needs_end and found is not None:
            documents = dataclasses.replace(documents, end_token=found)
        elif needs_end and not is_replaying():
            raise NoEndToken(
                "The text has no end token, so a model could not learn where a document ends."
                f"{hugging_face.end_tokens(tokenizers)} Pass end_token=, or end_token=False if that is meant."
            )
        caching = caching_of(documents, first, store, version, function)

        # Whatever has a value for each token may be a loss mask, whose answers must stay with their prompts.
        are_examples = bool(documents.by_token)
        layout = choose("pack_mode", mode, lambda: "best_fit" if are_examples else "concat")
        excess = choose(
            "pack_overflow", overflow, lambda: "error" if are_examples and layout == "best_fit" else "split"
        )

        @functools.cache
        def rows(source: View, keep: bool | None) -> PackedRows:
            packer = Packer(dataclasses.replace(documents, source=source), length, layout, excess, keep, skips)
            return PackedRows(packer, caching, padding)

        whole = documents.source
        sample = blocks.sample(whole)
        size = choose(
            "pack_block_documents",
            block_documents,
            lambda: _block_documents(rows(sample, keep_tokens if sample is whole else False)),
        )
        self._rows = rows(blocks.MergedBlocks(whole, size) if size > 1 and whole.records else whole, keep_tokens)
        self._rows.bad.check(may_skip)
        super().__init__(Marked(self._rows), self._rows.bad)
        self.padding_share = self._rows.padding_share
        self.skipped = dict(self._rows.skipped)
        log.info("%s", " ".join(self._rows.notes))
        advise_on(self._rows)

    def documents(self, row: SupportsIndex) -> "list[Document]":
        """Returns the documents in a row, from left to right. It tokenizes none, if the counts are cached.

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
    view: View, field: str, aligned: Sequence[str], end_token: int | None, tokenize: Tokenize | None, skips: bool
) -> tuple[Documents, Read]:
    """Returns the documents and, where they have something to tell, the first few of them."""
    absent = [name for name in aligned if view.specs and name not in view.specs]
    if tokenize and absent:
        raise Error(f"{unknown('field', absent[0], view.specs)} A field that tokenize returns needs no aligned=.")
    documents = Documents(view.narrowed([field, *aligned]), field, aligned, end_token, tokenize)
    has_specs = all((spec := view.specs.get(name)) and not spec.on_host for name in aligned)
    first = documents.first(skips) if tokenize or skips or not has_specs else Read([], {})
    documents = documents.learnt_from(first)
    _check_names([documents.token_field, *documents.other_fields])
    return documents, first


def _digested(tokenize: Tokenize | None, store: IndexStore | None) -> tuple[IndexStore | None, str, list[Any]]:
    """Returns the store, unless `tokenize` has no digest; that digest; and the Hugging Face tokenizers in it.

    The function has run, and so has loaded them. An `encode` needs no digest, since its vocabulary tells all.
    """
    if tokenize is None:
        return store, "", []
    if hugging_face.is_encode(tokenize):
        return store, "", [tokenize.__self__]  # type: ignore[attr-defined]
    digested = digest_function(tokenize, with_loaded=True)
    hugging_face.refuse_limits(digested.tokenizers)
    if store:
        passes.warn_unless_digested("tokenize", digested)
    return store if digested.digest else None, digested.digest or "", digested.tokenizers


def _block_documents(alone: "PackedRows") -> int:
    """Returns the default `block_documents`, from the rows that some blocks give when each is packed alone."""
    source = alone.packer.documents.source
    count = len(alone.block_sizes)
    if count < 2 or alone.records >= FEW_ROWS * count or alone.padding_share <= _SOME_PADDING:
        return 1
    return -(-_ENOUGH_ROWS * alone.length * source.records // int(alone.counts.entries["tokens"].sum()))
