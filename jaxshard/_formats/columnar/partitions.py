"""The fields that Hive keeps in folder names, such as `year=2024/`."""

import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from jaxshard._formats.columnar.table import LiveFile
from jaxshard._storage.file import File

_INTEGER = re.compile(r"-?\d{1,18}")


def _in_folders(file: File, root: str) -> Iterator[tuple[str, str | None, bool]]:
    """Each partition's name and value, and whether it lies below `root`."""
    for depth, folder in enumerate(file.name.split("/")[:-1]):
        name, equals, value = map(urllib.parse.unquote, folder.partition("="))
        if name and equals:
            yield name, None if value == "__HIVE_DEFAULT_PARTITION__" else value, depth > root.count("/")


class Partitions:
    """`by_file` has each file's partitions, and `texts` each partition's value by file.

    Args:
      below_root: Those that are fields by default.
      never_integers: Those that a table declares as text.
    """

    def __init__(
        self,
        by_file: Sequence[dict[str, str | None]],
        below_root: Iterable[str] = (),
        never_integers: Iterable[str] = (),
    ) -> None:
        self.by_file = by_file
        self.below_root = dict.fromkeys(below_root)
        self._never_integers = set(never_integers)
        names = dict.fromkeys(name for values in by_file for name in values)
        self.texts = {name: [values.get(name) for values in by_file] for name in names}

    @classmethod
    def of(cls, files: Sequence[File], root: str, in_tables: Mapping[str, LiveFile]) -> "Partitions":
        by_file = []
        below_root: dict[str, None] = {}
        never_integers: set[str] = set()
        for file in files:
            found = list(_in_folders(file, root))
            by_file.append({name: value for name, value, _ in found})
            if live := in_tables.get(file.path):
                by_file[-1] |= live.partitions
                never_integers.update(live.table.text_columns)
            below_root |= {name: None for name, _, below in found if below}
        return cls(by_file, below_root, never_integers)

    def has(self, number: int, name: str) -> bool:
        return name in self.by_file[number]

    def type(self, name: str) -> pa.DataType:
        """Integers if all values are, and stay distinct as such: `01` and `02`, but not `01` and `1`."""
        texts = {text for text in self.texts[name] if text is not None}
        integers = texts and all(map(_INTEGER.fullmatch, texts)) and len(set(map(int, texts))) == len(texts)
        return pa.int64() if integers and name not in self._never_integers else pa.string()
