"""The boxes to draw on a thumbnail: those of `Boxes` fields, or else those that `pack` wrote."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.boxes import moved
from shardpipe.codecs.table import codec_for
from shardpipe.fields import Boxes
from shardpipe.geometry import Geometry
from shardpipe.inspection.canvas import Corners, mapped
from shardpipe.inspection.dry_run import InspectedSource
from shardpipe.manifest.format import ANNOTATION_RECORD, COCO_BOXES, YOLO_BOXES

PACKED = {
    YOLO_BOXES: Boxes(YOLO_BOXES, format="yolo"),
    COCO_BOXES: Boxes(COCO_BOXES, format="xywh"),
}
MAX_NAME = 60  # characters


class LabelledBox(NamedTuple):
    corners: Corners  # in the batch's pixels, and clipped as in the batch if it is kept
    label: int
    name: str
    kept: bool


class BoxFinder:
    """Reads the boxes of one source's samples. Any number of threads may use it."""

    def __init__(self, part: InspectedSource) -> None:
        self._asked = [f for f in part.recipe.fields.values() if isinstance(f, Boxes)]
        packed = [field for e, field in PACKED.items() if e in part.manifest.fields]
        self.fields = self._asked or (packed if part.crops_picture else [])
        self._names = _class_names(part)

    def understands(self, extension: str, data: bytes) -> bool:
        """Without its "format", JSON is not from `pack`, and may as well hold corners."""
        if self._asked or extension != COCO_BOXES:
            return True
        document = codec_for(extension).decode(data, Context())
        return isinstance(document, dict) and document.get("format") == "xywh"

    def boxes(
        self, field: Boxes, extension: str, data: bytes, geometry: Geometry
    ) -> Iterator[LabelledBox]:
        """Those in one member. A malformed one is a `ValueError`."""
        corners, labels = field.codec(extension, "", {}).read(data, geometry.original)
        clipped, numbers = moved(corners, np.arange(len(labels)), geometry)
        kept = dict(zip(numbers.tolist(), map(tuple, clipped.tolist()), strict=True))
        names = self._names if extension in PACKED else {}
        for number, label in enumerate(labels.tolist()):
            place = kept.get(number) or mapped(corners[number].tolist(), geometry)
            yield LabelledBox(place, label, names.get(label, str(label)), number in kept)


def _class_names(part: InspectedSource) -> dict[int, str]:
    """Without a sound record beside the manifest, labels are shown as numbers."""
    with suppress(OSError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
        record = json.loads(part.manifest.path.with_name(ANNOTATION_RECORD).read_bytes())
        return {int(label): str(name)[:MAX_NAME] for label, name in record["box_classes"].items()}
    return {}
