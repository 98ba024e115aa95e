"""YOLO folders: `labels/a.txt` for `images/a.jpg`, and what data.yaml declares."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml  # type: ignore[import-untyped, unused-ignore]

from shardpipe.codecs.documents import read_text
from shardpipe.codecs.yolo import read_objects, write_objects
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.format import YOLO_BOXES
from shardpipe.packing.collection import Collection, Members, note_count
from shardpipe.packing.files import FoundFile, NameMatcher, entries_in, read_file, stem_of
from shardpipe.packing.keypoints import record_keypoints
from shardpipe.packing.splits import NEAR_LEVELS, SplitDeclaration, by_lists, split_in
from shardpipe.packing.spool import Lookup, Spool

LABEL_FOLDERS = {"images": "labels", "Images": "Labels", "JPEGImages": "labels"}
NAME_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")


class _LabelFormat(NamedTuple):
    """What a dataset says of its label files."""

    names: dict[int, str]
    classes: range | None  # from `nc`, where there are no names
    keypoints: int | None  # None where there is no data.yaml to say
    values: int | None  # of each keypoint
    mirror: list[int] | None  # from `flip_idx`


def add_yolo_labels(
    root: Path, entries: Sequence[FoundFile], collection: Collection
) -> tuple[Iterator[FoundFile], Lookup[None]]:
    """The entries with their label files, and the files accounted for, as paths from `root`."""
    root = Path(os.path.abspath(root))  # links stay, since `images` is often one
    pictures = Spool(entry.picture for entry in entries)
    parents = dict.fromkeys(map(posixpath.dirname, pictures))
    places = {parent: _label_folder(root / parent) for parent in parents}
    folders = dict(places.values())  # each folder of labels, with the folder that holds `labels`
    numbers = {folder: number for number, folder in enumerate(folders)}
    files = NameMatcher(
        f"{n}/{name}" for folder, n in numbers.items() for name in _text_files(folder)
    )

    def find_labels(picture: str) -> str | None:
        parent, name = posixpath.split(picture)
        start = numbers[folder := places[parent][0]]
        file = files.find(f"{start}/{stem_of(name)}.txt") or files.find(f"{start}/{name}.txt")
        return file and os.path.join(folder, posixpath.basename(file))

    labels = Spool(map(find_labels, pictures))
    backgrounds = Spool(name for name, path in zip(pictures, labels, strict=True) if not path)
    if entries and not any(labels):
        raise ShardpipeError(
            f"--yolo finds no label file for any picture, such as {printable(backgrounds[0])}. "
            "The labels of images/a.jpg are in labels/a.txt, or in a.txt beside it."
        )

    descriptions = list(_find_descriptions(folders))
    declared = _read_descriptions(descriptions)
    collection.box_classes = declared.names
    collection.roles[YOLO_BOXES] = {"kind": "boxes", "format": "yolo"}
    if declared.keypoints:
        record_keypoints(collection, YOLO_BOXES, declared.keypoints, declared.mirror)

    def give(entry: FoundFile, path: str | None) -> FoundFile:
        if path:
            entry.members[YOLO_BOXES] = partial(_read_labels, Path(path), declared)
        return entry

    present = Spool(
        os.path.join(folder, name) for folder in folders for name in _text_files(folder)
    )
    used = Lookup.of(chain(filter(None, labels), map(str, descriptions)))
    orphans = Spool(os.path.relpath(path, root) for path in present if path not in used)
    collection.ignored["label files with no picture"] = orphans
    collection.advice += note_count(
        "Pictures with no label file", backgrounds, "They are backgrounds, with no boxes."
    )
    known = (os.path.relpath(path, root) for path in chain(present, map(str, descriptions)))
    return map(give, entries, labels), Lookup.of(known)


def declared_splits(root: Path, pictures: Sequence[str]) -> Iterator[SplitDeclaration]:
    """The folders and lists that a data.yaml in or above the folder names for each split."""
    root = Path(os.path.abspath(root))
    for home in (root, *root.parents)[:NEAR_LEVELS]:
        for file in _yaml_files(home):
            with suppress(ShardpipeError):  # --yolo refuses it, and otherwise it may be anything
                said = _read_yaml(file)
                bases = home / str(said.get("path", "")), home
                lists = {s: list(_find_paths(said.get(s), bases)) for s in ("train", "val", "test")}
                named = [os.path.relpath(path) for paths in lists.values() for path in paths]
                if named:
                    by = f"{os.path.relpath(file)} ({', '.join(named)})"
                    yield by_lists(by, lists, root, pictures)


def _find_paths(value: Any, bases: Iterable[Path]) -> Iterator[Path]:
    """A path may be of another machine, or start with Roboflow's "../", so its end is enough."""
    for text in value if isinstance(value, list) else [value]:
        parts = text.replace("\\", "/").split("/") if isinstance(text, str) else []
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        paths = (base / end for end in ends if end for base in bases)
        if path := next(filter(os.path.exists, paths), None):
            yield path


