"""From a validated config to the arguments of `Loader`. Only jaxshard's own classes can be named."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import jaxshard
from jaxshard import _arguments, shuffle
from jaxshard._config import schema
from jaxshard._config.sources import ConfigSources
from jaxshard._errors import Error, unknown
from jaxshard._sources.recipe import blame_key, follow
from jaxshard._storage.stores import PathLike

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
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


def loader_arguments(path: PathLike, overrides: Mapping[str, Any], executor: Any = None) -> dict[str, Any]:
    name = os.fspath(path)
    sources = ConfigSources(name, executor)
    config = sources.config
    arguments = config.given("version", "source", "mixture", *schema.Storage.model_fields)
    arguments["epochs"] = config.epochs
    for key, options in (("remainder", ("pad", "drop")), ("on_error", ("raise", "mask"))):
        with blame_key(f"{name}: {key}"):
            _arguments.choice(key, arguments.get(key, options[0]), options)
    if config.shuffle:
        with blame_key(f"{name}: shuffle"):
            if isinstance(config.shuffle, dict):
                arguments["shuffle"] = {source: schedule(entry) for source, entry in config.shuffle.items()}
            else:
                arguments["shuffle"] = schedule(config.shuffle)
    if config.buckets:
        with blame_key(f"{name}: buckets"):
            arguments["buckets"] = jaxshard.Buckets(**config.buckets.given())
    for place, entry in enumerate(config.transforms or ()):
        with blame_key(f"{name}: transforms[{place}]"):
            arguments["transforms"][place] = _transform(entry)
    if "source" not in overrides:
        arguments["source"] = follow(sources.recipe(), sources.open_files(), name)
    return arguments | dict(overrides)
