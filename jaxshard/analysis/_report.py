"""Reports print as tables, in a terminal and in a notebook."""

import html
from collections.abc import Sequence

from jaxshard import _text


class Report:
    def _table(self) -> tuple[str, Sequence[Sequence[str]]]:
        """A caption, and rows of which the first is the heading."""
        raise NotImplementedError

    def __repr__(self) -> str:
        caption, table = self._table()
        return f"{_text.printable(caption)}\n{_text.table(table)}".rstrip()

    def _repr_html_(self) -> str:
        caption, table = self._table()
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(["th", *["td"] * len(table)], table, strict=False)
        ]
        return f"<p>{html.escape(caption)}</p><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
