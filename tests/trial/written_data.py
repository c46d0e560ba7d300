"""Holds the uninterrupted run against the data as it was written, with each view worked out on plain lists."""

import collections
import math

import numpy as np
import xxhash

import jaxshard as js
from robots import TOP
from support import spans
from trial import job, media, records
from trial.formats import FORMATS, has_score
from trial.rounds import BATCH_SIZE
from videos import shown

_SORTED = ("buckets", "groups")  # Their steps take records out of turn, even across an epoch's end.


def _window(rows, place):
    same = _episode_around(rows, place)
    wanted = [place + offset for offset in job.OFFSETS]
    neighbours = [rows[min(max(other, same[0]), same[-1])] for other in wanted]
    return {"x": [row["x"] for row in neighbours], "x_mask": [other in same for other in wanted]}


def _episode_around(rows, place):
    """It ends where records were left out or moved."""

    def goes_on(other):
        return (
            rows[other]["episode"] == rows[place]["episode"] and rows[other]["id"] - rows[place]["id"] == other - place
        )

    start = stop = place
    while start and goes_on(start - 1):
        start -= 1
    while stop < len(rows) and goes_on(stop):
        stop += 1
    return range(start, stop)


def _frames(round, place):
    """What LeRobot's camera shows around a record, within its episode."""
    start, stop = next(span for span in spans(round.files) if place < span[1])
    wanted = [place + offset for offset in job.OFFSETS]
    return {TOP: np.clip(wanted, start, stop - 1), f"{TOP}_mask": [start <= other < stop for other in wanted]}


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
            return [row for row in rows if records.is_kept(row) and row.get("flaw") != "broken"]
        case "join":
            return [row | {"score": 3 * row["id"]} for row in rows if has_score(row["id"])]
        case "windows":
            return [row | _window(rows, place) for place, row in enumerate(rows)]


def _key(row):
    return tuple(sorted((name, repr(np.asarray(value).tolist())) for name, value in row.items()))


def _rows(round, source):
    rows = [records.record(number) for number in round.ids(source) if FORMATS[round.formats[source]].holds(number)]
    if round.batches in ("text", "chats"):
        rows = [row | {"flaw": records.flaw(row["id"])} for row in rows]
    if round.batches == "frames":
        rows = [row | _frames(round, place) for place, row in enumerate(rows)]
    for name in round.views:
        rows = _view(name, rows)
    return rows


def _as_table(row):
    category = 1 + xxhash.xxh64_intdigest(row["episode"].to_bytes(8, "little")) % (job.CATEGORIES - 1)
    return {name: row[name] for name in row.keys() - {"id", "episode"}} | {"stacked": [row["id"], category]}


def _epoch(round, source):
    """What an epoch of one source holds, and how often: records or, if it is packed, tokens."""
    rows = [row for row in _rows(round, source) if not row.get("flaw")]
    if round.weighted:
        rows = [row for row in rows for _ in range(job.weight(row["id"]))]
    if round.packed:
        end = [records.end_token(source)] * (round.batches == "text")
        return collections.Counter(token for row in rows for token in row["tokens"].tolist() + end)
    if round.batches == "table":
        rows = map(_as_table, rows)
    if round.batches == "columns":
        rows = [{name: value for name, value in row.items() if name != "tokens"} for row in rows]
    return collections.Counter(map(_key, rows))


