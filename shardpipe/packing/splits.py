"""The splits that a source declares, of which `pack` takes one: by a column, lists or names.

A name stands for a split only if its other words say nothing of what an image shows. `val_images`
is a split, and `test_tube` a class.
"""

import json
import os
import posixpath
import re
import shlex
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Flags
from shardpipe.codecs.table import is_spatial
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.records import is_gap
from shardpipe.packing.collection import Collection, SourceOptions
from shardpipe.packing.files import entries_in, extension_of, fold_name, folders_in
from shardpipe.packing.spool import Lookup, Spool, sort
from shardpipe.storage.locations.splits import (
    FOR_TRAINING,
    SPLIT_WORDS,
    spelling_in,
    splits_in,
    words,
)

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "rgb", "input", "inputs"})
MASK_WORDS = frozenset(
    {"mask", "masks", "seg", "segs", "segm", "segmap", "segmentation", "segmentations", "semantic"}
    | {"panoptic", "instance", "instances", "label", "labels", "annotation", "annotations", "ann"}
    | {"anno", "annot", "gt", "groundtruth", "truth", "trimap", "trimaps", "matte", "mattes"}
    | {"alpha", "depth", "depths", "target", "targets", "conditioning"}
)
# They come with the words above, or with a split's.
_OTHER_WORDS = frozenset(
    {"set", "sets", "data", "dataset", "split", "folder", "dir", "files", "photos", "pictures"}
    | {"pics", "frames", "samples", "raw", "original", "originals", "jpg", "jpeg", "png", "all"}
    | {"full", "mini", "small", "large", "extra", "final", "public", "private", "ilsvrc", "hr"}
    | {"lr", "left", "bit", "fine", "coarse", "ground", "ids", "color", "class", "object", "map"}
    | {"list", "autosplit"}
)
_PART_WORDS = IMAGE_WORDS | MASK_WORDS | _OTHER_WORDS

NEAR_LEVELS = 3  # how many names from the end of a path may be that of its split
PROBED = 1000  # JSON documents, at least, in which a key that names splits is looked for
MAX_LIST_BYTES = 1 << 28  # a larger text is a corpus; a list of all ImageNet has a fifth of this
# Most names have none of these, which is far quicker to see than their words.
_SPLIT_LETTERS = re.compile("|".join([*SPLIT_WORDS, "h[eo]ld"]), re.I)
_LIST = re.compile("list", re.I)
_SET_COLUMNS = ("set",), ("subset",)  # columns in which only some cells may name a split

Splits = frozenset[str]


class SplitDeclaration(NamedTuple):
    """One way in which a source says which splits each sample is in."""

    by: str  # such as 'its column "split"'
    splits: Sequence[Splits]  # empty for a sample of which it says nothing
    lists: Sequence[Path] = ()  # the files that say so, where others beside them may differ

    def separating(self) -> set[str]:
        """The splits that set some samples apart from others."""
        kinds = Counter(self.splits)
        listed, counts = len(self.splits) - kinds[frozenset()], Counter[str]()
        for own, count in kinds.items():
            counts.update(dict.fromkeys(own, count))
        return {
            split
            for split, count in counts.items()
            if count < (listed if split in FOR_TRAINING else len(self.splits))
        }


