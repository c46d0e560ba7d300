"""From a validated config to the arguments of `Loader`. Only jaxshard's own classes can be named."""

import contextlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard
from jaxshard import _arguments, shuffle
from jaxshard._config import reading, schema
from jaxshard._errors import Error, require, unknown
from jaxshard._sources import opening
from jaxshard._sources.mixture import Mixture
from jaxshard._sources.packed import Packed
from jaxshard._sources.source import view_of
from jaxshard._storage.stores import PathLike, is_url

# The keys that make a source of a source, in the order that they apply.
VIEWS = ("join", "windows", "subset", "pack", "weighted")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TFDS_NAME = re.compile(r"\w+(/[\w.=,-]+)?(/[\d.]+|:[\d.*]+)?")
_SCHEDULES = [name for name in shuffle.__all__ if name != "Schedule"]
_TRANSFORMS = ["Decode", "Pad", "CenterCrop", "RandomFlip", "RandomResizedCrop", "Resize"]


def _named(kind: str, name: str, known: list[str]) -> str:
    """`random_flip` is `RandomFlip`."""
    for option in known:
        if option.lower() == name.lower().replace("_", ""):
            return option
    raise Error(unknown(kind, name, known))


def _made(kind: Any, arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(kind).parameters
    for name in arguments.keys() - parameters.keys():
        raise Error(unknown(f"key for {kind.__name__}:", name, parameters))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise Error(f"{kind.__name__} needs the key {name!r}.")
    return kind(**arguments)


def schedule(entry: schema.Schedule) -> Any:
    if entry.type.lower() in _FLAGS and not entry.given("type"):
        return _FLAGS[entry.type.lower()]
    return _made(getattr(shuffle, _named("schedule", entry.type, _SCHEDULES)), entry.given("type"))


def _transform(entry: schema.Transform) -> Any:
    name = _named("transform", entry.type, _TRANSFORMS)
    arguments = entry.given("type")
    if entry.size:
        arguments["size"] = entry.size[0] if len(entry.size) == 1 else tuple(entry.size)
    return _made(getattr(jaxshard if name in ("Decode", "Pad") else jaxshard.image, name), arguments)


class _Builder:
    def __init__(self, path: str, executor: Any) -> None:
        self._executor = executor
        self._name = path
        self._folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
        self._opened: dict[str, Any] = {}  # So that subsets of the same files share their blocks.
        self.config = schema.validated(path, reading.read(path))

    @contextlib.contextmanager
    def key(self, place: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise type(error)(f"{self._name}: {place}: {error}") from error.__cause__

    def _path(self, path: str) -> str:
        return path if is_url(path) else os.path.join(self._folder, os.path.expanduser(path))

    def _open(self, entry: schema.Source) -> Any:
        shared = {name: value for name, value in self.config.given().items() if name in schema.Storage.model_fields}
        options = shared | entry.given("path", "format", *VIEWS)
        options["executor"] = self._executor
        options |= {
            name: self._path(options[name]) for name in ("index_dir", "cache_dir", "data_dir") if name in options
        }
        if entry.where is not None:
            try:
                options["where"] = pq.filters_to_expression(entry.where)
            except (pa.ArrowException, ValueError, TypeError) as error:
                raise Error(f"where must be a list of [column, operator, value]: {error}") from error
        kind = entry.format and _arguments.choice("format", entry.format, opening.FORMATS)
        paths: Any = [self._path(path) for path in entry.path]
        named = entry.data_dir is not None or (_TFDS_NAME.fullmatch(entry.path[0]) and not _is_here(paths[0]))
        if kind == "tfds" or (kind is None and entry.split is not None and named):
            if entry.split is None or len(paths) != 1:
                raise Error("A TFDS source needs one path and a split, such as `split: train`.")
            kind = "tfds"
            paths = entry.path[0] if named else paths[0]
        if kind is None:
            kind, paths = opening.identify(paths, options)
        if kind == "array_record":  # It has no index, though its packed rows do.
            options.pop("index_dir", None)
        return opening.open_as(kind, paths, options)

    def _source(self, place: str, entry: schema.Source) -> Any:
        files = repr(entry.given(*VIEWS))
        if files not in self._opened:
            with self.key(place):
                self._opened[files] = self._open(entry)
        source = self._opened[files]
        if entry.join:
            other = self._source(f"{place}.join.source", entry.join.source)
            with self.key(f"{place}.join"):
                source = source.join(other, **entry.join.given("source"))
        if entry.windows:
            with self.key(f"{place}.windows"):
                offsets = {
                    field: given if isinstance(given, list) else range(given.start, given.stop, given.step)
                    for field, given in entry.windows.offsets.items()
                }
                source = source.windows(offsets, within=entry.windows.within)
        if entry.subset:
            with self.key(f"{place}.subset"):
                take = _arguments.choice("take", entry.subset.take, entry.subset.shares)
                source = source.split(entry.subset.shares, entry.subset.seed)[take]
        if entry.pack:
            with self.key(f"{place}.pack"):
                options = entry.pack.given("tokenizer")
                if entry.pack.tokenizer:
                    options["tokenize"] = _tokenizer(self._path(entry.pack.tokenizer)).encode
                if view_of(source).origin.indexes is None and (folder := entry.index_dir or self.config.index_dir):
                    options["index_dir"] = self._path(folder)
                source = Packed(source, **options)
        if entry.weighted:
            with self.key(f"{place}.weighted"):
                source = source.weighted(source.column(entry.weighted.field), length=entry.weighted.length)
        return source

    def source(self) -> Any:
        if self.config.source:
            return self._source("source", self.config.source)
        entry = self.config.mixture
        assert entry
        sources = {name: self._source(f"mixture.sources.{name}", source) for name, source in entry.sources.items()}
        weights: Any = entry.weights if entry.curriculum is None else entry.curriculum
        with self.key("mixture"):
            return Mixture(sources, weights, **entry.given("sources", "weights", "curriculum"))


def _is_here(path: str) -> bool:
    """As itself, or as the prefix of Megatron's files."""
    return os.path.exists(path) or os.path.exists(f"{path}.idx")


def _tokenizer(path: str) -> Any:
    tokenizers = require("tokenizers", "text", "A config's tokenizer")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(path)
        # Packing must see every token, and no other.
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    except Exception as error:
        version = tokenizers.__version__
        raise Error(
            f"tokenizer needs a tokenizer.json that tokenizers {version} reads; {path} gave: {error}"
        ) from error


def loader_arguments(path: PathLike, overrides: Mapping[str, Any], executor: Any = None) -> dict[str, Any]:
    builder = _Builder(os.fspath(path), executor)
    config = builder.config
    arguments = config.given("version", "source", "mixture", *schema.Storage.model_fields)
    arguments["epochs"] = config.epochs
    for key, options in (("remainder", ("pad", "drop")), ("on_error", ("raise", "mask"))):
        with builder.key(key):
            _arguments.choice(key, arguments.get(key, options[0]), options)
    if config.shuffle:
        with builder.key("shuffle"):
            if isinstance(config.shuffle, dict):
                arguments["shuffle"] = {name: schedule(entry) for name, entry in config.shuffle.items()}
            else:
                arguments["shuffle"] = schedule(config.shuffle)
    if config.buckets:
        with builder.key("buckets"):
            arguments["buckets"] = jaxshard.Buckets(**config.buckets.given())
    for place, entry in enumerate(config.transforms or ()):
        with builder.key(f"transforms[{place}]"):
            arguments["transforms"][place] = _transform(entry)
    return arguments | ({} if "source" in overrides else {"source": builder.source()}) | dict(overrides)
