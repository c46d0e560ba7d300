"""Tells JSON's indexing which tokens a config will pack, so that one pass over the files serves both."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from jaxshard._common import arguments
from jaxshard._common.errors import Error
from jaxshard._formats.jsonl import counting
from jaxshard._views.packed.early import Early
from jaxshard._views.packed.hugging_face import default_end_token
from jaxshard._views.recipe import Recipe, tokenizer_of


def counting_early(recipes: Sequence[Recipe]) -> contextlib.AbstractContextManager[None]:
    """Has the files that are indexed inside it counted in the same pass, for those of their recipes that pack them."""
    packs = [each["pack"] for each in recipes if "pack" in each and not each.keys() & {"join", "windows"}]
    packs = [pack for pack in packs if not pack.get("aligned") and not pack.get("keep_tokens")]
    return counting.wanting([functools.partial(_early, pack) for pack in packs])


def _early(pack: dict[str, Any]) -> Early | None:
    """Returns None for options that `Packed` will refuse."""
    with contextlib.suppress(Error):
        encode = tokenizer_of(**pack["tokenizer"]).encode if "tokenizer" in pack else None
        end = pack["end_token"] if "end_token" in pack else default_end_token(encode)
        return Early(
            pack["field"],
            None if end is None or end is False else arguments.whole("end_token", end, 0, 2**31 - 1),
            arguments.whole("length", pack["length"]) if pack.get("overflow") == "truncate" else None,
            encode,
            keeps="keep_tokens" not in pack,
        )
    return None
