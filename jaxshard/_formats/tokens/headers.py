"""Reads what a file of tokens says of itself. Its first bytes tell its kind: OLMo's raw files also end in .npy."""

import io
import math
import re
import struct
import tokenize
import zlib
from typing import NamedTuple

import numpy as np

from jaxshard._common.codecs import NPY_SIGNATURE, despite_other_threads
from jaxshard._common.errors import Error
from jaxshard._storage import compression
from jaxshard._storage.file import File

_LLMC_HEADER = 1024  # Bytes. Its first three int32s are a magic number, a version and the count of tokens.
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGICS = {20240520, 20240801, 20240522}  # The last is of its questions for evaluation.
HEAD = 4096
_ARCHIVE = re.compile(rf"({compression.ANY_SUFFIX}|\.(npz|pt|pth|pkl|safetensors))$", re.IGNORECASE)
_ZIP_MAGIC = b"PK\x03\x04"
_FAILED_DOWNLOAD = re.compile(rb"version https://git-lfs|\s*<(!doctype html|html[ >]|\?xml version)", re.IGNORECASE)


class Header(NamedTuple):
    dtype: str | None = None  # None where the file does not state it.
    offset: int = 0  # Of the first token.
    width: int | None = None  # The tokens in a row, if the file has rows.


def check_size(file: File, size: int, source: str) -> None:
    if file.size < size:
        raise Error(
            f"{file.name} is cut short: it ends at byte {file.size:,}, but {source} needs {size:,}. Fetch it again."
        )
    if file.size > size:
        raise Error(f"{file.name} has {file.size:,} bytes, but {source} accounts for only {size:,}. Write it again.")


def _llmc(file: File, head: bytes) -> Header:
    magic, version, count = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    if (magic, version) not in _LLMC_TYPES:
        raise Error(
            f"{file.name} has an llm.c header with the magic number {magic} and version {version}, which is not one "
            "of training tokens. Leave the file out."
        )
    dtype = np.dtype(_LLMC_TYPES[magic, version])
    check_size(file, _LLMC_HEADER + count * dtype.itemsize, "its llm.c header")
    return Header(dtype.str, _LLMC_HEADER)


@despite_other_threads
def _npy(file: File, head: bytes) -> Header:
    stream = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise Error(f"{file.name} has a .npy header that is cut short or damaged. Fetch it again.") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or 0 in shape[1:]:
        raise Error(
            f"{file.name} holds {dtype}{list(shape)}, but tokens are integers in one or two dimensions. "
            "For other arrays, use js.ArraySource({'x': np.load(path, mmap_mode='r')})."
        )
    if by_column and len(shape) == 2:
        raise Error(f"{file.name} is stored column by column. Save np.ascontiguousarray(tokens) instead.")
    check_size(file, stream.tell() + math.prod(shape) * dtype.itemsize, "its .npy header")
    return Header(dtype.str, stream.tell(), shape[1] if len(shape) == 2 else None)


def _is_gzip(head: bytes) -> bool:
    """Tells whether the bytes unpack as gzip. Its signature is not enough, since two tokens can look like that."""
    try:
        return bool(zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head))
    except zlib.error:
        return False


def parse(file: File, head: bytes) -> Header:
    """Returns what a file's first `HEAD` bytes say of it, and refuses one that cannot hold tokens."""
    if head.startswith(NPY_SIGNATURE):
        return _npy(file, head)
    if int.from_bytes(head[:4], "little") in _LLMC_MAGICS:
        return _llmc(file, head)
    if _FAILED_DOWNLOAD.match(head):
        raise Error(f"{file.name} is a Git LFS pointer or a web page, not tokens. Run git lfs pull, or fetch it again.")
    if _ARCHIVE.search(file.base_name) or _is_gzip(head) or (head.startswith(_ZIP_MAGIC) and b"/data.pkl" in head):
        raise Error(
            f"{file.name} is compressed, or an archive such as torch.save writes, and tokens are read in place. "
            "Unpack it, or save the array with np.save."
        )
    return Header()
