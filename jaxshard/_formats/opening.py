"""`js.open` tells the format of some paths by their suffixes, and opens them as a source."""

import contextlib
import dataclasses
import inspect
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxshard._common import arguments, choices, videos
from jaxshard._common.errors import Error, StorageError, unknown
from jaxshard._formats import delimited, tfds
from jaxshard._formats.choice import COMPRESSED
from jaxshard._formats.custom import CustomSource, Format
from jaxshard._formats.folder import metadata
from jaxshard._formats.folder.index import listing_task
from jaxshard._formats.folder.records import MEDIA_WEIGHT, is_media
from jaxshard._formats.lerobot import meta
from jaxshard._formats.manifest import open_manifest
from jaxshard._formats.registry import FORMATS, PLAIN, SIGNS, STRONG, suffixes
from jaxshard._formats.splits import Splits
from jaxshard._formats.tokens.megatron import listing_by_prefix
from jaxshard._indexes.manifest import has_magic
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File
from jaxshard._storage.http import Http
from jaxshard._storage.listing import Listing, Paths, absolute_paths, listing
from jaxshard._storage.local import DISK
from jaxshard._storage.stores import Network, Stores, absolute, network_among
from jaxshard._views.source import Source, as_source

_TABLES = ("metadata.jsonl", "metadata.parquet")  # Beside media, these may be their rows, and not the data.


def open(paths: Paths | Any, **options: Any) -> Source:
    """Opens data in place, as a source. The suffix tells the format.

    - A folder gives its files of the format at any depth, and a glob its matches, whatever their suffix. Both are
      sorted by name, and `**` stands for any depth. In a folder, names that start with `.` are passed over, and so are
      folders and descriptions that start with `_`.
    - A brace range, `{000..099}` or `{a,b}`, and a list keep their order. A missing file is an error.
    - The very same path twice is read twice, with a warning.
    - A tar, JSON or TFRecord file beside its unpacked copy is compared with it in full, once. If they differ they are
      refused, unless you list both.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. Or a manifest that `js.prepare` wrote. Or a
        source of your own, anything with `__len__` and `__getitem__`, which then gets `select`, `split` and the rest.
      **options: Those of the format's source, such as `split`, `fields` and `index_dir`, and these:
        format: A `js.Format`; or, where the suffix does not tell, `"tar"`, `"parquet"`, `"array_record"`, `"tfds"`,
          `"tfrecord"`, `"arrow"`, `"jsonl"`, `"tokens"`, `"folder"` or `"lerobot"`.
        executor: A `concurrent.futures.Executor` or a Dask client, to build the indexes of this source and its views.
        storage_options: For the fsspec file system: credentials, endpoint, headers. It gets the host in a URL such as
          `hdfs://namenode:8020/data`, unless these name another. Over HTTP, an `Authorization` header wins over
          `.netrc`, and does not follow a redirect to another server.
        cache_dir, cache_bytes: A local folder for the disk cache, and its limit; by default none, and 50 GiB.
        timeout, retries: Seconds to wait for a byte, and tries after the first; by default 30 and 8. The back-off
          grows from 0.05 to 10 seconds, or is what `Retry-After` or `RateLimit` asks, up to 330.

    Example:
      >>> js.open("data/train-{000..003}.tar", fields=["cls"])[0]
      {'cls': b'0'}
    """
    if is_user_source(paths):
        if options:
            raise Error(f"A source of your own takes no options, but {', '.join(options)} were given.")
        return as_source(paths)
    format = options.pop("format", None)
    if format is None:
        return open_as(*identify(paths, options), options)
    if isinstance(format, Format):
        found = listing(paths, _stores(options))
        return open_as("manifest" if is_manifest(found) else "custom", found, options | {"format": format})
    if not isinstance(format, str):
        raise Error(f"format must be a name, or an instance of a subclass of js.Format, not {format!r}.")
    return open_as(arguments.choice("format", format, FORMATS), paths, options)


def is_user_source(given: Any) -> bool:
    """Tells by its first element whether this holds records rather than paths."""
    is_sequence = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, str | bytes | os.PathLike) or not is_sequence:
        return False
    if not isinstance(given, Iterable):
        return True
    return not all(isinstance(first, str | os.PathLike) for first in itertools.islice(given, 1))


def _options_of(opener: Any) -> list[str]:
    parameters = inspect.signature(opener).parameters.values()
    return [*(p.name for p in parameters if p.kind is p.KEYWORD_ONLY), *Network.__annotations__]


@dataclasses.dataclass(frozen=True)
class _AroundTable(choices.Remakeable):
    """A folder that holds a table and more. Release 0.2.0 opened the table alone, and so does a run that began then."""

    paths: Any
    table: str  # Its format.

    @choices.remakeable
    def open(self, kind: str, /, **options: Any) -> Source:
        may_be_table = options.keys() <= set(_options_of(FORMATS[self.table].source))
        is_table = may_be_table and choices.choose(f"only_{self.table}", None, lambda: False)
        return open_as(self.table if is_table else kind, self.paths, options)


