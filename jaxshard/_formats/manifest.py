"""Sources to and from a manifest, whose catalog opens and checks each file when it is first read."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from jaxshard._common import choices
from jaxshard._common.columns import Spec
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, MissingExtra, StorageError, blame
from jaxshard._common.forks import freed_in_child
from jaxshard._common.lru import LruCache
from jaxshard._formats.catalog import Catalog, Shard
from jaxshard._formats.custom import Custom, Format, given_again
from jaxshard._formats.files import Files, FileSource
from jaxshard._formats.format import Blocks, FileFormat, from_stored, to_stored
from jaxshard._formats.registry import FORMATS
from jaxshard._formats.tar.scan import UNIT
from jaxshard._indexes import manifest, places
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._storage import compression
from jaxshard._storage.file import File, Meter
from jaxshard._storage.listing import Listing
from jaxshard._storage.second_try import with_second_try
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views import recipe
from jaxshard._views.mixture import mixture_of
from jaxshard._views.source import view_of
from jaxshard._views.view import Costs, Origin

OPEN_BYTES = 256 << 20  # For the shards that stay in memory.
_SHARD_BYTES = 16 << 10  # What each takes for its objects, besides its `memory_bytes`.
_SAMPLED_FILES = 8  # From which each field's share of the costs is taken.
_COMPRESSED = re.compile(rf"({compression.SUFFIX}|{compression.TAR_SUFFIX})\0".encode())
# Threads that want the same file wait for one to open it. Being shared, the locks never have to be pickled.
_LOCKS = [freed_in_child(threading.Lock()) for _ in range(1024)]

Entry = dict[str, Any]  # What a manifest stores of one set of files: JSON values, bytes, and flat arrays of numbers.


def _joined(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\0" for text in texts).encode(errors="surrogateescape")


class _Texts:
    """The texts that `_joined` was given."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._bounds = np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8) == 0) + 1)

    def __getitem__(self, number: int) -> str:
        return self._data[self._bounds.item(number) : self._bounds.item(number + 1) - 1].decode(
            errors="surrogateescape"
        )


def _short_digest(shard: Shard) -> bytes:
    """Returns 64 bits of a shard's digest, which are plenty to tell one file from what took its place."""
    return bytes.fromhex(shard.digest.ljust(16, "0")[:16])


def common_folder(files: Sequence[File]) -> str:
    """Returns the deepest folder that holds all the files, or "" if they are on different servers or buckets."""
    folder = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071
    return "" if folder.endswith(":/") else folder


def _listing(shards: Sequence[Shard], root: str) -> Entry:
    return {
        "names": _joined(shard.file.path.removeprefix(root) for shard in shards),
        "versions": _joined(shard.file.version for shard in shards),
        "sizes": np.array([shard.file.size for shard in shards], np.int64),
        "digests": b"".join(map(_short_digest, shards)),
        "details": _joined(json.dumps(shard.details, separators=(",", ":")) for shard in shards),
    }


class _Listing(Sequence[File]):
    """The files under `root`, which stay a few arrays however many they are.

    Those of a copy have no version, since copying gives each a new one.
    """

    def __init__(self, stored: Entry, root: str, is_copy: bool, stores: Stores) -> None:
        self._root = root
        self._stores = stores
        self._names = _Texts(stored["names"])
        self._versions = None if is_copy else _Texts(stored["versions"])
        self._sizes = stored["sizes"]
        self._digests = stored["digests"]
        self._details = _Texts(stored["details"])

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        path = self._root + self._names[number]
        version = self._versions[number] if self._versions else ""
        return File(self._stores.store(path), path, int(self._sizes[number]), version)

    def digest(self, number: int) -> bytes:
        return bytes(self._digests[8 * number : 8 * number + 8])

    def details(self, number: int) -> Any:
        return json.loads(self._details[number])


def _weight(shard: Shard) -> int:
    return _SHARD_BYTES + shard.memory_bytes