def choose_split(
    declarations: Iterable[SplitDeclaration],
    pictures: Sequence[str],
    options: SourceOptions,
    found: Collection,
) -> Flags:
    """Which samples are packed. The first of the declarations that parts them decides."""
    if options.allow_splits:
        return np.ones(len(pictures), np.bool_)
    wanted = options.split and _split_named(options.split)
    if options.split and os.path.isfile(options.split):
        wanted = "listed"
        declarations = [
            by_lists(options.split, {wanted: [Path(options.split)]}, found.root, pictures)
        ]
    declarations = list(declarations)
    if not (parting := [declaration for declaration in declarations if declaration.separating()]):
        if wanted and not any(wanted in own for each in declarations for own in each.splits):
            raise ShardpipeError(printable(f"--split {options.split} finds no sample."))
        return np.ones(len(pictures), np.bool_)

    declaration, splits = parting[0], parting[0].splits
    if not any(own & FOR_TRAINING for own in splits):  # then it is all that is not held out
        splits = Spool(own or frozenset({"train"}) for own in splits)
    names = sorted(set[str]().union(*set(splits)), key=_training_first)
    way_out = f"--split {shlex.quote(names[0])}"
    if is_unclear := bool(declaration.lists) and sum(bool(each.lists) for each in parting) > 1:
        way_out = f"--split {shlex.quote(os.path.relpath(declaration.lists[0]))} or another list"
    if not wanted or wanted not in names or is_unclear:
        raise ShardpipeError(
            printable(
                f"The source holds the splits {abridge(names)}, by {declaration.by}, which would "
                f"all end up in training. Pack one at a time, with {way_out}, or pass "
                "--allow-splits to pack them together."
            )
        )
    held_out = declaration.separating() - FOR_TRAINING if wanted == "train" else set()
    barred = Lookup.of(compress(pictures, (own & held_out for own in splits)))
    pairs = zip(pictures, splits, strict=True)
    kept = np.fromiter((wanted in own and name not in barred for name, own in pairs), np.bool_)
    found.ignored["samples of other splits"] = Spool(compress(pictures, ~kept))
    return kept


def by_column(name: str, cells: Iterable[str], by: str = "") -> Iterator[SplitDeclaration]:
    """A column of splits' names, whatever its own; `is_valid` and its like; or `split` itself."""
    said, texts = words(name), Spool[str]()
    is_named = said in (("split",), ("partition",))
    flagged = split_in("_".join(said[1:])) if said[:1] == ("is",) else None
    for cell in cells:
        if not (is_named or flagged or is_gap(cell) or split_in(cell) or said[-1:] in _SET_COLUMNS):
            return
        texts.append("" if is_gap(cell) else cell)
    meaning: Callable[[str], str | None] = _split_named if is_named else split_in
    if flagged:
        other = "test" if flagged in FOR_TRAINING else "train"
        meanings = {"1": flagged, "true": flagged, "0": other, "false": other}
        meaning = lambda text: meanings.get(text.lower())  # noqa: E731
    splits = lru_cache(lambda text: _as_splits(meaning(text)))
    yield SplitDeclaration(by or f'its column "{name}"', Spool(map(splits, texts)))


