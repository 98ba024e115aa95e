"""A COCO annotation file: the images that it lists, and each one's `boxes.json`.

The boxes are stored in the pixels of the upright image.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.header import picture_header
from shardpipe.errors import ShardpipeError, describe, printable
from shardpipe.geometry import same_ratio
from shardpipe.manifest.format import COCO_BOXES
from shardpipe.packing.collection import Collection, Members, SourceOptions, note_count
from shardpipe.packing.files import FoundFile, NameMatcher, extension_of

MAX_PROBED = 100  # images that are looked for, to tell which folder holds them

JsonObject = dict[str, Any]  # of JSON


class CocoFile(NamedTuple):
    """A COCO annotation file, parsed."""

    path: Path
    images: list[JsonObject]
    annotations: list[JsonObject]
    categories: list[JsonObject]


def read_coco(path: Path) -> CocoFile | None:
    """None for JSON of another kind, such as a manifest."""
    data = path.read_bytes()
    try:
        document = json.loads(data, object_hook=_without_outlines)
    except (ValueError, RecursionError) as error:
        if b'"file_name"' in data or b'"image_id"' in data:
            raise _file_error(path, f"it is not JSON ({error}).") from None
        return None
    if isinstance(document, list) and b'"image_id"' in data:  # a detector's results
        raise _file_error(path, 'it is a list, and a COCO file is an object with "images".')
    if not isinstance(document, dict) or "images" not in document:
        return None
    lists = {name: document.get(name) or [] for name in CocoFile._fields[1:]}
    for name, items in lists.items():
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise _file_error(path, f'"{name}" must be a list of objects, not {str(items)[:40]}.')
    coco = CocoFile(path, **lists)
    if not coco.images:
        raise _file_error(path, 'its "images" are empty, so there is nothing to pack.')
    if any("segments_info" in annotation for annotation in coco.annotations):
        raise _file_error(
            path,
            "it is a panoptic file, whose labels are pictures. Pack the folder of images with "
            "--mask and the path of those, or give the file of instances for boxes.",
        )
    if coco.annotations and not any("bbox" in annotation for annotation in coco.annotations):
        raise _file_error(
            path,
            "no annotation has a bbox. Give a file of instances, or save captions as a "
            "metadata.jsonl with the columns file_name and text.",
        )
    return coco


def find_image_folder(coco: CocoFile) -> Path:
    """Where most of the images are, among the places that datasets keep them."""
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
        raise _file_error(
            coco.path,
            f'its pictures, such as "{_file_name(coco.images[0])}", are not beside it. Give their '
            "folder with --images.",
        )
    return best


def coco_entries(
    coco: CocoFile, pictures: list[str], options: SourceOptions, collection: Collection
) -> list[FoundFile]:
    """An entry for each of the file's images that is among `pictures`."""
    _settle_crowds(coco, options.crowds)
    try:
        classes = {
            _whole_number(each, "id"): str(each.get("name", each["id"])) for each in coco.categories
        }
    except ValueError as error:
        raise _file_error(coco.path, f"a category is at fault: {error}.") from None
    collection.box_classes = classes
    collection.roles[COCO_BOXES] = {"kind": "boxes", "format": "xywh"}
    read = partial(_make_boxes_member, coco.path, classes, options.boxes_on)
    by_image = defaultdict(list)
    for annotation in coco.annotations:
        by_image[str(annotation.get("image_id"))].append(annotation)
    names, images = NameMatcher(pictures), _index_by_id(coco)
    found = {n: next(filter(None, map(names.find, _spellings(i))), None) for n, i in images.items()}
    claims = defaultdict(set)  # the file names that lead to each image
    for image_id, picture in found.items():
        claims[picture].add(next(_spellings(images[image_id]), ""))
    entries = []
    for image_id, image in images.items():
        picture = found[image_id]
        # Of day/1.jpg and night/1.jpg, neither may settle for a bare 1.jpg.
        if picture and (len(claims[picture]) == 1 or picture == next(_spellings(image))):
            entries.append(entry := FoundFile.of(picture))
            entry.members[COCO_BOXES] = partial(
                read, image, by_image[image_id], extension_of(picture)
            )
        else:
            cause = f'its file_name, "{_file_name(image)}", is not a picture in the folder.'
            collection.faults.append(describe(f"{coco.path}, image {image_id}", None, cause))
    unlisted = [picture for picture in pictures if picture not in claims]
    collection.ignored["pictures that the annotation file does not list"] = unlisted
    collection.ignored["annotations whose image_id no image has"] = [
        _describe_annotation(each)
        for each in coco.annotations
        if str(each.get("image_id")) not in images
    ]
    collection.advice += note_count(
        "Crowd regions",
        [_describe_annotation(each) for each in coco.annotations if _is_crowd(each)],
        f'They are no training boxes, and lie apart in {COCO_BOXES}, under "crowd".',
    )
    return entries


