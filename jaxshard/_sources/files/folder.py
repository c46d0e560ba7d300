"""`js.FolderSource`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from jaxshard import _arguments
from jaxshard._errors import Error
from jaxshard._formats.choice import Choice
from jaxshard._formats.files import open_files
from jaxshard._formats.folder import root as roots
from jaxshard._formats.folder.format import LABEL, Folder
from jaxshard._formats.format import KEY
from jaxshard._indexes.store import IndexStore
from jaxshard._sources.source import Source
from jaxshard._storage.stores import Network, PathLike, Stores


class FolderSource(Source):
    """A folder of class folders, in which a record is `{field: bytes, "label": int}`; or of loose, unlabelled files.

    Args:
      root: The folder's path or URL. A local one is listed once, and again when it changes.
      field: The name that a file's bytes get.
      split: Takes the folder under `root` that is named `"train"`, `"validation"`, `"test"` or the like.
      suffixes: The endings of the files to take; by default, those of the commonest kind, such as all images.
      keys: Adds each file's path from the folder as `"__key__"`.
      index_dir: Where the listing is kept; by default the user's cache folder.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      classes: The class folders' names, sorted. A label is a place in this list, as in torchvision.
      skipped: Counts, by reason, the files that were left out.

    Example:
      >>> source = js.FolderSource("data/pets", split="train")
      >>> source.classes, source[-1]["label"]
      (['cat', 'dog'], 1)
    """

    def __init__(
        self,
        root: PathLike,
        *,
        field: str = "image",
        split: str | None = None,
        suffixes: Iterable[str] | None = None,
        keys: bool = False,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if not isinstance(field, str) or field in ("", LABEL, KEY):
            raise Error(f"field must be a name other than {LABEL!r} and {KEY!r}, not {field!r}.")
        if suffixes is not None:
            suffixes = sorted({suffix.lower().lstrip("*") for suffix in _arguments.names("suffixes", suffixes)})
        stores = Stores(storage_options, network)
        given = roots.find(root, stores)
        folder = given if split is None else roots.of_split(given, split)
        format = Folder(field, suffixes, keys)
        files = open_files(format, Choice([folder]), IndexStore(index_dir, stores))
        roots.check_classes(given, folder, format.classes)
        super().__init__(files)
        self.classes = format.classes
        self.skipped = dict(files.contents.skipped)
