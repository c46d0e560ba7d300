"""Compressed files, recognised by their first bytes and read from start to end.

A file may be several streams end to end, as bgzip and pbzip2 write. Python's own readers pass over a later
stream that is damaged, or refuse harmless bytes at the end, so the streams are stepped through here.

Zeros after the last stream (up to 64 KiB after lz4), or up to 64 KiB of other bytes, are passed over. More, or what may
be the remains of another stream, is refused.
"""

import bz2
import functools
import io
import lzma
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

from zlib_ng import zlib_ng

from jaxshard._common.errors import Error, log
from jaxshard._common.threads import pause
from jaxshard._storage.file import File, for_scanning
from jaxshard._storage.remote import PIECE

# Patterns for the ends of names: those of what is read here, those of any compression, and the short ones for tars.
SUFFIX = r"\.(?:gz|gzip|bz2|xz|zst|zstd|lz4|zlib|zz|z|deflate)"
ANY_SUFFIX = rf"(?:{SUFFIX}|\.(?:snappy|sz|br|lzo|lzma|lz|zip|7z))"
TAR_SUFFIX = r"\.(?:tgz|tbz2?|txz|tzst)"

GZIP, _BZIP2, _XZ, _ZSTD, _LZ4 = b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"
_ZLIB = b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"
# zstd and lz4 allow frames that hold no data: a magic number, a length, and that many bytes. pzstd starts with one.
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18(.{4})", re.DOTALL)
_INPUT = 16 << 10
_OUTPUT = 64 << 10
_ZSTD_INPUT = 2 << 10  # zstandard cannot limit its output, and this much unpacks to 64 MiB at most.
_MOST_STRAY = 64 << 10  # More bytes than this after the last stream may well be the remains of another.


class CutShort(Error):
    """A compressed file ends too soon."""


class _Inflater:
    """Gives zlib's decompressor the interface of bz2's and lzma's."""

    def __init__(self) -> None:
        self._inner = zlib_ng.decompressobj(zlib_ng.MAX_WBITS | 16)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, most: int) -> bytes:
        inner = self._inner
        content = inner.decompress(inner.unconsumed_tail + data, most)
        self.needs_input = len(content) < most and not inner.unconsumed_tail
        self.eof, self.unused_data = inner.eof, inner.unused_data
        return content


_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    GZIP: _Inflater,
    _BZIP2: bz2.BZ2Decompressor,
    _XZ: functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
}
_CODECS = {_ZSTD: "zstd", _LZ4: "lz4"}  # By Arrow's names.
INFLATE_ERROR = cast(type[Exception], zlib_ng.error)  # Its stub calls it an instance.
_FAILURES = (OSError, INFLATE_ERROR, lzma.LZMAError)


def is_compressed(head: bytes) -> bool:
    return head.startswith((*_DECOMPRESSORS, _ZSTD, _LZ4, *_ZLIB)) or bool(_SKIPPABLE_FRAME.match(head))


def _streams(file: File, stream: io.BufferedReader, magic: bytes) -> Iterator[bytes]:
    """Yields the content of gzip, bzip2 or xz streams. Zeros may pad each."""
    data = stream.read(_INPUT)
    while data:
        decompressor = _DECOMPRESSORS[magic]()
        while not decompressor.eof:
            if decompressor.needs_input and not data and not (data := stream.read(_INPUT)):
                raise EOFError
            yield decompressor.decompress(data, _OUTPUT)
            data = b""
        end = stream.tell() - len(decompressor.unused_data)
        data = decompressor.unused_data.lstrip(b"\0")
        while len(data) < len(magic) and (more := stream.read(_INPUT)):
            pause()
            data = (data + more).lstrip(b"\0")
        if not magic.startswith(data[: len(magic)]):
            _pass_over(file, end, magic)
            return


