"""Turns stored records into rows of a batch. Nothing here starts a thread.

Each record is decoded, given its source's name or id, transformed, flattened if it is nested, and brought to its specs:
by `fill` a record at a time, or by `columns` all at once. `finish.py` then makes a batch of one step's rows.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns, Spec
from jaxshard._common.errors import Error, StorageError, is_io, unknown
from jaxshard._common.threads import Stopped
from jaxshard._loader import trees
from jaxshard._loader.grouping import Grouping, GroupingArgument, Padding, grouping_of
from jaxshard._loader.job import Job
from jaxshard._loader.specs import MASK, RowWriter, SpecMismatch, TooNarrow, conform_column
from jaxshard._plan.stream import Rows
from jaxshard._transforms.calls import Call, columnwise, generator, types_given
from jaxshard._transforms.per_key import PerKey, for_key
from jaxshard._views.user_source import check_draws_anew, indexes_per_epoch
from jaxshard._views.view import ColumnDecode, InPlaceDecode
from jaxshard.shuffle import _keyed


class BadRecord(Error):
    """One record cannot be decoded, transformed or batched. `on_error="mask"` masks these, and nothing else."""

    maskable = True


class _Unmaskable(BadRecord):
    maskable = False


class Failed(Exception):
    """What went wrong with a record, before it is known which. The cause is the user's own exception."""


@dataclasses.dataclass(frozen=True)
class Specs:
    """What the first record says of the fields, before the batch transforms and after them."""

    records: dict[str, Spec]
    batches: dict[str, Spec]
    blanks: dict[str, Any]
    row_bytes: int
    reuses_buffers: bool = False  # Whether the batch transforms write each result into the same memory.
    padded_bytes: int = 0  # The size of a row's arrays, if transforms or buckets may make them larger than stored.
    # How the fields above are nested, each being a leaf. None if they are not.
    record_tree: trees.Tree = None
    batch_tree: trees.Tree = None
    # With `Groups`, each key's specs. With a `Padding`, those of a padded step by its length, until which its fields
    # are objects.
    by_key: Mapping[Any, "Specs"] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class PartlyTransformed:
    """A record that the JPEG kernel has taken through some of the transforms. `fill` runs those that are left."""

    row: int
    epoch: int
    number: int
    places_left: list[int]
    record: Any = None
    error: BaseException | None = None  # It is raised in the record's turn.


def as_fields(record: Any) -> Mapping[str, Any]:
    """Returns a record as a dict of fields. Anything else becomes the field "record"."""
    return record if type(record) is dict or isinstance(record, Mapping) else {"record": record}


def call_user(name: str, function: Any, *arguments: Any) -> Any:
    """Calls a user's function. Raises `Failed` if it raises or returns None."""
    try:
        result = function(*arguments)
    except (Stopped, KeyboardInterrupt):
        raise
    except BaseException as error:
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Failed(f"{name} failed: {reason}") from error
    if result is None:
        raise Failed(f"{name} returned None. It must return the record; to leave records out, use select()")
    return result


