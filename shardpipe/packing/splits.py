"""The splits that a source declares, of which `pack` takes one: by a column, lists or names.

A name stands for a split only if its other words say nothing of what an image shows. `val_images`
is a split, and `test_tube` a class.
"""

import json
import os
import posixpath
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.codecs.table import is_spatial
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.records import is_gap
from shardpipe.packing.collection import Collection, SourceOptions
from shardpipe.packing.files import extension_of, fold_name
from shardpipe.storage.locations.splits import FOR_TRAINING, spelling_in, splits_in, words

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
_SET_COLUMNS = ("set",), ("subset",)  # columns in which only some cells may name a split

Splits = frozenset[str]


class SplitDeclaration(NamedTuple):
    """One way in which a source says which splits each sample is in."""

    by: str  # such as 'its column "split"'
    splits: Sequence[Splits]  # empty for a sample of which it says nothing
    lists: Sequence[Path] = ()  # the files that say so, where others beside them may differ

    def separating(self) -> set[str]:
        """The splits that set some samples apart from others."""
        counts, listed = Counter(s for own in self.splits for s in own), sum(map(bool, self.splits))
        return {
            split
            for split, count in counts.items()
            if count < (listed if split in FOR_TRAINING else len(self.splits))
        }


def choose_split(
    declarations: Iterable[SplitDeclaration],
    pictures: list[str],
    options: SourceOptions,
    found: Collection,
) -> list[bool]:
    """Which samples are packed. The first of the declarations that parts them decides."""
    if options.allow_splits:
        return [True] * len(pictures)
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
        return [True] * len(pictures)

    declaration, splits = parting[0], parting[0].splits
    if not any(own & FOR_TRAINING for own in splits):  # then it is all that is not held out
        splits = [own or frozenset({"train"}) for own in splits]
    names = sorted(set[str]().union(*splits), key=_training_first)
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
    barred = {picture for picture, own in zip(pictures, splits, strict=True) if own & held_out}
    kept = [
        wanted in own and name not in barred for name, own in zip(pictures, splits, strict=True)
    ]
    others = [picture for picture, keep in zip(pictures, kept, strict=True) if not keep]
    found.ignored["samples of other splits"] = others
    return kept


def by_column(name: str, cells: Iterable[str], by: str = "") -> Iterator[SplitDeclaration]:
    """A column of splits' names, whatever its own; `is_valid` and its like; or `split` itself."""
    said, texts = words(name), []
    is_named = said in (("split",), ("partition",))
    flagged = split_in("_".join(said[1:])) if said[:1] == ("is",) else None
    for cell in cells:
        if not (is_named or flagged or is_gap(cell) or split_in(cell) or said[-1:] in _SET_COLUMNS):
            return
        texts.append("" if is_gap(cell) else cell)
    splits: dict[str, str | None]
    if flagged:
        other = "test" if flagged in FOR_TRAINING else "train"
        meanings = {"1": flagged, "true": flagged, "0": other, "false": other}
        splits = {text: meanings.get(text.lower()) for text in set(texts)}
    else:
        splits = {text: (_split_named if is_named else split_in)(text) for text in set(texts)}
    by = by or f'its column "{name}"'
    yield SplitDeclaration(by, [frozenset(filter(None, [splits[text]])) for text in texts])