def by_documents(count: int, read: Callable[[int], bytes]) -> Iterator[SplitDeclaration]:
    """The keys of the samples' own JSON count as columns. `read` gives that of one sample.

    All are read only if some, from all over the source, have such a key.
    """

    def cells(number: int) -> dict[tuple[str, ...], str]:
        with suppress(ValueError, RecursionError):  # it has none, or is refused when it is packed
            return dict(_single_values(json.loads(read(number))))
        return {}

    def declarations(path: tuple[str, ...], rows: Iterable[Any]) -> Iterator[SplitDeclaration]:
        by = f'the key "{".".join(path)}" in the JSON of its samples'
        return by_column(path[-1], (row.get(path, "") for row in rows), by)

    probed = [cells(number) for number in range(0, count, max(1, count // PROBED))]
    paths = [
        path
        for path in dict.fromkeys(path for row in probed for path in row if path)
        if any(any(declaration.splits) for declaration in declarations(path, probed))
    ]
    if paths:
        rows = Spool({p: row[p] for p in paths if p in row} for row in map(cells, range(count)))
        for path in paths:
            yield from declarations(path, rows)


def by_lists(
    by: str, lists: dict[str, list[Path]], root: Path, pictures: Sequence[str]
) -> SplitDeclaration:
    """Each split has folders of images, or files with an image's path or name on each line."""
    paths = Spool(_path_parts(os.path.abspath(root / picture)) for picture in pictures)
    named = Lookup(
        (name, (number, path[:-1]))
        for number, path in enumerate(paths)
        for name in (path[-1], posixpath.splitext(path[-1])[0])
    )

    def numbers_in(place: Path) -> Iterator[int]:
        if place.is_dir():
            start = _path_parts(os.path.abspath(place))
            return (number for number, path in enumerate(paths) if path[: len(start)] == start)
        return (
            number
            for line in _listed_paths(place)
            for number, folders in named.find(line[-1])
            if _same_folder(line[:-1], folders)
        )

    inside = np.zeros((len(pictures), len(lists)), np.bool_)
    for column, places in enumerate(lists.values()):
        for place in places:
            for number in numbers_in(place):
                inside[number, column] = True
    return SplitDeclaration(by, Spool(frozenset(compress(lists, row)) for row in inside))


def by_loose_lists(root: Path, pictures: Sequence[str]) -> Iterator[SplitDeclaration]:
    """Text files in or beside the source that have a split in their name, and list its images."""

    @cache
    def captions() -> Lookup[None]:
        names = map(posixpath.basename, pictures)
        return Lookup.of(stem for name in names for stem in (name, posixpath.splitext(name)[0]))

    for folder in _folders_of_lists(Path(os.path.abspath(root))):
        lists: defaultdict[str, list[Path]] = defaultdict(list)
        for stem in (e.name[:-4] for e in entries_in(folder) if e.name.endswith(".txt")):
            split = _SPLIT_LETTERS.search(stem) and "".join(splits_in(_LIST.sub(" ", stem)))
            if split and stem not in captions() and _can_be_list(path := folder / f"{stem}.txt"):
                insort(lists[split], path)
        if files := sorted(path for paths in lists.values() for path in paths):
            by = f"the lists {abridge([os.path.relpath(path) for path in files], 4)}"
            first = sorted(lists[min(lists, key=_training_first)], key=lambda p: len(p.name))
            yield by_lists(by, lists, root, pictures)._replace(lists=first)


def by_names(pictures: Sequence[str]) -> Iterator[SplitDeclaration]:
    """Folders of splits side by side, at any depth, and files such as `val_0001.jpg`."""
    tree: defaultdict[str, set[str]] = defaultdict(set)
    filled = set(map(posixpath.dirname, pictures))
    for folder in filled:
        while folder:
            folder, name = posixpath.split(folder)
            tree[folder].add(name)
    folders = {
        posixpath.join(parent, name): split
        for parent, names in tree.items()
        for name, split in _splits_among(names, parent in filled).items()
    }

    def splits_of(folder: str) -> Splits:
        while folder and folder not in folders:
            folder = posixpath.dirname(folder)
        return frozenset([folders[folder]] if folder else [])

    by_folder = {folder: splits_of(folder) for folder in filled}
    by = f"the folders {abridge(sorted(folders), 4)}"
    yield SplitDeclaration(by, Spool(by_folder[posixpath.dirname(name)] for name in pictures))
    stems = (posixpath.splitext(posixpath.basename(name))[0] for name in pictures)
    named = Spool(map(split_in, stems))
    if 2 * named.count(None) < len(named):
        yield SplitDeclaration("the names of its files", Spool(map(_as_splits, named)))


def other_splits(path: Path) -> Iterator[Path]:
    """The same file or folder in the other splits: `train/a.csv` for `val/a.csv`."""
    path = Path(os.path.abspath(path))

    def name_of(place: Path) -> str:
        return place.stem if place.is_file() else place.name

    for place in (path, *path.parents)[:NEAR_LEVELS]:
        if own := splits_in(name := name_of(place)):
            with suppress(PermissionError):
                for other in map(place.with_name, sort(e.name for e in entries_in(place.parent))):
                    is_other = splits_in(other.name) not in ((), own)
                    if is_other and _subject_of(name_of(other)) == _subject_of(name):
                        twin = other / path.relative_to(place)
                        if twin.is_dir() if path.is_dir() else twin.is_file():
                            yield twin


def split_in(name: str) -> str | None:
    """The split that a name stands for with no other subject: "val" for `val2017_images`."""
    split = _SPLIT_LETTERS.search(name) and "".join(splits_in(name))
    return split if split and not _subject_of(name) else None


def _as_splits(split: str | None) -> Splits:
    return frozenset(filter(None, [split]))


def _subject_of(name: str) -> tuple[str, ...]:
    """What a name says besides a split or a part: "cars" in `cars_train_images2`."""
    return tuple(
        word
        for word in words(name)
        if not (word in _PART_WORDS or word.isdecimal() or spelling_in(word))
        and not (len(word) == 1 and word.isascii())
    )


def names_a_part(name: str) -> bool:
    """Whether a folder is called after what every dataset has, as `images` or `gtFine`."""
    found = words(name)
    if IMAGE_WORDS.intersection(found):  # `images_2` is a part, and `label_2` a class
        return not _subject_of(name)
    return bool(_PART_WORDS.intersection(found)) and all(
        w in _PART_WORDS or spelling_in(w) for w in found
    )


def names_annotations(name: str) -> bool:
    return names_a_part(name) and bool(MASK_WORDS.intersection(words(name)))


def words_without_parts(name: str) -> tuple[str, ...]:
    """What `ulm_7_leftImg8bit` and `ulm_7_gtFine_labelIds` have in common."""
    return tuple(word for word in words(name.replace("8bit", "")) if word not in _PART_WORDS)


def _single_values(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _single_values(inner, (*path, key))
    elif value is not None and not isinstance(value, list):
        yield path, str(value).strip()


def _folders_of_lists(root: Path) -> Iterator[Path]:
    """The source, the folder above it, and the folders in those that have no images of their own.

    The lists beside a source that is itself one split may name other images of the same names.
    """
    is_one_split = splits_in(root.name) and not _subject_of(root.name)
    for home in dict.fromkeys([root] if is_one_split else [root, root.parent]):
        yield home
        for folder in sorted(path for path in folders_in(home) if not path.name.startswith(".")):
            if folder.name == "ImageSets":  # Pascal VOC's has a folder for each task
                yield from sorted(folder.glob("**/"))
            elif folder != root and _has_no_images(folder):
                yield folder


def _has_no_images(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        names = (entry.name.lower() for entry in entries)
        return not any(name in IMAGE_WORDS or is_spatial(extension_of(name)) for name in names)
    return False


def _can_be_list(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= MAX_LIST_BYTES


def _training_first(split: str) -> tuple[bool, str]:
    return split not in FOR_TRAINING, split


def _split_named(text: str) -> str:
    return split_in(text) or text.strip().lower()


def _splits_among(names: set[str], beside_pictures: bool) -> dict[str, str]:
    """The folders that are splits. Their siblings tell classes such as `train` and `test_tube`."""
    named = {name: "".join(splits_in(name)) for name in names if splits_in(name)}
    by_subject = defaultdict(set)
    for name, split in named.items():
        by_subject[_subject_of(name)].add(split)
    used, rest = set(named.values()), names - named.keys()
    if {"train", "val"} <= used and all(map(names_a_part, rest)):
        return named
    is_alone = not rest and not beside_pictures and len(used) == 1
    has_opposite = "invalid" in map(str.lower, rest)
    return {
        name: split
        for name, split in named.items()
        if len(by_subject[_subject_of(name)]) > 1
        or (split_in(name) and (is_alone or not (split in FOR_TRAINING or has_opposite)))
    }


def _path_parts(path: str) -> list[str]:
    return [part for part in fold_name(path).replace("\\", "/").split("/") if part.strip(".")]


def _listed_paths(file: Path) -> Iterator[list[str]]:
    """A line may go on with a label or a mask, and a name may have a space."""
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as texts:
        for line in (line for text in texts for line in text.splitlines()):
            yield from filter(None, map(_path_parts, {line.strip(), *line.split()[:1]}))


def _same_folder(listed: list[str], real: list[str]) -> bool:
    """A list may come from another machine, so only the ends of the two paths need agree."""
    for depth, pair in enumerate(zip(reversed(listed), reversed(real), strict=False)):
        if pair[0] != pair[1]:
            return depth > 0 and not any(map(split_in, pair))
    return True
