"""Files of tokens, as rows of one length or as Megatron's documents. A file's `index` is its number among the files."""

import functools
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


class Tokens(FullFormat):
    """`idx_files` are those that the listing had, by path. The others are looked for."""

    label = "TokenSource"
    plural = "tokens"
    suffix = re.compile(r"\.(bin|npy)$", re.IGNORECASE)

    def __init__(self, length: int | None, dtype: np.dtype | None, idx_files: dict[str, File]) -> None:
        self._length = length
        self._given_dtype = dtype
        self._idx_files = idx_files
        self._idx_indexes: list[KeptIndex] = []  # By file, if the records are documents.

    def index(self, file: File) -> Index:
        return _index(file)

    def _index_partners(self, files: Sequence[File], store: IndexStore) -> dict[str, tuple[File, KeptIndex]]:
        """By the path of each file that has one, its .idx and the index of that."""
        partners = megatron.partners(files, self._idx_files)
        found = {file.path: partner for file, partner in zip(files, partners, strict=True) if partner}
        documents = self._length is None
        kind = "megatron" if documents else "megatron-head"
        indexes = index_files(kind, functools.partial(megatron.index, documents), list(found.values()), store)
        return dict(zip(found, zip(found.values(), indexes, strict=True), strict=True))

    def _dtype_of(self, file: File, stated: str | None, partner: File | None) -> np.dtype:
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

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        assert store
        summaries = [kept.summary for kept in index_files("tokens", _index, files, store)]
        found = [Header(*summary["header"]) for summary in summaries]
        partners = self._index_partners([f for f, header in zip(files, found, strict=True) if not header.dtype], store)
        dtypes = []
        pairs = []
        paired = set()
        for file, header in zip(files, found, strict=True):
            partner, kept = partners.get(file.path, (None, None))
            stated = header.dtype
            if partner and kept and (stated := kept.summary["dtype"]):
                headers.check_size(file, kept.summary["size"], partner.name)
                pairs.append((partner, kept))
                paired.add(file.path)
            dtypes.append(self._dtype_of(file, stated, partner))
            if dtypes[-1] != dtypes[0]:
                raise Error(
                    f"{file.name} holds {dtypes[-1]} tokens, but {files[0].name} holds {dtypes[0]}. "
                    "Open them apart, and mix the sources."
                )
        self._dtype = dtypes[0]
        self._records: Rows | Documents
        if self._length is None and len(pairs) == len(files):
            self._idx_indexes = [kept for _, kept in pairs]
            self._records = Documents([partner for partner, _ in pairs], self._idx_indexes, self.page_bytes)
        else:
            if self._length is None and pairs:
                file = next(file for file in files if file.path not in paired)
                raise Error(f"{file.name} has no Megatron .idx, as the other files do. Fetch it, or pass length=.")
            offsets = [header.offset for header in found]
            self._records = Rows(files, offsets, self._dtype, self._row_length(files, found))

        records = self._records
        self._samples = [summary["samples"] for summary in summaries]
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
