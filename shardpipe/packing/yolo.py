"""YOLO folders: `labels/a.txt` for `images/a.jpg`, and the names of the classes."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from shardpipe.codecs.text import read_text
from shardpipe.errors import printable
from shardpipe.formats.yolo import read_objects
from shardpipe.packing.advice import Finding, advise
from shardpipe.packing.entry import Entry, read_file
from shardpipe.packing.files import Names, stem_of
from shardpipe.packing.labels import names_by_number
from shardpipe.packing.sample import YOLO_BOXES, Collection, Members
from shardpipe.packing.splits import split_in

LABEL_FOLDERS = {"images": "labels", "Images": "Labels"}
NAME_LISTS = ("classes.txt", "classes.names", "obj.names")
MAX_PROBED = 100  # label files that are read to tell whether they are YOLO's

_NUMBERS = re.compile(rb"\d[\d.e+-]*([ \t,]+[-+.]*\d[\d.e+-]*){4}", re.I)


def add_yolo_labels(root: Path, entries: list[Entry], collection: Collection) -> set[str]:
    """Give each picture its label file. Return the files accounted for, as paths from `root`.

    There are none if this is no YOLO folder.
    """
    root = Path(os.path.abspath(root))  # links stay, since `images` is often one
    listing = cache(_text_files)
    finder = cache(lambda folder: Names(listing(folder)))
    label_folder = cache(lambda folder: _label_folder(root / folder))
    labelled: list[tuple[Entry, Path]] = []
    folders: dict[Path, Path] = {}  # each folder of labels, with the folder that holds `labels`
    for entry in entries:
        parent, _, name = entry.picture.rpartition("/")
        if found := label_folder(parent):
            folder, folders[folder] = found
            if file := finder(folder).find(f"{stem_of(name)}.txt") or finder(folder).find(
                f"{name}.txt"
            ):
                labelled.append((entry, folder / file))
    paths = [path for _, path in labelled]
    if not _are_yolo(paths):
        return set()

    descriptions = list(_descriptions(folders))
    description = _read_description(descriptions, collection)
    keypoints = _bare_keypoints(description)
    for entry, path in labelled:
        entry.members[YOLO_BOXES] = partial(_read_labels, path, keypoints)

    present = {folder / name for folder in folders for name in listing(folder)}
    orphans = sorted(os.path.relpath(path, root) for path in present - {*paths, *descriptions})
    collection.ignored["label files with no picture"] = orphans
    collection.advice += advise(
        "Label files that have no picture, and were not packed",
        orphans,
        "labels/a.txt belongs to images/a.jpg. A picture with no label file is a background.",
    )
    return {os.path.relpath(path, root) for path in (*present, *descriptions)}


def _label_folder(pictures: Path) -> tuple[Path, Path] | None:
    """The path with its last `images` replaced by `labels`, and the part before that."""
    for folder in (pictures, *pictures.parents):
        if labels := LABEL_FOLDERS.get(folder.name):
            return folder.parent / labels / pictures.relative_to(folder), folder.parent
    return None


def _text_files(folder: Path) -> list[str]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [name for name in names if name.lower().endswith(".txt") and not name.startswith(".")]


def _are_yolo(paths: list[Path]) -> bool:
    """A folder named labels may as well hold captions, class numbers or KITTI's rows."""
    lines = list(islice(_first_lines(paths), MAX_PROBED))
    return any(map(_NUMBERS.match, lines)) if lines else bool(paths)


def _first_lines(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with suppress(ValueError):  # it is reported with its sample
            # Without their NULs and byte-order mark, UTF-16 files are known too, and then refused.
            data = read_file(path).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").strip()
            yield from data.splitlines()[:2]


def _descriptions(folders: dict[Path, Path]) -> Iterator[Path]:
    """The files that may name the classes, the likeliest first."""
    homes = list(dict.fromkeys(folders.values()))
    homes += [home.parent for home in homes if split_in(home.name)]  # data/train/images
    for home in homes:
        yield from sorted(home.glob("*.y*ml"), key=lambda path: (path.stem != "data", path))
    for folder in (*homes, *(home / "labels" for home in homes), *folders):
        yield from filter(Path.is_file, (folder / name for name in NAME_LISTS))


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
                collection.box_classes = names_by_number({int(n): str(s) for n, s in numbered})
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
