"""The source of a user's `js.Format`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._formats.custom import Custom
from jaxshard._formats.files import open_listing
from jaxshard._formats.format import Format
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class CustomSource(Source):
    """Files in a user's `js.Format`, which `js.open` gives."""

    def __init__(
        self,
        paths: Paths,
        *,
        format: Format,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        stores = Stores(storage_options, network)
        custom = Custom(format, _arguments.fields(fields))
        super().__init__(open_listing(custom, listing(paths, stores), split, IndexStore(index_dir, stores)))
