"""Turns a config into the arguments of `Loader`. Only jaxshard's own classes can be named."""

import importlib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard
from jaxshard import shuffle
from jaxshard._common.arguments import choice
from jaxshard._common.errors import Error, unknown
from jaxshard._config import schema
from jaxshard._config.early import counting_early
from jaxshard._formats import opening
from jaxshard._storage.stores import PathLike, is_url
from jaxshard._views.recipe import VIEWS, Recipe, blame_key, follow
from jaxshard._views.source import Source

_TFDS_NAME = re.compile(r"\w+(/[\w.=,-]+)?(/[\d.]+|:[\d.*]+)?")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SCHEDULES = [name for name in shuffle.__all__ if name != "Schedule"]
_TRANSFORMS = {  # Each with its module.
    **dict.fromkeys(["Categories", "Decode", "Pad", "Stack"], "jaxshard"),
    **dict.fromkeys(["CenterCrop", "RandomFlip", "RandomResizedCrop", "Resize"], "jaxshard.image"),
    **dict.fromkeys(["EvenClip", "RandomClip"], "jaxshard.video"),
    "Resample": "jaxshard.audio",
}


def _plain(section: schema.Section, *without: str) -> dict[str, Any]:
    return section.model_dump(exclude=set(without), exclude_unset=True, exclude_none=True)


class ConfigSources:
    """Turns a config's `source` or `mixture` into the files to open, and a recipe for the views on them.

    A source that has no `index_dir` gets one from `default_index_dir`, which takes its paths and its `data_dir`.
    """

    def __init__(self, path: str, executor: Any, default_index_dir: Callable[..., str] | None = None) -> None:
        self.name = path
        self.config = schema.read(path)
        self._folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
        self._executor = executor
        self._default_index_dir = default_index_dir
        self._files: list[tuple[str, schema.Source]] = []  # Each with its place in the config.
        self._recipes: list[Recipe] = []  # Of each source.

    def _path(self, path: str) -> str:
        return path if is_url(path) else os.path.join(self._folder, os.path.expanduser(path))

    def _number(self, place: str, entry: schema.Source) -> int:
        """Numbers an entry's files. Entries with the same files share a number, so their subsets share blocks."""
        known = [each.given(*VIEWS) for _, each in self._files]
        if entry.given(*VIEWS) in known:
            return known.index(entry.given(*VIEWS))
        self._files.append((place, entry))
        return len(known)

    def _source_recipe(self, place: str, entry: schema.Source) -> Recipe:
        recipe: Recipe = {"files": self._number(place, entry)}
        recipe |= {key: _plain(view, "source") for key in VIEWS if (view := getattr(entry, key))}
        if entry.join:
            recipe["join"]["source"] = self._source_recipe(f"{place}.join.source", entry.join.source)
        if entry.pack and entry.pack.tokenizer:
            with blame_key(f"{self.name}: {place}.pack"):
                recipe["pack"]["tokenizer"] = _tokenizer_file(self._path(entry.pack.tokenizer))
        self._recipes.append(recipe)
        return recipe

    def recipe(self) -> Recipe:
        """Returns the recipe, and notes its files for `open_files` and `storage_of_all`."""
        if self.config.source:
            return self._source_recipe("source", self.config.source)
        mixture = self.config.mixture
        assert mixture
        recipe = _plain(mixture, "sources")
        recipe["sources"] = {
            name: self._source_recipe(f"mixture.sources.{name}", entry) for name, entry in mixture.sources.items()
        }
        if mixture.curriculum is not None:
            recipe["curriculum"] = list(mixture.curriculum.items())  # JSON would make text of the positions.
        return recipe

    def _options(self, entry: schema.Source) -> dict[str, Any]:
        """Returns an entry's arguments for `js.open`."""
        shared = {name: value for name, value in self.config.given().items() if name in schema.Storage.model_fields}
        options = {"executor": self._executor} | shared | entry.given("path", "format", *VIEWS)
        for name in options.keys() & {"index_dir", "cache_dir", "data_dir"}:
            options[name] = self._path(options[name])
        if self._default_index_dir and "index_dir" not in options:
            options["index_dir"] = self._default_index_dir(map(self._path, entry.path), options.get("data_dir"))
        if isinstance(entry.episodes, schema.Range):
            options["episodes"] = range(entry.episodes.start, entry.episodes.stop, entry.episodes.step)
        if entry.where is not None:
            try:
                options["where"] = pq.filters_to_expression(entry.where)
            except (pa.ArrowException, ValueError, TypeError) as error:
                raise Error(f"where must be a list of [column, operator, value]: {error}") from error
        return options

    def _open(self, entry: schema.Source) -> Source:
        options = self._options(entry)
        kind = entry.format and choice("format", entry.format, opening.FORMATS)
        paths: Any = [self._path(path) for path in entry.path]
        named = entry.data_dir is not None or (_TFDS_NAME.fullmatch(entry.path[0]) and not _is_here(paths[0]))
        if kind == "tfds" or (kind is None and entry.split is not None and named):
            if entry.split is None or len(paths) != 1:
                raise Error("A TFDS source needs one path and a split, such as `split: train`.")
            kind = "tfds"
            paths = entry.path[0] if named else paths[0]
        if kind is None:
            kind, paths = opening.identify(paths, options)
        if kind == "parquet" and "block_bytes" in entry.model_fields_set:  # Its null is not its default.
            options["block_bytes"] = entry.block_bytes
        return opening.open_as(kind, paths, options)

    def open_files(self) -> list[Source]:
        """Opens the sources that the recipe's numbers stand for."""
        opened = []
        for number, (place, entry) in enumerate(self._files):
            recipes = [recipe for recipe in self._recipes if recipe["files"] == number]
            with blame_key(f"{self.name}: {place}"), counting_early(recipes):
                opened.append(self._open(entry))
        return opened

    def storage_of_all(self) -> dict[str, Any]:
        """Returns options that reach the files of all the sources, as those of a manifest must."""
        with blame_key(self.name):
            options = [self._options(entry) for _, entry in self._files]
        with_credentials = [each for each in options if "storage_options" in each]
        if any(each["storage_options"] != with_credentials[0]["storage_options"] for each in with_credentials):
            raise Error(
                f"{self.name}: its sources have different storage_options, and a manifest is opened with one set. "
                "Prepare a manifest for each source, and name those in the config."
            )
        return (with_credentials or options)[0]


