"""Making a join: checking its fields, matching its keys, and dealing with the records that have no match."""

import functools
import logging
from collections.abc import Mapping

import numpy as np

from jaxshard._errors import Error, log, unknown
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._formats.format import KEY
from jaxshard._views import passes
from jaxshard._views.filtered import passing
from jaxshard._views.join.joined import Joined, clash
from jaxshard._views.join.keys import Keys
from jaxshard._views.join.matching import NO_MATCH, Matches, match


def joined(source: View, other: View, on: str, other_on: str, missing: str) -> View:
    """The view behind `Source.join`, whose arguments these are."""
    source.check_fixed()
    other.check_fixed()
    ours = _fields(source, "on", on)
    added = [field for field in _fields(other, "other_on", other_on) if field != other_on]
    if clashes := [field for field in added if field in ours]:
        raise clash(clashes)
    keys = Keys(source.narrowed([on]), on)
    matches = match(keys, Keys(other.narrowed([other_on]), other_on))
    if missing == "error" and matches.missing.any():
        raise _unmatched(source, keys, matches)
    view = Joined(source, other, on, other_on, added, matches, skips=missing == "skip")
    view.reading.advise()
    passes.warn_unless_lasting(view, "join")
    lacking = int(matches.missing.sum())
    if not lacking:
        return view
    log.log(logging.WARNING if lacking == source.records else logging.INFO, "%s", view.origin.notes[-1])
    if missing == "none":
        return view
    return passing(view, functools.partial(_have_a_match, source, matches), matches.name, matches.store, "matched")


def _unmatched(source: View, keys: Keys, matches: Matches) -> Error:
    block = int(np.flatnonzero(matches.missing)[0])
    ids = source.block_starts[block] + np.arange(source.block_sizes[block])
    first = int(ids[matches.ids(ids) == NO_MATCH][0])
    return Error(
        f"{int(matches.missing.sum()):,} of {source.records:,} records have a key that the other source lacks. "
        f"The first is {keys.describe(first)}. Pass missing='skip' to leave them out, "
        "or missing='none' to give the other's fields as None."
    )


def _have_a_match(source: View, matches: Matches, blocks: range) -> np.ndarray:
    ids = passes.ids_of(source, blocks)
    return np.asarray(matches.ids(np.arange(ids.start, ids.stop)) != NO_MATCH)


def _fields(view: View, argument: str, key: str) -> list[str]:
    """A side's fields, among which its key must be. Where they are not known, they are its first record's."""
    if not view.forms and not view.records:
        return [key]
    fields = view.forms or Request(view, np.arange(1)).records()[0]
    if not isinstance(fields, Mapping):
        raise Error(f"Only dicts can be joined, but {view.locate(0)} is {fields!r:.60}. Make them with map().")
    if key not in fields:
        hint = " A tar's records have their keys if it is opened with keys=True." if key == KEY else ""
        raise Error(unknown(f"field for {argument}:", key, fields) + hint)
    return list(fields)
