"""Files of tokens, as rows of one length or as Megatron's documents. A file's `index` is its number among the files."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxshard._columns import Columns, Form
from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._fetch.view import Costs
from jaxshard._formats.format import Contents, FilePin, FullFormat, Pin
from jaxshard._formats.tokens import headers, megatron
from jaxshard._formats.tokens.headers import Header
from jaxshard._formats.tokens.records import Documents, Rows
from jaxshard._indexes.by_file import index_files
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._storage.file import File
from jaxshard._storage.scattered import read_ranges
from jaxshard._storage.stores import Stores

FIELD = "tokens"
MAX_LENGTH = 2**24


@dataclasses.dataclass
class _Described:
    """A file of tokens, and all that tells of its content."""

    file: File
    header: Header
    partner: File | None = None  # The .idx beside it.
    megatron: KeptIndex | None = None  # The index of that, if it is Megatron's.


class Tokens(FullFormat):
    """`idx_files` are those that the listing had, by path. The others are looked for."""

    label = "TokenSource"
    plural = "tokens"
    suffix = re.compile(r"\.(bin|npy)$", re.IGNORECASE)

    # Set by `open`:
    _samples: list[str]  # Of each file.
    _dtype: np.dtype  # As it is stored.
    _records: Rows | Documents

    def __init__(self, length: int | None, dtype: np.dtype | None, idx_files: dict[str, File]) -> None:
        self._length = length
        self._given_dtype = dtype
        self._idx_files = idx_files
        self._idx_indexes: list[KeptIndex] = []  # By file, if the records are documents.

    def index(self, file: File) -> Index:
        return _index(file)

    def _describe(self, files: Sequence[File], store: IndexStore) -> list[_Described]:
        """Indexes the files, and the .idx beside each that has no header."""
        summaries = [index.summary for index in index_files("tokens", _index, files, store)]
        self._samples = [summary["samples"] for summary in summaries]
        described = [_Described(file, Header(*each["header"])) for file, each in zip(files, summaries, strict=True)]

        headless = [each for each in described if not each.header.dtype]
        partners = megatron.partners([each.file for each in headless], self._idx_files)
        documents = self._length is None
        kind = "megatron" if documents else "megatron-head"
        build = functools.partial(megatron.index, documents)
        idx_files = list(filter(None, partners))
        indexes = index_files(kind, build, idx_files, store)
        for each, partner, index in zip(itertools.compress(headless, partners), idx_files, indexes, strict=True):
            each.partner = partner
            each.megatron = index if index.summary["dtype"] else None
        return described

    def _dtype_of(self, described: _Described) -> np.dtype:
        """As the file or its .idx states it, or else as the user gave it."""
        file = described.file
        partner = described.partner
        stated = described.header.dtype
        if partner and described.megatron:
            headers.check_size(file, described.megatron.summary["size"], partner.name)
            stated = described.megatron.summary["dtype"]
        given = self._given_dtype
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
        length = self._length or found[0].width
        for file, header in zip(files, found, strict=True):
            if not (self._length or header.width):
                raise Error(
                    f"{file.name} is one run of tokens, with no Megatron .idx to tell its documents. "
                    "Pass length= to cut it into rows."
                )
            if header.width not in (None, length):
                other = f"length is {length:,}" if self._length else f"{files[0].name} has rows of {length:,}"
                raise Error(f"{file.name} has rows of {header.width:,} tokens, but {other}. Its rows are kept whole.")
        assert length
        if length > MAX_LENGTH:
            raise Error(f"{files[0].name} has rows of {length:,} tokens, past the limit of {MAX_LENGTH:,}.")
        return length

    def _cut(self, described: Sequence[_Described]) -> Rows | Documents:
        """Into Megatron's documents, if there are such and no length was given. Otherwise into rows."""
        if self._length is None and any(each.megatron for each in described):
            if lacking := [each.file for each in described if not each.megatron]:
                name = lacking[0].name
                raise Error(f"{name} has no Megatron .idx, as the other files do. Fetch it, or pass length=.")
            self._idx_indexes = [each.megatron for each in described if each.megatron]
            return Documents([each.partner for each in described if each.partner], self._idx_indexes, self.page_bytes)
        files = [each.file for each in described]
        found = [each.header for each in described]
        return Rows(files, [header.offset for header in found], self._dtype, self._row_length(files, found))

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        assert store
        described = self._describe(files, store)
        self._dtype = self._common_dtype(described)
        self._records = records = self._cut(described)
        remote = any(file.store.remote for file in files)
        contents = Contents(
            files,
            range(len(files)),
            records.sizes_by_file,
            records.block_bytes,
            identity=digest("tokens", self._dtype.str, records.identity, *self._samples),
            forms={FIELD: Form(self._dtype.newbyteorder("="), records.shape)},
            cached=remote,
            remote=remote,
        )
        contents.skipped["tokens at the ends of files, too few for a row"] = records.tail_tokens
        return contents

    def costs(self, contents: Contents, fields: Sequence[str]) -> Costs:
        return Costs(self._records.memory_bytes, contents.block_bytes, np.ones_like(contents.block_bytes))

    def _columns(self, data: bytes | memoryview, starts: np.ndarray, sizes: np.ndarray) -> Columns:
        """The records at these bytes of `data`."""
        tokens = np.frombuffer(data, self._dtype).astype(self._dtype.newbyteorder("="), copy=False)
        return {FIELD: self._records.column(tokens, starts // tokens.itemsize, sizes // tokens.itemsize)}

    def read(self, file: File, index: int, block: int, fields: Sequence[str]) -> Columns:
        ranks = np.arange(self._records.sizes_by_file[index][block])
        offsets, sizes = self._records.find(np.full_like(ranks, index), np.full_like(ranks, block), ranks)
        data = file.read(int(offsets[0]), int(sizes.sum()), keep=True)
        return self._columns(data, offsets - offsets[0], sizes) if fields else {}

    def read_scattered(
        self, contents: Contents, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        offsets, sizes = self._records.find(files, blocks, ranks)
        return self._columns(*read_ranges(contents.files, files, offsets, sizes), sizes) if fields else {}

    def lengths(self, field: str, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray) -> np.ndarray | None:
        return self._records.find(files, blocks, ranks)[1] // self._dtype.itemsize if field == FIELD else None

    def locate(self, index: int, block: int, rank: int) -> tuple[int, None]:
        return self._records.place(index, block, rank), None

    def pin(self) -> Pin:
        return {"length": self._length, "dtype": self._dtype.str}

    def pin_file(self, contents: Contents, number: int) -> FilePin:
        documents = self._idx_indexes[number].table if self._idx_indexes else b""
        return FilePin(digest(self._samples[number], documents))

    @classmethod
    def from_pin(cls, pin: Pin, stores: Stores) -> Self:
        return cls(pin["length"], np.dtype(pin["dtype"]), {})


def _index(file: File) -> Index:
    return Index({"header": list(headers.read(file))})