def _pass_over(file: File, end: int, magic: bytes) -> None:
    """Accepts stray bytes after the last stream, as gzip and bzip2 do, unless they may be more of the content."""
    count = file.size - end
    tail = file.read(end, _MOST_STRAY)
    starts = [0, *(found.start() for found in re.finditer(re.escape(magic), tail))]
    if any(_starts_a_stream(magic, tail[start + len(magic) :]) for start in starts):
        raise OSError(f"the stream that starts at byte {end:,} has lost its signature")
    if count > _MOST_STRAY or tail.startswith(b"\0"):
        raise Error(
            f"{file.name} has {count:,} bytes after its compressed data ends at byte {end:,}. They may be what is left "
            f"of more data. Fetch it again or, if they do not matter, keep only its first {end:,} bytes."
        )
    log.warning("Passed over %s stray bytes at the end of %s.", f"{count:,}", file.name)


def _starts_a_stream(magic: bytes, rest: bytes) -> bool:
    try:
        if magic in _CODECS:
            return any(_by_arrow(io.BytesIO(magic + rest), _CODECS[magic], 1))
        return bool(_DECOMPRESSORS[magic]().decompress(magic + rest, 1))
    except _FAILURES:
        return False


def _zstd_frame(stream: io.BufferedReader) -> Iterator[bytes]:
    """Yields the bytes of a frame after its magic number. The headers of its blocks tell where it ends."""
    yield (descriptor := stream.read(1))
    flags = int.from_bytes(descriptor)
    has_window = not flags & 0x20
    yield stream.read(has_window + (0, 1, 2, 4)[flags & 3] + (not has_window, 2, 4, 8)[flags >> 6])
    while True:
        yield (header := stream.read(3))
        block = int.from_bytes(header, "little")
        if not block:  # Perhaps a hole of zeros, which the decoder gets through far faster.
            yield from iter(functools.partial(stream.read, _OUTPUT), b"")
            return
        is_run = block >> 1 & 3 == 1
        yield stream.read(1 if is_run else block >> 3)
        if block & 1:
            break
    yield stream.read(4 if flags & 4 else 0)  # The checksum.


def zstd_frames(file: File, most: int) -> Iterator[tuple[int, bytes]]:
    """Yields where each zstd frame ends, and its bytes. It stops at anything else, and at one of over `most` bytes."""
    stream = for_scanning(file)
    while True:
        if skipped := _SKIPPABLE_FRAME.match(head := stream.read(8)):
            stream.seek(int.from_bytes(skipped[1], "little"), io.SEEK_CUR)
            continue
        if len(head) < 8 or not head.startswith(_ZSTD):
            return
        stream.seek(-4, io.SEEK_CUR)
        frame = bytearray(_ZSTD)
        for part in _zstd_frame(stream):
            frame += part
            if len(frame) > most:
                return
        yield stream.tell(), bytes(frame)


def _lz4_frame(stream: io.BufferedReader) -> Iterator[bytes]:
    """Yields the bytes of a frame after its magic number."""
    yield (descriptor := stream.read(1))
    flags = int.from_bytes(descriptor)
    yield stream.read(2 + (8 if flags & 8 else 0) + (4 if flags & 1 else 0))
    while True:
        yield (header := stream.read(4))
        if not (block := int.from_bytes(header, "little")):
            break
        yield from _next_bytes(stream, (block & 0x7FFFFFFF) + (4 if flags & 0x10 else 0))
    yield stream.read(4 if flags & 4 else 0)  # The checksum.


def _next_bytes(stream: io.BufferedReader, count: int) -> Iterator[bytes]:
    while count and (data := stream.read(min(count, _OUTPUT))):
        yield data
        count -= len(data)


def _frames(file: File, stream: io.BufferedReader, magic: bytes) -> Iterator[bytes]:
    """Yields the bytes of zstd or lz4 frames, without the padding and stray bytes that their decoders refuse."""
    end = stream.tell()
    while head := stream.read(4):
        if head[0] == 0:
            while head and not (rest := head.lstrip(b"\0")):
                pause()
                head = stream.read(_INPUT)
            stream.seek(-len(rest), io.SEEK_CUR)
            if magic == _LZ4 and stream.tell() - end > _MOST_STRAY:  # Zeros end a frame, so it may be a hole.
                _pass_over(file, end, magic)
            continue
        if magic.startswith(head):
            yield head
            yield from _zstd_frame(stream) if magic == _ZSTD else _lz4_frame(stream)
        elif head[0] >> 4 == 5 and b"\x2a\x4d\x18".startswith(head[1:]):  # A frame that holds no data.
            yield head + (size := stream.read(4))
            yield from _next_bytes(stream, int.from_bytes(size, "little"))
        else:
            _pass_over(file, end, magic)
            return
        end = stream.tell()


