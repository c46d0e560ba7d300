"""Lays out whatever the lab tells: as text for a terminal, and as HTML for a notebook or a file.

A *page* is a list of elements. All the strings in them are plain text, which is escaped here and nowhere else. The HTML
has no colours, style sheet or script, so it suits any theme, and survives in a notebook that is not trusted.
"""

import base64
import dataclasses
import html
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxshard._common import text
from jaxshard._common.errors import Error, MissingExtra

# The start of a saved page. Its policy lets a browser fetch nothing.
_FILE_START = """<!doctype html>
<meta charset="utf-8">
<meta name="generator" content="jaxshard">
"""
_FILE_HEAD = """<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>jaxshard</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { padding: .3em .7em; border-bottom: 1px solid #8884 }
</style>
"""


@dataclasses.dataclass(frozen=True)
class Image:
    data: bytes
    format: str
    width: int  # As it is shown.


Table = Sequence[Sequence[Any]]  # Its first row is the heading. In HTML, a cell may be a list of images.


@dataclasses.dataclass(frozen=True)
class Lead:
    """A paragraph that starts in bold."""

    bold: str
    rest: str = ""


@dataclasses.dataclass(frozen=True)
class Code:
    lines: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Gallery:
    cards: Sequence[tuple[Sequence[Image], Sequence[str]]]  # Each has images side by side, over the lines of a caption.


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Stands for pictures, which are drawn only for HTML. Text gets `plain`, as HTML does without the extras."""

    draw: Callable[[], Sequence["Element"]]
    plain: Sequence["Element"] = ()


Element = str | Lead | Code | Image | Gallery | Drawn | Table
Elements = Sequence[Element]


def as_text(elements: Elements) -> str:
    return "\n\n".join(filter(None, map(_text, elements)))


def _text(element: Element) -> str:
    match element:
        case str():
            return text.printable(element)
        case Lead():
            return text.printable(f"{element.bold} {element.rest}".rstrip())
        case Code():
            return "\n".join(f"    {text.printable(line)}" for line in element.lines)
        case Drawn():
            return as_text(element.plain)
        case Image() | Gallery():
            return ""
    return text.table(element)


def as_html(elements: Elements) -> str:
    # Without these classes, a notebook would typeset whatever lies between two dollar signs.
    return f'<div class="jaxshard tex2jax_ignore mathjax_ignore">{"".join(map(_html, elements))}</div>'


def _escaped(value: object) -> str:
    return html.escape(text.printable(value))


def _html(element: Element) -> str:
    match element:
        case str():
            return f'<p style="max-width: 60em">{_escaped(element)}</p>\n'
        case Lead():
            return f'<p style="max-width: 60em"><b>{_escaped(element.bold)}</b> {_escaped(element.rest)}</p>\n'
        case Code():
            lines = "\n".join(map(_escaped, element.lines))
            return f'<pre style="margin: 1em 2em; white-space: pre-wrap"><code>{lines}</code></pre>\n'
        case Drawn():
            try:
                return "".join(map(_html, element.draw()))
            except MissingExtra as error:
                return "".join(map(_html, [*element.plain, str(error)]))
        case Image():
            return f"<p>{_images([element])}</p>\n"
        case Gallery():
            return f"<div>{''.join(_card(*card) for card in element.cards)}</div>\n"
    return _table(element)


def _images(images: Sequence[Image]) -> str:
    return " ".join(
        f'<img src="data:image/{each.format};base64,{base64.b64encode(each.data).decode()}" width="{each.width}" '
        'alt="" style="max-width: 100%; height: auto; margin: 0">'
        for each in images
    )


def _card(images: Sequence[Image], caption: Sequence[str]) -> str:
    width = max(sum(each.width + 4 for each in images), 100)
    style = f"display: inline-block; vertical-align: top; width: {width}px; max-width: 100%; margin: 0 6px 10px 0"
    lines = "".join(f"<br>{_escaped(line)}" for line in caption)
    return (
        f'<div style="{style}; font-size: 85%; line-height: 1.3; word-wrap: break-word">{_images(images)}{lines}</div>'
    )


def _table(rows: Table) -> str:
    sides = ["right" if text.are_figures(column[1:]) else "left" for column in zip(*rows, strict=True)]
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        cells = (
            f'<{tag} style="text-align: {side}; vertical-align: top; word-wrap: break-word; max-width: 40em">'
            f"{_images(cell) if isinstance(cell, list) else _escaped(cell)}</{tag}>"
            for cell, side in zip(row, sides, strict=True)
        )
        lines.append(f"<tr>{''.join(cells)}</tr>\n")
    table = f'<table style="margin: 1em 0"><thead>{lines[0]}</thead><tbody>{"".join(lines[1:])}</tbody></table>'
    return f'<div style="overflow: auto">{table}</div>\n'


def check_page_file(path: str | os.PathLike[str]) -> None:
    """Raises unless a page can be saved there. Only an earlier page may be replaced."""
    path = Path(path)
    if not path.parent.is_dir():
        raise Error(f"The report cannot be saved as {path}: there is no folder {path.parent}.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_FILE_START)) == _FILE_START.encode():
                return
    if os.path.lexists(path):
        raise Error(f"{path} exists, and is not an earlier report. Give a new name, or remove that file.")


def save_page(elements: Elements, path: str | os.PathLike[str]) -> None:
    page = _FILE_START + _FILE_HEAD + as_html(elements)
    try:
        check_page_file(path)
        Path(path).write_bytes(page.encode())
    except OSError as error:
        raise Error(f"The report cannot be saved as {path}: {error}") from error


class Report:
    """Prints its page in a terminal, and draws it in a notebook."""

    def _page(self) -> Elements:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._page())

    def _repr_html_(self) -> str:
        return as_html(self._page())