def _check_segments(round, row):
    """Text is cut at the ends of rows, by default, and chats are kept whole."""
    for segment in range(1, row["segment_ids"].max() + 1):
        tokens = row["tokens"][row["segment_ids"] == segment].tolist()
        number, start = divmod(tokens[0], records.LONGEST)
        whole = records.tokens(number).tolist() + [records.end_token(number // 1000)] * (round.batches == "text")
        if round.batches in ("best_fit", "chats"):
            assert tokens == whole, f"The segment {tokens} is not a whole document."
        elif tokens != [records.end_token(number // 1000)]:
            assert tokens == whole[start : start + len(tokens)], f"The segment {tokens} is no part of a document."
            assert start + len(tokens) == len(whole) or row["segment_ids"][-1] == segment, f"{tokens} ends early."
    if round.batches == "chats":
        assert (row["loss_mask"] == row["tokens"] % 2 * (row["segment_ids"] > 0)).all()


def _held(round, batch):
    """What a batch holds, in the terms of `_epoch`."""
    added = "__mask__", "noise", "real", round.id_field
    for place in np.flatnonzero(batch["__mask__"]):
        row = {name: column[place] for name, column in batch.items() if name not in added}
        if round.packed:
            _check_segments(round, row)
            yield from row["tokens"][row["segment_ids"] > 0].tolist()
            continue
        if round.batches == "images":
            red = row.pop("jpg")[..., 0].mean()
            assert abs(red - records.red(int(row["id"]))) < 6, f"The record {row['id']} has another's picture."
        if round.batches == "media":
            media.check_and_remove(row)
        if round.batches == "frames":
            row[TOP] = shown(row[TOP])
        if round.batches != "columns":
            assert row["tokens_mask"][-1 if round.batches == "table" else 0], "The padding is on the wrong side."
            row["tokens"] = row["tokens"][row.pop("tokens_mask")]
        yield _key(row)


def _numbers(round, batch):
    """The id of each real row's record or, if it is packed, of its first document."""
    if round.packed:
        return batch["tokens"][batch["__mask__"], 0] // records.LONGEST
    return (batch["stacked"][:, 0] if round.batches == "table" else batch["id"])[batch["__mask__"]]


def _check_id_field(round, batches):
    written = np.array([row["id"] for source in range(len(round.formats)) for row in _rows(round, source)])
    for batch in batches:
        ids = batch[round.id_field].view(np.int64)[:, 0] if round.weighted else batch[round.id_field]
        assert ((ids == -1) == ~batch["__mask__"]).all(), f"The ids {ids} do not tell the filler."
        if not (round.packed or round.weighted or round.written == "shuffled"):
            assert (written[ids[ids >= 0]] == _numbers(round, batch)).all(), f"The ids {ids} name other records."


def _check_groups(round, batches):
    for step, batch in enumerate(batches):
        key, *others = set((_numbers(round, batch) % 3).tolist())
        assert not others, f"Step {step} has several keys."
        assert len(batch["id"]) == round.batch_sizes.get(key, BATCH_SIZE), f"Step {step} has another key's size."


def _check_shares(round, batches, weights):
    """A source is within two rows of its share, at the start of these steps and at their end."""
    sources = np.concatenate([_numbers(round, batch) for batch in batches]) // 1000
    counts = np.bincount(sources, minlength=len(weights))
    error = abs(counts - len(sources) * np.divide(weights, sum(weights)))
    assert (error <= 4 * np.sign(weights)).all(), f"The weights {weights} have given the counts {counts}."


def _check_options(round, batches):
    assert all(("real" in batch) == round.mapped for batch in batches), "A batch has passed by loader.map."
    if round.id_field:
        _check_id_field(round, batches)
    if round.batches == "groups":
        _check_groups(round, batches)
    if round.weights and round.batches not in _SORTED:
        step, weights = round.reweight or (0, round.weights)
        _check_shares(round, batches[step:], weights)
        _check_shares(round, batches[: step or None], round.weights)


def check(round, batches):
    """Gives the count of rows that it has checked."""
    if round.batches == "text":  # Its tokens keep the name of the field that they come from.
        batches = [batch | {"tokens": batch["text"]} for batch in batches]
    epochs = [_epoch(round, source) for source in range(len(round.formats))]
    seen = collections.Counter()
    for step, batch in enumerate(batches):
        for item in _held(round, batch):
            assert any(item in epoch for epoch in epochs), f"Step {step} holds what was not written: {item}"
            seen[item] += 1
        if round.batches not in _SORTED or step == len(batches) - 1:
            for epoch in epochs:
                passes = [seen[item] / times for item, times in epoch.items()]
                begun = math.ceil(max(passes))
                assert begun <= min(passes) + 1, f"By step {step}, an epoch has begun before the last has ended."
    if not round.weights:
        for epoch in epochs:
            wrong = [item for item, times in epoch.items() if seen[item] != round.epochs * times]
            assert not wrong, f"{len(wrong)} records did not come once in each epoch, such as {wrong[0]}"
    _check_options(round, batches)
    return sum(int(batch["__mask__"].sum()) for batch in batches)