class _Joined(io.RawIOBase):
    """Makes a stream of some pieces."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = _OUTPUT, /) -> bytes:
        piece = self._rest or next(self._pieces, b"")
        self._rest = piece[size:]
        return piece[:size]


def _by_arrow(stream: io.IOBase, codec: str, size: int = _OUTPUT) -> Iterator[bytes]:
    import pyarrow

    return iter(functools.partial(pyarrow.input_stream(stream, compression=codec).read, size), b"")


def _long_frames(stream: _Joined) -> Iterator[bytes]:
    """Yields the content of zstd frames with windows of up to 2 GiB, as `zstd --long=31` writes them."""
    import zstandard

    context = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    frame = None
    unused = b""
    while data := unused or stream.read(_ZSTD_INPUT):
        frame = frame or context.decompressobj()
        try:
            yield frame.decompress(data)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from error
        unused, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError


def _zstd(file: File, opened: Callable[[], _Joined]) -> Iterator[bytes]:
    """Yields zstd's content. Arrow's decoder is the faster, but stops at the first window of over 128 MiB."""
    given = 0
    try:
        for data in _by_arrow(opened(), "zstd"):
            yield data
            given += len(data)
        return
    except OSError as error:
        if "Dictionary mismatch" in str(error):
            raise Error(f"{file.name} needs the dictionary that it was packed with. Unpack it with zstd -D.") from error
        if "too much memory" not in str(error):
            raise
    for data in _long_frames(opened()):
        yield data[given:]
        given = max(given - len(data), 0)


def _content(file: File) -> Iterator[bytes]:
    offset = 0
    head = file.read(offset, 8)
    while frame := _SKIPPABLE_FRAME.match(head):
        pause()
        offset += 8 + int.from_bytes(frame[1], "little")
        head = file.read(offset, 8)

    def opened() -> io.BufferedReader:
        stream = for_scanning(file, PIECE)
        stream.seek(offset)
        return stream

    for magic in _DECOMPRESSORS:
        if head.startswith(magic):
            return _streams(file, opened(), magic)
    if head.startswith(_ZSTD):
        return _zstd(file, lambda: _Joined(_frames(file, opened(), _ZSTD)))
    if head.startswith(_LZ4):
        return _by_arrow(_Joined(_frames(file, opened(), _LZ4)), "lz4")
    if head.startswith(_ZLIB):  # Arrow's gzip reads it too.
        return _by_arrow(opened(), "gzip")
    if len(head) < 8:
        raise EOFError
    raise OSError(f"no compressed frame starts at byte {offset:,}")


def decompress(file: File, allow_truncated: bool | None) -> Iterator[bytes]:
    """Yields the content, a piece at a time.

    `allow_truncated` is None for a source that has no such argument.
    """
    size = 0
    try:
        for data in _content(file):
            if data:
                yield data
            size += len(data)
            pause()
    except (EOFError, *_FAILURES) as error:
        place = f"after {size:,} bytes of content"
        if not isinstance(error, EOFError) and "Truncated" not in str(error):
            raise Error(f"{file.name} is damaged and cannot be unpacked ({error}, {place}). Fetch it again.") from error
        if not allow_truncated:
            raise cut_short(file, size, allow_truncated) from error


def cut_short(file: File, size: int, allow_truncated: bool | None) -> CutShort:
    if allow_truncated is None:
        return CutShort(f"{file.name} is cut short, after {size:,} bytes of content. Fetch it again.")
    return CutShort(f"{file.name} is cut short. Fetch it again, or pass allow_truncated=True to use its whole records.")
