"""A *recipe* makes a source out of opened files, with no code. A config gives one, and a manifest stores it.

It is a config's `source` or `mixture` as plain values, in which `files` is the number of a source that is open already.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxshard._common import arguments
from jaxshard._common.errors import Error, advise, require
from jaxshard._views.mixture import Mixture
from jaxshard._views.packed.hugging_face import turn_off_limits
from jaxshard._views.packed.source import NoEndToken, Packed
from jaxshard._views.source import Source

Recipe = dict[str, Any]
VIEWS = ("join", "windows", "subset", "pack", "weighted")  # In the order that they apply.


@contextlib.contextmanager
def blame_key(place: str) -> Iterator[None]:
    """Starts errors with a place such as `train.yaml: source.pack`."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _windows(source: Source, offsets: dict[str, Any], **options: Any) -> Source:
    spans = {
        field: range(given.get("start", 0), given["stop"], given.get("step", 1))
        for field, given in offsets.items()
        if isinstance(given, dict)
    }
    return source.windows(offsets | spans, **options)


def _subset(source: Source, shares: dict[str, float], take: str, seed: int = 0) -> Source:
    take = arguments.choice("take", take, shares)
    return source.split(shares, seed)[take]


def _pack(source: Source, tokenizer: dict[str, Any] | None = None, **options: Any) -> Source:
    """Packs a source. A stored config must keep opening, so a doubt about its end token gives only a warning."""
    pack = functools.partial(Packed, source, tokenize=tokenizer_of(**tokenizer).encode if tokenizer else None)
    try:
        return pack(**options)
    except NoEndToken as doubt:
        advise(f"{doubt.problem} Give pack an end_token, or `end_token: false` if that is meant.")
    return pack(**options, end_token=False)


def _weighted(source: Source, field: str, length: int | None = None) -> Source:
    return source.weighted(source.column(field), length=length)


@functools.lru_cache(2)
def tokenizer_of(name: str, json: bytes) -> Any:
    tokenizers = require("tokenizers", "text", "A config's tokenizer")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.decode())
        turn_off_limits(tokenizer)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # The 0.x line has no such step.
    except Exception as error:
        version = tokenizers.__version__
        raise Error(
            f"tokenizer needs a tokenizer.json that tokenizers {version} reads; {name} gave: {error}"
        ) from error


def _source(recipe: Recipe, opened: Sequence[Source], place: str) -> Source:
    source = opened[recipe["files"]]
    if isinstance(source, Mixture):
        raise Error(
            f"{place}: its manifest pins a mixture, which takes no views and cannot be joined or mixed again. "
            "Name it alone, as `source:`, or prepare a manifest for each of its sources."
        )
    if join := recipe.get("join"):
        other = _source(join["source"], opened, f"{place}.join.source")
        with blame_key(f"{place}.join"):
            source = source.join(other, **_without(join, "source"))
    views: dict[str, Any] = {"windows": _windows, "subset": _subset, "pack": _pack, "weighted": _weighted}
    for key, view in views.items():
        if key in recipe:
            with blame_key(f"{place}.{key}"):
                source = view(source, **recipe[key])
    return source


def follow(recipe: Recipe, opened: Sequence[Source], name: str) -> Any:
    """Returns the source or the mixture. `name` is the file that the recipe came from."""
    if recipe.keys() == {"files"}:  # It may be a manifest's mixture.
        return opened[recipe["files"]]
    if "sources" not in recipe:
        return _source(recipe, opened, f"{name}: source")
    sources = {key: _source(each, opened, f"{name}: mixture.sources.{key}") for key, each in recipe["sources"].items()}
    weights = dict(recipe["curriculum"]) if "curriculum" in recipe else recipe.get("weights")
    with blame_key(f"{name}: mixture"):
        return Mixture(sources, weights, **_without(recipe, "sources", "weights", "curriculum"))
