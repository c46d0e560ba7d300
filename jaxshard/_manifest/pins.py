"""From the view of some opened files to what a manifest stores of it, and back."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard._columns import Form
from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._fetch.view import Costs, Origin
from jaxshard._formats.array_record import ArrayRecord
from jaxshard._formats.arrow.format import Arrow
from jaxshard._formats.custom import Custom
from jaxshard._formats.files import Files
from jaxshard._formats.folder.format import Folder
from jaxshard._formats.format import Contents, Format, FullFormat, Pin
from jaxshard._formats.jsonl.format import Jsonl
from jaxshard._formats.numbering import ByFile
from jaxshard._formats.parquet.format import Parquet
from jaxshard._formats.tar.format import Tar
from jaxshard._formats.tfds import Tfds
from jaxshard._formats.tfrecord.format import TfRecord
from jaxshard._formats.tokens.format import Tokens
from jaxshard._indexes.store import IndexStore
from jaxshard._manifest import places
from jaxshard._manifest.format import Pinned
from jaxshard._manifest.listing import PinnedListing, common_folder, pin_listing
from jaxshard._storage.stores import Stores

_FORMATS: dict[str, type[FullFormat]] = {
    "array_record": ArrayRecord,
    "arrow": Arrow,
    "custom": Custom,
    "folder": Folder,
    "jsonl": Jsonl,
    "parquet": Parquet,
    "tar": Tar,
    "tfds": Tfds,
    "tfrecord": TfRecord,
    "tokens": Tokens,
}
_SAMPLED_FILES = 8  # From which each field's share of the costs is taken.


def pin(view: Files, manifest: str, stores: Stores) -> Pin:
    """`manifest` is the path that it is for."""
    format = view.format
    contents = view.contents
    origin = view.origin
    assert origin.indexes
    files = contents.files
    for file in files:
        places.check_no_secret(file.path)
    root, first_file = _root_and_first_file(view)
    blocks = ByFile.of(contents.block_sizes)
    places.mark_indexes(origin.indexes.name, stores)
    return {
        "format": next(name for name, kind in _FORMATS.items() if type(format) is kind),
        "options": format.pin(),
        "root": places.Place.of(root, manifest, stores),
        "first_file": first_file,
        "indexes": places.Place.of(origin.indexes.name, manifest, stores),
        "files": pin_listing(files, [format.pin_file(contents, number) for number in range(len(files))], root),
        "versions": digest(*origin.stamps(with_places=True)) if origin.versioned else None,
        "blocks_by_file": blocks.counts,
        "block_sizes": blocks.values,
        "block_bytes": contents.block_bytes,
        "costs": [np.asarray(cost, np.int64) for cost in format.costs(contents, list(contents.forms))],
        "shares": dict.fromkeys(contents.forms, (1, 1, 1)),
        "identity": contents.identity,
        "forms": _pin_forms(contents.forms),
        "type_names": contents.type_names,
        "cached": contents.cached,
        "remote": contents.remote,
        "stored_remotely": origin.remote,
        "settings": contents.settings,
        "finer_blocks": contents.finer_blocks,
        "skipped": contents.skipped,
        "notes": origin.notes,
        "splits": origin.splits,
    }


def _root_and_first_file(view: Files) -> tuple[str, str]:
    """The folder that moves as a whole, and the path from it of a file that shows where it is."""
    files = view.contents.files
    if isinstance(view.format, Folder):
        return files[0].path, f"/{view.locate(0).key}"
    root = common_folder(files)
    return root, files[0].path.removeprefix(root) if files else ""


def _pin_forms(forms: Mapping[str, Form | None]) -> dict[str, Any]:
    return {name: form and [str(form.dtype), form.shape, _pin_forms(form.inner)] for name, form in forms.items()}


def _forms(pinned: dict[str, Any]) -> dict[str, Any]:
    def form(dtype: str, shape: list[int] | None, inner: dict[str, Any]) -> Form:
        return Form(np.dtype(dtype), None if shape is None else tuple(shape), _forms(inner))

    return {name: each and form(*each) for name, each in pinned.items()}


def shares(view: Files) -> dict[str, list[float]]:
    """Each field's share of each cost, in a few files of a view that `unpin` gave."""
    assert isinstance(view.format, Pinned)
    fields = list(view.contents.forms)
    with_records = np.unique(view.file_of_block)
    sampled = with_records[:: len(with_records) // _SAMPLED_FILES + 1].tolist()
    totals = np.zeros((len(fields) + 1, len(Costs())))
    for opened in map(view.format.opened, sampled):
        for row, chosen in enumerate([fields, *([field] for field in fields)]):
            totals[row] += [np.sum(cost) for cost in opened.format.costs(opened.contents, chosen)]
    return dict(zip(fields, (totals[1:] / np.maximum(totals[0], 1)).tolist(), strict=True))


def _format_of(pinned: Pin, stores: Stores, own_format: Format | None) -> FullFormat:
    name = pinned["format"]
    if name == "custom":
        return Custom.with_pin(own_format, pinned["options"])
    if name not in _FORMATS:
        raise Error(f"Its files have the format {name!r}, from a newer jaxshard. Upgrade jaxshard to read them.")
    if own_format is not None:
        raise Error(f"It was prepared with the format {name!r}, not with one of your own. Leave format= out.")
    return _FORMATS[name].from_pin(pinned["options"], stores)


def unpin(pinned: Pin, manifest: str, stores: Stores, store: IndexStore, own_format: Format | None) -> Files:
    """The view of the files, none of which is opened. `store` keeps the passes over it."""
    root, is_copy = places.find_data(places.Place(*pinned["root"]), pinned["first_file"], manifest, stores)
    files = PinnedListing(pinned["files"], root, is_copy, stores)
    block_sizes = ByFile(pinned["block_sizes"], pinned["blocks_by_file"])
    of_files = _format_of(pinned, stores, own_format)
    format = Pinned(of_files, files, block_sizes, Costs(*pinned["costs"]), pinned["shares"], store.for_files())

    contents = Contents(
        files,
        range(len(files)),
        block_sizes,
        pinned["block_bytes"],
        pinned["identity"],
        _forms(pinned["forms"]),
        pinned["cached"],
        pinned["remote"],
        pinned["type_names"],
        collections.Counter(pinned["skipped"]),
    )
    remote = stores.store(root).remote if is_copy else pinned["stored_remotely"]
    # Remote files are read by block, and local ones may be read by record.
    if remote != pinned["stored_remotely"] and block_sizes.values.any():
        first = format.first_opened().contents
        contents.cached = first.cached
        contents.remote = first.remote
    origin = Origin(
        files=files,
        indexes=store,
        notes=pinned["notes"],
        lasting=True,
        splits=pinned["splits"],
        settings=pinned["settings"],
        finer_blocks=pinned["finer_blocks"],
        remote=remote,
        pinned=pinned["versions"],
    )
    return Files(format, contents, origin, list(contents.forms))
