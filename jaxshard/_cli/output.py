"""Puts out a command's result: as text for people, as JSON, or in the file that `--plot` names."""

import dataclasses
import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

from jaxshard._common.errors import Error, advise, require, unknown
from jaxshard.analysis._page import Elements, as_text

_NO_GLYPH = "missing from"  # In Matplotlib's warning, which comes once for each character.


@dataclasses.dataclass(frozen=True)
class Result:
    data: Any  # Or a function that returns it, where that takes time.
    page: Elements
    failure: str | None = None  # Makes the exit status 1.


def emit(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.data() if callable(result.data) else result.data, indent=1))
    else:
        print(as_text(result.page))


class FigureFile:
    """Stands for the new file that `--plot` names. A bad name is refused before the work, and no file is replaced."""

    def __init__(self, name: str) -> None:
        self._path = Path(name)
        self._format = self._path.suffix[1:].lower() or "png"
        self.new_figure = require("matplotlib.figure", "plot", "--plot").Figure
        formats = self.new_figure().canvas.get_supported_filetypes()
        if os.path.lexists(self._path):
            raise Error(f"{name} exists. Give --plot a new name, or remove that file.")
        if not self._path.parent.is_dir():
            raise Error(f"The plot cannot be saved as {name}: there is no folder {self._path.parent}.")
        if self._format not in formats:
            raise Error(unknown("suffix for --plot:", self._format, formats))

    def save(self, figure: Any) -> None:
        drawn = io.BytesIO()  # So that a failure leaves no file.
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                figure.savefig(drawn, format=self._format, dpi="figure")
            with self._path.open("xb") as file:
                file.write(drawn.getbuffer())
        except (OSError, ValueError, RuntimeError) as error:
            raise Error(f"The plot cannot be saved as {self._path}: {error}") from error
        if any(_NO_GLYPH in str(each.message) for each in caught):
            advise("The plot's font lacks some characters, which show as boxes. Set font.family in matplotlibrc.")
        for each in caught:
            if _NO_GLYPH not in str(each.message):
                warnings.warn(each.message, stacklevel=1)