def _settle_crowds(coco: CocoFile, crowds: str | None) -> None:
    """CVAT sets `iscrowd` on every mask, to say how it is stored. Its `attributes` give it away."""
    for each in coco.annotations:
        attributes = each.get("attributes")
        is_cvat = isinstance(attributes, dict) and "occluded" in attributes
        if crowds == "objects" or (not crowds and is_cvat and each.get("segmentation") == "mask"):
            each["iscrowd"] = 0
    count = sum(map(_is_crowd, coco.annotations))
    if not crowds and 2 * count > len(coco.annotations):
        raise _file_error(
            coco.path,
            f"{count:,} of its {len(coco.annotations):,} annotations are marked as crowds, which "
            "are no training boxes. Some tools mark every mask so: then pass --crowds objects. If "
            "they are crowds, pass --crowds apart.",
        )


def _index_by_id(coco: CocoFile) -> dict[str, JsonObject]:
    """Ids are compared as text, since some tools write 7 in one list and "7" in the other."""
    images: dict[str, JsonObject] = {}
    for image in coco.images:
        if "id" not in image or images.setdefault(str(image["id"]), image) is not image:
            cause = f'"{_file_name(image)}" has {image.get("id", "none")}'
            raise _file_error(coco.path, f"each image needs an id of its own, and {cause}.")
    return images


def _without_outlines(item: JsonObject) -> JsonObject:
    """Outlines are most of a file, and as Python lists would take gigabytes."""
    if outline := item.get("segmentation"):
        if item.get("bbox") in (None, [], [0, 0, 0, 0]) and (box := _outline_box(outline)):
            item["bbox"] = box
        item["segmentation"] = "mask" if isinstance(outline, dict) else "polygon"
    return item


def _file_name(image: JsonObject) -> str:
    return str(image.get("file_name") or image.get("coco_url") or "")  # LVIS has only the URL


