"""The fields that Hive keeps in folder names, such as `year=2024/`."""

import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence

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
    """`texts` has each partition's value, by file. `below_root` names those that are fields by default."""

    def __init__(self, files: Sequence[File], root: str, in_tables: Mapping[str, LiveFile]) -> None:
        self._by_file: list[dict[str, str | None]] = []
        self._never_integers: set[str] = set()
        self.below_root: dict[str, None] = {}
        for file in files:
            found = list(_in_folders(file, root))
            self._by_file.append({name: value for name, value, _ in found})
            if live := in_tables.get(file.path):
                self._by_file[-1] |= live.partitions
                self._never_integers.update(live.table.text_columns)
            self.below_root |= {name: None for name, _, below in found if below}
        names = dict.fromkeys(name for values in self._by_file for name in values)
        self.texts = {name: [values.get(name) for values in self._by_file] for name in names}

    def has(self, number: int, name: str) -> bool:
        return name in self._by_file[number]

    def type(self, name: str) -> pa.DataType:
        """Integers if all values are, and stay distinct as such: `01` and `02`, but not `01` and `1`."""
        texts = {text for text in self.texts[name] if text is not None}
        integers = texts and all(map(_INTEGER.fullmatch, texts)) and len(set(map(int, texts))) == len(texts)
        return pa.int64() if integers and name not in self._never_integers else pa.string()
