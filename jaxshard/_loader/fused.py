"""A short cut for JPEGs: the compiled kernel draws the boxes and flips of many records, and makes their crops.

Where the other transforms can work on whole columns, no record becomes a dict. Otherwise each record is taken up to its
first crop, and waits there for the others. Whatever the kernel does not take stays in the record, for the plain way to
decode or to refuse. That depends on the record alone, so a row's pixels never depend on its neighbours.
"""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns, Spec, owned, stacked
from jaxshard._common.threads import pause
from jaxshard._loader.collate import Collator, PartlyTransformed, Specs
from jaxshard._native import build, jpeg
from jaxshard._plan.stream import Rows
from jaxshard._transforms import pixels
from jaxshard._transforms.calls import Call
from jaxshard._transforms.frames import gathered, has_item_mask, is_pattern

_Row = tuple[Any, int, int, int]  # A record, its row in the batch, its epoch and its number.


def _jpeg_in(value: Any) -> bytes:
    """Returns a field's JPEG, from a Hugging Face struct too, or no bytes."""
    value = value.get("bytes") if type(value) is dict else value
    return value if type(value) is bytes and value.startswith(pixels.START) else b""


def _may_be_jpegs(stored: np.ndarray | None, spec: Spec | None) -> bool:
    """Tells whether a field is stored as objects, and batched as an array with an image in each row."""
    return stored is not None and stored.dtype.kind == "O" and spec is not None and (spec.shape or ())[2:] == (3,)


@dataclasses.dataclass(frozen=True)
class Crop:
    """The first transform of a field, and the flip that comes straight after it, if one does."""

    field: str
    places: tuple[int, ...]
    recipe: jpeg.Recipe

    def file(self, record: Any) -> bytes:
        return _jpeg_in(record.get(self.field)) if type(record) is dict else b""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Returns the shape of every crop, or None if it depends on the picture."""
        is_even = self.recipe.kind != jpeg.Kind.WHOLE or not self.recipe.shorter_side
        return (*self.recipe.size, 3) if is_even else None


def _recipe(image: Any, place: int, transform: Any) -> jpeg.Recipe | None:
    """Returns a transform in the kernel's terms, if the kernel draws the very same boxes."""
    if transform.interpolation != "bilinear":
        return None
    recipe = jpeg.Recipe(
        place=place,
        size=image.sides(transform),
        antialias=bool(transform.antialias),
        upright=bool(transform.upright),
        most_pixels=pixels.MAX_PIXELS,
    )
    if type(transform) is image.CenterCrop:
        recipe.kind, recipe.shorter_side = jpeg.Kind.CENTRE, transform.resize or 0
    elif type(transform) is image.Resize:
        recipe.kind = jpeg.Kind.WHOLE
        recipe.shorter_side = 0 if isinstance(transform.size, tuple | list) else transform.size
    elif all(isinstance(bound, int | float) for bound in (*transform.scale, *transform.ratio)):  # As float32 is not.
        recipe.kind, recipe.scale, recipe.ratio = jpeg.Kind.RANDOM, tuple(transform.scale), tuple(transform.ratio)
    else:
        return None
    return recipe


def crops_in(transforms: Sequence[Call]) -> list[Crop]:
    """Returns what the kernel could do of the first image transforms in a row. A subclass may have its own `map`."""
    image = sys.modules.get("jaxshard.image")  # Importing it would cost a worker process the import of Grain.
    if image is None:
        return []
    kinds = image.RandomResizedCrop, image.CenterCrop, image.Resize
    by_field: dict[str, list[tuple[int, Any]]] = {}
    for place, call in enumerate(transforms):
        if type(call.transform) in (*kinds, image.RandomFlip):
            fields = call.transform.field, *call.transform.masks
            # A pattern gathers other fields, so its turn among their transforms matters.
            if by_field and by_field.keys() != set(fields) and any(map(is_pattern, (*by_field, *fields))):
                break
            for field in fields:
                by_field.setdefault(field, []).append((place, call.transform))
        elif by_field:
            break
    crops = []
    for (place, first), *later in by_field.values():
        if type(first) in kinds and not first.masks and (recipe := _recipe(image, place, first)):
            places = [place]
            if later and type(flip := later[0][1]) is image.RandomFlip and not flip.masks:
                recipe.flip_place, recipe.flip_probability = later[0][0], flip.probability
                places.append(recipe.flip_place)
            crops.append(Crop(first.field, tuple(places), recipe))
    return crops


