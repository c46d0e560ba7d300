"""What the records of one shard hold, found as it is indexed. An Example has no schema, so this stands in for one."""

import itertools
from typing import Any

from jaxshard._errors import Error
from jaxshard._formats.tfrecord import examples
from jaxshard._formats.tfrecord.frames import Run
from jaxshard._formats.tfrecord.messages import KINDS, Lists

MAX_FEATURES = 4096
_BYTES_OBJECT = 48


class Survey:
    """`features` has a tally for each name in each of `examples.PARTS`, as JSON values:

    records: How many have it.
    least, most: The values in one of its Features. Without any Feature, `least` is None.
    bytes: What all those values take in memory.
    kinds: For each kind of list that it has, the first record with such values, or None if all are empty.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self.features: dict[str, dict[str, dict[str, Any]]] = {part: {} for part in examples.PARTS}
        self.regular = True

    def add(self, run: Run) -> None:
        records: list[Any] = list(map(examples.regular, run.records))
        if None in records:
            raise Error(
                f"Record {run.first + records.index(None):,} of {self._file} is neither a tf.train.Example nor a "
                "SequenceExample. Copy such records into ArrayRecord files, and parse them in a transform."
            )
        self.regular &= list(map(len, records)) == list(map(len, run.records))
        for part, found in examples.parts_of(examples.BOUNDARY.join(records)).items():
            for name in found.names():
                rows, features = found.find(name)
                numbers = (run.first + rows).tolist()
                tally = self._tally(part, name)
                tally["records"] += len(numbers)
                if part == "feature_lists":
                    steps = list(map(examples.steps_of, features))
                    numbers = [number for number, ours in zip(numbers, steps, strict=True) for _ in ours]
                    features = list(itertools.chain.from_iterable(steps))
                _add_features(tally, numbers, features)

    def _tally(self, part: str, name: str) -> dict[str, Any]:
        tallies = self.features[part]
        if name not in tallies and len(tallies) == MAX_FEATURES:
            raise Error(
                f"{self._file} has more than {MAX_FEATURES:,} different features, such as {name!r}. "
                "Write it again with the same names in all records."
            )
        return tallies.setdefault(name, {"records": 0, "least": None, "most": 0, "bytes": 0, "kinds": {}})


def _kind_number(feature: bytes) -> int:
    """Its kind's place in `KINDS`, from 1, which protobuf's first tag holds. 0 if it has no kind."""
    return feature[0] >> 3 if feature else 0


def _add_features(tally: dict[str, Any], records: list[int], features: list[bytes]) -> None:
    """`records` has the number of each Feature's record."""
    lists = Lists.FromString(b"".join(features))
    counts = [0] if b"" in features else []
    for number, kind in enumerate(KINDS, 1):
        if not (ours := [len(each.value) for each in getattr(lists, kind)]):
            continue
        if tally["kinds"].setdefault(kind, None) is None and any(ours):
            holders = [record for record, each in zip(records, features, strict=True) if _kind_number(each) == number]
            tally["kinds"][kind] = next(itertools.compress(holders, ours))
        if kind == "bytes_list":
            tally["bytes"] += sum(map(len, features)) + _BYTES_OBJECT * sum(ours)
        else:
            tally["bytes"] += sum(ours) * (4 if kind == "float_list" else 8)
        counts += ours
    if counts:
        tally["least"] = min(counts) if tally["least"] is None else min(tally["least"], min(counts))
        tally["most"] = max(tally["most"], max(counts))
