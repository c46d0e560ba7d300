"""`js.TarSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

from jaxshard import _arguments
from jaxshard._formats.files import open_listing
from jaxshard._formats.tar.format import Tar
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class TarSource(Source):
    """WebDataset tars. A record is `{field: bytes}`, from the members that share a key. Each tar is indexed once.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes only the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub.
      fields: The fields to read; by default all. `"jpg;png"` takes the first present, under the first name.
      keys: Adds each record's key as `"__key__"`.
      index_dir: Where indexes are kept; by default the user's cache folder. It may be a URL.
      missing: What becomes of a record that lacks a field: an `"error"`, `"skip"` it, or give the field as `"none"`.
      allow_truncated: Accepts the whole records of a shard that is cut short.
      max_unpacked: The most that a compressed shard may unpack to; by default 200 times its size, or 1 GiB if more.
      nested: Reads the members of the tars inside each tar, as ImageNet ships. A key starts with its tar's name.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      skipped: Counts, by reason, the members and records that were left out.

    Example:
      >>> js.TarSource("data/train-*.tar", fields=["cls"], keys=True)[1]
      {'cls': b'1', '__key__': '1'}
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        keys: bool = False,
        index_dir: PathLike | None = None,
        missing: Literal["error", "skip", "none"] = "error",
        allow_truncated: bool = False,
        max_unpacked: int | str | None = None,
        nested: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        _arguments.choice("missing", missing, ("error", "skip", "none"))
        limit = None if max_unpacked is None else _arguments.size("max_unpacked", max_unpacked)
        format = Tar(_arguments.fields(fields), keys, missing, allow_truncated, limit, nested)
        stores = Stores(storage_options, network)
        files = open_listing(format, listing(paths, stores), split, IndexStore(index_dir, stores))
        super().__init__(files)
        self.skipped = dict(files.contents.skipped)
