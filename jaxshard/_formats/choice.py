"""Which of the listed files to read. Whatever may be data, and is left out or mixed in, gets a warning."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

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


def choose(format: FullFormat, found: Listing, split: str | None) -> Choice:
    files, others = found.pick(format.suffix, format.plural.removesuffix("s"))
    splits = Splits(files, found)
    groups = splits.groups
    counts = {name: len(groups[name]) for name in sorted(groups) if name}
    warnings = []
    if split is not None:
        files, doubtful = splits.pick(split)
        if doubtful:
            warnings.append(
                f"The paths of {len(doubtful):,} files speak of {split} and of another split, such as "
                f"{doubtful[0].name}, which is {'read' if doubtful[0] in files else 'left out'}. "
                "If that is wrong, give the split's own files."
            )
    elif splits.are_mixed():
        listed = ", ".join(f"{name or 'no split'} ({len(groups[name]):,})" for name in sorted(groups)[:20])
        warnings.append(
            f"The files of {found.given} are from several splits, and are read as one: {listed}. Pass split= to choose."
        )
    if twins := _beside_their_unpacked(files):
        warnings.append(
            f"{len(twins):,} compressed files, such as {twins[0]}, lie beside what seems to be their unpacked copy. "
            "Both are read, so their records come twice. Match only one kind with a pattern."
        )

    left_out = {
        f"are not named as {format.plural}": [file for file in others if not _NEVER_DATA.search(file.base_name)],
        "have a name or a folder that starts with . or _": [
            f for f in found.hidden if format.suffix.search(f.base_name)
        ],
        "belong to no split": groups.get("", []) if split and counts else [],
    }
    for reason, left in left_out.items():
        if names := [file.name for file in left if file.size and not _BOOKKEEPING.search(file.name, len(found.root))]:
            warnings.append(f"Left out {len(names):,} files that {reason}, such as {names[0]}. {_REMEDY}")
    if found.folders:
        warnings.append(
            f"Left out {len(found.folders):,} folders that the pattern matches beside its files, such as "
            f"{found.folders[0]}. {_REMEDY}"
        )
    return Choice(files, found.root, len(others), counts, warnings)
