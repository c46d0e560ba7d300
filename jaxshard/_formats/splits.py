"""Tells which split a file or a folder belongs to, by the Hugging Face hub's conventions for names.

A split's word is set off by `-`, `_`, `.`, a space or a digit, or runs into `set`, `data`, `images` or the like, as in
`TrainSet`. Beside a training split, a word that a capital sets off counts too (`trainA`, `dogsTest`), as do `imagesTr`,
`imagesTs` and `holdout`. A split that is itself named `all` wins over `split="all"`.

- The folder that was given counts only if it is named just `train`, `test` or the like. Nothing above it counts.
- A shard's name in the hub's style, as `test-00000-of-00001.parquet`, wins over any folder.
- Where a name merely has another split's word, as `train/dev.to.parquet`, a folder below the path wins. If `train`
  itself was given, it is refused.
- In `training/test.parquet`, or `c4-test.tar` beside `c4-train.tar`, the name wins over the folder that was given. In a
  folder below that, it is refused.
"""

import collections
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jaxshard._common.errors import Error, unknown
from jaxshard._storage import compression
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing

ALL = "all"  # As `split`, it asks for every split as one, unless a split has this very name.
_KEYWORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_GAP = re.compile(r"[-._ 0-9]")
# A split's word that runs into another, as in `trainset` and `TestImages`.
_RUN_TOGETHER = re.compile(rf"(?<![a-z])({'|'.join(_KEYWORDS)})(?=((data)?sets?|data|images|imgs|files)(?![a-z]))")
# Looser signs, which count only beside another split: a capital that sets a word off, as in `trainA` and `dogsTest`;
# nnU-Net's `imagesTr` and `imagesTs`; and `holdout`.
_LOOSE = re.compile(r"(?<=[a-z])(?:(T[rs])(?![a-z])|(?=[A-Z]))|(?<=[A-Z])(?=[A-Z][a-z])|((?i:h[oe]ld[-_ ]?out))")
_HOLDOUT = "holdout"
_SPELLED_OUT = {"": " ", "Tr": " train ", "Ts": " test "}
_GENERIC = re.compile(r"((data)?sets?|data|images?|imgs?|files|split)?")  # Words that name no class.
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\..*")
_PLAIN_NAME = re.compile(rf"({'|'.join(_KEYWORDS)})([-._ 0-9]|of)*(\.(\w+{compression.SUFFIX}|\w+))?", re.IGNORECASE)
_BOTH = " or "  # Joins the splits of a path that could mean several.


def check(split: object) -> None:
    if not isinstance(split, str) or not split:
        raise Error(f"split must be a name such as 'train', not {split!r}.")


def usual_name(word: str) -> str | None:
    """Returns `"train"`, `"validation"` or `"test"` for any of that split's words."""
    return _KEYWORDS.get(word.lower())


def _words(name: str) -> list[str]:
    return _GAP.split(_RUN_TOGETHER.sub(r"\1 ", name.lower()))


def mentioned(name: str) -> str:
    """Returns the splits whose words are in a name, joined by "or"."""
    return _either(_KEYWORDS[word] for word in _words(name) if word in _KEYWORDS)


def _spelled_out(name: str) -> str:
    return _LOOSE.sub(lambda sign: f" {_HOLDOUT} " if sign[2] else _SPELLED_OUT[sign[0]], name)


def hinted(name: str) -> str:
    """Returns the splits that a name mentions, or else those that its looser signs tell."""
    if (split := mentioned(name)) or (spelled := _spelled_out(name)) == name:
        return split
    return mentioned(spelled) or (_HOLDOUT if _HOLDOUT in _words(spelled) else "")


def _other_words(name: str) -> list[str]:
    return [word for word in _words(_spelled_out(name)) if word and word not in _KEYWORDS and word != _HOLDOUT]


def _either(splits: Iterable[str]) -> str:
    return _BOTH.join(sorted({each for split in splits for each in split.split(_BOTH)}))


def stated(folder: str) -> str:
    """Returns the split of a folder whose whole name, or whose value as a partition, is one."""
    key, _, value = folder.rpartition("=")
    return value if key == "split" else _KEYWORDS.get(value.lower(), "")


def of_folder(name: str) -> str:
    """Returns the split that a folder's name states or else hints at, by its usual name."""
    split = stated(name) or hinted(name)
    return usual_name(split) or split


def of_folders(names: Collection[str]) -> dict[str, str]:
    """Returns the split of each of these sibling folders that has one, or nothing unless they tell of two splits.

    A mere word, as in `seg_train` or `trainA`, counts where half of the folders have one. So `bullet_train` and
    `test_tube` stay classes among many.
    """
    sure = {name: of_folder(name) for name in names if stated(name)}
    likely = {name: split for name in names if (split := hinted(name)) and _BOTH not in split} | sure
    found = likely if 2 * len(likely) >= len(names) else sure
    return found if len(set(found.values())) > 1 else {}


def doubtful(names: Collection[str]) -> str | None:
    """Returns one of these sibling folders that may be a split, so that they cannot all be taken for train."""
    hints = {name: split for name in sorted(names) if (split := of_folder(name))}
    if list(hints.values()) == ["train"] * len(names):
        return None
    for name in hints:
        if 2 * len(hints) >= len(names) or all(map(_GENERIC.fullmatch, _other_words(name))):
            return name
    lowered = {name.lower() for name in names}
    for name in sorted(names):  # Run together, as `dogstrain` is beside `dogstest`.
        parts = re.fullmatch(r"(.*)train(.?)", name.lower())
        if parts and any(f"{parts[1]}{word}{parts[2]}" in lowered for word in ("test", "val")):
            return name
    return None


