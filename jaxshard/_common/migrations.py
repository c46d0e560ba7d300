"""Brings what earlier releases stored to today's layout, so that the rest of the package knows one version only.

These are pure functions of plain JSON. They change nothing in place, and leave damage for the reader to report.
docs/formats.md gives the layouts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

STATE_VERSION = 3
MANIFEST_VERSION = 2
# What each name of `choices.choose` was before states of version 3 and manifests of version 2 began to store them.
CHOICES_BEFORE_3: dict[str, Any] = {
    "growth": 1,
    "copies": "twice",  # A file beside its unpacked copy, and what datasets' `map` leaves beside its data.
    "cut_line": "kept",  # As a bad record, in a file of JSON Lines that is cut short.
    "live_files": "folders",  # Where a Delta or Iceberg table gives only these. A pattern gave all that it matched.
    "folder_metadata": False,  # Whether a table beside a folder's files gives its records.
    "only_parquet": True,  # Whether `js.open` takes the table alone from LeRobot 2's root, or from a folder of media.
    "only_jsonl": True,
    "nested_tars": False,
    "token_labels": "read",  # GPT-NeoX's labels beside their tokens, as more documents.
    "doubtful_breaks": "crossed",  # By windows. It has no other value: today's default is to refuse them.
    "lerobot_blocks": 1 << 20,  # Bytes of video. The format came later, and this was its first default.
    "pack_mode": "concat",
    "pack_overflow": "split",
    "pack_block_documents": 1,
    "pack_end_token": None,  # The one that plain text gets where the user names none.
    "pack_whole_texts": False,  # Whether a tokenizer's saved truncation and padding are turned off.
    "parquet_blocks": "row groups",
}
_RESOLUTION = 100_000

# Version 2 of the state added these keys to a mixture, and `seed` to its sources. Without them it means what 1 meant.
_MIXTURE_KEYS_OF_2 = ("layout", "retired", "remaining")


def argument_for(choice: str, value: Any) -> str | None:
    """Returns the argument by which a user makes a choice, or None if there is none for that value."""
    if choice in ("pack_mode", "pack_overflow", "pack_block_documents"):
        return f"{choice.removeprefix('pack_')}={value!r:.40}"
    older = {
        "parquet_blocks": "block_bytes=None",
        "live_files": "raw_files=True",
        "pack_end_token": "end_token=False",
        "nested_tars": "nested=False",
        "folder_metadata": "metadata=False",
        "only_parquet": "format='parquet'",
        "only_jsonl": "format='jsonl'",
    }
    return older.get(choice) if value == CHOICES_BEFORE_3[choice] else None


def upgraded_state(state: Any) -> Any:
    """Returns an iterator's state in `STATE_VERSION`. Whatever has no known version is returned as it is."""
    if not isinstance(state, Mapping):
        return state
    if isinstance(buckets := state.get("buckets"), Mapping) and "start" in buckets:  # That is a state of its own.
        state = {**state, "buckets": {**buckets, "start": _upgraded(buckets["start"])}}
    return _upgraded(state)


def _upgraded(state: Any) -> Any:
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int) or isinstance(version, bool):
        return state
    while version in _STATE_UPGRADES:
        state = {**_STATE_UPGRADES[version](state), "version": version + 1}
        version += 1
    return state


def _state_1_to_2(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drops the keys that had no meaning in version 1, so that they do not gain one."""
    if not isinstance(state.get("mixture"), Mapping):
        return state
    mixture = _without(state["mixture"], *_MIXTURE_KEYS_OF_2)
    if isinstance(sources := mixture.get("sources"), Mapping):
        mixture["sources"] = {name: _without(source, "seed") for name, source in sources.items()}
    return {**state, "mixture": mixture}


def _state_2_to_3(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 3 added each source's `choices`. Without them, a source has those of `CHOICES_BEFORE_3`.

    It also made weights exact, so an older mixture may have `rounded_shares`.
    """
    mixture = state.get("mixture")
    if isinstance(mixture, Mapping) and isinstance(sources := mixture.get("sources"), Mapping):
        sources = {name: _without(source, "choices") for name, source in sources.items()}
        return {**state, "mixture": {**mixture, "sources": sources, "rounded": True}}
    return dict(_without(state, "choices"))


_STATE_UPGRADES = {1: _state_1_to_2, 2: _state_2_to_3}  # By the version that each starts from.


def _without(entry: Any, *keys: str) -> Any:
    return {key: value for key, value in entry.items() if key not in keys} if isinstance(entry, Mapping) else entry


def upgraded_manifest(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns a manifest's content in `MANIFEST_VERSION`, which added the `choices` of its files and of its recipe."""
    if version >= 2:
        return content
    return {**content, "choices": {}, "pins": list(map(_files_1_to_2, content["pins"]))}


def _files_1_to_2(entry: Mapping[str, Any]) -> dict[str, Any]:
    gone = ("known", "saw_all") if entry["format"] == "jsonl" else ()  # They told of a sample of the lines.
    return {**entry, "choices": {}, "options": _without(entry["options"], *gone)}


def is_same_data(stored: Mapping[str, Any], data: Mapping[str, Any], bare: Callable[[], Mapping[str, Any]]) -> bool:
    """Returns whether a state's `"data"` stands for `data`.

    Early states have a digest that leaves out the fingerprints of users' sources. `bare` gives `data` with that digest.
    """
    return stored == data or (stored["records"] == data["records"] and stored == bare())


def rounded_shares(weights: Sequence[float], *, of_sizes: bool) -> tuple[int, ...]:
    """Returns the shares that these weights had before version 3, which were rounded to 1 in 100,000.

    Where that left a source out, weights that came from the sources' sizes got finer shares.
    """
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(_RESOLUTION) for share in exact]
    period = math.lcm(*(share.denominator for share in simple))
    if (
        period <= _RESOLUTION
        and sum(simple) == 1
        and all(abs(a - b) < 1e-9 for a, b in zip(exact, simple, strict=True))
    ):
        return tuple(int(share * period) for share in simple)
    counts = [int(share * _RESOLUTION) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda i: counts[i] - exact[i] * _RESOLUTION)
    for i in by_remainder[: _RESOLUTION - sum(counts)]:
        counts[i] += 1
    if of_sizes and any(weight and not count for weight, count in zip(weights, counts, strict=True)):
        return tuple(math.ceil(weight * 2**40) for weight in weights)
    return tuple(counts)
