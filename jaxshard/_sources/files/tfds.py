"""`js.TfdsSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._formats import tfds
from jaxshard._formats.choice import Choice
from jaxshard._formats.files import open_files
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.stores import Network, PathLike, Stores


class TfdsSource(Source):
    """A TFDS data set, prepared as TFRecord or ArrayRecord, read without TensorFlow. A record is its decoded features.

    Args:
      name_or_dir: A data set's folder, or a name such as `"mnist"` or `"c4/en:3.1.0"` under `data_dir`.
      split: Such as `"train"`, `"train[:10%]"` or `"train+test"`.
      data_dir: By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.
      skip_decoding: Features to leave encoded, such as an image that `js.image` will decode faster.
      index_dir: Where the indexes of TFRecord files are kept; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.TfdsSource("cifar10", split="train[:90%]", data_dir="data/tfds")[0]["image"].dtype
      dtype('uint8')
    """

    def __init__(
        self,
        name_or_dir: PathLike,
        *,
        split: str,
        data_dir: PathLike | None = None,
        skip_decoding: Iterable[str] = (),
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        encoded = _arguments.names("skip_decoding", skip_decoding)
        stores = Stores(storage_options, network)
        format, files = tfds.find(name_or_dir, split, data_dir, encoded, stores)
        super().__init__(open_files(format, Choice(files), IndexStore(index_dir, stores)))
