"""A COCO annotation file: the images that it lists, and what it says of all their objects."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, describe, printable
from shardpipe.manifest.format import COCO_BOXES
from shardpipe.packing.annotations import (
    JsonObject,
    MemberMaker,
    compact_segmentation,
    describe_annotation,
    find_extra_keys,
    is_crowd,
    parse_extras,
    whole_number,
)
from shardpipe.packing.collection import Collection, SourceOptions, note_count
from shardpipe.packing.files import FoundFile, NameMatcher, extension_of
from shardpipe.packing.keypoints import pair_by_name, record_keypoints
from shardpipe.packing.spool import Spool

MAX_PROBED = 100  # images that are looked for, to tell which folder holds them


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
        document = json.loads(data, object_hook=compact_segmentation)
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
    coco: CocoFile, pictures: Sequence[str], options: SourceOptions, collection: Collection
) -> list[FoundFile]:
    """An entry for each of the file's images that is among `pictures`."""
    _settle_crowds(coco, options.crowds)
    try:
        classes = {
            whole_number(each, "id"): str(each.get("name", each["id"])) for each in coco.categories
        }
    except ValueError as error:
        raise _file_error(coco.path, f"a category is at fault: {error}.") from None
    collection.box_classes = classes
    collection.roles[COCO_BOXES] = {"kind": "boxes", "format": "xywh"}
    read = _prepare_members(coco, options, collection).make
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
    unlisted = Spool(picture for picture in pictures if picture not in claims)
    collection.ignored["pictures that the annotation file does not list"] = unlisted
    collection.ignored["annotations whose image_id no image has"] = Spool(
        describe_annotation(each)
        for each in coco.annotations
        if str(each.get("image_id")) not in images
    )
    collection.advice += note_count(
        "Crowd regions",
        [describe_annotation(each) for each in coco.annotations if is_crowd(each)],
        'They are no training boxes, and come only with Boxes(..., extras=["crowd"]).',
    )
    return entries


def _prepare_members(coco: CocoFile, options: SourceOptions, collection: Collection) -> MemberMaker:
    """A malformed extra costs no sample, since most users want only the boxes."""
    malformed = [
        f"the {key} of {describe_annotation(each)}"
        for each in coco.annotations
        for key in parse_extras(each)
    ]
    collection.advice += note_count(
        "Malformed segmentations, keypoints and areas", malformed, "Their objects lack them."
    )
    count = max((len(each.get("keypoints", ())) for each in coco.annotations), default=0)
    skeletons = [own for each in coco.categories if isinstance(own := each.get("keypoints"), list)]
    mirror = None
    if count:
        count = max([count, *map(len, skeletons)])
        mirrors = {pair_by_name(names, count) for names in skeletons if names}
        mirror = mirrors.pop() if len(mirrors) == 1 else None
        record_keypoints(collection, COCO_BOXES, count, mirror)
    keys = list(find_extra_keys(coco.annotations, count))
    return MemberMaker(coco.path, collection.box_classes, options.boxes_on, keys, count, mirror)


def _settle_crowds(coco: CocoFile, crowds: str | None) -> None:
    """CVAT sets `iscrowd` on every mask, to say how it is stored. Its `attributes` give it away."""
    for each in coco.annotations:
        attributes = each.get("attributes")
        is_cvat = isinstance(attributes, dict) and "occluded" in attributes
        is_mask = "segmentation" in each and each["segmentation"].is_mask
        if crowds == "objects" or (not crowds and is_cvat and is_mask):
            each["iscrowd"] = 0
    count = sum(map(is_crowd, coco.annotations))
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


def _file_name(image: JsonObject) -> str:
    return str(image.get("file_name") or image.get("coco_url") or "")  # LVIS has only the URL


def _spellings(image: JsonObject) -> Iterator[str]:
    """A file name, and then less and less of it: tools write paths of their own machine."""
    parts = [part for part in _file_name(image).replace("\\", "/").split("/") if part.strip(".")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _file_error(path: Path, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{path}: {cause}"))