def are_alike(one: str, other: str) -> bool:
    """Tells whether two folders' names are those of splits of the same data, as `seg_train` and `seg_test` are."""
    if stated(one) and stated(other):
        return True
    return bool(hinted(one) and hinted(other)) and _other_words(one) == _other_words(other)


def resolved(split: str, names: Collection[str], place: str) -> str:
    """Returns the one of `names` that the user means. A split may be asked for by any of its words."""
    check(split)
    usual = usual_name(split)
    alike = [split] if split in names else [name for name in names if usual and usual_name(name) == usual]
    if len(alike) != 1:
        raise Error(f"In {place}: {unknown('split', split, names)}")
    return alike[0]


def refuse_mixed(found: Listing, groups: Mapping[str, Sequence[File]]) -> None:
    """Refuses files of several splits, unless the paths that were typed name each. Those of none count as train."""
    typed = " ".join(path[len(found.root) :] for path in found.typed)
    words = re.findall(r"[a-z]+", " ".join(_words(f"{typed} {_spelled_out(typed)}")))
    words += re.findall(r"[\w.]+", typed.lower())
    asked = {_KEYWORDS.get(word, word) for word in words}
    needed = {word for name in groups if name for word in (mentioned(name) or name.lower()).split(_BOTH)}
    if len({name or "train" for name in groups}) > 1 and not needed <= asked:
        listed = ", ".join(f"{name or 'no split'} ({len(files):,})" for name, files in list(groups.items())[:20])
        name, files = next((name, files) for name, files in groups.items() if name not in ("", "train"))
        raise Error(
            f"The files of {found.given} are from several splits: {listed}. {files[0].name} counts as {name}. "
            f"Choose one with split= or with a pattern, or pass split={ALL!r} to read them all as one."
        )


class Splits:
    """Groups files by split, or else under "". Of the path that found a file, only the last folder counts."""

    def __init__(self, files: Sequence[File], found: Listing) -> None:
        self._found = found
        self._shared = os.path.commonprefix([file.name for file in files]).count("/")  # noqa: RUF071
        self._group(files, mentioned)
        paths = (file.name.split("/", self._shared)[-1] for file in files)
        if len(self.groups.keys() - {""}) < 2 and any(map(_LOOSE.search, paths)):
            self._group(files, hinted)
            if "train" not in self.groups or len(self.groups.keys() - {""}) < 2:  # `HumanEval` alone is only a name.
                self._group(files, mentioned)

    def _group(self, files: Sequence[File], in_name: Callable[[str], str]) -> None:
        """Groups the files, by a function that tells the splits in a name."""
        self._in_name = in_name
        self._of_folder = functools.cache(self._folder_signs)
        self._in_names: dict[str, set[str]] = collections.defaultdict(set)  # By folder, what its files' names mention.
        paths = [file.name.rpartition("/")[::2] for file in files]
        words = [in_name(name) for _, name in paths]
        for (folder, _), word in zip(paths, words, strict=True):
            self._in_names[folder].add(word)
        groups = collections.defaultdict(list)
        for file, path, word in zip(files, paths, words, strict=True):
            groups[self._split(*path, word)].append(file)
        self.groups = dict(sorted(groups.items()))

    def _folder_signs(self, folder: str) -> tuple[list[str], list[str], str]:
        """Returns the splits that the folders below the given one state, those that they mention, and its own."""
        given = folder
        while given and given not in self._found.starts:
            given = given.rpartition("/")[0]
        names = folder.split("/")
        depth = given.count("/") + 1
        # A word in a folder that all the files share, as in `eval_data/train`, tells nothing.
        words = map(self._in_name, names[max(depth, self._shared) :])
        return [*filter(None, map(stated, names[depth:]))], [*filter(None, words)], stated(names[depth - 1])

    def of(self, file: File) -> str:
        """Returns a file's split. Where its path could mean several, they are joined by "or"."""
        folder, _, name = file.name.rpartition("/")
        return self._split(folder, name, self._in_name(name))

    def _split(self, folder: str, name: str, word: str) -> str:
        shard = _SHARD.fullmatch(name)
        if shard and (folder.endswith("/data") or shard[1].partition("_")[0] in _KEYWORDS):
            return shard[1]  # The hub's own style, which states the split in full, such as `test_sft`.
        sure, words, given = self._of_folder(folder)
        # `test-0.tar` means it, and so does `c4-test.tar` beside `c4-train.tar`. `dev.to.tar` only has the word.
        is_meant = bool(word and (_PLAIN_NAME.fullmatch(name) or self._in_names[folder] - {"", word}))
        if sure:
            return _either([*sure, word] if is_meant else sure)
        if words:
            return _either([*words, word] if word else words)
        return word if is_meant else _either(filter(None, [word, given]))

    def pick(self, split: str) -> list[File]:
        """Returns a split's files. With no splits, all are train."""
        check(split)
        groups = {name: files for name, files in self.groups.items() if name} or {"train": self.groups[""]}
        usual = usual_name(split) or split
        for name, files in groups.items():
            if _BOTH in name and usual in name.split(_BOTH):
                raise Error(
                    f"The path of {files[0].name} could mean {name}. Give the split's own files, with split={ALL!r}."
                )
        files = groups[resolved(split, groups, self._found.given)]
        unnamed = self.groups.get("", [])
        if usual == "train" and sum(file.size for file in unnamed) > sum(file.size for file in files):
            raise Error(
                f"Most of {self._found.given} is in files of no split, such as {unnamed[0].name}, which may be for "
                f"training too. Give the split's own files, with split={ALL!r}."
            )
        return files
