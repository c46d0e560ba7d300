"""Which format some files have, by their names."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxshard._errors import Error
from jaxshard._formats import splits, tfds
from jaxshard._formats.array_record import ArrayRecord
from jaxshard._formats.arrow.format import Arrow
from jaxshard._formats.folder import index as folder_index
from jaxshard._formats.folder.records import MEDIA_WEIGHT, is_media
from jaxshard._formats.jsonl.format import SURE_SUFFIX, Jsonl
from jaxshard._formats.parquet.format import Parquet
from jaxshard._formats.tar.format import Tar
from jaxshard._formats.tfrecord.shards import Shards
from jaxshard._formats.tokens.format import Tokens
from jaxshard._indexes.store import IndexStore
from jaxshard._manifest import file as manifest_file
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing
from jaxshard._storage.local import DISK
from jaxshard._storage.stores import Stores, absolute

# A format counts only where there is none of an earlier rank. The first are those that have always opened in spite of
# other files beside them, and must go on doing so. The last may be anything.
_RANKS = [
    {"tar": Tar.suffix, "parquet": Parquet.suffix, "array_record": ArrayRecord.suffix},
    {"tfrecord": Shards.suffix, "arrow": Arrow.suffix, "jsonl": SURE_SUFFIX, "tokens": Tokens.suffix},
    {"jsonl": Jsonl.suffix},
]
_CSV = re.compile(r"\.([ct])sv(\.(gz|bz2|zst))?$", re.IGNORECASE)


def formats_among(names: Sequence[str], media: int) -> dict[str, str]:
    """The formats that could be meant, each with an example. `media` counts images and sounds, which `names` lack."""
    for rank, suffixes in enumerate(_RANKS):
        matches = {kind: found for kind, suffix in suffixes.items() if (found := list(filter(suffix.search, names)))}
        formats = {kind: found[0] for kind, found in matches.items()}
        has_media = media * MEDIA_WEIGHT > sum(map(len, matches.values()))  # More than a README's pictures.
        if formats and (rank == 0 or not has_media):
            return formats
        if formats and rank == 1:
            return formats | {"folder": "images or sounds"}
    return {"folder": "images or sounds"} if media else {}


def is_known_folder(paths: Any, options: Mapping[str, Any], stores: Stores) -> bool:
    """Whether a kept listing shows this to be a folder of images or sounds, which saves listing it again."""
    path = paths[0] if isinstance(paths, list) and len(paths) == 1 else paths
    if options.keys() & {"split", "suffixes"} or not isinstance(path, str | os.PathLike):
        return False
    if not os.path.isdir(path := absolute(path)):
        return False
    store = IndexStore(options.get("index_dir"), stores)
    kept = store.load(folder_index.task(File(DISK, path, 0, ""), None, store.portable))
    if kept is None or (others := kept.summary["other_names"]) is None:
        return False
    return list(formats_among(others, kept.summary["media"])) == ["folder"]


def _is_tfds(kind: str, names: Sequence[str], has_split: bool) -> bool:
    """Hugging Face's folders have a dataset_info.json too, but no features.json."""
    if kind not in ("array_record", "tfrecord") or tfds.INFO not in names:
        return False
    return "features.json" in names or (has_split and kind == "array_record")


def _is_one_folder(found: Listing) -> bool:
    return len(found.typed) == 1 and found.typed[0].rstrip("/") == found.root and found.named[0].in_folder


def _says_data(name: str) -> bool:
    """Whether the name alone settles what a file is."""
    return any(suffix.search(name) for rank in _RANKS[:2] for suffix in rank.values()) or name.endswith(".idx")


def is_manifest(found: Listing) -> bool:
    """A manifest may have nearly any name, so its first bytes tell."""
    file, in_folder = found.named[0]
    if len(found.named) > 1 or in_folder or _says_data(file.base_name):
        return False
    return manifest_file.has_magic(file)


def is_config(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith((".yaml", ".yml"))


def check_manifest_name(path: str) -> None:
    name = path.rpartition("/")[2]
    if _says_data(name) or is_config(name):
        raise Error(f"A manifest named {name} would be taken for data or a config. Name it like train.manifest.")


def format_of(found: Listing, options: Mapping[str, Any]) -> str:
    """`"manifest"`, or a name in `opening.FORMATS`. Where it is in doubt, the error says what to pass."""
    if is_manifest(found):
        return "manifest"
    names = [file.base_name for file, _ in found.named]
    others = [name for name in names if not is_media(name)]
    if not _is_one_folder(found) and all(name.endswith(".idx") for name in names):  # Megatron's, named alone.
        return "tokens"
    formats = formats_among(others, len(names) - len(others))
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
        raise Error(f"{found.given} names images or sounds. Give the one folder that holds them, and maybe suffixes=.")
    says_tokens = options.keys() & {"length", "dtype"} or any(name.endswith(".idx") for name in names)
    if kind == "tokens" and _is_one_folder(found) and not says_tokens:
        raise Error(
            f"A file such as {example} in {found.given} may hold many tokens or one record. "
            "Pass format='tokens' or format='folder'."
        )
    return kind


def _check_split_is_given(found: Listing, options: Mapping[str, Any]) -> None:
    if options.get("split") is None:
        known = filter(None, splits.Splits([file for file, _ in found.named], found).groups)
        raise Error(f"{found.given} is a TFDS data set, so say which split= to open: {', '.join(sorted(known))}.")


def _unknown(found: Listing) -> Error:
    for file, in_folder in found.named:
        if file.base_name.endswith(".manifest") and not in_folder:
            return Error(
                f"{file.name} is damaged, is not jaxshard's manifest, or is not alone. Open one manifest at a time, "
                "and mix the sources. If it holds JSON Lines, pass format='jsonl'."
            )
        if csv := _CSV.search(file.base_name):
            delimiter = "\t" if csv[1].lower() == "t" else ","
            return Error(
                f"{file.name} is CSV, which states no types and cannot be read from the middle. Convert it once: "
                f"from pyarrow import csv, parquet; parquet.write_table(csv.read_csv({file.name!r}, "
                f"parse_options=csv.ParseOptions(delimiter={delimiter!r}, newlines_in_values=True)), "
                f"{file.base_name[: csv.start()] + '.parquet'!r}, row_group_size=10_000)"
            )
    return Error(
        f"No file in {found.given} has a suffix that tells its format; there is {found.named[0].file.base_name}. "
        "Pass format= as 'tar', 'parquet', 'array_record', 'tfrecord', 'arrow', 'jsonl', 'tokens' or 'folder'."
    )
