"""Which split a file belongs to, by the Hugging Face hub's conventions for the names of files and folders."""

import functools
import os
import re
from collections.abc import Sequence

from jaxshard._errors import Error, unknown
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing

_KEYWORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\..*")
_BOTH = " or "  # Joins the splits of a name that has several.


def usual_name(word: str) -> str | None:
    """`"train"`, `"validation"` or `"test"`, for any of that split's words."""
    return _KEYWORDS.get(word.lower())


def _mentioned(name: str) -> str:
    words = re.split(r"[-._ 0-9]", name.lower())
    return _BOTH.join(sorted({_KEYWORDS[word] for word in words if word in _KEYWORDS}))


def stated(folder: str) -> str:
    """The split of a folder whose whole name, or whose value as a partition, is one."""
    key, _, value = folder.rpartition("=")
    return value if key == "split" else _KEYWORDS.get(value.lower(), "")


def check(split: object) -> None:
    if not isinstance(split, str) or not split:
        raise Error(f"split must be a name such as 'train', not {split!r}.")


class Splits:
    """The files by split. Those of none are under "". Of the path that found a file, only its last folder counts."""

    def __init__(self, files: Sequence[File], found: Listing) -> None:
        self._found = found
        self._shared = os.path.commonprefix([file.name for file in files]).count("/")  # noqa: RUF071
        self._of_folder = functools.cache(self._folder_signs)
        self._doubtful: dict[str, list[File]] = {}
        self.groups: dict[str, list[File]] = {}
        for file in files:
            signs = self._signs(file)
            self.groups.setdefault(signs[0] if signs else "", []).append(file)
            for sign in signs if len(signs) > 1 else ():
                self._doubtful.setdefault(sign, []).append(file)

    def _folder_signs(self, folder: str) -> tuple[list[str], str]:
        """The splits that the folders below the given one name, and the split that the given one states."""
        given = folder
        while given and given not in self._found.starts:
            given = given.rpartition("/")[0]
        names = folder.split("/")
        depth = given.count("/") + 1
        # A word in a folder that all the files share, as in `eval_data/train`, tells nothing.
        below = [*map(stated, names[depth:]), *map(_mentioned, names[max(depth, self._shared) :])]
        return below, stated(names[depth - 1])

    def _signs(self, file: File) -> list[str]:
        """The splits that a file's path speaks of, the surest first."""
        folder, _, name = file.name.rpartition("/")
        below, given = self._of_folder(folder)
        shard = _SHARD.fullmatch(name)
        if shard and (folder.endswith("/data") or shard[1].partition("_")[0] in _KEYWORDS):
            return [shard[1]]  # The hub's own form, which states the split in full, such as `test_sft`.
        return list(dict.fromkeys(filter(None, [*below, _mentioned(name), given])))

    def pick(self, split: str) -> tuple[list[File], list[File]]:
        """A split's files, and the files whose paths speak both of it and of another. With no splits, all are train."""
        check(split)
        groups = {name: files for name, files in self.groups.items() if name} or {"train": self.groups[""]}
        usual = _KEYWORDS.get(split.lower())
        for name, files in groups.items():
            if _BOTH in name and usual in name.split(_BOTH):
                raise Error(f"The name of {files[0].name} could mean {name}. Rename it, or give the split's own files.")
        alike = [split] if split in groups else [name for name in groups if usual and _KEYWORDS.get(name) == usual]
        if len(alike) != 1:
            raise Error(f"In {self._found.given}: {unknown('split', split, groups)}")
        return groups[alike[0]], self._doubtful.get(alike[0], [])

    def are_mixed(self) -> bool:
        """Whether the files are of several splits, and the paths that were typed do not ask for that."""
        typed = " ".join(path[len(self._found.root) :] for path in self._found.typed)
        asked = {_KEYWORDS.get(word, word) for word in re.findall(r"[a-z]+", typed.lower())}
        needed = {word for name in self.groups if name for word in (_mentioned(name) or name).split(_BOTH)}
        return len({name or "train" for name in self.groups}) > 1 and not needed <= asked
