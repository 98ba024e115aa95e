"""The splits that a source declares, of which `pack` takes one: by a column, lists or names."""

import os
import posixpath
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.records import is_gap
from shardpipe.packing.files import folded
from shardpipe.packing.sample import Collection, SourceOptions
from shardpipe.packing.words import names_a_part, subject_of
from shardpipe.storage.locations.splits import FOR_TRAINING, splits_in, words

NEAR = 3  # how many names from the end of a path may be that of its split
_SETS = ("set",), ("subset",)  # columns in which only some cells may name a split

Splits = frozenset[str]


class Division(NamedTuple):
    """One way in which a source says which splits each sample is in."""

    by: str  # such as 'its column "split"'
    splits: Sequence[Splits]  # empty for a sample of which it says nothing
    lists: Sequence[Path] = ()  # the files that say so, where others beside them may differ

    def partial(self) -> set[str]:
        """The splits that set some samples apart from others."""
        counts, listed = Counter(s for own in self.splits for s in own), sum(map(bool, self.splits))
        return {
            split
            for split, count in counts.items()
            if count < (listed if split in FOR_TRAINING else len(self.splits))
        }


def choose_split(
    divisions: Iterable[Division], pictures: list[str], options: SourceOptions, found: Collection
) -> list[bool]:
    """Which samples are packed. The first of the divisions that parts them decides."""
    if options.allow_splits:
        return [True] * len(pictures)
    wanted = options.split and _split_named(options.split)
    if options.split and os.path.isfile(options.split):
        wanted = "listed"
        divisions = [by_lists(options.split, {wanted: [Path(options.split)]}, found.root, pictures)]
    divisions = list(divisions)
    if not (parting := [division for division in divisions if division.partial()]):
        if wanted and not any(wanted in own for each in divisions for own in each.splits):
            raise ShardpipeError(printable(f"--split {options.split} finds no sample."))
        return [True] * len(pictures)

    division, splits = parting[0], parting[0].splits
    if not any(own & FOR_TRAINING for own in splits):  # then it is all that is not held out
        splits = [own or frozenset({"train"}) for own in splits]
    names = sorted(set[str]().union(*splits), key=lambda name: (name != "train", name))
    way_out = f"--split {shlex.quote(names[0])}"
    if is_unclear := bool(division.lists) and sum(bool(each.lists) for each in parting) > 1:
        way_out = f"--split {shlex.quote(os.path.relpath(division.lists[0]))} or another list"
    if not wanted or wanted not in names or is_unclear:
        raise ShardpipeError(
            printable(
                f"The source holds the splits {abridge(names)}, by {division.by}, which would all "
                f"end up in training. Pack one at a time, with {way_out}, or pass --allow-splits "
                "to pack them together."
            )
        )
    held_out = division.partial() - FOR_TRAINING if wanted == "train" else set()
    barred = {picture for picture, own in zip(pictures, splits, strict=True) if own & held_out}
    kept = [
        wanted in own and name not in barred for name, own in zip(pictures, splits, strict=True)
    ]
    others = [picture for picture, keep in zip(pictures, kept, strict=True) if not keep]
    found.ignored["samples of other splits"] = others
    return kept


def by_column(name: str, cells: Iterable[str]) -> Iterator[Division]:
    """A column of splits' names, whatever its own; `is_valid` and its like; or `split` itself."""
    by, said, texts = f'its column "{name}"', words(name), []
    is_named = said in (("split",), ("partition",))
    flagged = split_in("_".join(said[1:])) if said[:1] == ("is",) else None
    for cell in cells:
        if not (is_named or flagged or is_gap(cell) or split_in(cell) or said[-1:] in _SETS):
            return
        texts.append("" if is_gap(cell) else cell.lower())
    splits: dict[str, str | None]
    if flagged:
        other = "test" if flagged in FOR_TRAINING else "train"
        splits = {"1": flagged, "true": flagged, "0": other, "false": other}
    else:
        splits = {text: (_split_named if is_named else split_in)(text) for text in set(texts)}
    yield Division(by, [frozenset(filter(None, [splits.get(text)])) for text in texts])


