"""`js.prepare`, which indexes a data set and writes its manifest."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from jaxshard._common import arguments, choices
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._formats import opening
from jaxshard._formats.custom import Format
from jaxshard._formats.files import Files
from jaxshard._formats.folder.records import is_media
from jaxshard._formats.lerobot.source import LeRobotSource
from jaxshard._formats.manifest import common_folder, identity_of, sources_in, to_manifest
from jaxshard._indexes import manifest as manifest_file
from jaxshard._indexes import places
from jaxshard._indexes.index import Index
from jaxshard._storage.file import File, Missing
from jaxshard._storage.folders import temporary
from jaxshard._storage.listing import Paths
from jaxshard._storage.remote import Remote
from jaxshard._storage.stores import PathLike, Stores, absolute, network_among
from jaxshard._views import recipe
from jaxshard._views.source import Source, view_of


def prepare(config_or_paths: Paths, manifest: PathLike, *, executor: Any = None, **options: Any) -> Any:
    """Indexes a data set, and writes a manifest: one file that pins it, from which `js.open` opens it at once.

    Args:
      config_or_paths: What `js.open` takes. Or a YAML config, whose source or mixture is pinned with its views.
      manifest: The path or URL to write. An existing file is never replaced: preparing the same data again changes
        nothing, and other data needs a new name. An object store has no locks, so of two jobs at one moment the later
        wins. If it and the data are both remote, they must be in one kind of store, and neither by a signed URL.
      executor: A `concurrent.futures.Executor` or a Dask client, to do the indexing and counting.
      **options: With paths, those of `js.open`. The manifest fixes those that choose or shape records, and holds no
        credentials or code, so `js.open` takes `storage_options` and a `format` of your own again. `index_dir` is by
        default in the folder `.jaxshard-indexes` beside it. Do not share one with an edited copy of the data.

    Returns:
      The source, opened from the manifest.

    Example:
      >>> _ = js.prepare("data/train-*.tar", "train.manifest", fields=["cls"])
      >>> js.open("train.manifest")[1]
      {'cls': b'1'}
    """
    path = absolute(manifest)
    opening.check_manifest_name(path)
    default_index_dir = functools.partial(places.default_index_dir, path)
    if opening.is_user_source(config_or_paths):
        raise Error("js.prepare takes paths or a config, not a source. Apply views to the source that it returns.")
    if not opening.is_config(config_or_paths):
        paths = arguments.listed(config_or_paths)
        index_dir = options.get("index_dir") or default_index_dir(paths, options.get("data_dir"))
        options = options | {"index_dir": index_dir, "executor": executor}
        preparation = _Preparation(path, options)
        return preparation.run([opening.open(paths, **options)], {"files": 0}, "")
    if options:
        raise Error(f"A config stands alone: put {', '.join(options)} in the file.")

    from jaxshard._config.build import ConfigSources  # Only a config needs pydantic and a YAML parser.

    config = ConfigSources(os.fspath(config_or_paths), executor, default_index_dir)  # type: ignore[arg-type]
    steps = config.recipe()
    preparation = _Preparation(path, config.storage_of_all())
    return preparation.run(config.open_files(), steps, config.name)


class _Preparation:
    """Writes one manifest. Making it checks the place, before any long work."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._path = path
        self._network = network_among(options)
        self._storage_options = options.get("storage_options")
        self._format = options["format"] if isinstance(options.get("format"), Format) else None
        self._stores = Stores(self._storage_options, self._network)
        places.check_no_secret(path)
        places.check_no_secret(absolute(options["index_dir"]))
        self._existing()

    def _existing(self) -> File | None:
        """Returns the manifest that is there already, if any."""
        try:
            file = self._stores.store(self._path).stat(self._path)
        except Missing:
            return None
        if file is None or not manifest_file.has_magic(file):
            raise Error(f"{self._path} exists, and is not a manifest. Give the name of a new file.")
        return file

    def run(self, opened: list[Source], steps: recipe.Recipe, name: str) -> Any:
        # A program that prepares at each start must get the manifest that it has, also once the defaults have moved.
        earlier = manifest_file.read(file) if (file := self._existing()) else None
        if earlier and len(earlier["pins"]) == len(opened):
            opened = list(map(choices.remade, opened, (entry["choices"] for entry in earlier["pins"])))
        for source in opened:
            self._check_not_among(_files_of(source))
        with choices.replaying(earlier["choices"] if earlier else None):
            self._save(self._content(opened, steps, name))
        own = {"format": self._format} if self._format else {}
        return opening.open(self._path, storage_options=self._storage_options, **own, **self._network)

    def _check_not_among(self, view: Files) -> None:
        """Raises if whoever opens the data's folder afterwards would get the manifest as one of its files."""
        name = self._path.rpartition("/")[2]
        files = view.catalog.files
        if view.format.is_folder:
            is_among = self._path.startswith(f"{files[0].path}/") and is_media(name)
        else:
            root = common_folder(files)
            is_inside = bool(root) and self._path.startswith(f"{root}/")
            suffix = view.format.suffix
            takes_any_name = suffix.search("")  # A format of the user's may. Its files must then be named or matched.
            has_suffix = suffix.search(name) and not takes_any_name
            is_among = is_inside and bool(has_suffix or "." not in name + files[0].base_name)
        if is_among and not name.startswith((".", "_")):
            raise Error(f"In the data's folder, {self._path} would be taken for data. Put it in another folder.")

    def _content(self, opened: list[Source], steps: recipe.Recipe, name: str) -> dict[str, Any]:
        """Returns the manifest's content. The passes run over its own files, as they will for whoever opens it."""
        views = list(map(_files_of, opened))
        entries = [
            to_manifest(view, self._path, self._stores) | {"choices": choices.choices_of(source)}
            for source, view in zip(opened, views, strict=True)
        ]
        content: dict[str, Any] = {"recipe": steps, "pins": entries}
        bundles: dict[str, Index] = {}
        stored = manifest_file.decode(manifest_file.encode(content), self._path)
        with choices.recording() as made:
            source = recipe.follow(steps, sources_in(stored, self._path, self._stores, bundles, self._format), name)
        content["choices"] = choices.to_stored(made)
        content["bundles"] = {name: [bundle.summary, bundle.table] for name, bundle in sorted(bundles.items())}
        content["identity"] = identity_of(source)
        marks = [[view.origin.settings, *view.field_settings()] for view in views]
        versions = [entry["versions"] for entry in content["pins"]]
        content["digest"] = digest(content["identity"], marks, versions, json.dumps(steps, default=digest))
        return content

    def _save(self, content: dict[str, Any]) -> None:
        store = self._stores.store(self._path)
        if isinstance(store, Remote):
            if not self._is_saved(content):
                store.write(self._path, manifest_file.encode(content))
            return
        path = Path(self._path)
        try:
            # The lock and the temporary file are hidden, since this folder is the user's, and may be the data's.
            with temporary(path.with_name(f".{path.name}.jaxshard")) as held:
                held.target = path
                if not self._is_saved(content):
                    held.stream.write(manifest_file.encode(content))
                    held.stream.flush()
                    os.fsync(held.stream.fileno())  # Unlike an index, it cannot be made again once the data has grown.
                    held.publish()
        except OSError as error:
            raise StorageError(f"{self._path} cannot be written: {error.strerror}.") from error

    def _is_saved(self, content: dict[str, Any]) -> bool:
        if (file := self._existing()) is None:
            return False
        if manifest_file.read(file)["digest"] != content["digest"]:
            raise Error(
                f"{self._path} exists, and pins other files or settings. A run may depend on it, so it is not "
                "replaced. Give a new name; the files will not be indexed again."
            )
        return True


def _files_of(source: Source) -> Files:
    view = view_of(source) if isinstance(source, Source) else None
    if isinstance(source, LeRobotSource):
        raise Error(
            "A manifest cannot hold a LeRobot data set. Open its root, with an index_dir that all hosts share; or pin "
            "its table alone, from the folder data/."
        )
    if not isinstance(view, Files) or view.catalog.is_lazy:
        raise Error("A manifest cannot be prepared from another. Give the paths of the data.")
    return view