class _ManifestCatalog(Catalog[Any]):
    """Numbers the blocks by the manifest, and holds the shards that were used last."""

    files: _Listing
    is_lazy = True

    def __init__(self, format: FileFormat[Any], files: _Listing, entry: Entry, store: IndexStore) -> None:
        super().__init__(files, entry["blocks_by_file"], entry["block_sizes"], store)
        self.all_open = len(files) * _SHARD_BYTES <= OPEN_BYTES
        self._format = format
        self._recent: LruCache[int, Any] = LruCache(OPEN_BYTES, _weight)

    def shards(self, numbers: Iterable[int]) -> list[Any]:
        numbers = list(numbers)
        found = self._recent.held(numbers)
        if missing := [number for number in numbers if number not in found]:
            with contextlib.ExitStack() as stack:
                for lock in sorted({number % len(_LOCKS) for number in missing}):
                    stack.enter_context(_LOCKS[lock])
                found |= self._recent.held(missing)
                if missing := [number for number in missing if number not in found]:
                    opened = dict(zip(missing, self._open(missing), strict=True))
                    found |= {number: self._recent.get(number, opened.__getitem__) for number in missing}
        return list(map(found.__getitem__, numbers))

    def _open(self, numbers: list[int]) -> list[Any]:
        files = list(map(self.files.__getitem__, numbers))
        try:
            with Meter(), blame(files[0].name):  # Opening is not counted as reading the data.
                return with_second_try(lambda: self._open_and_check(numbers, files))
        except (StorageError, MissingExtra):
            raise
        except Error as error:  # They opened when the manifest was prepared. No mask may hide that one has changed.
            if len(numbers) > 1:  # Find the file.
                return [shard for number in numbers for shard in self._open([number])]
            raise StorageError(f"{files[0].name} does not open as when the manifest was prepared. {error}") from error

    def _open_and_check(self, numbers: list[int], files: list[File]) -> list[Any]:
        format = self._format
        present = files if format.is_folder else [file.as_it_is() for file in files]  # A folder checks its own files.
        shards = format.select(format.open(present, list(map(self.files.details, numbers)), self.store), self.store)
        for number, shard in zip(numbers, shards, strict=True):
            sizes = self.sizes[self.first_blocks[number] :][: self.counts[number]]
            if _short_digest(shard) != self.files.digest(number) or shard.sizes.tolist() != sizes.tolist():
                raise StorageError(
                    f"{shard.file.name} is not the file that the manifest was prepared from. "
                    "Put it back as it was, or prepare a new manifest."
                )
        return shards


