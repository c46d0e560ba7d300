"""Prepared TensorFlow Datasets in the TFRecord or ArrayRecord format, and `js.TfdsSource`. It needs no TensorFlow."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.choices import remakeable
from jaxshard._common.columns import Columns, Spec, check_fields, is_numeric
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, require
from jaxshard._formats import tfds_features
from jaxshard._formats.array_record import ArrayRecord
from jaxshard._formats.catalog import Catalog
from jaxshard._formats.choice import Choice
from jaxshard._formats.files import FileSource, open_files
from jaxshard._formats.format import Blocks, FileFormat, from_stored, not_stored, stored_as, to_stored
from jaxshard._formats.tfrecord.format import RawTfRecord
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File, Missing, redact
from jaxshard._storage.folders import scratch_folder
from jaxshard._storage.listing import listing
from jaxshard._storage.stores import Network, PathLike, Stores, absolute, is_url
from jaxshard._views.view import Location

INFO = "dataset_info.json"


def _version_folder(name_or_dir: PathLike, data_dir: PathLike | None, stores: Stores) -> tuple[str, dict[str, File]]:
    """Returns the folder of the data set's latest version, and its files by name."""
    given = os.fspath(name_or_dir)
    if data_dir is not None or not (is_url(given) or os.path.exists(absolute(given)) or os.path.isabs(given)):
        root = absolute(data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))
        given = f"{root.rstrip('/')}/{given.replace(':', '/')}"
    given = absolute(given).rstrip("/")
    try:
        files = [file for file, _ in listing(given, stores).named]
    except Missing:
        files = []
    folders = [file.path.rpartition("/")[0] for file in files if file.base_name == INFO]
    folders = [folder for folder in folders if "incomplete" not in folder.rpartition("/")[2]]
    if not folders:
        raise Error(
            f"No prepared TFDS data set is in {redact(given)}. Nothing is downloaded: prepare it with "
            "`tfds build NAME`, or pass its folder or data_dir=."
        )
    if len(configs := sorted({folder.rpartition("/")[0] for folder in folders})) > 1:
        raise Error(f"{redact(given)} holds several data sets or configs. Name one: {redact(', '.join(configs[:20]))}.")
    latest = max(folders, key=lambda folder: [int(n) for n in re.findall(r"\d+", folder.rpartition("/")[2])])
    return latest, {file.base_name: file for file in files if file.path.rpartition("/")[0] == latest}


def _file_format(folder: str, names: Collection[str]) -> str:
    """Returns "array_record" or "tfrecord". A data set that was converted has both, and is read as the first."""
    for format in ("array_record", "tfrecord"):
        if any(f".{format}" in name for name in names):
            return format
    if any(".parquet" in name for name in names):
        raise Error(f"{folder} is in the Parquet format. Open its files with js.ParquetSource.")
    return "array_record"