def open_as(kind: str, paths: Any, options: dict[str, Any]) -> Source:
    if isinstance(paths, _AroundTable):
        return paths.open(kind, **options)
    opener: Any = FORMATS[kind].source if kind in FORMATS else {"custom": CustomSource, "manifest": open_manifest}[kind]
    known = _options_of(opener)
    for name in options.keys() - set(known):
        advice = " A manifest fixes the others, so give those to js.prepare." if kind == "manifest" else ""
        raise Error(unknown(f"option for {kind} files:", name, known) + advice)
    source: Source = opener(paths, **options)
    return source


def identify(paths: Paths, options: dict[str, Any]) -> tuple[str, Any]:
    """Returns the format, and what to give it as its paths: their listing, where that saves making it again."""
    paths = arguments.listed(paths)
    stores = _stores(options)
    alone = paths[0] if isinstance(paths, list) and len(paths) == 1 else paths
    if known := _known_folder(alone, options, stores):
        return "folder", _with_any_table(alone, *known)
    first, *others = absolute_paths(paths) or [""]
    if not others and _may_be_web_folder(first, stores):
        with contextlib.suppress(StorageError):  # If it is a file, a server may refuse any path below it.
            if _lerobot_version(first, options, stores):
                return "lerobot", first
    found = listing_by_prefix(paths, stores)
    has_info = any(in_folder and file.path.endswith(f"/{meta.INFO}") for file, in_folder in found.named)
    if has_info and _is_one_folder(found) and (version := _lerobot_version(first, options, stores)):
        return "lerobot", _AroundTable(first, "parquet") if version.startswith("v2") else first
    kind = format_of(found, options)
    if kind == "folder":  # It finds its own files, as TFDS does.
        others = [file.base_name for file, _ in found.named if not is_media(file.base_name)]
        return kind, _with_any_table(alone, others, len(found.named) - len(others))
    return kind, alone if kind == "tfds" else found


def _with_any_table(folder: Any, others: Sequence[str], media: int) -> Any:
    """Marks a folder of media in which the names alone point to a table."""
    formats = list(formats_among(others, media))
    return _AroundTable(folder, formats[0]) if formats in (["parquet"], ["jsonl"]) else folder


def _may_be_web_folder(path: str, stores: Stores) -> bool:
    """Tells whether a URL may be a folder's. A web server lists nothing, so only its name can say otherwise."""
    is_file = _says_data(path) or path.endswith(".manifest") or "?" in path or "{" in path
    return isinstance(stores.store(path), Http) and not is_file


def _lerobot_version(root: str, options: Mapping[str, Any], stores: Stores) -> str | None:
    """Returns the version of a LeRobot data set. With Parquet's own options, version 2 counts as its Parquet files."""
    version = meta.version_at(root, stores)
    as_parquet = options.keys() - _options_of(FORMATS["lerobot"].source) and "episodes" not in options
    return None if version and as_parquet and version.startswith("v2") else version


def _stores(options: dict[str, Any]) -> Stores:
    return Stores(options.get("storage_options"), network_among(options))


def _known_folder(path: Any, options: Mapping[str, Any], stores: Stores) -> tuple[list[str], int] | None:
    """Returns the other names and the count of media, if a cached listing shows a folder of images or sounds."""
    if options.keys() & {"split", "suffixes"} or not isinstance(path, str | os.PathLike):
        return None
    if not os.path.isdir(path := absolute(path)):
        return None
    store = IndexStore(options.get("index_dir"), stores)
    cached = store.load(listing_task(File(DISK, path, 0, ""), None, None, store.portable))
    if cached is None or (others := cached.summary["other_names"]) is None:
        return None
    used = {name.rpartition("/")[2] for name, _, _ in cached.summary.get("metadata") or ()}
    media = cached.summary["media"]
    is_folder = list(formats_among([name for name in others if name not in used], media)) == ["folder"]
    return (others, media) if is_folder else None


