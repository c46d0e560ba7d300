"""Tells sound files by their content, and checks that they are whole.

libsndfile would read a WAV or an Ogg file that is cut short as a shorter sound. It would also stop early, without a
word, in an Ogg file of several streams, and in an MP3 whose header does not count its frames.
"""

import functools
import re
import struct
import zlib
from typing import NamedTuple

from jaxshard._common.errors import Error

SIGNATURE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC[\0\x80]\0\0\x22|OggS\0\x02|ID3[\2-\4]|\xff[\xe2-\xfb]", re.DOTALL
)
_ID3 = re.compile(rb"ID3[\2-\4]..([\0-\x7f]{4})", re.DOTALL)
_ZEROS = re.compile(rb"\0*")
_MP3_TRAILERS = b"APETAGEX", b"LYRICSBEGIN"
_ID3_V1_BYTES = 128
_MP3_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # By version.
_MPEG_1_KBPS = 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320
_MPEG_2_KBPS = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
_OGG_PAGE = struct.Struct("<4sxB12xIIB")  # Its mark, flags, number, checksum and count of segments.
_OGG_CODECS = b"\x01vorbis", b"OpusHead"
_LAST_PAGE = 4  # A flag.
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# What ffmpeg, sox and arecord state when they write to a pipe lies at or just below one of these.
_OPEN_ENDS = 2**31, 2**32


def _cut_short(kind: str, how: str) -> Error:
    return Error(f"The {kind} file is cut short: {how}.")


def _check_wav(data: bytes) -> None:
    size_at = functools.partial(struct.unpack_from, ">I" if data.startswith(b"RIFX") else "<I", data)
    at = 12
    while at + 8 <= len(data) and not data.startswith(b"data", at):
        (size,) = size_at(at + 4)
        at += 8 + size + size % 2
    if at + 8 > len(data):
        raise _cut_short("WAV", "it ends before its samples start")
    stated = int.from_bytes(data[28:36], "little") if data.startswith(b"RF64") else size_at(at + 4)[0]
    held = len(data) - at - 8
    if stated > held and not any(0 <= end - stated <= 1 << 16 for end in _OPEN_ENDS):
        raise _cut_short("WAV", f"it has {held:,} of its {stated:,} bytes of samples")
    if not stated and held and size_at(4)[0] + 8 != len(data):
        raise Error(f"The WAV file was not finished: its header counts none of its {held:,} bytes of samples.")


def _ogg_checksum(page: bytes) -> int:
    """Ogg's is zlib's with the bits of each byte in the other order, and with neither end inverted."""
    mirrored = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4).translate(_MIRRORED), "little")


def _check_ogg(data: bytes) -> None:
    at = flags = count = 0
    while not flags & _LAST_PAGE:
        if at + _OGG_PAGE.size > len(data):
            raise _cut_short("Ogg", "it lacks its last page")
        mark, flags, number, checksum, segments = _OGG_PAGE.unpack_from(data, at)
        body = at + _OGG_PAGE.size + segments
        stop = body + sum(data[body - segments : body])
        if mark == b"OggS" and stop > len(data):
            raise _cut_short("Ogg", "it ends inside a page")
        if mark != b"OggS" or checksum != _ogg_checksum(data[at:stop]):
            raise Error(f"The Ogg file is damaged at byte {at:,}.")
        if number != count:
            raise Error(f"The Ogg file lacks a page at byte {at:,}, or has several streams.")
        at, count = stop, count + 1
    if data.startswith(b"OggS", at):
        raise Error("The Ogg file has several streams, one after another. Write them as one.")


class _Frame(NamedTuple):
    """What the header of an MP3 frame tells."""

    size: int
    side_bytes: int  # Those before a Xing tag, which is what counts a file's frames.
    rate: int