@dataclasses.dataclass(frozen=True)
class Tfds(FileFormat[Any]):
    """One split of a data set. Another format gives each record's bytes, and TFDS decodes them."""

    description: Mapping[str, bytes]  # TFDS's own files, by name.
    skip_decoding: Sequence[str]
    array_record: ArrayRecord | None = stored_as(to_stored, functools.partial(from_stored, ArrayRecord))
    name: str = not_stored("the data set in the manifest")  # For messages.
    growth: int = 1

    label = "TfdsSource"
    plural = "TFDS shards"
    suffix = re.compile(f"{ArrayRecord.suffix.pattern}|{RawTfRecord.suffix.pattern}", re.IGNORECASE)

    @functools.cached_property
    def _records(self) -> FileFormat[Any]:
        return dataclasses.replace(self.array_record or RawTfRecord(), growth=self.growth)

    @functools.cached_property
    def info(self) -> Any:
        """TFDS reads the description from a local copy, so that only our own clients touch the network."""
        tfds = require("tensorflow_datasets", "tfds", "Reading TFDS")
        with scratch_folder() as folder:
            try:
                for file_name, content in self.description.items():
                    has_features = file_name in (INFO, "features.json")
                    copy = folder / os.path.basename(file_name)
                    copy.write_bytes(tfds_features.without_tensorflow(content) if has_features else content)
                info = tfds.builder_from_directory(folder).info
            except Exception as error:
                raise Error(f"The description of {self.name} cannot be read: {error}") from error
        tfds_features.use_declared_channels(info.features)
        return info

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[Any]:
        return self._records.open(files, details, store)

    def settle(self, catalog: Catalog[Any]) -> Self:
        return dataclasses.replace(self, array_record=self.array_record.settle(catalog)) if self.array_record else self

    def select(self, shards: list[Any], store: IndexStore) -> list[Any]:
        return self._records.select(shards, store)

    @functools.cached_property
    def specs(self) -> dict[str, Spec | None]:
        features = self.info.features
        specs: dict[str, Spec | None] = dict.fromkeys(features.keys() if hasattr(features, "keys") else ())
        for name in specs:
            if getattr(features[name], "shape", None) == () and name not in self.skip_decoding:
                dtype = np.dtype(features[name].np_dtype)
                specs[name] = Spec(dtype) if is_numeric(dtype) else None
        return specs

    def describe(self, catalog: Catalog[Any], fields: Sequence[str] | None) -> Blocks:
        names = {name: "decoded feature" for name, spec in self.specs.items() if spec is None}
        return dataclasses.replace(self._records.describe(catalog, None), specs=self.specs, type_names=names)

    def read(self, catalog: Catalog[Any], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]) -> Columns:
        return self._records.read(catalog, blocks, rows, fields)

    def locate(self, catalog: Catalog[Any], block: int, row: int) -> Location:
        return self._records.locate(catalog, block, row)

    def class_names(self, catalog: Catalog[Any]) -> dict[str, Sequence[str]]:
        return {field: getattr(self.info.features[field], "names", ()) for field in self.specs}

    @functools.cached_property
    def _decoders(self) -> dict[str, Any] | None:
        return {name: tfds_features.Encoded() for name in self.skip_decoding} or None

    def _decode(self, row: dict[str, Any]) -> Any:
        return self.info.features.deserialize_example_np(row["record"], decoders=self._decoders)

    def decoder(self, fields: Sequence[str]) -> Callable[[dict[str, Any]], Any]:
        """Returns the decoder, which always decodes every feature."""
        return self._decode

    def field_settings(self) -> list[str]:
        return [*sorted(self.skip_decoding), digest(*(data for _, data in sorted(self.description.items())))]


def _find(
    name_or_dir: PathLike, split: str, data_dir: PathLike | None, encoded: Sequence[str], stores: Stores
) -> tuple[Tfds, Choice]:
    """Returns the format for one split of a data set, and the files that hold it."""
    folder, files = _version_folder(name_or_dir, data_dir, stores)
    folder = redact(folder)
    ending = _file_format(folder, files)
    description = {
        name: file.read(0, file.size)
        for name, file in files.items()
        if name.endswith((".json", ".txt")) and file.size < 256 << 20
    }
    format = Tfds(description, encoded, ArrayRecord() if ending == "array_record" else None, folder)
    info = format.info
    try:
        shards = info.splits[split].file_instructions if info.splits[split].num_examples else []
    except (KeyError, ValueError, AssertionError, TypeError) as error:
        raise Error(f"{folder} has no split {split!r}; it has {sorted(info.splits)}. ({error})") from error
    # A converted data set still names its first format.
    names = [re.sub(r"\.\w+(?=-\d+-of-\d+$)", f".{ending}", os.path.basename(shard.filename)) for shard in shards]
    for name in set(names) - files.keys():
        raise Error(f"{folder} lacks its file {name}. Fetch the data set again.")
    check_fields(encoded, format.specs)
    return format, Choice([files[name] for name in names], folder, details=[(each.skip, each.take) for each in shards])


class TfdsSource(FileSource):
    """A TFDS data set, prepared as TFRecord or ArrayRecord, read without TensorFlow. A record is its decoded features.

    - An `Image` is an array with the declared channels and type, whatever its file has. A palette gives its colours,
      alpha is dropped or made opaque, and eight bits become 16 by a factor of 257. A `Video` is a list of such frames.
    - `Audio` is an array of samples or, if it was prepared with `lazy_decode`, the bytes of its file.
    - Only the shards that hold the split are indexed. A folder that has both formats is read as ArrayRecord.

    Args:
      name_or_dir: A data set's folder, or a name such as `"mnist"` or `"c4/en:3.1.0"` under `data_dir`.
      split: Such as `"train"`, `"train[:10%]"`, `"train+test"` or `"all"`.
      data_dir: By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.
      skip_decoding: Features to leave encoded, such as an image that `js.image` will decode faster.
      index_dir: Where the indexes of TFRecord files are cached; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.TfdsSource("cifar10", split="train[:90%]", data_dir="data/tfds")[0]["image"].dtype
      dtype('uint8')
    """

    @remakeable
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
        encoded = arguments.names("skip_decoding", skip_decoding)
        stores = Stores(storage_options, network)
        format, choice = _find(name_or_dir, split, data_dir, encoded, stores)
        super().__init__(open_files(format, choice, IndexStore(index_dir, stores)))
