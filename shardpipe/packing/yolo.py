"""YOLO folders: `labels/a.txt` for `images/a.jpg`, and the names of the classes."""

import os
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from shardpipe.codecs.text import read_text
from shardpipe.errors import ShardpipeError, printable
from shardpipe.formats.yolo import read_objects
from shardpipe.manifest.packed import YOLO_BOXES
from shardpipe.packing.advice import Finding, advise
from shardpipe.packing.entry import Entry, read_file
from shardpipe.packing.files import Names, stem_of
from shardpipe.packing.sample import Collection, Members
from shardpipe.packing.splits import split_in

LABEL_FOLDERS = {"images": "labels", "Images": "Labels", "JPEGImages": "labels"}
NAME_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")


def add_yolo_labels(root: Path, entries: list[Entry], collection: Collection) -> set[str]:
    """Give each picture its label file. Return the files accounted for, as paths from `root`."""
    root = Path(os.path.abspath(root))  # links stay, since `images` is often one
    label_folder = cache(lambda parent: _label_folder(root / parent))
    label_files = cache(lambda folder: Names(_text_files(folder)))
    labelled: list[tuple[Entry, Path]] = []
    backgrounds = []
    folders: dict[Path, Path] = {}  # each folder of labels, with the folder that holds `labels`
    for entry in entries:
        parent, _, name = entry.picture.rpartition("/")
        folder, home = label_folder(parent)
        folders[folder], find = home, label_files(folder).find
        if file := find(f"{stem_of(name)}.txt") or find(f"{name}.txt"):
            labelled.append((entry, folder / file))
        else:
            backgrounds.append(entry.picture)
    if entries and not labelled:
        raise ShardpipeError(
            f"--yolo finds no label file for any picture, such as {printable(backgrounds[0])}. "
            "The labels of images/a.jpg are in labels/a.txt, or in a.txt beside it."
        )

    descriptions = list(_descriptions(folders))
    keypoints = _bare_keypoints(_read_description(descriptions, collection))
    for entry, path in labelled:
        entry.members[YOLO_BOXES] = partial(_read_labels, path, keypoints)

    present = {folder / name for folder in folders for name in _text_files(folder)}
    unused = present - {path for _, path in labelled} - set(descriptions)
    orphans = sorted(os.path.relpath(path, root) for path in unused)
    collection.ignored["label files with no picture"] = orphans
    collection.advice += advise("Label files with no picture", orphans, "They were not packed.")
    collection.advice += advise(
        "Pictures with no label file", backgrounds, "They are backgrounds, with no boxes."
    )
    return {os.path.relpath(path, root) for path in (*present, *descriptions)}


def _label_folder(pictures: Path) -> tuple[Path, Path]:
    """The path with its last `images` replaced by `labels`, and the part before that.

    Where there is no such folder, the labels lie beside the pictures, as Darknet keeps them.
    """
    for folder in (pictures, *pictures.parents):
        if name := LABEL_FOLDERS.get(folder.name):
            if (folder.parent / name).is_dir():
                return folder.parent / name / pictures.relative_to(folder), folder.parent
            break
    return pictures, pictures.parent


def _text_files(folder: Path) -> list[str]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [name for name in names if name.lower().endswith(".txt") and not name.startswith(".")]


def _descriptions(folders: dict[Path, Path]) -> Iterator[Path]:
    """The files that may name the classes, the likeliest first."""
    homes = list(dict.fromkeys(folders.values()))
    homes += [home.parent for home in homes if split_in(home.name)]  # data/train/images
    places = dict.fromkeys([*folders, *(home / "labels" for home in homes), *homes])
    for place in places:
        yield from sorted(place.glob("*.y*ml"), key=lambda path: (path.stem != "data", path))
    for place in places:
        yield from filter(Path.is_file, (place / name for name in NAME_LISTS))


def _read_description(paths: Iterable[Path], collection: Collection) -> dict[str, Any]:
    """Set the class names from the first file that has them, and return all that it says."""
    for path in paths:
        try:
            text = read_text(read_file(path))
            if path.name in NAME_LISTS:
                description = {"names": [line.strip() for line in text.strip().splitlines()]}
            else:  # This loader builds only strings, so a class called `no` does not become False.
                description = yaml.load(text, yaml.BaseLoader)
            names = description.get("names") if isinstance(description, dict) else None
            if names and isinstance(names, list | dict):
                numbered = names.items() if isinstance(names, dict) else enumerate(names)
                collection.box_classes = {int(number): str(name) for number, name in numbered}
                return description
        except (ValueError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            collection.advice.append(printable(f"No class names were read from {path}: {cause}."))
    return {}


def _bare_keypoints(description: dict[str, Any]) -> int:
    """How many keypoints a line has, if they come without a visibility."""
    match description.get("kpt_shape"):
        case [str(count), "2"] if count.isdecimal():
            return int(count)
    return 0


def _read_labels(path: Path, keypoints: int, members: Members, found: list[Finding]) -> bytes:
    try:
        text = read_text(data := read_file(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if keypoints:
        text = "".join(_with_visibility(line, keypoints) + "\n" for line in text.splitlines())
        data = text.encode()
    try:
        read_objects(text)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    return data


def _with_visibility(line: str, keypoints: int) -> str:
    """Away from its data.yaml, a line of bare keypoints would be taken for a polygon."""
    cells = line.split()
    if len(cells) != 5 + 2 * keypoints:
        return line
    points = zip(cells[5::2], cells[6::2], strict=True)
    marked = ["0 0 0" if "-" in (x[0], y[0]) else f"{x} {y} 2" for x, y in points]
    return " ".join(cells[:5] + marked)