def format_of(found: Listing, options: Mapping[str, Any]) -> str:
    """Returns `"manifest"`, or a name in `FORMATS`. Where it is in doubt, the error says what to pass."""
    if is_manifest(found):
        return "manifest"
    names = [file.base_name for file, _ in found.named]
    others = [name for name in names if not is_media(name)]
    if not _is_one_folder(found) and all(name.endswith(".idx") for name in names):  # Megatron's, named alone.
        return "tokens"
    media = len(names) - len(others)
    has_videos = any(name.rpartition(".")[2].lower() in videos.EXTENSIONS for name in others)
    for table in _TABLES if (media or has_videos) and _is_one_folder(found) else ():
        if all(metadata.describes_files(file) for file, _ in found.named if file.base_name == table):
            others = [name for name in others if name != table]
    formats = formats_among(others, media) or ({"folder": "videos"} if has_videos else {})
    if len(formats) > 1:
        listed = ", ".join(f"{kind} ({name})" for kind, name in formats.items())
        raise Error(
            f"{found.given} holds several formats: {listed}. Choose one with format=, or a pattern such as '*.tar'."
        )
    in_folders = any(in_folder for _, in_folder in found.named)
    if not formats and not in_folders and all(name.lower().endswith(".json") for name in names):
        return "jsonl"  # A file that is named by itself is data, even as metadata.json.
    if not formats:
        raise _unknown(found)
    [(kind, example)] = formats.items()
    if _is_tfds(kind, names, has_split=options.get("split") is not None):
        _check_split_is_given(found, options)
        return "tfds"
    if kind == "folder" and not _is_one_folder(found):
        raise Error(f"{found.given} names {example}. Give the one folder that holds them, and maybe suffixes=.")
    says_tokens = options.keys() & {"length", "dtype"} or any(name.endswith(".idx") for name in names)
    if kind == "tokens" and _is_one_folder(found) and not says_tokens:
        raise Error(
            f"A file such as {example} in {found.given} may hold many tokens or one record. "
            "Pass format='tokens' or format='folder'."
        )
    return kind


def formats_among(names: Sequence[str], media: int) -> dict[str, str]:
    """Returns the formats that could be meant, each with an example. `media` counts the images and sounds besides."""
    for sign in SIGNS:
        matches = {
            kind: found for kind, suffix in suffixes(sign).items() if (found := list(filter(suffix.search, names)))
        }
        formats = {kind: found[0] for kind, found in matches.items()}
        has_media = media * MEDIA_WEIGHT > sum(map(len, matches.values()))  # More than a README's pictures.
        if formats and (sign == STRONG or not has_media):
            return formats
        if formats and sign == PLAIN:
            return formats | {"folder": "images or sounds"}
    return {"folder": "images or sounds"} if media else {}


def _is_tfds(kind: str, names: Sequence[str], has_split: bool) -> bool:
    """Recognises TFDS's files. Hugging Face's folders have a dataset_info.json too, but no features.json."""
    if kind not in ("array_record", "tfrecord") or tfds.INFO not in names:
        return False
    return "features.json" in names or (has_split and kind == "array_record")


def _check_split_is_given(found: Listing, options: Mapping[str, Any]) -> None:
    if options.get("split") is None:
        known = filter(None, Splits([file for file, _ in found.named], found).groups)
        raise Error(f"{found.given} is a TFDS data set, so say which split= to open: {', '.join(sorted(known))}.")


def _is_one_folder(found: Listing) -> bool:
    return len(found.typed) == 1 and found.typed[0].rstrip("/") == found.root and found.named[0].in_folder


def _kind_of(name: str) -> str | None:
    return next(iter(formats_among([name], media=0)), None)


def _unknown(found: Listing) -> Error:
    for file, in_folder in found.named:
        if file.base_name.endswith(".manifest") and not in_folder:
            return Error(
                f"{file.name} is damaged, is not jaxshard's manifest, or is not alone. Open one manifest at a time, "
                "and mix the sources. If it holds JSON Lines, pass format='jsonl'."
            )
        if (suffix := COMPRESSED.search(file.base_name)) and (kind := _kind_of(file.base_name[: suffix.start()])):
            return Error(
                f"{file.name} is named as compressed, and {kind} files cannot be read from {suffix[0]}. Unpack it. "
                f"If only its name says so, pass format={kind!r}."
            )
    if refusal := delimited.refusal([file for file, _ in found.named]):
        return refusal
    *others, last = map(repr, FORMATS)
    return Error(
        f"No file in {found.given} has a suffix that tells its format; there is {found.named[0].file.base_name}. "
        f"Pass format= as {', '.join(others)} or {last}."
    )


def _says_data(name: str) -> bool:
    """Tells whether the name alone settles what a file is."""
    sure = [*suffixes(STRONG).values(), *suffixes(PLAIN).values()]
    return any(suffix.search(name) for suffix in sure) or name.endswith(".idx")


def is_manifest(found: Listing) -> bool:
    """Recognises a manifest by its first bytes, since it may have nearly any name."""
    file, in_folder = found.named[0]
    if len(found.named) > 1 or in_folder or _says_data(file.base_name):
        return False
    return has_magic(file)


def is_config(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith((".yaml", ".yml"))


def check_manifest_name(path: str) -> None:
    name = path.rpartition("/")[2]
    if _says_data(name) or is_config(name):
        raise Error(f"A manifest named {name} would be taken for data or a config. Name it like train.manifest.")
