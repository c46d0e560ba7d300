"""`js.JsonlSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._errors import Error
from jaxshard._formats.files import open_listing
from jaxshard._formats.jsonl.format import Jsonl
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class JsonlSource(Source):
    """JSON Lines, plain or compressed. A record is a line's object. Each file is indexed once.

    A field that a line lacks is None. A broken line is a bad record, which `on_error="mask"` masks.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes only the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub.
      fields: The keys to read; by default all.
      fill_null: By field, the value for a null, or for a line that lacks the key.
      index_dir: Where indexes are kept; by default the user's cache folder. It may be a URL.
      max_unpacked: The most that a compressed file may unpack to; by default 200 times its size, or 1 GiB if more.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      skipped: Counts, by reason, the files that were left out.

    Example:
      >>> _ = open("notes.jsonl", "w").write('{"text": "a", "stars": 5}\\n{"text": "b"}\\n')
      >>> list(js.JsonlSource("notes.jsonl"))
      [{'text': 'a', 'stars': 5}, {'text': 'b', 'stars': None}]
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        index_dir: PathLike | None = None,
        max_unpacked: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if not isinstance(fill_null, Mapping | None):
            raise Error(f"fill_null must be a dict from field to value, not {fill_null!r}.")
        limit = None if max_unpacked is None else _arguments.size("max_unpacked", max_unpacked)
        chosen = _arguments.fields(fields)
        stores = Stores(storage_options, network)
        found = listing(paths, stores)
        format = Jsonl(found, chosen, dict(fill_null or {}), limit)
        files = open_listing(format, found, split, IndexStore(index_dir, stores))
        super().__init__(files)
        self.skipped = dict(files.contents.skipped)