@functools.lru_cache(1024)
def _frame(header: bytes) -> _Frame | None:
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:  # Only layer III.
        return None
    version, speed, rate_number = header[1] >> 3 & 3, header[2] >> 4, header[2] >> 2 & 3
    if version not in _MP3_RATES or not 0 < speed < 15 or rate_number == 3:
        return None
    rate, padding, is_mono = _MP3_RATES[version][rate_number], header[2] >> 1 & 1, header[3] >> 6 == 3
    if version == 3:
        return _Frame(144_000 * _MPEG_1_KBPS[speed - 1] // rate + padding, 21 if is_mono else 36, rate)
    return _Frame(72_000 * _MPEG_2_KBPS[speed - 1] // rate + padding, 13 if is_mono else 21, rate)


def _after_tags(data: bytes, at: int) -> int:
    """Passes over ID3 tags, whose sizes have seven bits to a byte, and over the zeros that may follow them."""
    while tag := _ID3.match(data, at):
        size = sum(byte << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True))
        zeros = _ZEROS.match(data, tag.end() + size)
        assert zeros
        at = zeros.end()
    return at


def _mp3_frames(data: bytes, first: _Frame) -> tuple[int, int]:
    """Returns how many frames there are, and where the last one ends."""
    at = end = count = 0
    while at < len(data) and not data.startswith(_MP3_TRAILERS, at):
        if frame := _frame(data[at : at + 4]):
            if frame[1:] != first[1:]:
                raise Error(f"The MP3 file changes its rate or its channels at byte {at:,}.")
            at = end = at + frame.size
            count += 1
        elif data.startswith(b"TAG", at):
            at += _ID3_V1_BYTES
        elif _ID3.match(data, at):
            at = _after_tags(data, at)
        else:
            break
    if end > len(data):
        raise _cut_short("MP3", "it ends inside a frame")
    return count, end


def _counted_mp3(data: bytes, first: _Frame) -> bytes:
    """Returns the frames behind a Xing tag with their true count."""
    count, end = _mp3_frames(data, first)
    tag = data[first.side_bytes : first.side_bytes + 16]
    if tag[:4] in (b"Xing", b"Info") and int.from_bytes(tag[4:8]) & 1:
        stated = int.from_bytes(tag[8:12])
        has_all_bytes = int.from_bytes(tag[4:8]) & 2 and int.from_bytes(tag[12:]) == end
        if stated > count or (stated == count and not has_all_bytes):  # Some encoders count the tag's own frame.
            raise Error(f"The MP3 file is cut short or damaged: it has {count - 1:,} of its {stated:,} frames.")
        if stated == count - 1:
            return data[:end]
    rest = data[end:]
    if rest.strip(b"\0") and not rest.startswith((b"TAG", b"ID3", *_MP3_TRAILERS)):
        raise Error(f"The MP3 file is damaged after {count:,} frames.")
    header = bytes([0xFF, data[1] | 1, 0x90 | data[2] & 0x0C, data[3]])  # It has no checksum, and room for the tag.
    counter = _frame(header)
    assert counter
    tag = b"Xing" + struct.pack(">II", 1, count)
    return (header.ljust(counter.side_bytes, b"\0") + tag).ljust(counter.size, b"\0") + data[:end]


def _kind(data: bytes) -> str | None:
    if data[:4] in (b"RIFF", b"RIFX", b"RF64"):
        return "WAV" if data.startswith(b"WAVE", 8) else None
    if data.startswith(b"OggS"):  # It may also hold video.
        return "Ogg" if data.startswith(_OGG_CODECS, _OGG_PAGE.size + 1) else None
    if data.startswith(b"fLaC"):
        return "FLAC"
    return "MP3" if _frame(data[:4]) else None


def is_sound(value: object) -> bool:
    """Tells whether a value is bytes that start as a sound file. A hash may look like one MP3 frame, but not two."""
    if not isinstance(value, bytes) or not SIGNATURE.match(value):
        return False
    if first := _frame(value[:4]):
        second = _frame(value[first.size : first.size + 4])
        return second is not None and second[1:] == first[1:]
    start = _after_tags(value, 0)
    return bool(_kind(value[start : start + 40]))


def whole(data: bytes) -> bytes:
    """Returns a sound file in a form that libsndfile reads to its end. Raises if some of it is missing."""
    sound = data[_after_tags(data, 0) :]
    kind = _kind(sound)
    if kind is None:
        raise Error(f"The bytes are not WAV, FLAC, MP3, Ogg Vorbis or Ogg Opus; they start {data[:12]!r}.")
    if kind == "WAV":
        _check_wav(sound)
    elif kind == "Ogg":
        _check_ogg(sound)
    elif first := _frame(sound[:4]):
        return _counted_mp3(sound, first)
    return sound