def _label_folder(pictures: Path) -> tuple[Path, Path]:
    """The path with its last `images` replaced by `labels`, and the part before that.

    Where there is no such folder, the labels lie beside the images, as Darknet keeps them.
    """
    for folder in (pictures, *pictures.parents):
        if name := LABEL_FOLDERS.get(folder.name):
            if (folder.parent / name).is_dir():
                return folder.parent / name / pictures.relative_to(folder), folder.parent
            break
    return pictures, pictures.parent


def _text_files(folder: Path) -> Iterator[str]:
    if folder.is_dir():
        with os.scandir(folder) as entries:
            names = (entry.name for entry in entries if not entry.name.startswith("."))
            yield from (name for name in names if name.lower().endswith(".txt"))


def _find_descriptions(folders: dict[Path, Path]) -> Iterator[Path]:
    """The files that may name the classes, the likeliest first."""
    homes = list(dict.fromkeys(folders.values()))
    homes += [home.parent for home in homes if split_in(home.name)]  # data/train/images
    places = dict.fromkeys([*folders, *(home / "labels" for home in homes), *homes])
    for place in places:
        yield from _yaml_files(place)
    for place in places:
        yield from filter(Path.is_file, (place / name for name in NAME_LISTS))


def _yaml_files(folder: Path) -> list[Path]:
    names = (entry.name for entry in entries_in(folder) if entry.name.endswith("ml"))
    files = filter(Path.is_file, (folder / n for n in names if fnmatchcase(n, "[!.]*.y*ml")))
    return sorted(files, key=lambda path: (path.stem != "data", path))


def _read_yaml(path: Path) -> dict[str, Any]:
    try:  # This loader builds only strings, so a class called `no` does not become False.
        said = yaml.load(read_text(read_file(path)), yaml.BaseLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise _unreadable(path, error) from None
    return said if isinstance(said, dict) else {}


def _read_descriptions(paths: Iterable[Path]) -> _LabelFormat:
    """Each thing is taken from the first file that says it."""
    names: dict[int, str] = {}
    classes, keypoints, values, mirror = None, None, None, None
    for path in paths:
        try:
            if path.name in NAME_LISTS:
                lines = read_text(read_file(path)).strip().splitlines()
                names = dict(enumerate(map(str.strip, lines)))
            elif said := _declarations(path):
                rivals = [] if path.stem == "data" else _yaml_files(path.parent)
                if other := next((p for p in rivals if _declarations(p) not in ({}, said)), None):
                    cause = f"{path} and {other.name} differ. Name the right one data.yaml."
                    raise ShardpipeError(printable(cause))
                if keypoints is None:
                    keypoints, values = map(int, said.get("kpt_shape") or (0, 3))
                    classes = range(int(said["nc"])) if "nc" in said else None
                    with suppress(LookupError, TypeError, ValueError):  # only a flip needs it
                        mirror = list(map(int, said["flip_idx"]))
                if values not in (2, 3) or keypoints < 0:
                    raise ValueError("kpt_shape is a count of keypoints, and then 2 or 3")
                if isinstance(given := said.get("names"), list | dict):
                    numbered = given.items() if isinstance(given, dict) else enumerate(given)
                    names = {int(number): str(name) for number, name in numbered}
        except (TypeError, ValueError) as error:
            raise _unreadable(path, error) from None
        if names:
            break
    return _LabelFormat(names, classes, keypoints, values, mirror)


def _declarations(path: Path) -> dict[str, Any]:
    said = _read_yaml(path)
    return {name: said[name] for name in ("names", "nc", "kpt_shape", "flip_idx") if name in said}


def _unreadable(path: Path, error: Exception) -> ShardpipeError:
    cause = " ".join(str(error).split())
    return ShardpipeError(printable(f"{path}: {cause}. Correct it, or move it away."))


def _read_labels(path: Path, declared: _LabelFormat, members: Members) -> bytes:
    """The file as it is, unless it would read otherwise away from its data.yaml."""
    try:
        text = read_text(data := read_file(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    try:
        objects = read_objects(text, declared.keypoints, declared.values)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    classes = declared.names or declared.classes
    for each in objects:
        if classes and each.label not in classes:
            raise ValueError(f"{path}: class {each.label} is none of the {len(classes)} declared")
        x0, y0, x1, y1 = each.corners
        if max(x0, y0) > 1 or min(x1, y1) < 0:
            raise ValueError(
                f"{path}: a box of class {each.label} lies outside the picture. Coordinates are "
                "shares of the upright picture's width and height"
            )
    with suppress(ValueError):
        if list(read_objects(text)) == list(objects):
            return data
    return write_objects(objects).encode()
