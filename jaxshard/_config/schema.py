"""Reads and checks configs of version 1. A key that is left out gets the default of the argument that it stands for."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator
from ruamel.yaml import YAML, YAMLError

from jaxshard._common import arguments
from jaxshard._common.errors import Error, unknown

VERSION = 1
_ONE = "<one>"
_BY_SOURCE = "<by source>"
_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmb]?)", re.IGNORECASE)
_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000
_MAX_DEPTH = 32


def _count(value: Any) -> Any:
    if isinstance(value, str) and (match := _COUNT.fullmatch(value.strip())):
        power = " kmb".index(match[2].lower() or " ")
        value = Decimal(match[1].replace(",", "")) * 1000**power
    if isinstance(value, bool | str):
        raise ValueError(f"{value!r} is not a count such as 1024, 10_000, 1e6 or 50k")
    return value


def _count_or_false(value: Any, _: Any) -> Any:
    return value if value is False else pydantic.TypeAdapter(Count).validate_python(value)


def _size(value: Any) -> int:
    try:
        return arguments.size("it", value)
    except Error as error:
        raise ValueError(str(error)) from None


def _size_or_auto(value: Any) -> int | str:
    return "auto" if value == "auto" else _size(value)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Count = Annotated[int, BeforeValidator(_count)]
Size = Annotated[int, BeforeValidator(_size)]
Names = Annotated[list[str], BeforeValidator(_listed)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return values

    def given(self, *without: str) -> dict[str, Any]:
        """Returns the keys that the file sets, as arguments."""
        values = {name: getattr(self, name) for name in self.model_fields_set if name not in without}
        return {name: value for name, value in values.items() if value is not None}


class Call(Section):
    """Names a schedule or a transform by its class, as `type`, and holds its arguments."""

    type: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class Schedule(Call):
    size: Count | None = None
    lanes: Count | None = None
    jitter: bool | None = None
    interleave: bool | None = None
    shuffle_blocks: bool | None = None


def _one_or_by_source(value: Any) -> str:
    by_source = isinstance(value, dict) and value.keys() - Schedule.model_fields and "type" not in value
    return _BY_SOURCE if by_source else _ONE


Flagged = Annotated[Schedule, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Shuffle = Annotated[
    Annotated[Flagged, pydantic.Tag(_ONE)] | Annotated[dict[str, Flagged], pydantic.Tag(_BY_SOURCE)],
    pydantic.Discriminator(_one_or_by_source),
]


class Transform(Call):
    field: str | None = None
    fields: Names | None = None
    raw: Names | None = None
    size: Annotated[list[Count], BeforeValidator(_listed), pydantic.Field(min_length=1, max_length=2)] | None = None
    resize: Count | None = None
    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] | None = None
    interpolation: str | None = None
    antialias: bool | None = None
    upright: bool | None = None
    alpha: str | None = None
    probability: float | None = None
    masks: Names | None = None
    frames: Count | None = None
    stride: Count | None = None
    rate: Count | None = None
    channels: Count | None = None
    length: Count | None = None
    value: int | float | None = None
    cut: bool | None = None
    side: str | None = None
    into: str | None = None
    dtype: str | None = None
    buckets: Count | dict[str, Count] | None = None
    vocabulary: list[Any] | dict[str, list[Any]] | None = None


class Buckets(Section):
    fields: Names
    lengths: Annotated[list[Count], BeforeValidator(_listed)]
    by: str | None = None
    rate: float | None = None
    value: int | float | dict[str, int | float] | None = None
    cut: bool | None = None
    window: Count | None = None


class Groups(Section):
    by: str | None = None
    batch_sizes: dict[int | str | float | bool, Count] | None = None


class Range(Section):
    start: int = 0
    stop: int
    step: pydantic.PositiveInt = 1


class Subset(Section):
    shares: dict[str, float]
    take: str
    seed: Count = 0


class Windows(Section):
    offsets: dict[str, list[int] | Range]
    within: str | None = None
    across_gaps: bool | None = None
    across_files: bool | None = None


class Weighted(Section):
    field: str
    length: Count | None = None


class Pack(Section):
    field: str
    length: Count
    mode: str | None = None
    aligned: Names | None = None
    end_token: Annotated[int | Literal[False], pydantic.WrapValidator(_count_or_false)] | None = None
    padding: dict[str, int | float] | None = None
    tokenizer: str | None = None
    overflow: str | None = None
    block_documents: Count | None = None
    keep_tokens: bool | None = None
    on_error: str | None = None
    max_skipped: float | None = None
    version: str | None = None


class Storage(Section):
    """Holds the keys that a source may have, or the whole file for all its sources."""

    index_dir: str | None = None
    storage_options: dict[str, Any] | None = None
    cache_dir: str | None = None
    cache_bytes: Size | None = None
    timeout: float | None = None
    retries: Count | None = None


class Source(Storage):
    path: Names
    format: str | None = None
    fields: Names | None = None
    keys: bool | None = None
    missing: str | None = None
    allow_truncated: bool | None = None
    max_unpacked: Size | None = None
    length: Count | None = None
    dtype: str | None = None
    fill_null: dict[str, Any] | pydantic.StrictInt | pydantic.StrictFloat | None = None
    types: dict[str, str] | None = None
    block_bytes: Annotated[int | str, BeforeValidator(_size_or_auto)] | None = None
    raw_files: bool | None = None
    where: list[tuple[str, Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"], Any]] | None = None
    split: str | None = None
    data_dir: str | None = None
    skip_decoding: Names | None = None
    nested: bool | None = None
    field: str | None = None
    suffixes: Names | None = None
    metadata: bool | None = None
    classes: list[str] | None = None
    episodes: list[Count] | Range | None = None
    windows: Windows | None = None
    subset: Subset | None = None
    join: "Join | None" = None
    pack: Pack | None = None
    weighted: Weighted | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value


class Join(Section):
    source: Source
    on: str
    other_on: str | None = None
    missing: str | None = None


Weights = Annotated[
    Annotated[Literal["remaining"], pydantic.Tag(_ONE)] | Annotated[dict[str, float], pydantic.Tag(_BY_SOURCE)],
    pydantic.Discriminator(lambda value: _ONE if isinstance(value, str) else _BY_SOURCE),
]


class Mixture(Section):
    sources: dict[str, Source]
    weights: Weights | None = None
    curriculum: dict[Count, dict[str, float]] | None = None
    temperature: float | None = None
    length: Count | None = None
    source_field: str | None = None
    source_id_field: str | None = None
    layout: str | None = None

    @pydantic.model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.weights is not None and self.curriculum is not None:
            raise ValueError("give weights or a curriculum, not both")
        return self


class Config(Storage):
    version: Literal[1, "1"] = 1
    source: Source | None = None
    mixture: Mixture | None = None
    batch_size: Count | None = None
    shuffle: Shuffle | None = None
    seed: Count | None = None
    epochs: Count | None = 1
    remainder: str | None = None
    transforms: Annotated[list[Transform], BeforeValidator(_listed)] | None = None
    ragged: Names | None = None
    threads: Count | None = None
    processes: Count | None = None
    memory: Size | None = None
    on_error: str | None = None
    max_masked: float | None = None
    id_field: str | None = None
    nested: bool | None = None
    buckets: Buckets | None = None
    groups: Groups | None = None

    @pydantic.field_validator("epochs", mode="before")
    @classmethod
    def _for_ever(cls, value: Any) -> Any:
        return None if str(value).lower() in ("none", "forever") else value

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.source is None) == (self.mixture is None):
            raise ValueError("a config needs either `source:` or `mixture:`")
        return self


def validated(path: str, document: dict[Any, Any]) -> Config:
    version = str(document.get("version"))
    if re.fullmatch(r"\d{1,9}", version) and int(version) > VERSION:
        raise Error(f"{path} has version {version}, from a newer jaxshard. Upgrade jaxshard to read it.")
    try:
        return Config.model_validate(document)
    except pydantic.ValidationError as error:
        problems = []
        for each in error.errors()[:5]:
            message = "it must hold keys and values" if each["type"] == "model_type" else each["msg"]
            steps = [step for step in each["loc"] if step not in (_ONE, _BY_SOURCE)]
            place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
            message = message.removeprefix("Value error, ").rstrip(".")
            problems.append(f"{place}: {message}." if place else f"{message}.")
        raise Error(f"{path}: {' '.join(problems)}") from None


def _check_size(path: str, document: Any) -> None:
    """Refuses a document that is too large or too deep, since aliases can make a small file endless."""
    level = [document]
    count = 0
    for _ in range(_MAX_DEPTH):
        containers = [value for value in level if isinstance(value, dict | list)]
        inner = [value.values() if isinstance(value, dict) else value for value in containers]
        count += sum(map(len, inner))
        if count > _MAX_VALUES:
            raise Error(f"{path} has more than the limit of {_MAX_VALUES:,} values. Name files with a glob or a range.")
        level = [value for values in inner for value in values]
    if level:
        raise Error(f"{path} is nested deeper than the limit of {_MAX_DEPTH} levels.")


def _no_break_hint(data: bytes) -> str:
    """Points out a non-breaking space. Text copied from a web page has them, and YAML takes them as letters."""
    before, found, _ = data.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" Line {line} has a non-breaking space; type a plain one." if found else ""


def read(path: str) -> Config:
    """Reads and validates a config file. YAML tags that would build objects are refused."""
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"The config {path} cannot be read: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise Error(f"{path} is larger than the limit of 1 MiB for a config. Name files with a glob or a range.")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = _MAX_DEPTH
    try:
        document = yaml.load(data)
    except RecursionError:
        raise Error(f"{path} is nested deeper than the limit of {_MAX_DEPTH} levels.") from None
    except (YAMLError, ValueError, TypeError) as error:
        # The parser's own message quotes values, which may be credentials.
        if hasattr(error, "encoding"):
            raise Error(f"{path} is not UTF-8 text, at byte {error.position}. Save it as UTF-8.") from None  # type: ignore[union-attr]
        problem = getattr(error, "problem", None) or str(error)
        problem = problem.partition(" with value")[0].splitlines()[0]
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else _no_break_hint(data)
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise Error(f"{place}: {problem}.{hint}") from None
    if not isinstance(document, dict):
        raise Error(f"{path} must hold keys and values, such as `source:` and `batch_size:`.{_no_break_hint(data)}")
    _check_size(path, document)
    return validated(path, document)
