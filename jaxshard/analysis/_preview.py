"""Shows what sources, mixtures, loaders and batches hold: fields, sizes and a few records, with long values cut."""

import contextlib
import dataclasses
import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import codecs
from jaxshard._common.arguments import show_size
from jaxshard._common.errors import Error
from jaxshard._loader.job import Job
from jaxshard._transforms import pixels
from jaxshard._views.fetch import Request
from jaxshard._views.footprint import Footprint
from jaxshard._views.mixture import MixtureSpec, mixture_of
from jaxshard._views.source import Source, view_of
from jaxshard._views.view import View
from jaxshard.analysis._labels import Quantity, class_names
from jaxshard.analysis._page import Drawn, Element, Elements, Gallery, Lead, Table, as_html
from jaxshard.analysis._sample import READ_BYTES, Record, affordable, as_record, evenly, rows_to_show
from jaxshard.analysis._sheet import Names, caption, caption_fields, flat, image_fields
from jaxshard.analysis._study import BlockSizes, name_of

_RECORDS = 4  # Of a source.
_CARDS = 24  # Rows of a batch of images.
_LINES = 8  # Rows of another batch.
_MOST_FIELDS = 40
_MOST_COLUMNS = 5
_MOST_SOURCES = 40
_SOURCES_WITH_RECORDS = 4
_WIDTH = 100  # Characters of a value.
_CAPTION_WIDTH = 40
_ITEMS = 6
_TOO_LARGE = "No record is shown, since the blocks are too large to read for that."
# The modules of the transforms that change no label.
_KEEP_LABELS = [f"jaxshard.{name}" for name in ("image", "video", "audio", "_transforms.decode", "_transforms.pad")]


def preview(value: Any) -> str:
    """Returns the HTML of a source, a mixture or a loader."""
    if mixture := mixture_of(value):
        return as_html([Lead(headline(value)), *_sources(mixture)])
    if isinstance(value, Source):
        return as_html([Lead(headline(value)), *_contents(view_of(value))])
    return as_html(list(_loader(value)))


def headline(source: Any) -> str:
    if mixture := mixture_of(source):
        return (
            f"Mixture: {_counted(len(mixture.views), 'source')}, and {_counted(mixture.length, 'record')} in an epoch"
        )
    view = view_of(source)
    files = view.origin.files
    in_files = (
        f", from {show_size(sum(file.size for file in files))} in {_counted(len(files), 'file')}" if files else ""
    )
    return f"{view.label}: {_counted(view.records, 'record')} in {_counted(len(view.block_sizes), 'block')}{in_files}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _blocks(view: View) -> str:
    records, sizes = int(np.median(view.block_sizes)), Footprint(view).block_bytes
    if not len(sizes):
        return f"A typical block has {_counted(records, 'record')}, which are read singly."
    return f"A typical block has {_counted(records, 'record')}, and is held as {show_size(np.median(sizes))}."


def _contents(view: View) -> Iterator[Element]:
    """Yields a table with a line for each field, and a column for each of a few records."""
    ids, records, names, notes = np.empty(0, np.int64), [], {}, []
    if view.records:
        yield _blocks(view)
        try:
            ids, names = _ids_to_show(view), class_names(view)
            records = [*map(as_record, Request(view, ids).records())]
            notes = [] if records else [_TOO_LARGE]
        except (Error, OSError) as error:
            ids, notes = ids[:0], [f"No record is shown. {error}"]
    fields = list(dict.fromkeys([*view.specs, *(field for record in records for field in record)]))
    if fields[_MOST_FIELDS:]:
        notes.append(f"{len(fields) - _MOST_FIELDS:,} more fields are not shown.")
    fields = fields[:_MOST_FIELDS]
    records = [{field: record[field] for field in fields if field in record} for record in records]

    def table(with_images: bool) -> Table:
        found = image_fields(records, np.ones(len(records), bool)) if with_images else []
        images = {field.name: field for field in found}
        rows: list[list[Any]] = [["field", "type", *(f"record {each:,}" for each in ids)]]
        for field in fields:
            kind = view.type_name(field) if field in view.specs else _type_of(records, field)
            cells = [
                (field in images and images[field].thumbnails(row)) or described(field, record.get(field), names)
                for row, record in enumerate(records)
            ]
            rows.append([_cut(field), _cut(kind), *cells])
        return rows

    if fields:
        yield Drawn(lambda: [table(True)], [table(False)])
    yield from notes


