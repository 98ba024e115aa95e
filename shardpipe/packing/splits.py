"""Folders that are splits, told from classes such as `train` and `test_tube` by their siblings."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.packing.words import IMAGES, MASKS, is_filler, names_a_part, words

_TRAINING = ("trainval", "training", "train", "trn")
_NO_CLASS = ("validation", "val", "minival", "holdout", "trainval")
_OTHERS = ("valid", "validate", "dev", "eval", "evaluation", "test", "testing", "tst", "testdev")
_UNLABELLED = ("unlabeled", "unlabelled")
_SPLIT = re.compile(
    f"({'|'.join(_TRAINING + _NO_CLASS + _OTHERS + _UNLABELLED)})(?:sets?|data|dir|images?|imgs?)?"
)


class _Name(NamedTuple):
    """A folder's name, taken apart."""

    split: str  # the word that could name one
    subject: tuple[str, ...]  # what else it says: "cars" in `cars_train`, "tube" in `test_tube`


def split_in(name: str) -> str | None:
    """The split that a name stands for with no other subject: "val" for `val2017_images`."""
    parsed = _parse(name)
    return parsed.split if parsed and not parsed.subject else None


def check_splits(pictures: Iterable[str]) -> list[str]:
    """Refuse splits side by side, at any depth. Return the folders that only may be splits."""
    tree: defaultdict[str, set[str]] = defaultdict(set)
    filled = set(map(posixpath.dirname, pictures))
    for folder in filled:
        while folder:
            folder, name = posixpath.split(folder)
            tree[folder].add(name)

    doubtful = []
    for parent in sorted(tree):
        splits = _splits_among(tree[parent])
        paths = [posixpath.join(parent, name) for name in sorted(splits)]
        rest = tree[parent] - splits.keys()
        repeats_classes = any(tree.get(path, set()) & rest for path in paths)
        if _are_certain(splits, rest) or (repeats_classes and _held_out(splits)):
            raise _refusal(paths, sorted(rest), branches=_branches_above(parent, tree))
        beside = parent in filled or any(not names_a_part(name) for name in rest)
        if beside and "invalid" not in map(str.lower, rest):
            doubtful += [posixpath.join(parent, name) for name in _held_out(splits)]
    return doubtful


def _parse(name: str) -> _Name | None:
    found, subject = [], []
    for word in words(re.sub(r"(?i)(h[eo]ld)[\W_]?out", "holdout", name)):
        if match := _SPLIT.fullmatch(word):
            found.append(match[1])
        elif not (is_filler(word) or word in IMAGES or word in MASKS):
            subject.append(word)
    return _Name("".join(found), tuple(subject)) if found else None  # `train_val` is trainval


def _splits_among(names: set[str]) -> dict[str, str]:
    """Each folder that is named as a split, with the word for that split."""
    parsed = {name: found for name in names if (found := _parse(name))}
    by_subject = defaultdict(set)
    for split, subject in parsed.values():
        by_subject[subject].add(split)
    used = {split for split, _ in parsed.values()}
    alone = all(name in parsed or names_a_part(name) for name in names)
    whatever_the_subject = alone and used & set(_TRAINING) and used & set(_NO_CLASS)
    return {
        name: split
        for name, (split, subject) in parsed.items()
        if not subject or len(by_subject[subject]) > 1 or whatever_the_subject
    }


def _held_out(splits: dict[str, str]) -> list[str]:
    return sorted(name for name, split in splits.items() if split not in _TRAINING + _UNLABELLED)


def _are_certain(splits: dict[str, str], rest: set[str]) -> bool:
    kinds, classes = set(splits.values()), [name for name in rest if not names_a_part(name)]
    if len(kinds - set(_UNLABELLED)) > 1:  # but `train` and `test` may be two classes among many
        marked = all(any(w.isdecimal() or w in IMAGES for w in words(name)) for name in splits)
        return marked or len(classes) < len(splits) or bool(kinds & set(_NO_CLASS))
    if classes:
        return False
    pictures_beside = any(IMAGES.intersection(words(name)) for name in rest)
    return len(kinds) > 1 or (pictures_beside and bool(_held_out(splits)))


def _branches_above(folder: str, tree: dict[str, set[str]]) -> bool:
    """Whether the splits lie inside classes, where no one folder holds a whole split."""
    while folder:
        folder = posixpath.dirname(folder)
        if sum(not names_a_part(name) for name in tree[folder]) > 1:
            return True
    return False


def _refusal(splits: list[str], rest: list[str], branches: bool) -> ShardpipeError:
    found = f"splits {abridge(splits)}"
    if len(splits) == 1:
        found = f"split {printable(splits[0])} beside {abridge(rest, 3)}"
    way_out = "Pack each of them on its own"
    if branches or len(splits) == 1:
        way_out = "Move or link each split to a folder of its own, and pack those one by one"
    return ShardpipeError(
        f"The folder holds the {found}, which would all end up in training. {way_out}, or pass "
        "--allow-splits to treat them as any other folders."
    )
