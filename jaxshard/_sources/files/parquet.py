"""`js.ParquetSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._formats.files import open_listing
from jaxshard._formats.parquet.format import Parquet
from jaxshard._formats.parquet.tables.finding import live_listing
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class ParquetSource(Source):
    """Parquet files. A record is `{column: value}`: a null is None, and a list of numbers a NumPy array.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. Of a Delta or Iceberg table's folder, only
        the live files are read.
      split: Takes only the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub.
      fields: The columns to read; by default all, with the Hive partitions (`year=2024/`) below the given folder.
      fill_null: By column, the value that stands in for a null, or for the column in a file that lacks it.
      where: A pyarrow expression. Only the rows that pass are records; they are found once, and indexed.
      block_bytes: Cuts row groups into slices of about this size, such as `"4MiB"`, which shuffle far better in the
        same memory. Each is read alone, in place. It changes the shuffled order; by default a row group is a block.
      types: By column or partition, the type to read it as: pyarrow's, NumPy's, or a name such as `"float32"`.
      index_dir: Where those indexes and remote files' footers are kept; by default the user's cache folder.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.ParquetSource("data/clicks", fields=["label", "count"], fill_null={"count": 0})[0]
      {'label': 0, 'count': 0}
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        where: Any = None,
        block_bytes: int | str | None = None,
        types: Mapping[str, Any] | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        slice_bytes = None if block_bytes is None else _arguments.size("block_bytes", block_bytes)
        stores = Stores(storage_options, network)
        live = live_listing(listing(paths, stores))
        format = Parquet(_arguments.fields(fields), fill_null, where, types, slice_bytes, live.in_tables)
        super().__init__(open_listing(format, live.listing, split, IndexStore(index_dir, stores)))
