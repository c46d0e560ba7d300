"""`js.TokenSource`."""

import contextlib
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from jaxshard import _arguments
from jaxshard._errors import Error
from jaxshard._formats.files import open_listing
from jaxshard._formats.tokens.format import MAX_LENGTH, Tokens
from jaxshard._formats.tokens.megatron import find_pairs
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths
from jaxshard._storage.stores import Network, PathLike, Stores


class TokenSource(Source):
    """Tokens as nanoGPT, llm.c, `np.save` and Megatron write them. A record is `{"tokens": array}`, in the stored type.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. Name one of Megatron's pairs by its `.bin`,
        its `.idx` or their prefix.
      split: Takes only the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub.
      length: A record is the next row of this many tokens. Without it, the records are Megatron's documents, or the
        rows of a two-dimensional `.npy`.
      dtype: The tokens' type, such as `"uint16"`, for files that do not state it.
      index_dir: Where indexes are kept; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      skipped: Counts, by reason, what was left out, such as the tokens at the end of a file that fill no row.

    Example:
      >>> np.arange(7, dtype="uint16").tofile("train.bin")
      >>> js.TokenSource("train.bin", length=3, dtype="uint16")[1]
      {'tokens': array([3, 4, 5], dtype=uint16)}
    """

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
        length = None if length is None else _arguments.whole("length", length, 1, MAX_LENGTH)
        token_type = None if dtype is None else _integer_type(dtype)
        stores = Stores(storage_options, network)
        found, idx_files = find_pairs(paths, stores)
        files = open_listing(Tokens(length, token_type, idx_files), found, split, IndexStore(index_dir, stores))
        super().__init__(files)
        self.skipped = dict(files.contents.skipped)


def _integer_type(given: DTypeLike) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if (dtype := np.dtype(given)).kind in "iu":
            return dtype
    raise Error(f"dtype must be a type of integers, such as 'uint16' or 'uint32', not {given!r}.")