def by_lists(by: str, lists: dict[str, list[Path]], root: Path, pictures: list[str]) -> Division:
    """Each split has folders of pictures, or files with a picture's path or name on each line."""
    paths = [_parts(os.path.abspath(root / picture)) for picture in pictures]
    named = defaultdict(list)
    for number, path in enumerate(paths):
        named[path[-1]].append(number)
        named[posixpath.splitext(path[-1])[0]].append(number)
    splits: list[set[str]] = [set() for _ in pictures]
    for split, places in lists.items():
        for place in places:
            if place.is_dir():
                start = _parts(os.path.abspath(place))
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
    return Division(by, list(map(frozenset, splits)))


def by_loose_lists(root: Path, pictures: list[str]) -> Iterator[Division]:
    """Darknet's train.txt and valid.txt, and Pascal VOC's ImageSets."""
    root = Path(os.path.abspath(root))
    homes = [root] if splits_in(root.name) and not subject_of(root.name) else [root, root.parent]
    for home in homes:
        for folder in home, home / "meta", *sorted(home.glob("ImageSets/**/")):
            files = [path for path in sorted(folder.glob("*.txt")) if split_in(path.stem)]
            lists = defaultdict(list)
            for path in filter(Path.is_file, files):
                lists[_split_named(path.stem)].append(path)
            if lists:
                by = f"the lists {abridge([os.path.relpath(path) for path in files], 4)}"
                first = lists.get("train") or files
                yield by_lists(by, lists, root, pictures)._replace(lists=first)


def by_names(pictures: list[str]) -> Iterator[Division]:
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
    yield Division(by, [by_folder[posixpath.dirname(name)] for name in pictures])
    named = [split_in(posixpath.splitext(posixpath.basename(name))[0]) for name in pictures]
    if 2 * named.count(None) < len(named):
        yield Division("the names of its files", [frozenset(filter(None, [s])) for s in named])


def other_splits(path: Path) -> Iterator[Path]:
    """The same file or folder in the other splits: `train/a.csv` for `val/a.csv`."""
    path = Path(os.path.abspath(path))

    def name_of(place: Path) -> str:
        return place.stem if place.is_file() else place.name

    for place in (path, *path.parents)[:NEAR]:
        if own := splits_in(name := name_of(place)):
            with suppress(PermissionError):
                for other in sorted(place.parent.iterdir()):
                    is_other = splits_in(other.name) not in ((), own)
                    if is_other and subject_of(name_of(other)) == subject_of(name):
                        twin = other / path.relative_to(place)
                        if twin.is_dir() if path.is_dir() else twin.is_file():
                            yield twin


def split_in(name: str) -> str | None:
    """The split that a name stands for with no other subject: "val" for `val2017_images`."""
    return "".join(splits_in(name)) or None if not subject_of(name) else None


def _split_named(text: str) -> str:
    return split_in(text) or text.strip().lower()


def _splits_among(names: set[str], beside_pictures: bool) -> dict[str, str]:
    """The folders that are splits. Their siblings tell classes such as `train` and `test_tube`."""
    named = {name: "".join(splits_in(name)) for name in names if splits_in(name)}
    by_subject = defaultdict(set)
    for name, split in named.items():
        by_subject[subject_of(name)].add(split)
    used, rest = set(named.values()), names - named.keys()
    if {"train", "val"} <= used and all(map(names_a_part, rest)):
        return named
    is_alone = not rest and not beside_pictures and len(used) == 1
    has_opposite = "invalid" in map(str.lower, rest)
    return {
        name: split
        for name, split in named.items()
        if len(by_subject[subject_of(name)]) > 1
        or (split_in(name) and (is_alone or not (split in FOR_TRAINING or has_opposite)))
    }


def _parts(path: str) -> list[str]:
    return [part for part in folded(path).replace("\\", "/").split("/") if part.strip(".")]


def _listed_paths(file: Path) -> Iterator[list[str]]:
    """A line may go on with a label or a mask, and a name may have a space."""
    for line in file.read_bytes().decode("utf-8-sig", "surrogateescape").splitlines():
        yield from filter(None, map(_parts, {line.strip(), *line.split()[:1]}))


def _same_folder(listed: list[str], real: list[str]) -> bool:
    """A list may come from another machine, so only the ends of the two paths need agree."""
    for depth, pair in enumerate(zip(reversed(listed), reversed(real), strict=False)):
        if pair[0] != pair[1]:
            return depth > 0 and not any(map(split_in, pair))
    return True
