"""A COCO annotation file: its pictures, and for each a `boxes.json` in the picture's own pixels."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.errors import ShardpipeError, describe, printable
from shardpipe.formats.pictures.header import Header, picture_header
from shardpipe.packing.advice import Finding, advise
from shardpipe.packing.entry import Entry
from shardpipe.packing.files import Names, extension_of
from shardpipe.packing.labels import names_by_number
from shardpipe.packing.sample import COCO_BOXES, Collection, Members

MAX_PROBED = 100  # pictures that are looked for, to tell which folder holds them

_TURNED = Finding(
    "Pictures whose annotated width and height are those before their EXIF turn",
    "Their boxes were turned with them. If the boxes were drawn on the upright picture, swap "
    "width and height in the annotation file.",
)
_SCALED = Finding(
    "Pictures that are larger or smaller than their annotated width and height",
    "Their boxes were scaled to fit them.",
)

Object = dict[str, Any]  # of JSON


class CocoFile(NamedTuple):
    """A COCO annotation file, parsed."""

    path: Path
    images: list[Object]
    annotations: list[Object]
    categories: list[Object]


def read_coco(path: Path) -> CocoFile | None:
    """None for JSON of another kind, such as a manifest."""
    data = path.read_bytes()
    try:
        document = json.loads(data, object_hook=_without_outlines)
    except (ValueError, RecursionError) as error:
        if b'"file_name"' in data or b'"image_id"' in data:
            raise _bad(path, f"it is not JSON ({error}).") from None
        return None
    if not isinstance(document, dict) or "images" not in document:
        return None
    lists = {name: document.get(name) or [] for name in CocoFile._fields[1:]}
    for name, items in lists.items():
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise _bad(path, f'"{name}" must be a list of objects, not {str(items)[:40]}.')
    coco = CocoFile(path, **lists)
    if not coco.images:
        raise _bad(path, 'its "images" are empty, so there is nothing to pack.')
    if coco.annotations and not any("bbox" in annotation for annotation in coco.annotations):
        raise _bad(
            path,
            "no annotation has a bbox. Give a file of instances, or save captions as a "
            "metadata.jsonl with the columns file_name and text.",
        )
    return coco


def picture_folder(coco: CocoFile) -> Path:
    """Where most of the pictures are, among the places that datasets keep them."""
    beside = Path(os.path.abspath(coco.path)).parent
    parts = coco.path.stem.split("_")
    splits = ["_".join(parts[start:]) for start in range(len(parts))]  # instances_val2017
    inner = [form.format(split) for split in splits for form in ("{}", "images/{}", "{}/images")]
    folders = [top / name for top in (beside, beside.parent) for name in (*inner, "", "images")]
    folders = [folder for folder in (*folders, beside / "data") if folder.is_dir()]
    probed = [list(_spellings(image)) for image in coco.images[:MAX_PROBED]]

    def present(folder: Path) -> int:
        return sum(any(os.path.isfile(folder / name) for name in names) for names in probed)

    if not present(best := max(folders, key=present)):
        raise _bad(
            coco.path,
            f'its pictures, such as "{_file_name(coco.images[0])}", are not beside it. Give their '
            "folder with --images.",
        )
    return best


def coco_entries(coco: CocoFile, pictures: list[str], collection: Collection) -> list[Entry]:
    """An entry for each of the file's images that is among `pictures`."""
    by_image = defaultdict(list)
    for annotation in coco.annotations:
        by_image[str(annotation.get("image_id"))].append(annotation)
    names, entries, seen = Names(pictures), [], set()
    for image in coco.images:
        image_id, typed = str(image.get("id")), _file_name(image)
        if "id" not in image or image_id in seen:
            raise _bad(coco.path, f'each image needs an id of its own, and "{typed}" has {image_id}.')
        seen.add(image_id)
        if picture := next(filter(None, map(names.find, _spellings(image))), None):
            entries.append(entry := Entry.of(picture))
            entry.members[COCO_BOXES] = partial(
                _boxes_member, coco.path, image, by_image[image_id], extension_of(picture)
            )
        else:
            cause = f'its file_name, "{typed}", is not a picture in the folder.'
            collection.faults.append(describe(f"{coco.path}, image {image_id}", None, cause))
    try:
        numbered = {_whole(c, "id"): str(c.get("name", c["id"])) for c in coco.categories}
        collection.box_classes = names_by_number(numbered)
    except ValueError as error:
        collection.advice.append(printable(f"No class names were read from {coco.path}: {error}."))
    collection.advice += _advice(coco, seen)
    return entries


def _advice(coco: CocoFile, image_ids: set[str]) -> Iterator[str]:
    yield from advise(
        "Annotations whose image_id no image has",
        [_named(a) for a in coco.annotations if str(a.get("image_id")) not in image_ids],
        "They were not packed.",
    )
    yield from advise(
        "Crowd regions",
        [_named(a) for a in coco.annotations if _is_crowd(a)],
        f'They are no training boxes, and lie apart in {COCO_BOXES}, under "crowd".',
    )
    yield from advise(
        "Annotations with a segmentation or keypoints",
        [_named(a) for a in coco.annotations if a.get("segmentation") or a.get("keypoints")],
        "Only their boxes were packed.",
    )


