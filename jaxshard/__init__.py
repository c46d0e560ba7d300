"""jaxshard feeds JAX training from tars, Parquet, JSON Lines and the other files that people have, in place.

What is trained on is a pure function of the data, the seed and one integer, the position.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxshard import analysis, checkpoint, image, shuffle
    from jaxshard._config.prepare import prepare
    from jaxshard._errors import Error
    from jaxshard._formats.format import Format
    from jaxshard._loader.buckets import Buckets
    from jaxshard._loader.loader import Loader
    from jaxshard._sampler import IndexSampler
    from jaxshard._sources.arrays import ArraySource
    from jaxshard._sources.files.array_record import ArrayRecordSource
    from jaxshard._sources.files.arrow import ArrowSource
    from jaxshard._sources.files.folder import FolderSource
    from jaxshard._sources.files.jsonl import JsonlSource
    from jaxshard._sources.files.parquet import ParquetSource
    from jaxshard._sources.files.tar import TarSource
    from jaxshard._sources.files.tfds import TfdsSource
    from jaxshard._sources.files.tfrecord import TfRecordSource
    from jaxshard._sources.files.tokens import TokenSource
    from jaxshard._sources.mixture import Mixture
    from jaxshard._sources.opening import open
    from jaxshard._sources.packed import Packed
    from jaxshard._transforms.decode import Decode
    from jaxshard._transforms.pad import Pad
    from jaxshard._write.write import write

__version__ = "0.2.0"

__all__ = [
    "ArrayRecordSource",
    "ArraySource",
    "ArrowSource",
    "Buckets",
    "Decode",
    "Error",
    "FolderSource",
    "Format",
    "IndexSampler",
    "JsonlSource",
    "Loader",
    "Mixture",
    "Packed",
    "Pad",
    "ParquetSource",
    "TarSource",
    "TfRecordSource",
    "TfdsSource",
    "TokenSource",
    "analysis",
    "checkpoint",
    "image",
    "open",
    "prepare",
    "shuffle",
    "write",
]

# Names load on first use, so that planning, worker processes and the command line do not wait for JAX and Grain.
_HOMES = {
    "ArrayRecordSource": "_sources.files.array_record",
    "ArraySource": "_sources.arrays",
    "ArrowSource": "_sources.files.arrow",
    "Buckets": "_loader.buckets",
    "Decode": "_transforms.decode",
    "Error": "_errors",
    "FolderSource": "_sources.files.folder",
    "Format": "_formats.format",
    "IndexSampler": "_sampler",
    "JsonlSource": "_sources.files.jsonl",
    "Loader": "_loader.loader",
    "Mixture": "_sources.mixture",
    "Packed": "_sources.packed",
    "Pad": "_transforms.pad",
    "ParquetSource": "_sources.files.parquet",
    "TarSource": "_sources.files.tar",
    "TfRecordSource": "_sources.files.tfrecord",
    "TfdsSource": "_sources.files.tfds",
    "TokenSource": "_sources.files.tokens",
    "open": "_sources.opening",
    "prepare": "_config.prepare",
    "write": "_write.write",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxshard.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jaxshard.{name}")
    raise AttributeError(f"module 'jaxshard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
