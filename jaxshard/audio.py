"""Audio transforms. Samples are float32, with time on the first axis, and `FIELD_rate` holds their rate."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from jaxshard._common import arguments
from jaxshard._common.columns import Rate, check_fields, mask_name
from jaxshard._common.errors import Error, MissingExtra
from jaxshard._transforms import sounds
from jaxshard._transforms.calls import check_record
from jaxshard._transforms.pixels import is_struct, struct_bytes
from jaxshard._transforms.sounds import Sound, rate_name

__all__ = ["Resample"]

_MOST_CHANNELS = 255
_MOST_RATIO = 1000  # Of two rates. Far beyond it, soxr takes seconds for a few samples.


def _floats(value: Any) -> np.ndarray:
    """Returns decoded samples as float32. Of the integers, only int16 has a scale that all agree on."""
    array = np.asarray(value)
    if (array.dtype.kind != "f" and array.dtype != np.int16) or array.ndim not in (1, 2):
        raise Error(f"A sound must be a file, or an array of floats or int16, not {array.dtype}{list(array.shape)}.")
    if array.ndim == 2 and not 0 < array.shape[1] <= _MOST_CHANNELS:
        raise Error(f"A sound must be samples by channels, but this has the shape {array.shape}. Transpose it.")
    return array / np.float32(2**15) if array.dtype == np.int16 else array.astype(np.float32, copy=False)


def _is_several(value: Any) -> bool:
    """Tells whether a value is a list of sounds. A list of numbers, or of lists of them, is one sound."""
    return isinstance(value, list) and not (value and isinstance(value[0], int | float | list))


@dataclasses.dataclass(frozen=True)
class Resample(grain.transforms.Map):
    """Brings a sound, or each in a list, to one rate and one number of channels. It needs no `js.Decode` before it.

    Args:
        field: It holds a WAV, FLAC, MP3 or Ogg file, as bytes or in a Hugging Face struct; or samples, with their rate
            in `FIELD_rate`; or a dict with `"array"` and `"sampling_rate"`.
        rate: The result's samples a second. It is put in `FIELD_rate`.
        channels: With 1, the channels are averaged, and the result has one axis. With more, it is samples by channels,
            and a mono sound is repeated in each.

    Example:
        >>> source = [{"audio": np.zeros((441, 2), np.float32), "audio_rate": 44_100}]
        >>> js.Loader(source, batch_size=1, transforms=[js.audio.Resample("audio", 16_000)]).read(0)["audio"].shape
        (1, 160)
    """

    field: str
    rate: int
    _: dataclasses.KW_ONLY
    channels: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise Error(f"Resample takes the field's name first, as in 'audio', not {self.field!r}.")
        arguments.whole("Resample's rate", self.rate, 1, sounds.MAX_RATE)
        arguments.whole("Resample's channels", self.channels, 1, _MOST_CHANNELS)
        for name in ("soundfile", "soxr"):  # So that a missing one is reported before any record is read.
            sounds.library(name)

    def _sound(self, value: Any, rate: Any) -> Sound:
        if isinstance(value, Mapping) and "array" in value:
            value, rate = value["array"], value.get("sampling_rate")
        elif is_struct(value):
            value = struct_bytes(value)
        if isinstance(value, bytes):
            return (sounds.codec(self.field) or sounds.decoded)(value)  # type: ignore[no-any-return]
        samples = _floats(value)
        if rate is None:
            raise Error(f"Its samples are decoded, but have no rate. Put that in the field {rate_name(self.field)!r}.")
        return Sound(samples, arguments.whole("Its rate", rate, 1, sounds.MAX_RATE))

    def _resampled(self, value: Any, stated_rate: Any) -> np.ndarray:
        samples, rate = self._sound(value, stated_rate)
        channels = samples.shape[1] if samples.ndim == 2 else 1
        if samples.ndim == 2 and 1 in (channels, self.channels):
            samples = functools.reduce(np.add, samples.T) / channels  # A mean along so short an axis is slow.
        elif channels not in (1, self.channels):
            raise Error(f"The sound has {channels} channels, not 1 or {self.channels}. Mix them in a transform.")
        sounds.check_size(len(samples) * self.channels * self.rate / rate)
        if max(rate, self.rate) > _MOST_RATIO * min(rate, self.rate):
            raise Error(f"Its rate of {rate:,} and the new one differ more than {_MOST_RATIO:,} times.")
        if rate != self.rate:
            samples = sounds.library("soxr").resample(samples, rate, self.rate)
        return samples if samples.ndim == 2 or self.channels == 1 else np.stack([samples] * self.channels, 1)

    def map(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the record with its sound resampled, and with the new rate.

        Args:
            record: A dict that has the field.

        Example:
            >>> record = js.audio.Resample("x", 8_000).map({"x": {"array": [0.0] * 32, "sampling_rate": 16_000}})
            >>> record["x"].shape, record["x_rate"]
            ((16,), 8000)
        """
        check_record(record)
        check_fields([self.field], record)
        value, rate = record[self.field], record.get(rate_name(self.field))
        made: Any
        try:
            if value is None or (_is_several(value) and any(item is None for item in value)):
                raise Error("A sound is None.")
            if _is_several(value):
                rates = rate if isinstance(rate, list | np.ndarray) and np.ndim(rate) else [rate] * len(value)
                made = [self._resampled(*each) for each in zip(value, rates, strict=True)]
            elif mask_name(self.field) in record and isinstance(value, np.ndarray):
                raise Error(f"{mask_name(self.field)!r} would no longer fit it. Put Resample before js.Pad.")
            else:
                made = self._resampled(value, rate)
        except MissingExtra:
            raise
        except Error as error:
            raise Error(f"The field {self.field!r} cannot be resampled: {error}") from error
        return {**record, self.field: made, rate_name(self.field): Rate(self.rate)}
