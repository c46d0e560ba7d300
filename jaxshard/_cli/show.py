"""`jaxshard show` lists the records that made a batch, and the documents in packed rows. It can draw the batch too."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

import jaxshard as js
from jaxshard._cli.output import FigureFile, Result
from jaxshard._cli.sheet import draw_batch
from jaxshard._cli.target import Target, make_job
from jaxshard._common.errors import Error
from jaxshard._common.progress import progress
from jaxshard._loader.job import Job
from jaxshard._loader.state import STATE_FILE, seek
from jaxshard._plan.stream import Rows
from jaxshard._views.fetch import Request
from jaxshard._views.packed.rows import PackedRows
from jaxshard._views.packed.tracing import documents_of, values_of_documents
from jaxshard.analysis._page import Table
from jaxshard.analysis._preview import names_by_row

_Entry = dict[str, Any]


def _state(path: Path) -> Any:
    found = sorted(path.rglob(STATE_FILE)) if path.is_dir() else [path]
    if len(found) != 1:
        raise Error(f"{path} holds {len(found)} saved states. Give the folder of one checkpoint, or its {STATE_FILE}.")
    try:
        return json.loads(found[0].read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"The state in {found[0]} cannot be read: {error}") from error


def show(target: Target, step: int, state: str | None, with_text: bool, plot: str | None = None) -> Result:
    file = None if plot is None else FigureFile(plot)
    saved = None if state is None else _state(Path(state))
    start = seek(_job(target), step, saved)
    job, position = start.job, start.position
    rows = start.stream.rows(position, 1, np.arange(job.batch_size))
    records = _records(job, rows, with_text)
    if with_text and not any("documents" in record for record in records):
        raise Error("--text prints the documents in packed rows, and this step has none. Give a config with pack.")

    lines = [line for record in records for line in _lines(record)]
    data: dict[str, Any] = {"step": step, "position": position, "records": records}
    page = [_table(lines, with_text), f"Step {step:,} starts at position {position:,}, and has {_contents(records)}."]
    if file:
        transforms = [*target.arguments.get("transforms", ()), *target.arguments.get("batch_transforms", ())]
        names = names_by_row(job, rows.part, transforms)
        data["notes"] = draw_batch(_batch(target, step, saved), rows.real, f"Step {step:,}", file, names)
        page += data["notes"]
    return Result(data, page)


def _job(target: Target) -> Job:
    arguments = target.arguments
    return make_job(
        target,
        # Guessing the shuffle would name the wrong records with no sign of it.
        shuffle=arguments.get("shuffle", False) if target.is_config else target.need("shuffle"),
        seed=arguments.get("seed", 0),
        batch_size=target.need("batch_size"),
        epochs=arguments["epochs"],
        pad=arguments.get("remainder", "pad") == "pad",
    )


def _contents(records: list[_Entry]) -> str:
    files = {line["file"] for record in records for line in _lines(record)}
    documents = sum(len(record.get("documents", ())) for record in records)
    with_documents = f" with {documents:,} documents" if documents else ""
    return f"{len(records):,} records{with_documents} from {len(files):,} files"


def _batch(target: Target, step: int, state: Any) -> dict[str, Any]:
    """Returns the whole global batch, after the transforms."""
    from grain.sharding import ShardOptions  # It takes seconds, and only a picture needs it.

    arguments = target.arguments | {"sharding": ShardOptions(0, 1)}
    if not target.is_config:  # Then nothing says that the records are alike.
        arguments["ragged"] = list(target.views[None].specs)
    return js.Loader(**arguments).read(step, state=state)


def _records(job: Job, rows: Rows, with_text: bool) -> list[_Entry]:
    """Returns a step's records in the order of its rows. It traces them in storage order, to read no block twice."""
    ids = job.ids(rows)
    records = {}
    with progress("Locating", int(rows.real.sum())) as advance:
        for number, part in enumerate(job.parts):
            ours = [row for row in np.argsort(ids).tolist() if rows.real[row] and rows.part[row] == number]
            if not ours:
                continue
            stored, leaf = next(Request(part.view, rows.ids[ours], rows.epoch[ours]).leaves())
            packed = stored if isinstance(stored, PackedRows) else None
            texts = dict(values_of_documents(packed, leaf.ids.tolist())) if packed and with_text else {}
            for row, stored_id in zip(ours, leaf.ids.tolist(), strict=True):
                place = dataclasses.asdict(job.locate(rows, row))
                records[row] = {"row": row, "record": int(ids[row]), "epoch": int(rows.epoch[row]), **place}
                if packed:
                    records[row]["documents"] = _documents(packed, stored_id, texts.get(stored_id, []))
                advance(1)
    return [records[row] for row in sorted(records)]


def _documents(packed: PackedRows, row: int, values: list[Any]) -> list[_Entry]:
    documents = [dataclasses.asdict(document) for document in documents_of(packed, row)]
    for document, value in zip(documents, values, strict=False):
        document["text"] = value if isinstance(value, str) else json.dumps(value, default=_plain, ensure_ascii=False)
    return documents


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _table(lines: list[_Entry], with_text: bool) -> Table:
    """Returns a table of the columns in which some line has a value, with the text last."""
    names = [name for name in dict.fromkeys(name for line in lines for name in line) if name != "text"]
    names = [name for name in names if any(line.get(name) is not None for line in lines)] + ["text"] * with_text
    return [names, *(["" if line.get(name) is None else line[name] for name in names] for line in lines)]


def _lines(record: _Entry) -> list[_Entry]:
    """Returns a record's lines in the table. A packed row has one for each document."""
    line = {name: value for name, value in record.items() if name != "documents"}
    return [line | document | {"record": record["record"]} for document in record.get("documents", [{}])]
