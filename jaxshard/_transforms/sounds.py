"""From a sound file to its samples, through libsndfile; and the field that carries their rate."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import codecs
from jaxshard._common.codecs import Codec, names_sound
from jaxshard._common.columns import Rate, Rates
from jaxshard._common.errors import Error, require
from jaxshard._common.machine import unnamed_file
from jaxshard._transforms import sound_files

MAX_VALUES = 1 << 29  # 2 GiB of floats: 9 hours of speech, or 93 minutes of stereo at 48 kHz.
MAX_RATE = 768_000
_UNKNOWN = 2**63 - 1  # As a count of frames. A FLAC file that was written to a pipe has it.
_PIECE_VALUES = 1 << 22


class Sound(NamedTuple):
    samples: np.ndarray  # float32, with a second axis if there are several channels.
    rate: int


@functools.cache
def library(name: str) -> Any:
    """Returns a module of the `audio` extra, imported on first use."""
    return require(name, "audio", "Decoding and resampling audio")


@functools.cache
def _reader() -> Any:
    """Returns soundfile's class, less the seek after each read, which fails at the end of a file of unknown length."""
    return type("Reader", (library("soundfile").SoundFile,), {"seekable": lambda self: False})


def rate_name(field: str) -> str:
    """Returns the name of the field that tells how many samples of a sound make a second."""
    return f"{field}_rate"


def check_size(values: float) -> None:
    if values > MAX_VALUES:
        raise Error(f"The sound has {values:,.0f} samples or more; the limit is {MAX_VALUES:,}. Store it in pieces.")


def _samples(file: Any) -> np.ndarray:
    if file.frames != _UNKNOWN:
        check_size(file.frames * file.channels)
        samples: np.ndarray = file.read(file.frames, "float32")
        if len(samples) < file.frames:
            raise Error(f"The sound is cut short or damaged: it has {len(samples):,} of its {file.frames:,} samples.")
        return samples
    pieces = [file.read(_PIECE_VALUES // file.channels, "float32")]
    while len(pieces[-1]):
        check_size(sum(piece.size for piece in pieces))
        pieces.append(file.read(_PIECE_VALUES // file.channels, "float32"))
    return np.concatenate(pieces)


def _opened(data: bytes) -> Any:
    """Opens bytes as a real file. From a Python object, libsndfile would take the GIL for each of its small reads."""
    descriptor = unnamed_file("jaxshard-sound")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
            file.seek(0)
    except BaseException:
        os.close(descriptor)
        raise
    return _reader()(descriptor)  # It closes the descriptor, also if it fails.


def decoded(data: bytes) -> Sound:
    """Decodes a whole file, or raises. Its content decides the format."""
    soundfile = library("soundfile")
    try:
        with _opened(sound_files.whole(data)) as file:
            if file.samplerate > MAX_RATE:
                raise Error(f"The sound states a rate of {file.samplerate:,}; the limit is {MAX_RATE:,}.")
            return Sound(_samples(file), file.samplerate)
    except soundfile.LibsndfileError as error:  # Its own words name the descriptor.
        raise Error(f"The sound is damaged or cut short: {error.error_string.removeprefix('Error : ')}") from None


def codec(field: str) -> Codec | None:
    """Returns the function that decodes a field's bytes, if it has a sound's extension."""
    return codecs.codec(field, unknown=decoded) if names_sound(field) else None


def _samples_in(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_samples_in, value))
    return value.samples if type(value) is Sound else value


def rates_in(value: Any) -> list[int]:
    """Returns the rate of a sound, or of each one in a list."""
    if isinstance(value, list) and value and (value[0] is None or type(value[0]) in (Sound, list)):  # Not tokens.
        return [rate for item in value for rate in rates_in(item)]
    return [value.rate] if type(value) is Sound else []


def as_fields(record: Mapping[str, Any], field: str, value: Any) -> dict[str, Any]:
    """Returns a sound, or a list of them, as its samples and its rate. Where a list's rates differ, each is given."""
    rates = rates_in(value)
    rate = Rates(rates) if len(set(rates)) > 1 else Rate(max(rates, default=0))
    if not rates and rate_name(field) in record:
        return {field: value}
    if not np.array_equal(record.get(rate_name(field), rate), rate):
        raise Error(
            f"Its rate is {rate}, which goes in {rate_name(field)!r}, but that field already holds "
            f"{record[rate_name(field)]!r:.40}. Rename or drop it."
        )
    return {field: _samples_in(value), rate_name(field): rate}
