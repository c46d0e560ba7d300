"""The indexes of all shards as one, with the user's choice of fields applied. Blocks count through all shards."""

import collections
from collections.abc import Sequence

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error, unknown
from jaxshard._formats.format import KEY
from jaxshard._formats.numbering import Numbering, joined_tables
from jaxshard._formats.tar import index, members
from jaxshard._formats.tar.grouping import text
from jaxshard._indexes.store import KeptIndex
from jaxshard._storage.file import File


def choose(names: Sequence[str] | None, indexes: Sequence[KeptIndex]) -> dict[str, list[str]]:
    """For each field of a record, the members' fields that can supply it, best first."""
    known = list(dict.fromkeys(field for each in indexes for field in each.summary["fields"]))
    if names is None:
        return {field: [field] for field in known if field != KEY}
    choices = {}
    for name in (name for name in names if name != KEY):
        first = name.split(";")[0]
        options = name.lower().split(";")
        if known and not set(options) & set(known):
            raise Error(unknown("field", name, known))
        if first in choices:
            raise Error(f"fields names {first!r} twice.")
        choices[first] = options
    return choices


class Catalog:
    """With `skip`, the records that lack a field are left out."""

    def __init__(
        self, files: Sequence[File], indexes: Sequence[KeptIndex], choices: dict[str, list[str]], skip: bool
    ) -> None:
        self._files = files
        self._skip = skip
        self.indexes = indexes
        self.choices = choices
        tables = [index.tables(each) for each in indexes]
        self.blocks = joined_tables([blocks for blocks, _ in tables], index.BLOCK)
        numbering = Numbering([len(blocks) for blocks, _ in tables])
        self.first_blocks = numbering.first_blocks
        self.shard_of = numbering.file_of
        self._page_offsets = numbering.starts_in_file(self.blocks["page_size"])
        self.first_records = numbering.starts_in_file(self.blocks["records"])

        self.lacking = np.zeros(len(self.blocks), np.int64)  # By block, the records that lack a field.
        self.absent: collections.Counter[str] = collections.Counter()  # By field, the records that lack it.
        identity = []
        for each, first, (_, tallies) in zip(indexes, self.first_blocks.tolist(), tables, strict=True):
            identity.append(each.summary["digest"])
            for number, pattern in enumerate(each.summary["patterns"]):
                has = {each.summary["fields"][field] for field in pattern}
                if absent := [name for name, options in self.choices.items() if has.isdisjoint(options)]:
                    ours = tallies[tallies["pattern"] == number]
                    self.lacking[first + ours["block"].astype(np.int64)] += ours["records"]
                    self.absent.update(dict.fromkeys(absent, int(ours["records"].sum())))
                    identity += [number] if skip else []
        self.identity = digest(*identity)
        self.sizes = self.blocks["records"] - self.lacking * skip

    def page(self, block: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A block's entries for every chosen field, its keys, and its records' places among the block's own."""
        shard = self.shard_of[block]
        records, count, size, checksum, _ = self.blocks[block].tolist()
        data = self.indexes[shard].page(int(self._page_offsets[block]), size, checksum)
        if data is None:
            raise self._files[shard].changed()
        fields = self.indexes[shard].summary["fields"]
        found = np.frombuffer(data, index.MEMBER, count)
        found_entries = np.frombuffer(data, "<u4", 4 * count).reshape(-1, 4)[:, 1:]  # A member's last twelve bytes.
        entries = np.full((records, len(self.choices), 3), members.ABSENT, np.uint32)
        for column, options in enumerate(self.choices.values()):
            for option in reversed(options):
                if option in fields:
                    ours = found["field"] == fields.index(option)
                    entries[found["record"][ours], column] = found_entries[ours]
        kept = np.flatnonzero((entries[:, :, 0] != members.ABSENT).all(1)) if self._skip else np.arange(records)
        return entries[kept], np.array(data[found.nbytes :].split(b"\0"))[kept], kept

    def lacking_error(self) -> Error:
        block = int(np.flatnonzero(self.lacking)[0])
        entries, keys, _ = self.page(block)
        row, field = np.argwhere(entries[:, :, 0] == members.ABSENT)[0]
        return Error(
            f"{self.lacking.sum():,} of {self.sizes.sum():,} records lack a field. The first is "
            f"{text(keys[row])!r} in {self._files[self.shard_of[block]].name}, which has no "
            f"{list(self.choices)[field]!r}. Pass missing='skip' to leave them out, missing='none' to give the "
            "field as None, or fields= to choose others ('jpg;png' takes either)."
        )
