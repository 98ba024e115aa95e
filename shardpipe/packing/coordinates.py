"""Tells the members that hold boxes or points in a form which --resize cannot rewrite."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from shardpipe.codecs.base import Context
from shardpipe.codecs.documents import read_text
from shardpipe.codecs.table import BYTES, codec_for
from shardpipe.packing.labels import NUMBER
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.locations.splits import words

_WORDS = frozenset(
    {"bbox", "bboxes", "box", "boxes", "bndbox", "polygon", "polygons", "segmentation"}
    | {"keypoints", "landmarks", "xmin", "xyxy", "xywh"}
)
_KEYS_OF_A_BOX = ({"x", "y", "width", "height"}, {"x", "y", "w", "h"}, {"x1", "y1", "x2", "y2"})
_XML_TAGS = re.compile(rb"<(bndbox|box|polygon|polyline|points|keypoints)[\s>]")
_NUMBERS = re.compile(r"[\s\[\](),.-]*\d[\d\s\[\](),.e-]*")


def has_coordinates(extension: str, data: bytes, cropped: bool) -> bool:
    """Whether a new size, and a crop if there is one, would leave the member wrong."""
    codec, named = codec_for(extension), is_named_for_coordinates(extension)
    if codec is BYTES:
        is_xml = extension.removesuffix(".gz").endswith("xml")
        return bool(_XML_TAGS.search(unzip_member(extension, data))) if is_xml else named
    if codec.name == "text":
        text = read_text(unzip_member(extension, data))
        if numbers := _rows_of_numbers(text):
            return cropped or max(numbers) > 2  # shares of a side survive a scaling
        return named and _has_digits(text)
    if codec.name in ("json", "msgpack", "npz", "safetensors"):
        with suppress(ValueError):  # such as an npz of strings, which is packed all the same
            document = codec.decode(unzip_member(extension, data), Context())
            return _in_document(document) or (named and _holds_numbers(document))
    return named and codec.name != "label"


def is_named_for_coordinates(name: str) -> bool:
    return not _WORDS.isdisjoint(words(name))


def _rows_of_numbers(text: str) -> list[float]:
    """The numbers after the first of each line, if all are boxes or polygons with a class."""
    numbers: list[float] = []
    for line in filter(str.strip, text.splitlines()):
        cells = line.replace(",", " ").split()
        found = [float(cell) for cell in cells if NUMBER.fullmatch(cell)]
        if len(found) < 4 or len(found) < 0.8 * len(cells):
            return []
        numbers += found[1:]
    return numbers


def _in_document(document: object) -> bool:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            if any(keys <= value.keys() for keys in _KEYS_OF_A_BOX):
                return True
            if any(_is_coordinates(str(key), inner) for key, inner in value.items()):
                return True
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return False


def _is_coordinates(key: str, value: object) -> bool:
    if "".join(words(key)) == "xmin":
        return value is not None
    return (key == "points" or is_named_for_coordinates(key)) and _holds_numbers(value)


def _holds_numbers(value: object) -> bool:
    """Whether it has several, as a list, an object, an array or the cell of a CSV."""
    if isinstance(value, str):
        return "," in value and bool(_NUMBERS.fullmatch(value))
    if isinstance(value, list | dict):
        return _has_digits(json.dumps(value, default=str, skipkeys=True))
    shape = getattr(value, "shape", ())
    return bool(shape) and all(shape)


def _has_digits(text: str) -> bool:
    return any(map(str.isdigit, text))