def _ids_to_show(view: View) -> np.ndarray:
    """Returns ids from all over the view or, if their blocks are large, its first."""
    for ids in (np.array(evenly(view.records, _RECORDS)), np.arange(min(view.records, _RECORDS))):
        if (count := affordable([Request(view, each) for each in ids[:, None]], READ_BYTES // 4)) == len(ids):
            break
    return ids[:count]


def _type_of(records: Sequence[Record], field: str) -> str:
    value = next((record[field] for record in records if record.get(field) is not None), None)
    return (
        f"{value.dtype}{list(value.shape) or ''}"
        if isinstance(value, np.ndarray | np.generic)
        else type(value).__name__
    )


def _sources(mixture: MixtureSpec) -> Iterator[Element]:
    shares = mixture.curriculum[0][1]
    share_of = dict(zip(mixture.names, np.divide(shares, sum(shares)), strict=True))
    rows = [["source", "kind", "records", "blocks", "share" if len(mixture.curriculum) == 1 else "first share"]]
    for name, view in list(mixture.views.items())[:_MOST_SOURCES]:
        counts = f"{view.records:,}", f"{len(view.block_sizes):,}"
        rows.append([_cut(name), view.label, *counts, f"{100 * share_of.get(name, 0):.3g}%"])
    yield rows
    if len(mixture.views) > _MOST_SOURCES:
        yield f"{len(mixture.views) - _MOST_SOURCES:,} more sources are not shown."
    for name, view in list(mixture.views.items())[:_SOURCES_WITH_RECORDS]:
        yield Lead(f"{_cut(name)}.", headline(view))
        yield from _contents(view)


def _loader(loader: Any) -> Iterator[Element]:
    """Yields a loader's settings, and some rows of its first batch as the transforms make them. It uses no device."""
    from jaxshard._loader.loader import settings_behind  # The rest of the lab needs no JAX.
    from jaxshard._loader.reader import Assignment, Reader
    from jaxshard._loader.specs import MASK

    settings = settings_behind(loader)
    collator = settings.collator
    job = collator.job
    steps = job.stream.steps(0)
    length = "endless batches" if steps is None else f"{steps:,} batch{'es' * (steps != 1)}"
    yield Lead(f"Loader: {length} of {job.batch_size:,}", f"in the order {name_of(job)}, with the seed {job.seed}.")
    yield f"{headline(job.source)}."
    if steps == 0:
        return
    shown, rows = rows_to_show(job, _CARDS)
    if not len(shown):
        yield _TOO_LARGE
        return
    size = len(job.stream.rows(0, 1, np.arange(job.batch_size)))  # Under Groups, it is that of the first key.
    try:
        stream = dataclasses.replace(job.stream, batch_size=size)
        assignment = Assignment(collator, stream, 0, 1, shown, settings.threads, settings.memory.share(), None)
        with contextlib.closing(Reader(assignment)) as reader:
            batch = dict(reader.next().batch)
        names = names_by_row(
            job, rows.part, [call.transform for call in (*collator.transforms, *collator.batch_transforms)]
        )
    except (Error, OSError) as error:
        yield f"No row is shown. {error}"
        return
    good = np.asarray(batch.pop(MASK, rows.real), bool)
    kinds = [
        [_cut(field), f"{column.dtype}{[size, *column.shape[1:]]}"]
        for field, column in list(batch.items())[:_MOST_FIELDS]
    ]
    yield [["field", "in a global batch"], *kinds]
    records = [{field: column[row] for field, column in batch.items()} for row in range(len(shown))]
    yield from _batch("The first batch", job, shown, records, good, names, None)


def names_by_row(job: Job, parts: np.ndarray, transforms: Sequence[Any] = ()) -> list[Names]:
    """Returns the class names of each row's source. There are none after a transform that may change a label."""
    if any(type(each).__module__ not in _KEEP_LABELS for each in transforms):
        return [{}] * len(parts)
    by_part = {part: class_names(job.parts[part].view) for part in set(parts.tolist())}
    return [by_part[part] for part in parts.tolist()]


def first_batch(job: Job, label: str | None, title: str) -> Elements:
    """Returns some rows of a job's first batch, as they are stored."""
    if isinstance(job.parts[0].view, BlockSizes):
        return []
    shown, rows = rows_to_show(job, _CARDS)
    records: dict[int, Record] = {}
    try:
        for number, part in enumerate(job.parts):
            ours = np.flatnonzero(rows.part == number)
            found = Request(part.view, rows.ids[ours], rows.epoch[ours]).records()
            records |= zip(ours.tolist(), map(as_record, found), strict=True)
        names = names_by_row(job, rows.part)
    except (Error, OSError) as error:
        return [f"No row is shown. {error}"]
    in_order = [records[place] for place in range(len(shown))]
    return _batch(title, job, shown, in_order, rows.real, names, label) if records else [_TOO_LARGE]


def _batch(
    title: str,
    job: Job,
    rows: np.ndarray,
    records: Sequence[Record],
    good: np.ndarray,
    names: Sequence[Names],
    label: str | None,
) -> Elements:
    """Returns these rows of a batch as thumbnails over their captions if they have images, and otherwise as a table."""
    records = list(map(flat, records))

    def lead(count: int, rest: str = "") -> Lead:
        some = "all its rows" if count == job.batch_size else f"{count:,} of its {job.batch_size:,} rows"
        return Lead(f"{title}:", f"{some}{rest}.")

    def heading(place: int) -> str:
        return f"{rows[place]:,}{'' if good[place] else ' masked'}"

    fields = list(dict.fromkeys(field for record in records for field in record))
    columns = sorted(fields, key=lambda field: field != label)[:_MOST_COLUMNS]
    width = _WIDTH // max(
        sum(len(described(field, records[0].get(field), {})) > _CAPTION_WIDTH for field in columns), 1
    )
    lines = [
        [heading(place), *(described(field, records[place].get(field), names[place], width) for field in columns)]
        for place in evenly(len(records), _LINES)
    ]
    some_fields = f", and {len(columns)} of its {len(fields):,} fields" if fields[_MOST_COLUMNS:] else ""
    plain: Elements = [lead(len(lines), some_fields), [["row", *map(_cut, columns)], *lines]]

    def draw() -> Elements:
        if not (images := image_fields(records, good)):
            return plain
        captioned = caption_fields(records, label)
        cards = []
        for place, record in enumerate(records):
            texts = [_cut(caption(field, record.get(field), names[place]), _CAPTION_WIDTH) for field in captioned]
            thumbnails = [each for field in images for each in field.thumbnails(place)]
            cards.append((thumbnails, [f"row {heading(place)}", *texts]))
        over = f", over their {' and '.join(repr(_cut(field)) for field in captioned)}" if captioned else ""
        return [lead(len(cards), over), Gallery(cards)]

    return [Drawn(draw, plain)]


def _cut(text: str, width: int = _WIDTH) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def described(field: str, value: Any, names: Names, width: int = _WIDTH) -> str:
    """Returns a value in a few words, however large it is."""
    if pixels.is_struct(value) and isinstance(value["bytes"], bytes):
        value = value["bytes"]
    if isinstance(value, bytes):
        return _described_bytes(field, value, width)
    if isinstance(value, str):
        return value if len(value) <= width else f"{_cut(value, width)} ({len(value):,} characters)"
    if isinstance(value, np.ndarray) and value.ndim:
        items = ", ".join(described(field, item, {}) for item in value.flat[:_ITEMS])
        shape = "x".join(f"{side:,}" for side in value.shape)
        return (
            f"[{_cut(items, width)}]"
            if value.ndim == 1 and value.size <= _ITEMS
            else f"[{_cut(items, width)}, …] ({shape})"
        )
    if isinstance(value, list | tuple):
        items = ", ".join(described(field, item, {}) for item in value[:_ITEMS])
        return f"[{_cut(items, width)}, …] ({len(value):,})" if value[_ITEMS:] else f"[{_cut(items, width)}]"
    if isinstance(value, Mapping):
        items = ", ".join(f"{key}: {described(str(key), value[key], {})}" for key in list(value)[: _ITEMS + 1])
        return f"{{{_cut(items, width)}{', …' * (len(value) > _ITEMS + 1)}}}"
    if value is None:
        return "null"
    return caption(field, value, names) or _cut(str(value) if isinstance(value, Quantity) else reprlib.repr(value))


def _described_bytes(field: str, data: bytes, width: int) -> str:
    if pixels.starts_as_image(data):
        return f"an image of {show_size(len(data))}"
    is_text = codecs.codec(field) in (codecs.text, codecs.integer, json.loads)
    start = data[: 4 * width].decode(errors="replace")
    if is_text or (start.isprintable() and "\N{REPLACEMENT CHARACTER}" not in start[:-1]):
        return start if len(start) <= width else f"{_cut(start, width)} ({show_size(len(data))})"
    return f"binary, {show_size(len(data))}"
