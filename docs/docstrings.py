"""The Griffe extension that fits the docstrings, which are written for `help`, to the site's reference."""

import re
from typing import Any

import griffe


class AsUsersSeeIt(griffe.Extension):
    """Prepares the docstrings and signatures for the reference."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
            text = re.sub(r"^ {4}(\w+(, \w+)*):", r"\n    - `\1`:", text, flags=re.MULTILINE)  # The keys of **options.
            # Arguments may share a line, as in "shuffle, seed: ...". After a plain space, Griffe would expect a type.
            obj.docstring.value = re.sub(r"^ +\w+(, \w+)+:", _join_names, text, flags=re.MULTILINE)

    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        """Leaves out the annotations, many of which are private names. The docstrings say what is taken."""
        if isinstance(obj, griffe.Function):
            obj.returns = None
            for parameter in obj.parameters:
                parameter.annotation = None


def _join_names(line: re.Match[str]) -> str:
    return line[0].replace(", ", ",\N{NO-BREAK SPACE}")
