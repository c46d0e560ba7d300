"""A tar of tars, as ImageNet ships. Inner members start on the outer tar's units, so they are read in place."""

import collections
import posixpath
import re
from collections.abc import Iterator

from jaxshard._errors import Error
from jaxshard._formats.tar import scan
from jaxshard._formats.tar.scan import UNIT, Member, Scan
from jaxshard._storage.compression import is_compressed
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE

_INNER = re.compile(rb"(?:\./+)*((?:.*/)?[^./][^/]*)\.(?:tar(?:\.\w+)?|tgz|tbz2?|txz|tzst)", re.IGNORECASE | re.DOTALL)


class NestedScan(Scan):
    """The members of the inner tars, named as if each had been unpacked into a folder of its own name."""

    def __init__(self, file: File, skipped: collections.Counter[str]) -> None:
        super().__init__(file.name, file.size, file.read)
        self._file = file
        self._skipped = skipped

    def __iter__(self) -> Iterator[Member]:
        has_tars = False
        for kind, name, _, _, at, size, _ in super().__iter__():
            if kind == scan.FILE and (inner := _INNER.fullmatch(name)):
                has_tars = True
                yield from self._inner_members(name, inner[1], at + UNIT, size)
            else:
                self._skipped["folders" if kind == scan.FOLDER else "members beside the inner tars"] += 1
        if not has_tars and not self.cut:
            raise Error(f"{self._file.name} holds no tars. Open it without nested=True.")

    def _inner_members(self, tar: bytes, folder: bytes, start: int, size: int) -> Iterator[Member]:
        place = f"{tar.decode(errors='replace')!r} in {self._file.name}"

        def read(offset: int, count: int) -> bytes:
            return self._file.read(start + offset, min(count, size - offset))

        head = read(0, UNIT)
        if is_compressed(head) and not scan.is_tar(head):
            raise Error(
                f"{place} is compressed, so it cannot be read in place. Unpack the outer tar, and open its tars."
            )
        inner = Scan(place, size, read, PIECE if self._file.store.remote else None)
        for kind, name, link, first, at, length, check in inner:
            link = _inside(folder, link) if kind == scan.HARD_LINK else link
            yield kind, _inside(folder, name), link, start + first, start + at, length, check
        if inner.cut and not self.cut:
            self.cut = f"in the inner tar {tar.decode(errors='replace')!r}, {inner.cut}"
            self.cut_member = inner.cut_member and _inside(folder, inner.cut_member)


def _inside(folder: bytes, name: bytes) -> bytes:
    return folder + posixpath.normpath(b"/" + name.lstrip(b"/"))