def by_documents(count: int, read: Callable[[int], bytes]) -> Iterator[SplitDeclaration]:
    """The keys of the samples' own JSON count as columns. `read` gives that of one sample.

    All are read only if some, from all over the source, have such a key.
    """

    def cells(number: int) -> dict[tuple[str, ...], str]:
        with suppress(ValueError, RecursionError):  # it has none, or is refused when it is packed
            return dict(_single_values(json.loads(read(number))))
        return {}

    def declarations(path: tuple[str, ...], rows: list[Any]) -> Iterator[SplitDeclaration]:
        by = f'the key "{".".join(path)}" in the JSON of its samples'
        return by_column(path[-1], (row.get(path, "") for row in rows), by)

    probed = [cells(number) for number in range(0, count, max(1, count // PROBED))]
    paths = [
        path
        for path in dict.fromkeys(path for row in probed for path in row if path)
        if any(any(declaration.splits) for declaration in declarations(path, probed))
    ]
    if paths:
        rows = [{p: row[p] for p in paths if p in row} for row in map(cells, range(count))]
        for path in paths:
            yield from declarations(path, rows)


def by_lists(
    by: str, lists: dict[str, list[Path]], root: Path, pictures: list[str]
) -> SplitDeclaration:
    """Each split has folders of images, or files with an image's path or name on each line."""
    paths = [_path_parts(os.path.abspath(root / picture)) for picture in pictures]
    named = defaultdict(list)
    for number, path in enumerate(paths):
        named[path[-1]].append(number)
        named[posixpath.splitext(path[-1])[0]].append(number)
    splits: list[set[str]] = [set() for _ in pictures]
    for split, places in lists.items():
        for place in places:
            if place.is_dir():
                start = _path_parts(os.path.abspath(place))
                inside = [n for n, path in enumerate(paths) if path[: len(start)] == start]
            else:
                inside = [
                    number
                    for line in _listed_paths(place)
                    for number in named.get(line[-1], ())
                    if _same_folder(line[:-1], paths[number][:-1])
                ]
            for number in inside:
                splits[number].add(split)
    return SplitDeclaration(by, list(map(frozenset, splits)))


def by_loose_lists(root: Path, pictures: list[str]) -> Iterator[SplitDeclaration]:
    """Text files in or beside the source that have a split in their name, and list its images."""
    names = set(map(posixpath.basename, pictures))
    captions = names | {posixpath.splitext(name)[0] for name in names}
    for folder in _folders_of_lists(Path(os.path.abspath(root))):
        lists = defaultdict(list)
        stems = {name[:-4] for name in _names_in(folder) if name.endswith(".txt")}
        for path in sorted(folder / f"{stem}.txt" for stem in stems - captions):
            split = "".join(splits_in(re.sub("(?i)list", " ", path.stem)))
            if split and _can_be_list(path):
                lists[split].append(path)
        if files := sorted(path for paths in lists.values() for path in paths):
            by = f"the lists {abridge([os.path.relpath(path) for path in files], 4)}"
            first = sorted(lists[min(lists, key=_training_first)], key=lambda p: len(p.name))
            yield by_lists(by, lists, root, pictures)._replace(lists=first)


def _names_in(folder: Path) -> list[str]:
    """As plain text, since a `Path` for each caption would take longer than to read it."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def by_names(pictures: list[str]) -> Iterator[SplitDeclaration]:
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
    yield SplitDeclaration(by, [by_folder[posixpath.dirname(name)] for name in pictures])
    named = [split_in(posixpath.splitext(posixpath.basename(name))[0]) for name in pictures]
    if 2 * named.count(None) < len(named):
        yield SplitDeclaration(
            "the names of its files", [frozenset(filter(None, [s])) for s in named]
        )


def other_splits(path: Path) -> Iterator[Path]:
    """The same file or folder in the other splits: `train/a.csv` for `val/a.csv`."""
    path = Path(os.path.abspath(path))

    def name_of(place: Path) -> str:
        return place.stem if place.is_file() else place.name

    for place in (path, *path.parents)[:NEAR_LEVELS]:
        if own := splits_in(name := name_of(place)):
            with suppress(PermissionError):
                for other in sorted(place.parent.iterdir()):
                    is_other = splits_in(other.name) not in ((), own)
                    if is_other and _subject_of(name_of(other)) == _subject_of(name):
                        twin = other / path.relative_to(place)
                        if twin.is_dir() if path.is_dir() else twin.is_file():
                            yield twin


def split_in(name: str) -> str | None:
    """The split that a name stands for with no other subject: "val" for `val2017_images`."""
    return "".join(splits_in(name)) or None if not _subject_of(name) else None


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
        for folder in sorted(home.glob("[!.]*/")):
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
    for line in file.read_bytes().decode("utf-8-sig", "surrogateescape").splitlines():
        yield from filter(None, map(_path_parts, {line.strip(), *line.split()[:1]}))


def _same_folder(listed: list[str], real: list[str]) -> bool:
    """A list may come from another machine, so only the ends of the two paths need agree."""
    for depth, pair in enumerate(zip(reversed(listed), reversed(real), strict=False)):
        if pair[0] != pair[1]:
            return depth > 0 and not any(map(split_in, pair))
    return True