def status(transforms: Sequence[Call]) -> str | None:
    """Tells `jaxshard bench` which way JPEGs go, and how to get the other. It is None with no image transform."""
    if crops_in(transforms):
        return jpeg.status()
    if any(type(call.transform).__module__ == "jaxshard.image" for call in transforms):
        return "Python. The compiled kernel takes only a bilinear crop that comes before any flip, and has no masks."
    return None


def _crop_list(crop: Crop, key: int, partly: PartlyTransformed) -> None:
    """Crops a record's list of images, all with the same draws, if the kernel takes every one. A window is left."""
    if type(partly.record) is not dict:
        return
    record = gathered(partly.record, [crop.field])
    if type(record.get(crop.field)) is not list or has_item_mask(record, crop.field):
        return
    files = list(map(_jpeg_in, record[crop.field]))
    if files and all(files):
        arrays = jpeg.Crops(crop.recipe, files, key, [partly.epoch] * len(files), [partly.number] * len(files)).arrays()
        if all(array is not None for array in arrays):
            partly.record = {**record, crop.field: stacked(arrays)}
            partly.places_left = [place for place in partly.places_left if place not in crop.places]


def fusion_of(collator: Collator) -> "Fusion | None":
    crops = crops_in(collator.transforms)
    return Fusion(collator, crops) if crops and not jpeg.why_not() else None


@dataclasses.dataclass(frozen=True)
class PlannedCrops:
    """Some rows that lack only their pixels."""

    crops: dict[str, jpeg.Crops]  # By field.
    others: Columns

    def aim(self, some: slice, out: Columns, places: np.ndarray) -> None:
        """Gives some rows their places in a step, and writes their other fields there."""
        for field, column in self.others.items():
            out[field][places] = column[some]
        for field, crops in self.crops.items():
            crops.aim(some, out[field], places)

    def run(self, some: slice) -> list[int]:
        """Writes some rows' pixels. Returns those of them, counted from 0, that must go record by record."""
        done = [crops.run(some) for crops in self.crops.values()]
        return [] if all(map(all, done)) else np.flatnonzero(~np.all(done, 0)).tolist()


