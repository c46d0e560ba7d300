"""jaxshard feeds JAX training from tars, Parquet, JSON Lines and the other files that people have, in place.

What is trained on is a pure function of the data, the seed and one integer, the position.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxshard import analysis, audio, checkpoint, image, shuffle, video
    from jaxshard._common.errors import Error
    from jaxshard._config.prepare import prepare
    from jaxshard._formats.array_record import ArrayRecordSource
    from jaxshard._formats.arrow.format import ArrowSource
    from jaxshard._formats.custom import Format
    from jaxshard._formats.folder.format import FolderSource
    from jaxshard._formats.jsonl.format import JsonlSource
    from jaxshard._formats.lerobot.source import LeRobotSource
    from jaxshard._formats.opening import open
    from jaxshard._formats.parquet.format import ParquetSource
    from jaxshard._formats.tar.format import TarSource
    from jaxshard._formats.tfds import TfdsSource
    from jaxshard._formats.tfrecord.format import TfRecordSource
    from jaxshard._formats.tokens.format import TokenSource
    from jaxshard._loader.buckets import Buckets
    from jaxshard._loader.groups import Groups
    from jaxshard._loader.loader import Loader
    from jaxshard._sampler import IndexSampler
    from jaxshard._transforms.categories import Categories
    from jaxshard._transforms.decode import Decode
    from jaxshard._transforms.pad import Pad
    from jaxshard._transforms.per_key import PerKey
    from jaxshard._transforms.stack import Stack
    from jaxshard._views.arrays import ArraySource
    from jaxshard._views.mixture import Mixture
    from jaxshard._views.packed.source import Packed
    from jaxshard._write.write import write
    from jaxshard.analysis._explore import explore

__version__ = "0.3.0"

__all__ = [
    "ArrayRecordSource",
    "ArraySource",
    "ArrowSource",
    "Buckets",
    "Categories",
    "Decode",
    "Error",
    "FolderSource",
    "Format",
    "Groups",
    "IndexSampler",
    "JsonlSource",
    "LeRobotSource",
    "Loader",
    "Mixture",
    "Packed",
    "Pad",
    "ParquetSource",
    "PerKey",
    "Stack",
    "TarSource",
    "TfRecordSource",
    "TfdsSource",
    "TokenSource",
    "analysis",
    "audio",
    "checkpoint",
    "explore",
    "image",
    "open",
    "prepare",
    "shuffle",
    "video",
    "write",
]

# Names load on first use, so that planning, worker processes and the command line do not wait for JAX and Grain.
_HOMES = {
    "ArrayRecordSource": "_formats.array_record",
    "ArraySource": "_views.arrays",
    "ArrowSource": "_formats.arrow.format",
    "Buckets": "_loader.buckets",
    "Categories": "_transforms.categories",
    "Decode": "_transforms.decode",
    "Error": "_common.errors",
    "FolderSource": "_formats.folder.format",
    "Format": "_formats.custom",
    "Groups": "_loader.groups",
    "IndexSampler": "_sampler",
    "JsonlSource": "_formats.jsonl.format",
    "LeRobotSource": "_formats.lerobot.source",
    "Loader": "_loader.loader",
    "Mixture": "_views.mixture",
    "Packed": "_views.packed.source",
    "Pad": "_transforms.pad",
    "ParquetSource": "_formats.parquet.format",
    "PerKey": "_transforms.per_key",
    "Stack": "_transforms.stack",
    "TarSource": "_formats.tar.format",
    "TfRecordSource": "_formats.tfrecord.format",
    "TfdsSource": "_formats.tfds",
    "TokenSource": "_formats.tokens.format",
    "explore": "analysis._explore",
    "open": "_formats.opening",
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