def _spellings(image: JsonObject) -> Iterator[str]:
    """A file name, and then less and less of it: tools write paths of their own machine."""
    parts = [part for part in _file_name(image).replace("\\", "/").split("/") if part.strip(".")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _file_error(path: Path, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{path}: {cause}"))


def _make_boxes_member(
    path: Path,
    classes: Container[int],
    drawn_on: str | None,
    image: JsonObject,
    annotations: list[JsonObject],
    extension: str,
    members: Members,
) -> bytes:
    """`members[extension]` is the image, and `drawn_on` the value of --boxes-on."""
    header = picture_header(members[extension])
    try:
        frame = (
            _match_annotated_size(image, header, drawn_on)
            if annotations
            else _AnnotatedImage(*header.upright[::-1])
        )
    except ValueError as error:
        raise ValueError(f"{path}, image {image['id']}: {error}") from None
    objects: JsonObject = {"boxes": [], "labels": []}
    crowd: JsonObject = {"boxes": [], "labels": []}
    for annotation in annotations:
        group = crowd if _is_crowd(annotation) else objects
        try:
            group["boxes"].append(frame.place(*_bbox(annotation)))
            group["labels"].append(label := _whole_number(annotation, "category_id"))
            if classes and label not in classes:
                raise ValueError(f"its category_id, {label}, is none of the file's categories")
        except ValueError as error:
            raise ValueError(f"{path}, {_describe_annotation(annotation)}: {error}") from None
    document = {"format": "xywh", **objects, "image_id": image["id"], "crowd": crowd}
    return json.dumps(document).encode()


class _AnnotatedImage(NamedTuple):
    """The image as the annotation file knows it, and the way from there to the upright one."""

    width: float
    height: float
    orientation: int = 1  # EXIF's, if the boxes have yet to be turned
    scale: tuple[float, float] = (1, 1)  # of x and y, after the turn

    def place(self, x: float, y: float, width: float, height: float) -> list[float]:
        if x > self.width or y > self.height or min(x + width, y + height) < 0:
            raise ValueError(f"its bbox lies outside the picture, {self.width:g}x{self.height:g}")
        if self.orientation > 4 and (x + width > self.width + 1 or y + height > self.height + 1):
            raise ValueError(
                f"its bbox leaves the annotated {self.width:g}x{self.height:g}, which is the "
                "picture before its EXIF turn. If it was drawn upright, swap width and height"
            )
        x = self.width - x - width if self.orientation in (2, 3, 7, 8) else x
        y = self.height - y - height if self.orientation in (3, 4, 6, 7) else y
        if self.orientation > 4:
            x, y, width, height = y, x, height, width
        if self.scale == (1, 1):
            return [x, y, width, height]
        sides = zip((x, y, width, height), self.scale * 2, strict=True)
        return [round(value * factor, 4) for value, factor in sides]


def _match_annotated_size(
    image: JsonObject, header: Header, drawn_on: str | None
) -> _AnnotatedImage:
    """The annotated size mostly shows whether boxes were drawn before the EXIF turn."""
    rows, columns = header.upright
    width, height = (_number(image.get(side) or 0, side) for side in ("width", "height"))
    turn, frames = header.orientation, {}
    for name, orientation in {"upright": 1, "stored": turn}.items():
        sides = (rows, columns) if orientation > 4 else (columns, rows)
        size = (width, height) if min(width, height) > 0 else sides  # some tools leave them out
        if same_ratio(size, sides):
            across, down = size[::-1] if orientation > 4 else size
            frames[name] = _AnnotatedImage(
                size[0], size[1], orientation, (columns / across, rows / down)
            )
    if len(set(frames.values())) == 1:
        return frames.popitem()[1]
    if frames and drawn_on:
        return frames[drawn_on]
    if frames:
        raise ValueError(
            "its EXIF tag turns the picture, and its annotated size fits either way. Say which "
            "picture the boxes were drawn on, with --boxes-on upright or --boxes-on stored"
        )
    raise ValueError(
        f"it is annotated as {width:g}x{height:g}, and the picture is {columns}x{rows}, so its "
        "boxes would not fit. Give the picture that was annotated, or correct width and height"
    )


def _bbox(annotation: JsonObject) -> list[float]:
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"a bbox is [x, y, width, height], not {str(bbox)[:60]}")
    box = [_number(value, "bbox") for value in bbox]
    if min(box[2:]) < 0:
        raise ValueError(f"a bbox's width and height are at least 0, not {min(box[2:]):g}")
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    if not degrees or annotation.get("segmentation"):  # then the box is that of the outline
        return box
    # CVAT writes a box as it was before its turn about its centre.
    angle, (x, y, width, height) = math.radians(_number(degrees, "rotation")), box
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cos + height * sin, width * sin + height * cos
    turned = x + (width - across) / 2, y + (height - down) / 2, across, down
    return [round(value, 4) for value in turned]


def _outline_box(outline: Any) -> list[float] | None:
    """The bbox of a segmentation, which is polygons or a mask's runs. None if it is malformed."""
    try:
        if isinstance(outline, dict):
            xs, ys = zip(*_run_corners(outline["counts"], outline["size"][0]), strict=True)
        else:
            polygons = outline if isinstance(outline[0], list) else [outline]
            xs, ys = (tuple(v for polygon in polygons for v in polygon[n::2]) for n in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _run_corners(counts: list[int] | str, rows: int) -> Iterator[tuple[int, int]]:
    """Runs go down the columns, and every second one is of the object."""
    ends = list(accumulate(_unpack_counts(counts) if isinstance(counts, str) else counts))
    for start, end in zip(ends[::2], ends[1::2], strict=False):
        if start < end:
            (left, top), (right, bottom) = divmod(start, rows), divmod(end - 1, rows)
            yield left, top if left == right else 0
            yield right + 1, bottom + 1 if left == right else rows


def _unpack_counts(text: str) -> list[int]:
    """Five bits to a letter, and a sixth for "more". From the fourth, counts are differences."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= 1 << shift if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its {name} needs a number, not {str(value)[:40]!r}")


def _whole_number(item: JsonObject, name: str) -> int:
    value = item.get(name)
    number = _number(value, name)
    if not number.is_integer() or abs(number) >= 2**63:
        raise ValueError(f"its {name} needs a whole number, not {value}")
    return value if type(value) is int else int(number)


def _is_crowd(annotation: JsonObject) -> bool:
    return any(annotation.get(name) in (1, "1") for name in ("iscrowd", "ignore"))


def _describe_annotation(annotation: JsonObject) -> str:
    number = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
    return f"{number} of image {annotation.get('image_id')}"
