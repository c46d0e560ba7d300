"""`js.ArrowSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._formats.arrow.format import Arrow
from jaxshard._formats.arrow.saved import choose_files
from jaxshard._formats.files import open_files
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class ArrowSource(Source):
    """Arrow IPC files (Feather) and streams, or a folder of Hugging Face's datasets. Values are as from Parquet.

    Local files that are not compressed are read by record, so that any shuffle is cheap. Others are read by block.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. Of a folder that `save_to_disk` wrote, only
        the files that it lists are read.
      split: A split of such a folder; otherwise, takes the files whose names or folders say so, as on the hub.
      fields: The columns to read; by default all, with the Hive partitions (`year=2024/`) below the given folder.
      fill_null: By column, the value that stands in for a null, or for the column in a file that lacks it.
      types: By column or partition, the type to read it as: pyarrow's, NumPy's, or a name such as `"float32"`.
      index_dir: Where indexes are kept; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> import pyarrow.feather
      >>> pyarrow.feather.write_feather(pyarrow.table({"label": [4, None], "text": ["a", "b"]}), "rows.arrow")
      >>> js.ArrowSource("rows.arrow", fill_null={"label": 0})[1]
      {'label': 0, 'text': 'b'}
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        types: Mapping[str, Any] | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        format = Arrow(_arguments.fields(fields), fill_null, types)
        stores = Stores(storage_options, network)
        choice = choose_files(format, listing(paths, stores), split)
        super().__init__(open_files(format, choice, IndexStore(index_dir, stores)))
