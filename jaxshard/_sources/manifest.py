"""The source that a manifest pins."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Unpack

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._formats.files import Files
from jaxshard._formats.folder.format import Folder
from jaxshard._formats.format import Format
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._manifest import file as manifest_file
from jaxshard._manifest import pins, places
from jaxshard._sources import recipe
from jaxshard._sources.mixture import mix_of
from jaxshard._sources.source import Source, view_of
from jaxshard._storage.listing import Listing
from jaxshard._storage.stores import Network, PathLike, Stores


class PinnedSource(Source):
    """A manifest's files, with the `skipped` and `classes` that their own source has."""

    def __init__(self, view: Files) -> None:
        super().__init__(view)
        self.skipped = dict(view.contents.skipped)
        if isinstance(format := view.format.of_files, Folder):
            self.classes = format.classes


def identity_of(source: Any) -> str:
    """Of all that a state knows a source or a mixture's sources by."""
    mix = mix_of(source)
    views = mix.views.values() if mix else [view_of(source)]
    return digest(*(view.state_data()["digest"] for view in views))


def pinned_sources(
    content: dict[str, Any],
    path: str,
    stores: Stores,
    bundles: dict[str, Index],
    format: Format | None = None,
    index_dir: PathLike | None = None,
) -> list[PinnedSource]:
    """The files that the recipe starts from. Passes over them look in `bundles` first, and add to it."""

    @functools.cache
    def store(place: places.Place) -> IndexStore:
        return IndexStore(index_dir or places.find_indexes(place, path, stores), stores, bundles)

    return [
        PinnedSource(pins.unpin(pin, path, stores, store(places.Place(*pin["indexes"])), format))
        for pin in content["pins"]
    ]


def open_manifest(
    found: Listing,
    *,
    format: Format | None = None,
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **network: Unpack[Network],
) -> Any:
    """`found` lists the manifest alone."""
    [(file, _)] = found.named
    stores = Stores(storage_options, network)
    file = dataclasses.replace(file, store=stores.store(file.path))
    content = manifest_file.read(file)
    bundles = {name: Index(*bundle) for name, bundle in content["bundles"].items()}
    with recipe.blame_key(file.name):
        opened = pinned_sources(content, file.path, stores, bundles, format, index_dir)
    source = recipe.follow(content["recipe"], opened, file.name)
    if identity_of(source) != content["identity"]:
        raise Error(
            f"{file.name} gives other records than when it was prepared, as another version of a tokenizer may. "
            "Use the versions of that time, or prepare a new manifest."
        )
    return source