def _without_outlines(item: Object) -> Object:
    """Outlines are most of a file, and as Python lists would take gigabytes."""
    if item.get("segmentation"):
        item["segmentation"] = True
    return item


def _file_name(image: Object) -> str:
    return str(image.get("file_name") or image.get("coco_url") or "")  # LVIS has only the URL


def _spellings(image: Object) -> Iterator[str]:
    """A file name, and then less and less of it: tools write paths of their own machine."""
    parts = [part for part in _file_name(image).replace("\\", "/").split("/") if part.strip(".")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _boxes_member(
    path: Path,
    image: Object,
    annotations: list[Object],
    extension: str,
    members: Members,
    found: list[Finding],
) -> bytes:
    header = picture_header(members[extension])
    try:
        frame = _frame(image, header) if annotations else _Frame(*header.upright[::-1])
    except ValueError as error:
        raise ValueError(f"{path}, image {image['id']}: {error}") from None
    found += [_TURNED] * (frame.orientation > 1) + [_SCALED] * (frame.scale != (1, 1))
    objects: Object = {"boxes": [], "labels": [], "areas": []}
    crowd: Object = {"boxes": [], "labels": [], "areas": []}
    for annotation in annotations:
        group = crowd if _is_crowd(annotation) else objects
        try:
            box = _bbox(annotation)
            group["boxes"].append(frame.place(*box))
            group["labels"].append(_whole(annotation, "category_id"))
            area = _number(annotation.get("area") or box[2] * box[3], "area")
            group["areas"].append(round(area * math.prod(frame.scale), 4))
        except ValueError as error:
            raise ValueError(f"{path}, {_named(annotation)}: {error}") from None
    document = {"format": "xywh", **objects, "image_id": image["id"], "crowd": crowd}
    return json.dumps(document).encode()


class _Frame(NamedTuple):
    """The picture as the annotation file knows it, and the way from there to the upright one."""

    width: float
    height: float
    orientation: int = 1  # EXIF's, if the boxes have yet to be turned
    scale: tuple[float, float] = (1, 1)  # of x and y, after the turn

    def place(self, x: float, y: float, width: float, height: float) -> list[float]:
        if self.orientation > 4:
            if x + width > self.width + 1 or y + height > self.height + 1:
                raise ValueError(
                    f"its bbox leaves the annotated {self.width:g}x{self.height:g}, which is the "
                    "picture before its EXIF turn. If it was drawn upright, swap width and height"
                )
            x = self.width - x - width if self.orientation in (7, 8) else x
            y = self.height - y - height if self.orientation in (6, 7) else y
            x, y, width, height = y, x, height, width
        if self.scale == (1, 1):
            return [x, y, width, height]
        sides = zip((x, y, width, height), self.scale * 2, strict=True)
        return [round(value * factor, 4) for value, factor in sides]


def _frame(image: Object, header: Header) -> _Frame:
    rows, columns = header.upright
    width, height = (_number(image.get(side) or 0, side) for side in ("width", "height"))
    if min(width, height) <= 0:  # some tools do not fill them in
        return _Frame(columns, rows)

    def has_shape(across: float, down: float) -> bool:
        """Give or take the pixel that a resize rounds away."""
        return abs(across * rows - down * columns) <= max(across, down, rows, columns)

    if has_shape(width, height):
        return _Frame(width, height, 1, (columns / width, rows / height))
    if header.orientation > 4 and has_shape(height, width):
        return _Frame(width, height, header.orientation, (columns / height, rows / width))
    raise ValueError(
        f"it is annotated as {width:g}x{height:g}, and the picture is {columns}x{rows}, so its "
        "boxes would not fit. Give the picture that was annotated, or correct width and height"
    )


def _bbox(annotation: Object) -> list[float]:
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"a bbox is [x, y, width, height], not {str(bbox)[:60]}")
    box = [_number(value, "bbox") for value in bbox]
    if min(box[2:]) < 0:
        raise ValueError(f"a bbox's width and height are at least 0, not {min(box[2:]):g}")
    return box


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its {name} needs a number, not {str(value)[:40]!r}")


def _whole(item: Object, name: str) -> int:
    value = item.get(name)
    number = _number(value, name)
    if not number.is_integer() or abs(number) >= 2**63:
        raise ValueError(f"its {name} needs a whole number, not {value}")
    return value if type(value) is int else int(number)


def _is_crowd(annotation: Object) -> bool:
    return any(annotation.get(name) in (1, "1") for name in ("iscrowd", "ignore"))


def _named(annotation: Object) -> str:
    number = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
    return f"{number} of image {annotation.get('image_id')}"


def _bad(path: Path, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{path}: {cause}"))
