"""The one list of built-in formats. `js.open`, manifests and configs know each by its name here."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxshard._formats.array_record import ArrayRecord, ArrayRecordSource
from jaxshard._formats.arrow.format import Arrow, ArrowSource
from jaxshard._formats.folder.format import Folder, FolderSource
from jaxshard._formats.format import FileFormat
from jaxshard._formats.jsonl.format import SURE_SUFFIX, Jsonl, JsonlSource
from jaxshard._formats.lerobot.source import LeRobotSource
from jaxshard._formats.parquet.format import Parquet, ParquetSource
from jaxshard._formats.tar.format import Tar, TarSource
from jaxshard._formats.tfds import Tfds, TfdsSource
from jaxshard._formats.tfrecord.format import TfRecord, TfRecordSource
from jaxshard._formats.tokens.format import Tokens, TokenSource
from jaxshard._views.source import Source

# How much a suffix says. Among some files, a format counts only where none has a stronger sign. `STRONG` formats have
# always opened in spite of other files beside them, and must go on doing so. A `WEAK` suffix may be anything.
SIGNS = STRONG, PLAIN, WEAK = range(3)


class Registered(NamedTuple):
    format: type[FileFormat[Any]]
    source: type[Source]
    suffixes: Mapping[int, re.Pattern[str]]  # By how much they say.


FORMATS = {
    "tar": Registered(Tar, TarSource, {STRONG: Tar.suffix}),
    "parquet": Registered(Parquet, ParquetSource, {STRONG: Parquet.suffix}),
    "array_record": Registered(ArrayRecord, ArrayRecordSource, {STRONG: ArrayRecord.suffix}),
    "tfds": Registered(Tfds, TfdsSource, {}),
    "tfrecord": Registered(TfRecord, TfRecordSource, {PLAIN: TfRecord.suffix}),
    "arrow": Registered(Arrow, ArrowSource, {PLAIN: Arrow.suffix}),
    "jsonl": Registered(Jsonl, JsonlSource, {PLAIN: SURE_SUFFIX, WEAK: Jsonl.suffix}),
    "tokens": Registered(Tokens, TokenSource, {PLAIN: Tokens.suffix}),
    "lerobot": Registered(Parquet, LeRobotSource, {}),  # A view of Parquet files, which no manifest holds.
    "folder": Registered(Folder, FolderSource, {}),
}


def suffixes(sign: int) -> dict[str, re.Pattern[str]]:
    """Returns, by format, the suffixes that say this much."""
    return {name: each.suffixes[sign] for name, each in FORMATS.items() if sign in each.suffixes}
