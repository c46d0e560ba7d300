"""Holds the uninterrupted run against the data as it was written, with each view worked out on plain lists."""

import collections
import math

import numpy as np

import jaxshard as js
from trial import job, records
from trial.formats import FORMATS, has_score


def _window(rows, place):
    same = _episode_around(rows, place)
    wanted = [place + offset for offset in job.OFFSETS]
    neighbours = [rows[min(max(other, same[0]), same[-1])] for other in wanted]
    return {"x": [row["x"] for row in neighbours], "x_mask": [other in same for other in wanted]}


def _episode_around(rows, place):
    start = stop = place
    while start and rows[start - 1]["episode"] == rows[place]["episode"]:
        start -= 1
    while stop < len(rows) and rows[stop]["episode"] == rows[place]["episode"]:
        stop += 1
    return range(start, stop)


def _view(name, rows):
    match name:
        case "select":
            return [rows[place] for place in job.selection(len(rows))]
        case "split":  # It depends on the count of records alone.
            places = js.ArraySource({"place": range(len(rows))}).split(job.SHARES)["train"].column("place")
            return [rows[place] for place in places]
        case "map":
            return list(map(records.add_square, rows))
        case "filter":
            return list(filter(records.is_kept, rows))
        case "join":
            return [row | {"score": 3 * row["id"]} for row in rows if has_score(row["id"])]
        case "windows":
            return [row | _window(rows, place) for place, row in enumerate(rows)]


def _key(row):
    return tuple(sorted((name, repr(np.asarray(value).tolist())) for name, value in row.items()))


def _epoch(round, source):
    """What an epoch of one source holds, and how often: records or, if it is packed, tokens."""
    rows = [records.record(number) for number in round.ids(source) if FORMATS[round.formats[source]].holds(number)]
    for name in round.views:
        rows = _view(name, rows)
    if round.weighted:
        rows = [row for row in rows for _ in range(job.weight(row["id"]))]
    if round.packed:
        return collections.Counter(token for row in rows for token in row["tokens"].tolist())
    if round.batches == "columns":
        rows = [{name: value for name, value in row.items() if name != "tokens"} for row in rows]
    return collections.Counter(map(_key, rows))


def _held(round, batch):
    """What a batch holds, in the terms of `_epoch`."""
    for place in np.flatnonzero(batch["__mask__"]):
        row = {name: column[place] for name, column in batch.items() if name not in ("__mask__", "noise")}
        if round.packed:
            yield from row["tokens"][row["segment_ids"] > 0].tolist()
            continue
        if round.batches == "images":
            red = row.pop("jpg")[..., 0].mean()
            assert abs(red - records.red(int(row["id"]))) < 6, f"The record {row['id']} has another's picture."
        if round.batches != "columns":
            row["tokens"] = row["tokens"][row.pop("tokens_mask")]
        yield _key(row)


def check(round, batches):
    """Gives the count of rows that it has checked."""
    epochs = [_epoch(round, source) for source in range(len(round.formats))]
    seen = collections.Counter()
    for step, batch in enumerate(batches):
        for item in _held(round, batch):
            assert any(item in epoch for epoch in epochs), f"Step {step} holds what was not written: {item}"
            seen[item] += 1
        if round.batches != "buckets" or step == len(batches) - 1:  # Buckets sort across an epoch's end.
            for epoch in epochs:
                passes = [seen[item] / times for item, times in epoch.items()]
                begun = math.ceil(max(passes))
                assert begun <= min(passes) + 1, f"By step {step}, an epoch has begun before the last has ended."
    if not round.weights:
        for epoch in epochs:
            wrong = [item for item, times in epoch.items() if seen[item] != round.epochs * times]
            assert not wrong, f"{len(wrong)} records did not come once in each epoch, such as {wrong[0]}"
    return sum(int(batch["__mask__"].sum()) for batch in batches)
