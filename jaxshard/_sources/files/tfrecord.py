"""`js.TfRecordSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._errors import Error
from jaxshard._formats.files import open_listing
from jaxshard._formats.tfrecord.format import TfRecord
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores


class TfRecordSource(Source):
    """TFRecord shards of `tf.train.Example`, read without TensorFlow. Each is indexed once, and every read is checked.

    A record is `{feature: value}`. A feature gives a number or `bytes` if it has exactly one value in every record of
    the source that has it. Otherwise it gives, in all records, an array of numbers or a list of `bytes`. It is None in
    a record that lacks it. In a `SequenceExample`, a feature list gives such a value for each step.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes only the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub.
      fields: The features to give; by default all, sorted by name.
      fill_null: By feature, the value for a record that lacks it.
      index_dir: Where indexes are kept; by default the user's cache folder. It may be a URL.
      allow_truncated: Accepts the whole records of a shard that is cut short.
      max_unpacked: The most that a compressed shard may unpack to; by default 200 times its size, or 1 GiB if more.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.TfRecordSource("data/examples", split="train", fields=["label", "tokens"])[2]
      {'label': 2, 'tokens': array([2, 2, 2])}
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        index_dir: PathLike | None = None,
        allow_truncated: bool = False,
        max_unpacked: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if not isinstance(fill_null, Mapping | None):
            raise Error(f"fill_null must be a dict from feature to value, not {fill_null!r}.")
        limit = None if max_unpacked is None else _arguments.size("max_unpacked", max_unpacked)
        format = TfRecord(_arguments.fields(fields), dict(fill_null or {}), limit, allow_truncated)
        stores = Stores(storage_options, network)
        super().__init__(open_listing(format, listing(paths, stores), split, IndexStore(index_dir, stores)))
