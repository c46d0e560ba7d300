"""`js.open`: the source for a path, by its suffix."""

import inspect
import itertools
import os
from collections.abc import Iterable
from typing import Any

from jaxshard import _arguments
from jaxshard._errors import Error, unknown
from jaxshard._formats.format import Format
from jaxshard._formats.tokens.megatron import listing_by_prefix
from jaxshard._sources import recognising
from jaxshard._sources.files.array_record import ArrayRecordSource
from jaxshard._sources.files.arrow import ArrowSource
from jaxshard._sources.files.custom import CustomSource
from jaxshard._sources.files.folder import FolderSource
from jaxshard._sources.files.jsonl import JsonlSource
from jaxshard._sources.files.parquet import ParquetSource
from jaxshard._sources.files.tar import TarSource
from jaxshard._sources.files.tfds import TfdsSource
from jaxshard._sources.files.tfrecord import TfRecordSource
from jaxshard._sources.files.tokens import TokenSource
from jaxshard._sources.manifest import open_manifest
from jaxshard._sources.source import Source, as_source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, Stores, network_among

FORMATS: dict[str, Any] = {
    "tar": TarSource,
    "parquet": ParquetSource,
    "array_record": ArrayRecordSource,
    "tfds": TfdsSource,
    "tfrecord": TfRecordSource,
    "arrow": ArrowSource,
    "jsonl": JsonlSource,
    "tokens": TokenSource,
    "folder": FolderSource,
}


def open_as(kind: str, paths: Any, options: dict[str, Any]) -> Source:
    opener: Any = (FORMATS | {"custom": CustomSource, "manifest": open_manifest})[kind]
    parameters = inspect.signature(opener).parameters.values()
    known = [*(p.name for p in parameters if p.kind is p.KEYWORD_ONLY), *Network.__annotations__]
    for name in options.keys() - set(known):
        advice = " A manifest fixes the others, so give those to js.prepare." if kind == "manifest" else ""
        raise Error(unknown(f"option for {kind} files:", name, known) + advice)
    source: Source = opener(paths, **options)
    return source


def _stores(options: dict[str, Any]) -> Stores:
    return Stores(options.get("storage_options"), network_among(options))


def identify(paths: Paths, options: dict[str, Any]) -> tuple[str, Any]:
    """The format, and the paths in a form that saves listing them again."""
    paths = _arguments.listed(paths)
    stores = _stores(options)
    if recognising.is_known_folder(paths, options, stores):
        return "folder", paths
    found = listing_by_prefix(paths, stores)
    kind = recognising.format_of(found, options)
    if kind in ("tfds", "folder"):  # They find their own files.
        return kind, paths[0] if isinstance(paths, list) and len(paths) == 1 else paths
    return kind, found


def is_own_source(given: Any) -> bool:
    """Whether this holds records rather than paths. Its first element tells."""
    is_sequence = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, str | bytes | os.PathLike) or not is_sequence:
        return False
    if not isinstance(given, Iterable):
        return True
    return not all(isinstance(first, str | os.PathLike) for first in itertools.islice(given, 1))


def open(paths: Paths | Any, **options: Any) -> Source:
    """Opens data in place, as a source. The suffix tells the format.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. Or a manifest that `js.prepare` wrote. Or a
        source of your own, anything with `__len__` and `__getitem__`, which then gets `select`, `split` and the rest.
      **options: Those of the format's source, such as `split`, `fields` and `index_dir`, and these:
        format: A `js.Format`; or, where the suffix does not tell, `"tar"`, `"parquet"`, `"array_record"`, `"tfds"`,
          `"tfrecord"`, `"arrow"`, `"jsonl"`, `"tokens"` or `"folder"`.
        executor: A `concurrent.futures.Executor` or a Dask client, to build the indexes of this source and its views.
        storage_options: For the fsspec file system: credentials, endpoint, headers.
        cache_dir, cache_bytes: A local folder for the disk cache, and its limit; by default none, and 50 GiB.
        timeout, retries: Seconds to wait for a byte, and tries after the first; by default 30 and 8.

    Example:
      >>> js.open("data/train-{000..003}.tar", fields=["cls"])[0]
      {'cls': b'0'}
    """
    if is_own_source(paths):
        if options:
            raise Error(f"A source of your own takes no options, but {', '.join(options)} were given.")
        return as_source(paths)
    format = options.pop("format", None)
    if format is None:
        return open_as(*identify(paths, options), options)
    if isinstance(format, Format):
        found = listing(paths, _stores(options))
        return open_as("manifest" if recognising.is_manifest(found) else "custom", found, options | {"format": format})
    if not isinstance(format, str):
        raise Error(f"format must be a name, or an instance of a subclass of js.Format, not {format!r}.")
    return open_as(_arguments.choice("format", format, FORMATS), paths, options)