@dataclasses.dataclass(frozen=True)
class Collator:
    """Makes a job's rows: by whole columns where that gives the same, and otherwise record by record."""

    job: Job
    transforms: Sequence[Call]
    batch_transforms: Sequence[Call]
    ragged: Sequence[str]
    masking: bool
    nested: bool | None = None  # None nests only the fields that hold arrays.
    buckets: GroupingArgument | None = None
    id_field: str | None = None
    key: Any = None  # That of its records, if it is one of another collator's `by_key`.

    @functools.cached_property
    def grouping(self) -> Grouping | None:
        return grouping_of(self.buckets)

    @functools.cached_property
    def padding(self) -> Padding | None:
        return self.grouping.padding(self.key) if self.grouping else None

    @functools.cached_property
    def by_key(self) -> list["Collator"]:
        """Returns the collators that do the work under `Groups`, by the key's number. Otherwise there are none."""
        grouped = self.job.stream.grouped
        return [
            dataclasses.replace(
                self,
                transforms=for_key(self.transforms, key),
                batch_transforms=for_key(self.batch_transforms, key),
                key=key,
            )
            for key in (grouped.keys if grouped and self.key is None else ())
        ]

    @property
    def has_image_transforms(self) -> bool:
        image = sys.modules.get("jaxshard.image")  # Importing it would cost a worker process the import of Grain.
        kinds = tuple(getattr(image, name) for name in image.__all__) if image else ()
        return any(isinstance(call.transform, kinds) for call in self.transforms)

    @property
    def has_mask(self) -> bool:
        may_need_filler = self.job.stream.end is not None or bool(self.grouping and self.grouping.has_filler)
        return self.masking or (self.job.stream.pad and may_need_filler)

    @property
    def own_specs(self) -> dict[str, Spec]:
        """Returns the specs of the fields that the loader adds to a finished batch."""
        specs = {self.id_field: self._id_spec} if self.id_field else {}
        return specs | ({MASK: Spec(np.dtype(bool), ())} if self.has_mask else {})

    @functools.cached_property
    def _id_spec(self) -> Spec:
        """Returns one int32 if every id fits, and else two. A weighted source's ids grow with every epoch."""
        views = [part.view for part in self.job.parts]
        fit = sum(view.records for view in views) <= 2**31 and not any(view.redrawn for view in views)
        return Spec(np.dtype(np.int32), () if fit else (2,))

    def id_column(self, rows: Rows) -> Columns:
        """Returns the rows' record ids under `id_field`, if there is one."""
        if not self.id_field:
            return {}
        ids = self.job.ids(rows).astype(np.int64, copy=False)
        return {self.id_field: ids.view(np.int32).reshape(-1, 2) if self._id_spec.shape else ids.astype(np.int32)}

    @functools.cached_property
    def added_specs(self) -> dict[str, Spec]:
        """Returns the specs of the fields that a mixture adds."""
        return self.job.mixture.added_specs if self.job.mixture else {}

    @functools.cached_property
    def _added_values(self) -> list[Mapping[str, Any]]:
        return [self.job.mixture.added_values(str(part.name)) if self.job.mixture else {} for part in self.job.parts]

    @functools.cached_property
    def _indexes_per_epoch(self) -> list[int]:
        return [indexes_per_epoch(part.view) for part in self.job.parts]

    @functools.cached_property
    def seeds(self) -> list[int]:
        """Returns, by part, what the draws of random transforms come from."""
        return [_keyed.key("transforms", part.seed) for part in self.job.parts]

    @functools.cached_property
    def _calls(self) -> list[list[Call]]:
        """Returns the transforms by part, since a part's view may have done some of their work."""
        if not any(part.with_ids for part in self.job.parts):
            return [list(self.transforms) for _ in self.job.parts]
        from jaxshard._loader.pushdown import left_for  # It would cost every worker process the import of Grain.

        return [left_for(part, self.transforms) for part in self.job.parts]

    @functools.cached_property
    def column_steps(self) -> list[list[Callable[[Columns], Columns]]] | None:
        """Returns the transforms by part, if all can work on whole columns, so that no record need become a dict.

        `Pad`, `Categories`, `Stack` and a `Decode` of numbers and text can.
        """
        views = [part.view for part in self.job.parts]
        if not all(isinstance(view.decode, ColumnDecode | None) for view in views):
            return None
        steps = [[columnwise(call.transform, view.specs) for call in self._calls[n]] for n, view in enumerate(views)]
        return [list(filter(None, each)) for each in steps] if all(map(all, steps)) else None

    @property
    def whole_fields(self) -> tuple[str, ...]:
        """Returns the fields that the transforms leave as one object a row."""
        return *self.ragged, *(self.grouping.fields if self.grouping else ())

    def masks(self, error: BaseException) -> bool:
        return self.masking and isinstance(error, BadRecord) and error.maskable

    def check_early(self) -> None:
        """Makes the checks that need no reading."""
        grouping = self.grouping
        declared = {part.name: part.view.specs for part in self.job.parts}
        if not self.transforms and all(declared.values()):
            may_name_paths = self.nested or (self.nested is None and any("/" in field for field in self.ragged))
            self.check_fields(declared, final=not self.batch_transforms and not may_name_paths)
            if grouping:
                for fields in declared.values():
                    grouping.check_fields(fields)
        for field in set(self.ragged) & set(grouping.fields if grouping else ()):
            raise Error(f"The field {field!r} is in ragged=, which keeps it as it is, and in Buckets. Choose one.")

    def check_keys(self) -> None:
        """Refuses a `PerKey` that has no keys, or no transform for one. The job must have been arranged."""
        for call in () if self.by_key else (*self.transforms, *self.batch_transforms):
            if isinstance(call.transform, PerKey):
                raise Error(f"{call.name} needs keys. Give the loader buckets=js.Groups(...).")

    def check_random_maps(self) -> None:
        """Refuses a source that is read more than once, if it would repeat its random draws."""
        stream = self.job.stream
        is_measured = self.grouping and not (stream.grouped and stream.grouped.keyed_by_part)
        obstacle = "buckets measure its records only once" if is_measured else None
        for number in self.job.drawn_parts:
            part = self.job.parts[number]
            if stream.end is None or stream.cursors(stream.end)[number] > part.view.records:
                check_draws_anew(part.view, part.footprint.used, part.label, obstacle)

    def check_fields(self, fields: Mapping[str | None, Mapping[str, Any]], final: bool) -> None:
        (name, first), *others = fields.items()
        for other, theirs in others:
            if theirs.keys() != first.keys():
                raise Error(
                    f"The sources of a mixture need the same fields, but {name!r} has {list(first)} and {other!r} has "
                    f"{list(theirs)}. Choose the same with fields=, or rename them in a transform."
                )
        if MASK in first:
            raise Error(f"A field is named {MASK!r}, which is the loader's own. Rename it, or leave it out.")
        if final and self.id_field in {*first, *self.added_specs}:
            raise Error(f"id_field={self.id_field!r} is already a field of the batch. Choose another name.")
        for field in self.ragged if final else ():
            if field not in first and field not in self.added_specs:
                raise Error(unknown("field in ragged:", field, first))

    @contextlib.contextmanager
    def blame(self, part: int, record: int) -> Iterator[None]:
        try:
            yield
        except (Failed, SpecMismatch) as failure:
            cause = failure.__cause__
            message = f"Cannot load {self.job.parts[part].locate(record)}: {str(failure).rstrip('.')}."
            fatal = is_io(cause) or not isinstance(cause, Exception | None)
            kind = _Unmaskable if isinstance(failure, TooNarrow) else BadRecord
            raise (StorageError if fatal else kind)(message) from cause

    def decoded(
        self, part: int, stored: dict[str, Any], epoch: int = 0, out: RowWriter | None = None, row: int = 0
    ) -> Any:
        if epoch and (step := self._indexes_per_epoch[part]):
            stored = {"id": stored["id"] + epoch * step}  # Grain counts on through the epochs.
        decode = self.job.parts[part].view.decode
        if isinstance(decode, InPlaceDecode) and out and not self.transforms:
            decode = functools.partial(decode, batch=out.columns, row=row)  # NumPy skips the copy of a row to itself.
        record = call_user("reading it", decode, stored) if decode else stored
        if added := self._added_values[part]:
            record = as_fields(record)
            self._check_added(part, record)
            return {**record, **added}
        return record

    def _check_added(self, part: int, fields: Mapping[str, Any]) -> None:
        for field, spec in self.added_specs.items():
            if field in fields:
                argument = "source_field" if spec.on_host else "source_id_field"
                raise Error(f"{argument}={field!r} is already a field of {self.job.parts[part].label}.")

    def applied(self, places: Iterable[int], part: int, record: Any, epoch: int, number: int) -> Any:
        """Returns the record after the transforms at these places."""
        for place in places:
            call = self._calls[part][place]
            if call.random:
                record = call_user(call.name, call.function, record, generator(self.seeds[part], epoch, number, place))
            else:
                record = call_user(call.name, call.function, record)
        return record

    def transformed(self, part: int, record: Any, epoch: int, number: int) -> Mapping[str, Any]:
        places: Iterable[int] = range(len(self.transforms))
        if isinstance(record, PartlyTransformed):
            if record.error is not None:
                raise record.error
            record, places = record.record, record.places_left
        return as_fields(self.applied(places, part, record, epoch, number))

    def fill(self, out: RowWriter, row: int, specs: Specs, part: int, stored: Any, epoch: int, number: int) -> None:
        """Transforms one record into a row of `out`. Raises `BadRecord`."""
        try:
            record = stored if isinstance(stored, PartlyTransformed) else self.decoded(part, stored, epoch, out, row)
            record = self.transformed(part, record, epoch, number)
            record = record if specs.record_tree is None else trees.flattened(specs.record_tree, record)
            out.write(row, record)
        except (Failed, SpecMismatch):
            with self.blame(part, number):
                raise

    def columns(self, part: int, stored: Columns, count: int, specs: Specs) -> Columns:
        """Returns what `fill` would make of these rows. Where this raises, `fill` finds the record and the reason."""
        if isinstance(decode := self.job.parts[part].view.decode, ColumnDecode):
            arrays = {field for field, spec in specs.records.items() if not spec.on_host}
            # A matrix may take the name of one of its fields, whose integers must not reach `Stack` as floats.
            retyped = {field for call in self.transforms for field in types_given(call.transform, {})}
            stored = decode.columns(stored, arrays - retyped)
        self._check_added(part, stored)
        for field, value in self._added_values[part].items():
            stored = {**stored, field: np.full(count, value, self.added_specs[field].dtype)}
        for step in self.column_steps[part] if self.column_steps else ():
            stored = step(stored)
        stored = stored if specs.record_tree is None else trees.flattened_columns(specs.record_tree, stored)
        return {field: conform_column(field, stored[field], spec) for field, spec in specs.records.items()}
