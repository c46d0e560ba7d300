"""A command's result, as text for people or as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from jaxshard._text import printable, table

Table = Sequence[Sequence[object]]  # Its first row is the heading.


@dataclasses.dataclass(frozen=True)
class Result:
    data: Any
    parts: Sequence[str | Table]
    failure: str | None = None  # Makes the exit status 1.


def emit(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.data, indent=1))
    else:
        print("\n\n".join(printable(part) if isinstance(part, str) else table(part) for part in result.parts))
