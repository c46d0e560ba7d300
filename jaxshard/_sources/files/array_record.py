"""`js.ArrayRecordSource`."""

from collections.abc import Mapping
from typing import Any, Unpack

from jaxshard._formats.array_record import ArrayRecord
from jaxshard._formats.files import open_listing
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class ArrayRecordSource(Source):
    """ArrayRecord files. A record is `{"record": bytes}`. A remote file is copied to the disk cache on first use.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes only the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub.
      index_dir: Where the passes of its views are kept; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.ArrayRecordSource("data/records")[3]
      {'record': b'3'}
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        stores = Stores(storage_options, network)
        format = ArrayRecord(stores.copies())
        super().__init__(open_listing(format, listing(paths, stores), split, IndexStore(index_dir, stores)))