class Fusion:
    """Runs the kernel for one collator: by `planned` where it can, and otherwise by `begin`."""

    def __init__(self, collator: Collator, crops: Sequence[Crop]) -> None:
        from jaxshard._transforms.decode import Decode

        self._collator = collator
        self._crops = crops
        self._fields = {crop.field for crop in crops}
        self._before = range(crops[0].places[0])
        self._after = range(crops[0].places[0], len(collator.transforms))
        fused = {place for crop in crops for place in crop.places}
        self._others = {place: call for place, call in enumerate(collator.transforms) if place not in fused}
        self._decodes = {place for place, call in self._others.items() if type(call.transform) is Decode}
        # Any other transform might keep the array that it is given, which must then not be the batch's.
        self._into_batch = all(place in fused or place in self._decodes for place in self._after)

    @property
    def name(self) -> str:
        return f"the compiled kernel {build.version()} (JAXSHARD_KERNEL=0 on every host turns it off)"

    @functools.cached_property
    def _by_columns(self) -> Collator | None:
        """Returns a collator of the fields that are not cropped, if it can make them by whole columns."""
        from jaxshard._transforms.decode import leaves_alone, without

        calls = []
        for place, call in self._others.items():
            if place not in self._decodes:
                calls.append(call)  # If it needs a cropped field, it will raise for the lack of it.
            elif place in self._after or leaves_alone(call.transform, self._fields):
                decode = without(call.transform, self._fields)
                calls.append(dataclasses.replace(call, transform=decode, function=decode.map))
            else:
                return None
        collator = dataclasses.replace(self._collator, transforms=calls)
        is_stored = not any(part.view.decode for part in collator.job.parts)
        return collator if is_stored and collator.column_steps is not None else None

    def _uncropped(self, by_field: dict[str, Any]) -> dict[str, Any]:
        return {field: value for field, value in by_field.items() if field not in self._fields}

    def planned(self, specs: Specs, part: int, stored: Columns, rows: Rows) -> PlannedCrops | None:
        """Does all but the pixels for a part's rows of a chunk. Returns None if they must go record by record."""
        if not self._by_columns or not all(_may_be_jpegs(stored.get(f), specs.records.get(f)) for f in self._fields):
            return None
        tree = specs.record_tree and self._uncropped(specs.record_tree)
        specs = dataclasses.replace(specs, records=self._uncropped(specs.records), record_tree=tree)
        records = self._collator.seeds[part], rows.epoch.tolist(), rows.ids.tolist()
        try:
            others = self._by_columns.columns(part, self._uncropped(stored), len(rows), specs)
            crops = {
                crop.field: jpeg.Crops(crop.recipe, list(map(_jpeg_in, stored[crop.field].tolist())), *records)
                for crop in self._crops
            }
        except Exception:  # The other way finds the record and the reason.
            return None
        return PlannedCrops(crops, others)

    def begin(self, out: Columns, part: int, rows: Iterable[_Row]) -> Iterator[_Row]:
        """Yields the same rows, with a `PartlyTransformed` for each stored record. It never raises."""
        waiting: list[PartlyTransformed] = []
        for stored, row, epoch, number in rows:
            partly = PartlyTransformed(row, epoch, number, list(self._after))
            waiting.append(partly)
            if not self._reaches_a_jpeg(partly, part, stored):  # It may be large, or the last that is wanted.
                yield from self._cropped(out, part, waiting)
                waiting = []
        yield from self._cropped(out, part, waiting)

    def _reaches_a_jpeg(self, partly: PartlyTransformed, part: int, stored: Any) -> bool:
        """Takes a record up to its first crop."""
        try:
            pause()
            record = self._collator.decoded(part, stored, partly.epoch)
            partly.record = self._collator.applied(self._before, part, record, partly.epoch, partly.number)
            for crop in self._crops:
                if crop.file(partly.record):
                    # The user's code may fill the same dict or buffer with the next record.
                    partly.record = owned(partly.record) if self._before or record is not stored else record
                    return True
        except BaseException as error:
            partly.error = error
        return False

    def _cropped(self, out: Columns, part: int, waiting: Sequence[PartlyTransformed]) -> list[_Row]:
        try:
            for crop in self._crops:
                self._run_kernel(crop, out, self._collator.seeds[part], waiting)
                for partly in waiting:
                    _crop_list(crop, self._collator.seeds[part], partly)
        except BaseException as error:  # Such as a MemoryError.
            for partly in waiting:
                partly.error = error if partly.error is None else partly.error
        return [(partly, partly.row, partly.epoch, partly.number) for partly in waiting]

    def _run_kernel(self, crop: Crop, out: Columns, key: int, waiting: Sequence[PartlyTransformed]) -> None:
        files = [crop.file(partly.record) for partly in waiting]
        if not any(files):
            return
        epochs, numbers = [partly.epoch for partly in waiting], [partly.number for partly in waiting]
        crops = jpeg.Crops(crop.recipe, files, key, epochs, numbers)
        if shape := crop.shape:
            column = out.get(crop.field) if self._into_batch else None
            rows = [partly.row for partly in waiting]
            if column is None or (column.dtype, column.shape[1:]) != (np.uint8, shape):
                column, rows = np.empty((len(rows), *shape), np.uint8), list(range(len(rows)))
            crops.aim(slice(None), column, np.array(rows))
            done = crops.run(slice(None))
            arrays = [column[row] if is_done else None for row, is_done in zip(rows, done, strict=True)]
        else:
            arrays = crops.arrays()
        for partly, array in zip(waiting, arrays, strict=True):
            if array is not None:
                partly.record[crop.field] = array
                for place in crop.places:
                    partly.places_left.remove(place)
