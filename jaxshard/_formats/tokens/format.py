"""Files of tokens, as rows of one length or as Megatron's documents, and `js.TokenSource`.

Index `tokens`, one for each file of tokens, and `megatron-head`, one for each `.idx`.
- No table: the summary holds what the header says or, with no header, the types that the tokens cannot have.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import DTypeLike

from jaxshard._common import arguments
from jaxshard._common.choices import remakeable
from jaxshard._common.columns import Columns, Spec, objects
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._formats import framed
from jaxshard._formats.catalog import Catalog
from jaxshard._formats.choice import choose_files
from jaxshard._formats.files import FileSource, open_files
from jaxshard._formats.format import Blocks, not_stored, stored_as
from jaxshard._formats.framed import Framed, FramedShard, Frames, Slab
from jaxshard._formats.tokens import headers, leftovers, megatron, widths
from jaxshard._formats.tokens.headers import Header
from jaxshard._indexes.index import Index
from jaxshard._indexes.runner import index_files
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.file import File
from jaxshard._storage.listing import Paths
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import BLOCK_BYTES, Costs, even_blocks

FIELD = "tokens"
MAX_LENGTH = 2**24
_FEW_TOKENS = 4
_ARRAY_OVERHEAD = 120  # What Python takes for a document besides its tokens.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TokenShard(FramedShard):
    """A file of tokens. If its records are documents, its index and its table are those of the .idx beside it."""

    samples: str
    dtype: np.dtype  # As it is stored.
    offset: int = 0  # Of the first token.
    length: int | None = None  # The tokens in a row. None for documents.

    @property
    def digest(self) -> str:
        return digest(self.samples, self.index.table)

    @property
    def tail(self) -> int:
        """The tokens at its end that fill no row."""
        return (self.file.size - self.offset) // self.dtype.itemsize % self.length if self.length else 0


@dataclasses.dataclass
class _Described:
    """A file of tokens, and all that tells of its content."""

    file: File
    header: Header
    index: CachedIndex
    partner: File | None = None  # The .idx beside it.
    megatron: CachedIndex | None = None  # The index of that, if it is Megatron's.


@dataclasses.dataclass(frozen=True)
class Tokens(Framed[TokenShard]):
    """The format has the options of `js.TokenSource`. `settle` gives it the type that the files state."""

    length: int | None
    dtype: np.dtype | None = stored_as(lambda dtype: dtype.str, np.dtype)
    idx_files: Mapping[str, File] | None = not_stored()  # Those that the listing had, by path. Others are looked for.
    growth: int = 1

    label = "TokenSource"
    plural = "tokens"
    suffix = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
    slab_bytes = 4 << 20

    def index(self, file: File) -> Index:
        head = file.read(0, headers.HEAD)
        header = headers.parse(file, head)
        return Index({"header": list(header), "misfits": {} if header.dtype else widths.misfits(head)})

    def _described(self, files: Sequence[File], store: IndexStore) -> list[_Described]:
        """Indexes the files, and the .idx beside each that has no header."""
        # Without the listing, which each task would otherwise take to an executor.
        indexes = index_files("tokens", Tokens(None).index, files, store)
        pairs = zip(files, indexes, strict=True)
        described = [_Described(file, Header(*index.summary["header"]), index) for file, index in pairs]
        headless = [each for each in described if not each.header.dtype]
        partners = megatron.partners([each.file for each in headless], self.idx_files or {})
        documents = self.length is None
        kind = self.grown("megatron") if documents else "megatron-head"
        build = functools.partial(megatron.index, documents, self.growth)
        idx_files = list(filter(None, partners))
        indexes = index_files(kind, build, idx_files, store)
        for each, partner, index in zip(itertools.compress(headless, partners), idx_files, indexes, strict=True):
            each.partner = partner
            each.megatron = index if index.summary["dtype"] else None
        return described

    def _dtype_of(self, described: _Described) -> np.dtype:
        """Returns the type that the file or its .idx states, or else the one that the user gave."""
        file = described.file
        partner = described.partner
        stated = described.header.dtype
        if partner and described.megatron:
            headers.check_size(file, described.megatron.summary["size"], partner.name)
            stated = described.megatron.summary["dtype"]
        given = self.dtype
        if stated is not None:
            if given is not None and given.newbyteorder("=") != np.dtype(stated).newbyteorder("="):
                raise Error(f"{file.name} holds {np.dtype(stated)} tokens, but dtype is {given}. Leave dtype= out.")
            return np.dtype(stated)
        if given is None:
            idx = f"{partner.name} is not Megatron's" if partner else "no .idx lies beside it"
            raise Error(
                f"{file.name} does not state the type of its tokens: it has no header, and {idx}. "
                "Pass the dtype= that it was written with, such as 'uint16' for nanoGPT's files."
            )
        if file.size % given.itemsize:
            raise Error(
                f"{file.name} ends inside a token: its {file.size:,} bytes are not a whole number of {given} values. "
                "Check dtype=, or fetch the file again."
            )
        # In rows of a few tokens, one column may be a mark that is always small.
        may_tell = given.byteorder != ">" and (self.length or 0) > _FEW_TOKENS
        if may_tell and (fault := described.index.summary.get("misfits", {}).get(given.name)):
            raise Error(
                f"{file.name} does not seem to hold {given} tokens: {fault}. Pass the dtype= that it was written with. "
                "If these are its values after all, save them with np.save, which states their type."
            )
        return given

    def _common_dtype(self, described: Sequence[_Described]) -> np.dtype:
        first = self._dtype_of(described[0])
        for each in described[1:]:
            if (dtype := self._dtype_of(each)) != first:
                raise Error(
                    f"{each.file.name} holds {dtype} tokens, but {described[0].file.name} holds {first}. "
                    "Open them apart, and mix the sources."
                )
        return first

    def _row_length(self, files: Sequence[File], found: Sequence[Header]) -> int:
        length = self.length or found[0].width
        for file, header in zip(files, found, strict=True):
            if not (self.length or header.width):
                raise Error(
                    f"{file.name} is one run of tokens, with no Megatron .idx to tell its documents. "
                    "Pass length= to cut it into rows."
                )
            if header.width not in (None, length):
                other = f"length is {length:,}" if self.length else f"{files[0].name} has rows of {length:,}"
                raise Error(f"{file.name} has rows of {header.width:,} tokens, but {other}. Its rows are kept whole.")
        assert length
        if length > MAX_LENGTH:
            raise Error(f"{files[0].name} has rows of {length:,} tokens, past the limit of {MAX_LENGTH:,}.")
        return length

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[TokenShard]:
        """Opens the files as Megatron's documents, if there are such and no length was given, and otherwise as rows."""
        described = self._described(files, store)
        dtype = self._common_dtype(described)
        if self.length is None and any(each.megatron for each in described):
            return [_documents(each, dtype) for each in described]
        length = self._row_length(files, [each.header for each in described])
        return [_rows(each, dtype, length, self.growth) for each in described]

    def settle(self, catalog: Catalog[TokenShard]) -> Self:
        return dataclasses.replace(self, dtype=catalog[0].dtype, idx_files=None)

    def specs(self, catalog: Catalog[TokenShard]) -> Mapping[str, Spec | None]:
        first = catalog[0]
        return {FIELD: Spec(first.dtype.newbyteorder("="), (first.length,) if first.length else None)}

    def describe(self, catalog: Catalog[TokenShard], fields: Sequence[str] | None) -> Blocks:
        dtype, length = catalog[0].dtype, catalog[0].length
        cut = str(length) if length else digest(catalog.table().tobytes())
        data_bytes = catalog.sizes * length * dtype.itemsize if length else catalog.table()["bytes"]
        tails = sum(shard.tail for shard in catalog)
        return self.blocks_with(
            catalog,
            digest("tokens", dtype.str, cut, *(shard.samples for shard in catalog)),
            data_bytes,
            costs=Costs(data_bytes + (0 if length else _ARRAY_OVERHEAD) * catalog.sizes, data_bytes, 1),
            skipped=collections.Counter({"tokens at the ends of files, too few for a row": tails}),
        )

    def frames(self, catalog: Catalog[TokenShard], blocks: np.ndarray, rows: np.ndarray) -> Frames:
        first, _ = catalog.find(blocks[0])
        if first.length is None:
            return super().frames(catalog, blocks, rows)
        size = first.length * first.dtype.itemsize
        shards, places = catalog.shards_of(blocks)
        offsets = np.array([shard.offset for shard in shards])[places] + (catalog.first_records[blocks] + rows) * size
        return Frames(blocks, rows, offsets, np.full(len(rows), size), rows)

    def read(
        self, catalog: Catalog[TokenShard], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        return super().read(catalog, blocks, rows, fields) if fields else {}

    def parse(self, catalog: Catalog[TokenShard], slab: Slab, fields: Sequence[str]) -> Columns:
        shard = slab.shards[0]
        stored = np.frombuffer(slab.data, shard.dtype)
        tokens = stored.astype(shard.dtype.newbyteorder("="), copy=not (shard.length and stored.flags.writeable))
        if shard.length:
            return {FIELD: tokens.reshape(-1, shard.length)}
        starts = slab.starts // tokens.itemsize
        spans = map(slice, starts.tolist(), (starts + slab.frames.sizes // tokens.itemsize).tolist())
        return {FIELD: objects(map(tokens.__getitem__, spans), len(starts))}

    def lengths(
        self, catalog: Catalog[TokenShard], blocks: np.ndarray, rows: np.ndarray, field: str
    ) -> np.ndarray | None:
        assert self.dtype is not None
        if field != FIELD:
            return None
        return self.frames(catalog, blocks, rows).sizes // self.dtype.itemsize if len(rows) else rows


def _documents(described: _Described, dtype: np.dtype) -> TokenShard:
    file, index = described.file, described.megatron
    if index is None:
        raise Error(f"{file.name} has no Megatron .idx, as the other files do. Fetch it, or pass length=.")
    table = np.frombuffer(index.table, framed.BLOCK)
    samples = described.index.summary["samples"]
    return TokenShard(
        file=file, plain=file, index=index, table=table, sizes=table["records"], samples=samples, dtype=dtype
    )


def _rows(described: _Described, dtype: np.dtype, length: int, growth: int) -> TokenShard:
    file, offset, index = described.file, described.header.offset, described.index
    row_bytes = length * dtype.itemsize
    sizes = even_blocks((file.size - offset) // row_bytes, max(BLOCK_BYTES * growth // row_bytes, 1))
    samples = index.summary["samples"]
    return TokenShard(
        file=file, plain=file, index=index, sizes=sizes, samples=samples, dtype=dtype, offset=offset, length=length
    )


class TokenSource(FileSource):
    """Tokens as nanoGPT, llm.c, `np.save`, Megatron and fairseq write them. A record is `{"tokens": array}`.

    - Tokens keep their stored type, which all the files must share.
    - The `.npy` caches that Megatron writes when it trains are passed over. So are GPT-NeoX's `*_label_document` and
      `*_reward_document` pairs, unless you name them or match them alone.
    - fairseq's older `lazy` and `cached` layouts store each id plus one, and are not recognised. Write them as `mmap`.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. Name one of Megatron's pairs by its `.bin`,
        its `.idx` or their prefix.
      split: Takes the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub; or
        `"all"`. Without it, files of several splits are refused.
      length: A record is the next row of this many tokens. Without it, the records are Megatron's documents, or the
        rows of a two-dimensional `.npy`.
      dtype: The tokens' type, such as `"uint16"`, for files that do not state it. It is refused if a file's first 4 KiB
        show another width or sign, but `uint8` and `uint16` cannot be told apart.
      index_dir: Where indexes are cached; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      skipped: Counts, by reason, what was left out, such as the tokens at the end of a file that fill no row.

    Example:
      >>> np.arange(7, dtype="uint16").tofile("train.bin")
      >>> js.TokenSource("train.bin", length=3, dtype="uint16")[1]
      {'tokens': array([3, 4, 5], dtype=uint16)}
    """

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        length: int | None = None,
        dtype: DTypeLike | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        length = None if length is None else arguments.whole("length", length, 1, MAX_LENGTH)
        token_type = None if dtype is None else _integer_type(dtype)
        stores = Stores(storage_options, network)
        found, idx_files = megatron.find_pairs(paths, stores)
        format = Tokens(length, token_type, idx_files)
        choice = leftovers.without_labels(choose_files(format, found, split), found)
        leftovers.refuse_translations(choice, found)
        super().__init__(open_files(format, choice, IndexStore(index_dir, stores)))


def _integer_type(given: DTypeLike) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if (dtype := np.dtype(given)).kind in "iu":
            return dtype
    raise Error(f"dtype must be a type of integers, such as 'uint16' or 'uint32', not {given!r}.")
