"""`js.Packed`. Each block of documents becomes a block of rows, which is held as if it had been stored so."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.by_value import digest_function
from jaxshard._common.choices import choose, is_replaying, remakeable
from jaxshard._common.columns import Columns, Spec, fresh, objects, records_of, take, values_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, OutOfRange, StorageError, log, unknown
from jaxshard._common.integers import ranges
from jaxshard._common.lru import LruCache
from jaxshard._common.sizes import memory_of
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.stores import PathLike, Stores
from jaxshard._views import passes
from jaxshard._views.mixture import Mixture
from jaxshard._views.packed import blocks, hugging_face, labels, pages
from jaxshard._views.packed.advice import FEW_ROWS, advise_on
from jaxshard._views.packed.counts import Caching, Counts, caching_of
from jaxshard._views.packed.documents import Documents, Read, Tokenize, Tokens
from jaxshard._views.packed.layout import MODES, OVERFLOWS, Layout, marks
from jaxshard._views.packed.packer import Packer
from jaxshard._views.packed.pending import DOCUMENT_BYTES, PENDING, Filling, Held, column_of
from jaxshard._views.skipping import Faults, Skipped, allowed_share
from jaxshard._views.source import Sifted, view_of
from jaxshard._views.user_source import with_small_blocks
from jaxshard._views.view import Costs, Derived, Location, Packing, Stored, View

MARKS = ("segment_ids", "positions")
SEGMENT = np.dtype([("row", "<i8"), ("record", "<i8"), ("start", "<i4"), ("stop", "<i4")])
_TRACED_SEGMENTS = 1 << 23  # That are remembered, in 192 MiB.
_TOKEN_BYTES = 12  # A token and its two marks. It decides what `shuffle=True` picks, so it leaves out aligned fields.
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


class PackedRows(Stored):
    """A row's *marks* are its `segment_ids` and `positions`. Here it holds their outline, which is far smaller.

    `Marked` makes the marks of that.
    """

    label = "Packed"
    is_located = False

    def __init__(self, packer: Packer, caching: Caching, padding: Mapping[str, float]) -> None:
        """`padding` is the user's."""
        store = caching.store
        self.packer = packer
        self.length = packer.length
        self._filling = Filling(self._tokenize)
        self._segments: LruCache[int, np.ndarray] = LruCache(_TRACED_SEGMENTS, len)

        source = packer.documents.source
        settings = _settings(packer, source.identity)
        self.counts = Counts(packer, settings, caching)
        entries = self.counts.entries
        self.identity = digest(settings, entries.tobytes())
        if source.bare_identity:
            self.bare_identity = digest(_settings(packer, source.bare_identity), entries.tobytes())

        dtypes = dict.fromkeys([packer.documents.token_field, *MARKS], np.dtype(np.int32))
        dtypes |= {name: self.counts.dtype(name) for name in packer.documents.other_fields}
        self.specs = {name: Spec(dtype, (self.length,)) for name, dtype in dtypes.items()}
        self._dtypes = dtypes
        self.marked_bytes = self.length * sum(dtype.itemsize for dtype in dtypes.values())
        self.padding: dict[str, float] = dict.fromkeys(dtypes, 0)  # By field.
        self._labels = []
        for name in packer.documents.by_token:
            is_copy = name == "labels" and self.counts.copies_tokens(name)
            if dtypes[name].kind == "i" and (is_copy or self.counts.holds_ignored(name)):
                self.padding[name] = labels.IGNORED
            if dtypes[name].kind in "iu" and (is_copy or min(self.padding[name], padding.get(name, 0)) < 0):
                self._labels.append(name)
        self.padding |= {name: labels.held_by(dtypes[name], name, value) for name, value in padding.items()}

        self._source_blocks = used = np.flatnonzero(entries["rows"])
        rows = entries["rows"][used]
        self.slow_to_make = packer.makes_on_demand
        (memory, read_bytes, requests), remote = self._reading_costs(store)
        costs = Costs(rows * self._held_bytes() + memory[used], read_bytes[used], requests[used])
        super().__init__(rows, costs, reads_blocks=True, remote=remote)
        self.data_bytes = self.records * self.length * _TOKEN_BYTES

        self.padding_share = 1 - int(entries["tokens"].sum()) / (self.records * self.length) if self.records else 0.0
        tokens_per_row = int(entries["tokens"].sum()) / max(self.records, 1)
        has_examples = bool(packer.documents.by_token)
        self.packing = Packing(packer.documents.token_field, self.padding, tokens_per_row, has_examples)
        reason = OVERFLOWS[packer.overflow]
        shortened = self.counts.tally("shortened")
        self.bad = Skipped(source, self.counts.indexes, self._faults)
        self.skipped = {**({reason: shortened} if reason and shortened else {}), **self.bad.counts}
        self.notes = self._notes()
        self.origin = dataclasses.replace(
            source.origin,
            indexes=store,
            notes=[*source.origin.notes, *self.notes],
            settings=digest(source.origin.settings, *source.field_settings(), *self._value_settings()),
        )

    def _value_settings(self) -> list[Any]:
        """Lists what shapes the rows' values and is not in the identity."""
        return [*self._labels, *((name, value) for name, value in self.padding.items() if value)]

    def _held_bytes(self) -> int:
        """Returns the size of a row that has an outline in place of its marks."""
        marks_bytes = len(MARKS) * 4 * self.length
        outline_bytes = 4 + -(-self.length // 8)
        return self.marked_bytes - marks_bytes + outline_bytes

    def _notes(self) -> list[str]:
        notes = [f"Padding is {self.padding_share:.2%} of the packed rows."]
        notes += [f"Skipped {count:,} {reason}." for reason, count in self.skipped.items()]
        return notes

    def _reading_costs(self, store: IndexStore | None) -> tuple[Costs, bool]:
        """Returns what each block of the documents takes besides its rows, and whether they are read over a network."""
        packer, tokens = self.packer, self.counts.entries["tokens"]
        if packer.keep_tokens:
            sizes = self.counts.page_sizes
            return Costs(np.zeros_like(sizes), sizes, np.ones_like(sizes)), bool(store and store.remote)
        source = packer.documents.source
        (_, read_bytes, requests), remote = blocks.reading_costs(source)
        memory = np.zeros_like(tokens)
        if packer.may_keep and self.counts.tally("kept") == tokens.sum():
            read_bytes = 2 * tokens
        elif packer.makes_on_demand:
            memory = tokens * (self._held_bytes() // self.length) + source.block_sizes * DOCUMENT_BYTES
        return Costs(memory, read_bytes, requests), remote or bool(packer.makes_on_demand and store and store.remote)

    def _changed(self, record: int) -> StorageError:
        self.counts.discard()
        return StorageError(
            f"The documents from {self.packer.documents.source.locate(record)} on give "
            "other tokens than when they were counted, so the data or the tokenizer has changed. "
            "Open it again to count them afresh. A new Packed(version=) does that before a run starts."
        )

    def _all_tokens(self, theirs: int, stored: Columns | None = None) -> tuple[Tokens, Layout]:
        """Returns the tokens of a block of the documents, and their layout. The caller may have `stored` at hand."""
        packer = self.packer
        records = packer.records(theirs)
        if packer.keep_tokens:
            if tokens := self.counts.cached_tokens(theirs):
                return tokens, packer.lay_out(tokens.lengths)
        else:
            tokens = packer.tokens(records, stored or packer.documents.stored(records))
            layout = packer.lay_out(tokens.lengths)
            if packer.entry(tokens, layout) == self.counts.entries[theirs].item():
                return tokens, layout
        raise self._changed(records.start)

    def _with_blanks(self, theirs: int) -> tuple[Tokens, Layout, np.ndarray]:
        """Returns a block's kept tokens with zeros for the rest, their layout, and its `PENDING`.

        It tokenizes none, unless the documents' lengths are not cached.
        """
        packer = self.packer
        kept = self.counts.kept(theirs)
        if kept and kept.lengths.sum() == self.counts.entries[theirs]["tokens"]:
            layout = packer.lay_out(kept.lengths)
            return kept, layout, np.full(layout.rows, None, object)
        if (noted := self.counts.documents(theirs)) is None:
            tokens, layout = self._all_tokens(theirs)
            self.counts.note_documents(theirs, tokens)
            return tokens, layout, np.full(layout.rows, None, object)
        lengths, checksums = noted
        layout = packer.lay_out(lengths)
        starts, owners = np.cumsum(lengths) - lengths, layout.documents(lengths)
        values = {name: np.zeros(lengths.sum(), self._dtypes[name]) for name in packer.fields}
        is_blank = np.ones(len(owners), bool)
        if kept:
            places = ranges(starts, kept.lengths)
            for name, ours in values.items():
                ours[places] = kept.values[name]
            is_blank = kept.lengths[owners] == 0

        def held(rows: np.ndarray) -> tuple[list[Held], int]:
            ids = packer.records(theirs).start + rows
            stored = packer.documents.stored(ids)
            facts = ids.tolist(), records_of(stored, len(ids)), lengths[rows].tolist(), checksums[rows].tolist()
            size = max(memory_of(stored), int(lengths[rows].sum()) * (self._held_bytes() // self.length))
            return list(map(Held, *facts)), size + len(ids) * DOCUMENT_BYTES

        return Tokens(values, lengths), layout, column_of(layout, lengths, is_blank, held)

    def _tokenize(self, documents: Sequence[Held]) -> None:
        """Gives some documents their tokens, which must be those that were counted."""
        rows = [fresh(document.row) for document in documents]
        stored = {name: objects((row[name] for row in rows), len(rows)) for name in rows[0]}
        tokens = self.packer.tokens([document.record for document in documents], stored)
        found = zip(tokens.lengths.tolist(), pages.checksums(tokens, self.packer.fields).tolist(), strict=True)
        for document, (length, checksum) in zip(documents, found, strict=True):
            if (length, checksum) != (document.length, document.checksum):
                raise self._changed(document.record)
        values = self._with_ended_labels(tokens)
        for document, stop in zip(documents, np.cumsum(tokens.lengths).tolist(), strict=True):
            span = slice(stop - document.length, stop)
            document.tokens = {name: each[span].astype(self._dtypes[name]) for name, each in values.items()}
            document.row = {}

    def _with_ended_labels(self, tokens: Tokens) -> Columns:
        values, lengths = tokens
        if (end_token := self.packer.documents.end_token) is not None:
            ids = values[self.packer.documents.token_field]
            for name in self._labels:
                copy = values[name].astype(self._dtypes[name])
                values = values | {name: labels.ended(copy, ids, lengths, end_token, self.padding[name])}
        return values

    def read_block(self, block: int) -> Columns:
        theirs = int(self._source_blocks[block])
        if self.packer.makes_on_demand:
            tokens, layout, column = self._with_blanks(theirs)
            others = {PENDING: column}
        else:
            (tokens, layout), others = self._all_tokens(theirs), {}
        values = self._with_ended_labels(tokens)
        outline = dict(zip(MARKS, layout.outline(), strict=True))
        return others | {
            name: outline[name] if name in MARKS else layout.pack(values[name], dtype, self.padding[name])
            for name, dtype in self._dtypes.items()
        }

    def filled(self, rows: Columns) -> Columns:
        """Fills the blanks of fetched rows, in place, and returns their fields."""
        if PENDING in rows:
            self._filling.fill(rows, rows[PENDING])
        return {name: rows[name] for name in self._dtypes}

    def _faults(self, theirs: int) -> Faults:
        """Tries a block's documents again: all, or those that are known to have no tokens."""
        ids = np.array(self.packer.records(theirs))
        if noted := self.counts.documents(theirs):
            ids = ids[noted[0] == 0]
        self.packer.tokens(ids.tolist(), self.packer.documents.stored(ids), faults := Faults(skips=True))
        return faults

    def documents_in(self, block: int) -> range:
        """Returns the ids of the documents that a block was packed from."""
        return self.packer.records(int(self._source_blocks[block]))

    def segments(self, row: int, columns: Columns | None = None) -> np.ndarray:
        """Returns a row's pieces of documents.

        Where the documents' lengths are not cached, it reads the block, unless `columns` hold it as it is stored.
        """
        segments = self._segments.get(int(self.blocks_of(row)), lambda block: self._block_segments(block, columns))
        return segments[slice(*np.searchsorted(segments["row"], [row, row + 1]))]

    def _block_segments(self, block: int, columns: Columns | None) -> np.ndarray:
        """Returns all of a block's `SEGMENT`s, in the order of their rows."""
        theirs = int(self._source_blocks[block])
        noted = self.counts.documents(theirs)
        lengths = noted[0] if noted else self._all_tokens(theirs, columns)[0].lengths
        layout = self.packer.lay_out(lengths)
        segments = np.empty(len(layout.places), SEGMENT)
        segments["row"] = self.block_starts[block] + layout.places // self.length
        segments["record"] = self.documents_in(block).start + layout.documents(lengths)
        segments["start"] = layout.places % self.length
        segments["stop"] = segments["start"] + layout.sizes
        return segments

    def locate(self, record: int) -> Location:
        """Returns where a row's first document is stored."""
        return self.packer.documents.source.locate(int(self.segments(record)["record"][0]))


def _settings(packer: Packer, identity: str) -> str:
    """Returns a digest of the documents, which have this identity, and of how they are packed.

    Released states depend on it.
    """
    source = packer.documents.source
    bounds = np.append(source.block_starts, source.records).astype("<i8").tobytes()
    overflow = [] if packer.overflow == "split" else [packer.overflow]
    return digest(identity, bounds, packer.length, packer.mode, packer.documents.end_token, *overflow)


class Marked(Derived):
    """Packed rows with their `segment_ids` and `positions`."""

    def __init__(self, rows: PackedRows) -> None:
        super().__init__(rows)
        self._rows = rows
        self.record_bytes = rows.marked_bytes

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        used, bits = (needed[0][name] for name in MARKS)
        return self._rows.filled(needed[0]) | dict(zip(MARKS, marks(used, bits, self._rows.length), strict=True))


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