def _is_here(path: str) -> bool:
    """Returns whether a path exists, as itself or as the prefix of Megatron's files."""
    return os.path.exists(path) or os.path.exists(f"{path}.idx")


def _tokenizer_file(path: str) -> dict[str, Any]:
    try:
        return {"name": os.path.basename(path), "json": Path(path).read_bytes()}
    except OSError as error:
        raise Error(f"tokenizer needs a tokenizer.json, but {path} cannot be read: {error.strerror}.") from error


def _named(kind: str, name: str, known: list[str]) -> str:
    """Returns the known name that this one spells, such as `RandomFlip` for `random_flip`."""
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
    name = _named("transform", entry.type, list(_TRANSFORMS))
    arguments = entry.given("type")
    if entry.size:
        arguments["size"] = entry.size[0] if len(entry.size) == 1 else tuple(entry.size)
    return _made(getattr(importlib.import_module(_TRANSFORMS[name]), name), arguments)


def loader_arguments(path: PathLike, overrides: Mapping[str, Any], executor: Any = None) -> dict[str, Any]:
    name = os.fspath(path)
    sources = ConfigSources(name, executor)
    config = sources.config
    arguments = config.given("version", "source", "mixture", "groups", *schema.Storage.model_fields)
    arguments["epochs"] = config.epochs
    for key, options in (("remainder", ("pad", "drop")), ("on_error", ("raise", "mask"))):
        with blame_key(f"{name}: {key}"):
            choice(key, arguments.get(key, options[0]), options)
    if config.shuffle:
        with blame_key(f"{name}: shuffle"):
            if isinstance(config.shuffle, dict):
                arguments["shuffle"] = {source: schedule(entry) for source, entry in config.shuffle.items()}
            else:
                arguments["shuffle"] = schedule(config.shuffle)
    if config.buckets:
        with blame_key(f"{name}: buckets"):
            arguments["buckets"] = jaxshard.Buckets(**config.buckets.given())
    if config.groups:
        with blame_key(f"{name}: groups"):
            if (config.groups.by is None) == (config.buckets is None):
                raise Error("Give either `by`, or `buckets:` beside `groups:`, whose lengths are then the keys.")
            by = arguments["buckets"] if config.groups.by is None else config.groups.by
            arguments["buckets"] = jaxshard.Groups(by, batch_sizes=config.groups.batch_sizes)
    for place, entry in enumerate(config.transforms or ()):
        with blame_key(f"{name}: transforms[{place}]"):
            arguments["transforms"][place] = _transform(entry)
    if "source" not in overrides:
        arguments["source"] = follow(sources.recipe(), sources.open_files(), name)
    return arguments | dict(overrides)
