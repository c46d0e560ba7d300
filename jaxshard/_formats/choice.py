"""Which of the listed files to read. Whatever may be data, and is left out or mixed in, gets a warning."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

from jaxshard._formats.format import FullFormat
from jaxshard._formats.splits import Splits
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing

_NEVER_DATA = re.compile(
    r"^(readme|licen[cs]e|copying|notice|citation|changelog|makefile|(md5|sha\d*)sums|thumbs\.db$|desktop\.ini$)"
    r"|\.(md|rst|html|pdf|py|sh|ipynb|ya?ml|toml|cfg|log|lock|crc|md5|sha\d*|idx|index|jsidx|manifest)$|\.labels\.txt$|\$folder\$$"
    r"|(^|[_.-])(info|infos|dict|features|state|stats|sizes|index|meta|metadata|manifest|config)\.json$",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"/(\.[^/]*|_delta_log|_change_data|_temporary|_spark_metadata|__MACOSX)/|/\._[^/]*$"
    r"|/metadata/[^/]*\.(avro|text)$|/snapshot/(snapshot-\d+|LATEST|EARLIEST)$"  # Of Iceberg and Paimon.
)
_PACKED = re.compile(r"\.(gz|gzip|zlib|bz2|xz|zst|zstd|lz4)$", re.IGNORECASE)
_REMEDY = "To read them, add them to the paths or match them with a pattern."


@dataclasses.dataclass(frozen=True)
class Choice:
    files: Sequence[File]
    root: str = ""  # The folder that was given.
    others: int = 0  # Files of other kinds.
    splits: Mapping[str, int] = dataclasses.field(default_factory=dict)  # How many files each has, read or not.
    warnings: Sequence[str] = ()


def _beside_their_unpacked(files: Sequence[File]) -> list[str]:
    """As `zstd -d` and `gunzip -k` leave them."""
    paths = {file.path for file in files}
    return [file.name for file in files if (end := _PACKED.search(file.path)) and file.path[: end.start()] in paths]


def mixed_splits_warning(found: Listing, counts: Mapping[str, int]) -> str:
    """`counts` are the files of each split. Those of none have an empty name."""
    listed = ", ".join(f"{name or 'no split'} ({count:,})" for name, count in list(counts.items())[:20])
    return f"The files of {found.given} are from several splits, and are read as one: {listed}. Pass split= to choose."


def _of_split(files: list[File], splits: Splits, found: Listing, split: str | None) -> tuple[list[File], list[str]]:
    """The split's files, or all for None, and warnings of what is in doubt."""
    if split is None:
        counts = {name: len(splits.groups[name]) for name in sorted(splits.groups)}
        return files, [mixed_splits_warning(found, counts)] if splits.are_mixed() else []
    files, doubtful = splits.pick(split)
    if not doubtful:
        return files, []
    warning = (
        f"The paths of {len(doubtful):,} files speak of {split} and of another split, such as {doubtful[0].name}, "
        f"which is {'read' if doubtful[0] in files else 'left out'}. If that is wrong, give the split's own files."
    )
    return files, [warning]


def _left_out(format: FullFormat, found: Listing, others: list[File], of_no_split: list[File]) -> Iterator[str]:
    """Warnings of what may be data, and is not read. `others` lack the format's suffix."""
    misnamed = [file for file in others if not _NEVER_DATA.search(file.base_name)]
    hidden = [file for file in found.hidden if format.suffix.search(file.base_name)]
    by_reason = {
        f"are not named as {format.plural}": misnamed,
        "have a name or a folder that starts with . or _": hidden,
        "belong to no split": of_no_split,
    }
    for reason, files in by_reason.items():
        if names := [file.name for file in files if file.size and not _BOOKKEEPING.search(file.name, len(found.root))]:
            yield f"Left out {len(names):,} files that {reason}, such as {names[0]}. {_REMEDY}"
    if found.folders:
        yield (
            f"Left out {len(found.folders):,} folders that the pattern matches beside its files, such as "
            f"{found.folders[0]}. {_REMEDY}"
        )


def choose(format: FullFormat, found: Listing, split: str | None) -> Choice:
    """The files of that format and, unless it is None, of that split."""
    files, others = found.pick(format.suffix, format.plural.removesuffix("s"))
    splits = Splits(files, found)
    counts = {name: len(splits.groups[name]) for name in sorted(splits.groups) if name}
    files, warnings = _of_split(files, splits, found, split)
    if twins := _beside_their_unpacked(files):
        warnings.append(
            f"{len(twins):,} compressed files, such as {twins[0]}, lie beside what seems to be their unpacked copy. "
            "Both are read, so their records come twice. Match only one kind with a pattern."
        )
    of_no_split = splits.groups.get("", []) if split and counts else []
    warnings += _left_out(format, found, others, of_no_split)
    return Choice(files, found.root, len(others), counts, warnings)
