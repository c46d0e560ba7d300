"""Colours that do not repeat, and the keys that name them. Names come from users' data, and stay text."""

import colorsys
from collections.abc import Sequence
from typing import Any

from jaxshard._errors import require
from jaxshard._text import printable

MOST_ENTRIES = 20  # More colours than this cannot be told apart.
PLAIN = {"parse_math": False, "usetex": False}  # For Matplotlib's text, so that "$" is no formula.

_ENTRIES_A_COLUMN = 10
_GOLDEN = (5**0.5 - 1) / 2  # Steps of this part of a circle never meet.


def colours(count: int) -> list[tuple[float, float, float]]:
    """That many, all different: ten strong ones, ten pale ones, and then hues that lie far from their neighbours."""
    pairs = require("matplotlib", "plot", "Plotting").colormaps["tab20"].colors
    hues = [colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.7, 0.6 + n % 3 / 5) for n in range(count - len(pairs))]
    return [*pairs[::2], *pairs[1::2], *hues][:count]


def shortened(value: object, width: int = 16) -> str:
    """One line of at most `width` characters. The middle goes, since names often differ only at their ends."""
    text = printable(value)
    tail = (width - 1) // 3
    return text if len(text) <= width else f"{text[: width - 1 - tail]}…{text[len(text) - tail :]}"


def add(ax: Any, title: str, handles: Sequence[Any], names: Sequence[str], **placing: Any) -> Any:
    """Gives the axes a key, and returns it."""
    # Matplotlib would leave out a name that starts with "_".
    key = ax.legend(handles, ["-"] * len(names), fontsize="small", frameon=False, handlelength=1, **placing)
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
    key.set_title(shortened(title, 24), prop={"size": "small"})
    key.get_title().set(**PLAIN)
    return key


def add_beside(ax: Any, title: str, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Puts a key to the right of the axes, and takes the same key away from the figure's others."""
    columns = -(-len(names) // _ENTRIES_A_COLUMN)
    key = add(ax, title, handles, names, loc="center left", bbox_to_anchor=(1, 0.5), ncols=columns, labelspacing=0.3)
    for other in ax.figure.axes:
        if other is not ax and other.get_legend() and _words(other.get_legend()) == _words(key):
            other.get_legend().remove()


def _words(key: Any) -> list[str]:
    return [text.get_text() for text in (key.get_title(), *key.get_texts())]
