"""Names the files of a written folder, and puts whole files into it, on a disk or in an object store.

`js.write` cuts the source into portions of records, and the output into parts. `tests/write/test_write_folder.py`
checks these files, and `tests/write/test_write.py` the order.

- `part-NNNNN.parquet`: Parquet, with `jaxshard.write` = `1` in its metadata.
- Until the folder is whole, the first part holds the plan: a line of text that says so, and then JSON. Its `run_bounds`
  are the ids that bound the portions.
- `_jaxshard-v1-JOB`: empty. The receipt, by which a rerun knows a finished folder.
- `_jaxshard-work/PORTION.spill`: a portion's records, between the passes. An entry of offset, size and XXH3 checksum
  (u64 each) for the schema and for each part; then the Arrow streams that these point to, whose last column is the
  position in the output.
- `_jaxshard-work/JOB-RANDOM.claim`: empty. One running write holds the folder by it, and a rerun removes a killed
  write's.
- `_jaxshard-work/*.draft`: a temporary file, while it is written to a disk.

    {"version": 1, "job": "…", "seed": 7, "run_bounds": [0, 41, 82, 100], "part_bounds": [0, 33, 66, 100],
     "group_bytes": 4194304, "task_memory": 100663296}

`job` is a digest of the source's identity, its fields, types and fillers, its files' sizes and versions, and the seed.
Where files lie in partitions or class folders, it is digested again with those values, which 0.2.0 did not do. `seed`
is null where the order is kept. A write that finds a portion far larger than `task_memory` allows replaces the plan
with one that has more bounds.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from jaxshard._common.errors import Error, StorageError
from jaxshard._storage.file import File, Missing, redact
from jaxshard._storage.http import Http
from jaxshard._storage.hub import Hub
from jaxshard._storage.remote import Remote
from jaxshard._storage.stores import PathLike, Stores, absolute
from jaxshard._write.plan import VERSION, Plan

_WORK = "_jaxshard-work"
_WORK_FILE = re.compile(rf"{_WORK}/(\d+\.spill|[0-9a-f]{{32}}\.draft)")
_CLAIM = re.compile(rf"{_WORK}/([0-9a-f]{{32}})-[0-9a-f]{{32}}\.claim")
_FIRST_PART = re.compile(r"part-0{5,}\.parquet")


def part_name(plan: Plan, part: int) -> str:
    digits = max(len(str(plan.parts[-1])), 5)  # So that the names sort.
    return f"part-{part:0{digits}d}.parquet"


def spill_name(portion: int) -> str:
    return f"{_WORK}/{portion}.spill"


def receipt_name(job: str) -> str:
    """Names the empty file that tells what was written. Parquet readers pass over it, as they do over `_SUCCESS`."""
    return f"_jaxshard-v{VERSION}-{job}"


def jobs_of_receipts(names: Iterable[str]) -> set[str]:
    """Returns the jobs whose receipts are among these files."""
    start = receipt_name("")
    return {name.removeprefix(start) for name in names if name.startswith(start)}


def new_claim(job: str) -> str:
    """Names the empty file by which one call of `js.write` holds the folder."""
    return f"{_WORK}/{job}-{secrets.token_hex(16)}.claim"


def job_of_claim(name: str) -> str | None:
    """Returns the job that made this file, if it is a claim."""
    match = _CLAIM.fullmatch(name)
    return match[1] if match else None


def is_work(name: str) -> bool:
    """Returns whether this is a spill, a claim or a temporary file, which a finished folder no longer needs."""
    return bool(_WORK_FILE.fullmatch(name) or job_of_claim(name))


def is_first_part(name: str) -> bool:
    """Returns whether this is part 0, with however many digits."""
    return bool(_FIRST_PART.fullmatch(name))


class Folder:
    """Stands for the folder that a write goes to. It can be pickled, and the names of files are relative to it."""

    def __init__(self, path: PathLike, stores: Stores) -> None:
        self.path = absolute(path).rstrip("/") or "/"
        self.name = redact(self.path)
        self.store = stores.store(self.path)
        self.claim: str | None = None  # Once it is set, files are put only while the folder holds this one.
        if isinstance(self.store, Http | Hub):
            raise Error(f"{self.name} cannot be written to. Give a local folder, or one in an object store.")

    def files(self) -> dict[str, File]:
        """Returns all its files by name, except what file managers and file systems hide there."""
        try:
            if self.store.stat(self.path):
                raise Error(f"{self.name} is a file. Give a new or empty folder to write to.")
            files = self.store.walk(self.path)
        except Missing:
            return {}
        depth = self.path.count("/") + 1
        return {file.path.split("/", depth)[-1]: file for file in files if not file.base_name.startswith(".")}

    def file(self, name: str) -> File | None:
        try:
            return self.store.stat(f"{self.path}/{name}")
        except Missing:
            return None

    def create(self) -> None:
        """Makes the folder, and the one inside it for the work."""
        with self._writing():
            if isinstance(self.store, Remote):
                self.store.make_folder(f"{self.path}/{_WORK}")
            else:
                os.makedirs(f"{self.path}/{_WORK}", exist_ok=True)

    def put(self, name: str, pieces: Sequence[bytes | pa.Buffer], *, durable: bool = True) -> None:
        """Writes a file, of which readers see all or none. Unless it is `durable`, a power cut may yet damage it."""
        if self.claim and not self.file(self.claim):
            raise self._taken_over()
        self._put(name, pieces, durable)
        if self.claim and not self.file(self.claim):
            # The write that took over may take this file for its own, so it must not succeed either.
            for claim in filter(job_of_claim, self.files()):
                self.remove(claim)
            raise self._taken_over()

    def _taken_over(self) -> Error:
        return Error(
            f"Another write to {self.name} ran at the same time as this one, so the folder may hold files of both. "
            "Run one write to a folder at a time: stop the other, remove the folder, and write again."
        )

    def _put(self, name: str, pieces: Sequence[bytes | pa.Buffer], durable: bool) -> None:
        if isinstance(self.store, Remote):
            self.store.write(f"{self.path}/{name}", b"".join(pieces))
            return
        temporary = f"{self.path}/{_WORK}/{secrets.token_hex(16)}.draft"
        try:
            with self._writing():
                with open(temporary, "xb") as stream:
                    stream.writelines(pieces)
                    if durable:
                        stream.flush()
                        os.fsync(stream.fileno())
                os.replace(temporary, f"{self.path}/{name}")
        finally:
            with contextlib.suppress(OSError):
                os.remove(temporary)

    def remove(self, name: str) -> None:
        """Removes a file. One that is gone already is no error."""
        with self._writing(), contextlib.suppress(FileNotFoundError):
            if isinstance(self.store, Remote):
                self.store.remove(f"{self.path}/{name}")
            else:
                os.remove(f"{self.path}/{name}")

    def remove_work_folder(self) -> None:
        if not self.store.remote:
            with contextlib.suppress(OSError):
                os.rmdir(f"{self.path}/{_WORK}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"{self.name} cannot be written: {error.strerror}. Free some space or make it writable, "
                "and write again to carry on."
            ) from error
