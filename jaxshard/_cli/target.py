"""Opens what a command works on: data paths or a config, with the options typed beside them."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxshard import shuffle
from jaxshard._common import arguments
from jaxshard._common.errors import Error, require
from jaxshard._config import build, schema
from jaxshard._config.prepare import prepare
from jaxshard._formats import opening
from jaxshard._formats.splits import ALL
from jaxshard._loader.grouping import grouping_of
from jaxshard._loader.job import Job
from jaxshard._storage.file import redact
from jaxshard._views.mixture import mixture_of
from jaxshard._views.recipe import VIEWS
from jaxshard._views.source import view_of
from jaxshard._views.view import View

_LISTS = {"fields", "suffixes", "classes", "skip_decoding"}
_FOR_CONFIGS = {"path", "where", "fill_null", "types", "storage_options", *VIEWS}


def _schedule(text: str) -> Any:
    """Parses a schedule as it is written in Python, or printed. Nothing is evaluated."""
    name, bracket, rest = text.strip().partition("(")
    try:
        entry = schema.Schedule(type=name, **_schedule_arguments(name, bracket + rest or "()"))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Error(f"--shuffle must be true, false or a schedule such as 'Stratified(64)', not {text!r}.") from None
    return build.schedule(entry)


def _schedule_arguments(name: str, in_brackets: str) -> dict[str, Any]:
    """Returns a schedule's arguments by name, from text such as "(400, lanes=4)"."""
    call = ast.parse(f"f{in_brackets}", mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(in_brackets)
    kind = getattr(shuffle, name.capitalize(), None)
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ["size", "lanes"]
    by_place = dict(zip(names[: len(call.args)], map(ast.literal_eval, call.args), strict=True))
    return by_place | {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}


def source_options(named: Mapping[str, str | None], pairs: Sequence[str]) -> dict[str, Any]:
    """Returns the arguments for `js.open`. `pairs` are as typed after --set, with a config's keys and values."""
    typed: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise Error(f"--set needs a name and a value, as in --set length=1024, not {pair!r}.")
        typed[name.strip().replace("-", "_")] = value
    for name in typed.keys() & _LISTS:
        typed[name] = [each.strip() for each in typed[name].split(",") if each.strip()]
    if refused := sorted(typed.keys() & _FOR_CONFIGS):
        raise Error(f"--set cannot give {refused[0]}. Write a config, which has a key for it.")
    return schema.validated("--set", {"source": {"path": "-", **typed}}).source.given("path")  # type: ignore[union-attr]


@contextlib.contextmanager
def cluster(address: str | None) -> Iterator[Any]:
    """Yields a client of the Dask scheduler at that address, or None if there is no address."""
    if address is None:
        yield None
        return
    distributed = require("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"No Dask scheduler answers at {redact(address)}: {error}") from error
    with client:
        yield client


def _open(paths: Any, options: dict[str, Any], *, lenient: bool, only_indexes: bool) -> Any:
    if "format" in options:
        format = arguments.choice("--format", options.pop("format"), opening.FORMATS)
    else:
        format, paths = opening.identify(paths, options)
    if (lenient or only_indexes) and format not in ("manifest", "tfds", "folder", "lerobot"):
        options = {"split": ALL} | options  # Nothing is trained on, so every split is looked at.
    if format == "tar" and lenient:
        options = {"missing": "none", "allow_truncated": True} | options
    elif format == "tar" and only_indexes:
        options = {"missing": "none"} | options
    elif format == "jsonl" and lenient:
        options = {"allow_truncated": True} | options
    return opening.open_as(format, paths, options)


class Target:
    """Holds the opened data and its settings, as the `arguments` of `Loader`.

    Args:
      lenient: Tars and JSON Lines open in spite of their faults, and note them.
      manifest: It is prepared first, and the data is opened from it.
      typed: The command's options for `Loader`, each None unless it was typed. A command with none only indexes.
    """

    def __init__(
        self,
        data: list[str],
        options: dict[str, Any],
        executor: Any = None,
        lenient: bool = False,
        manifest: str | None = None,
        **typed: Any,
    ) -> None:
        self.executor = executor
        overrides = {name: value for name, value in typed.items() if value is not None}
        if "shuffle" in overrides:
            overrides["shuffle"] = _schedule(overrides["shuffle"])
        self.is_config = any(map(opening.is_config, data))
        if self.is_config and (len(data) > 1 or options):
            raise Error("A config stands alone: put its paths, fields, split and index_dir in the file.")
        paths = data[0] if len(data) == 1 else data
        if manifest is not None:
            self.arguments = {"source": prepare(paths, manifest, executor=executor, **options)}
        elif self.is_config:
            self.arguments = build.loader_arguments(data[0], overrides, executor)
        else:
            source = _open(paths, options | {"executor": executor}, lenient=lenient, only_indexes=not typed)
            self.arguments = {"source": source, "epochs": None} | overrides

    @property
    def source(self) -> Any:
        return self.arguments["source"]

    @property
    def views(self) -> Mapping[Any, View]:
        """Returns a mixture's views by name, or the only view under None."""
        mixture = mixture_of(self.source)
        return mixture.views if mixture else {None: view_of(self.source)}

    def need(self, name: str) -> Any:
        """Returns an argument for which there is no safe default, or asks the user for it."""
        if name not in self.arguments:
            raise Error(f"Give --{name.replace('_', '-')}{', or set it in the config' if self.is_config else ''}.")
        return self.arguments[name]


def make_job(target: Target, **settings: Any) -> Job:
    """Returns a job over the target's source, with its records in the config's buckets if it has any."""
    job = Job(target.source, **settings)
    if grouping := grouping_of(target.arguments.get("buckets")):
        job.arrange(functools.partial(grouping.arrange, masking=target.arguments.get("on_error") == "mask"))
    return job
