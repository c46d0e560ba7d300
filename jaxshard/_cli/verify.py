"""`inspect --verify`: every record is read and transformed, and those that fail are listed."""

import contextlib
import dataclasses

import numpy as np

import jaxshard as js
from jaxshard._cli.target import Target
from jaxshard._common.columns import records_of
from jaxshard._common.errors import Error, StorageError
from jaxshard._common.machine import default_threads
from jaxshard._common.progress import progress
from jaxshard._common.threads import parallel
from jaxshard._formats.files import Files
from jaxshard._loader.collate import BadRecord, Collator, Specs
from jaxshard._loader.job import Job, Part
from jaxshard._loader.probe import first_specs
from jaxshard._loader.specs import RowWriter
from jaxshard._transforms.calls import calls
from jaxshard._transforms.check import with_checks
from jaxshard._views.fetch import Request
from jaxshard._views.footprint import Footprint


def bad_records(target: Target) -> list[str]:
    """Returns a sentence on each bad record. With a config, a record must also have the first record's specs."""
    if not len(target.source):
        return []
    collator = _collator(target)
    specs = None
    with contextlib.suppress(BadRecord, StorageError):  # Then the first records are among those listed below.
        has_one_spec = target.is_config and not isinstance(collator.buckets, js.Groups)
        specs = first_specs(collator) if has_one_spec else None
    blocks = []
    for number, part in enumerate(collator.job.parts):
        checks = with_checks(collator.transforms, _media_fields(part), from_config=target.is_config)
        checking = dataclasses.replace(collator, transforms=checks)
        starts = part.view.block_starts
        blocks += [(checking, number, *span) for span in zip(starts, starts + part.view.block_sizes, strict=True)]
    with progress("Verifying", len(blocks)) as advance:

        def verify(block: tuple[Collator, int, int, int]) -> list[str]:
            checking, number, start, stop = block
            problems = _problems(checking, specs, number, np.arange(start, stop))
            advance(1)
            return problems

        return [problem for problems in parallel(verify, blocks, default_threads()) for problem in problems]


def _collator(target: Target) -> Collator:
    arguments = target.arguments
    stored = None if target.is_config else next(iter(Footprint(target.views[None]).used))
    is_plain_tar = isinstance(stored, Files) and stored.format.fields_are_files
    transforms = [js.Decode()] if is_plain_tar else arguments.get("transforms", ())
    job = Job(target.source, shuffle=False, seed=arguments.get("seed", 0), batch_size=1, epochs=1, pad=False)
    shapes = {name: arguments[name] for name in ("nested", "buckets") if name in arguments}
    return Collator(job, calls("transforms", transforms), (), arguments.get("ragged", ()), masking=False, **shapes)


def _media_fields(part: Part) -> dict[str, str | None]:
    """Tells, for each field that comes from a folder of files, whether it holds only images, or only sounds."""
    known: dict[str, str | None] = {}
    for stored in part.footprint.used:
        if isinstance(stored, Files):
            known |= stored.format.media_fields(stored.catalog)
    return known


def _problems(collator: Collator, specs: Specs | None, part: int, ids: np.ndarray) -> list[str]:
    try:
        stored = records_of(Request(collator.job.parts[part].view, ids).fetch(), len(ids))
    except Error as error:
        if len(ids) > 1 and not collator.job.parts[part].footprint.reads_blocks:
            return [problem for half in np.array_split(ids, 2) for problem in _problems(collator, specs, part, half)]
        return [f"Cannot read {len(ids):,} records from id {ids[0]} on: {error}"]
    problems = []
    row = RowWriter(specs.records if specs else {}, 1)
    for number, record in zip(ids.tolist(), stored, strict=True):
        try:
            if specs:
                collator.fill(row, 0, specs, part, record, 0, number)
            else:
                with collator.blame(part, number):
                    collator.transformed(part, collator.decoded(part, record), 0, number)
        except BadRecord as error:
            problems.append(str(error))
    return problems