def _shares(view: Files) -> dict[str, list[float]]:
    """Returns each field's share of each cost, in a few of the files."""
    catalog = view.catalog
    fields = list(view.blocks.specs)
    with_records = np.unique(catalog.shard_of[catalog.sizes > 0])
    if not len(with_records):
        return {field: [0, 0, 0] for field in fields}
    sample = Catalog.of(catalog.shards(with_records[:: len(with_records) // _SAMPLED_FILES + 1]), catalog.store)
    costs = [view.format.describe(sample, chosen).costs for chosen in [fields, *([field] for field in fields)]]
    totals = np.array([[np.broadcast_to(cost, len(sample.sizes)).sum() for cost in each] for each in costs])
    return dict(zip(fields, (totals[1:] / np.maximum(totals[0], 1)).tolist(), strict=True))


def _costs_by_shares(costs: Costs, shares: Mapping[str, Sequence[float]], fields: Sequence[str]) -> Costs:
    theirs = np.array([shares[field] for field in fields]).reshape(-1, len(Costs()))
    memory, read, _ = np.minimum(theirs.sum(0), 1)
    requests = theirs[:, 2].max(initial=0)  # Fields that lie together are fetched together.
    return Costs(*(np.ceil(cost * share) for cost, share in zip(costs, (memory, read, requests), strict=True)))


def _specs_to_json(specs: Mapping[str, Spec | None]) -> dict[str, Any]:
    return {name: spec and [str(spec.dtype), spec.shape, _specs_to_json(spec.inner)] for name, spec in specs.items()}


def _specs_from_json(stored: dict[str, Any]) -> dict[str, Any]:
    def spec(dtype: str, shape: list[int] | None, inner: dict[str, Any]) -> Spec:
        return Spec(np.dtype(dtype), None if shape is None else tuple(shape), _specs_from_json(inner))

    return {name: each and spec(*each) for name, each in stored.items()}


def _root_and_first_file(view: Files) -> tuple[str, str]:
    """Returns the folder that moves as a whole, and the path from it of a file that shows where it is."""
    files = view.catalog.files
    if view.format.is_folder:
        return files[0].path, f"/{view.locate(0).key}"
    root = common_folder(files)
    return root, files[0].path.removeprefix(root) if files else ""


def to_manifest(view: Files, path: str, stores: Stores) -> Entry:
    """Returns what the manifest at `path` stores of some opened files."""
    format, catalog, blocks, origin = view.format, view.catalog, view.blocks, view.origin
    for file in catalog.files:
        places.check_no_secret(file.path)
    root, first_file = _root_and_first_file(view)
    places.mark_indexes(catalog.store.name, stores)
    return {
        "format": next((name for name, each in FORMATS.items() if type(format) is each.format), "custom"),
        "options": to_stored(format.for_manifest(catalog)),
        "root": places.Place.of(root, path, stores),
        "first_file": first_file,
        "indexes": places.Place.of(catalog.store.name, path, stores),
        "files": _listing(list(catalog), root),
        "versions": digest(*origin.stamps(with_places=True)) if origin.versioned else None,
        "blocks_by_file": catalog.counts,
        "block_sizes": catalog.sizes,
        "block_bytes": blocks.data_bytes,
        **({"expansion": blocks.expansion} if blocks.expansion != 1 else {}),
        "costs": [np.broadcast_to(cost, len(catalog.sizes)).astype(np.int64) for cost in blocks.costs],
        "shares": _shares(view),
        "identity": blocks.identity,
        "forms": _specs_to_json(blocks.specs),
        "type_names": blocks.type_names,
        "cached": blocks.reads_blocks,
        "compressed": blocks.compressed,
        "remote": blocks.remote,
        "stored_remotely": origin.remote,
        "settings": blocks.settings,
        "finer_blocks": blocks.finer_blocks,
        "skipped": blocks.skipped,
        "notes": origin.notes,
        "splits": origin.splits,
    }


def _format_of(entry: Entry, users_format: Format | None) -> FileFormat[Any]:
    name = entry["format"]
    if name == "custom":
        return given_again(from_stored(Custom, entry["options"]), users_format)
    if name not in FORMATS:
        raise Error(f"Its files have the format {name!r}, from a newer jaxshard. Upgrade jaxshard to read them.")
    if users_format is not None:
        raise Error(f"It was prepared with the format {name!r}, not with one of your own. Leave format= out.")
    return from_stored(FORMATS[name].format, entry["options"])


def _with_compression(blocks: Blocks, entry: Entry, remote: bool) -> Blocks:
    """Marks compressed files. Where the manifest does not say, as in version 1, their sizes or their names tell."""
    if "compressed" in entry:
        return dataclasses.replace(blocks, compressed=entry["compressed"])
    if "max_unpacked" not in entry["options"]:
        return blocks
    sizes = entry["files"]["sizes"]
    share = sizes.sum() / max(blocks.data_bytes.sum(), 1)
    # A link counts as the file that it leads to, so a plain tar can be smaller than its data. But it has whole units.
    seem_plain = share >= 1 or (entry["format"] == "tar" and not (sizes % UNIT).any())
    if seem_plain and not _COMPRESSED.search(entry["files"]["names"]):
        return blocks
    blocks = dataclasses.replace(blocks, compressed=True)
    if blocks.reads_blocks:
        return blocks
    # Release 0.2.0 described them as their unpacked copies.
    costs = blocks.costs._replace(read_bytes=np.ceil(blocks.data_bytes * min(share, 1)))
    return dataclasses.replace(blocks, reads_blocks=True, remote=remote, costs=costs)


def from_manifest(entry: Entry, path: str, store: IndexStore, users_format: Format | None) -> Files:
    """Returns the view of the files, none of which is opened. `store` caches the passes over it."""
    stores = store.stores
    root, is_copy = places.find_data(places.Place(*entry["root"]), entry["first_file"], path, stores)
    format = _format_of(entry, users_format)
    catalog = _ManifestCatalog(format, _Listing(entry["files"], root, is_copy, stores), entry, store.for_files())
    blocks = Blocks(
        entry["identity"],
        _specs_from_json(entry["forms"]),
        entry["block_bytes"],
        Costs(*entry["costs"]),
        entry["cached"],
        entry["remote"],
        entry["type_names"],
        collections.Counter(entry["skipped"]),
        expansion=entry.get("expansion", 1),
    )
    remote = stores.store(root).remote if is_copy else entry["stored_remotely"]
    # Remote files are read by block, and local ones may be read by record.
    if remote != entry["stored_remotely"] and catalog.sizes.any():
        first, _ = catalog.find(int(np.argmax(catalog.sizes > 0)))
        here = format.describe(Catalog.of([first], catalog.store), None)
        blocks = dataclasses.replace(blocks, reads_blocks=here.reads_blocks, remote=here.remote)
    blocks = _with_compression(blocks, entry, remote)
    origin = Origin(
        files=catalog.files,
        indexes=store,
        notes=entry["notes"],
        cacheable=True,
        splits=entry["splits"],
        settings=entry["settings"],
        finer_blocks=entry["finer_blocks"],
        remote=remote,
        pinned=entry["versions"],
    )
    return Files(format, catalog, blocks, origin, functools.partial(_costs_by_shares, blocks.costs, entry["shares"]))


def identity_of(source: Any) -> str:
    """Returns the digest by which a checkpoint recognises a source, or a mixture's sources."""
    mixture = mixture_of(source)
    views = mixture.views.values() if mixture else [view_of(source)]
    return digest(*(view.state_data()["digest"] for view in views))


def sources_in(
    content: dict[str, Any],
    path: str,
    stores: Stores,
    bundles: dict[str, Index],
    format: Format | None = None,
    index_dir: PathLike | None = None,
) -> list[FileSource]:
    """Returns the files that the recipe starts from. Passes over them look in `bundles` first, and add to it."""

    @functools.cache
    def store(place: places.Place) -> IndexStore:
        return IndexStore(index_dir or places.find_indexes(place, path, stores), stores, bundles, portable=True)

    def source(entry: Entry) -> FileSource:
        files = FileSource(from_manifest(entry, path, store(places.Place(*entry["indexes"])), format))
        choices.set_making(files, choices.Making.fixed(entry["choices"]))
        return files

    return list(map(source, content["pins"]))


def open_manifest(
    found: Listing,
    *,
    format: Format | None = None,
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **network: Unpack[Network],
) -> Any:
    """Opens the manifest that `found` lists alone."""
    [(file, _)] = found.named
    stores = Stores(storage_options, network)
    file = dataclasses.replace(file, store=stores.store(file.path))
    content = manifest.read(file)
    bundles = {name: Index(*bundle) for name, bundle in content["bundles"].items()}
    with recipe.blame_key(file.name):
        opened = sources_in(content, file.path, stores, bundles, format, index_dir)
    with choices.replaying(content["choices"]):
        source = recipe.follow(content["recipe"], opened, file.name)
    if identity_of(source) != content["identity"]:
        raise Error(
            f"{file.name} gives other records than when it was prepared, as another version of a tokenizer may. "
            "Use the versions of that time, or prepare a new manifest."
        )
    return source
