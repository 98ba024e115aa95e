"""What a device must do to complete a batch. A worker works it out, to spare the trainer's GIL.

Each `Decoding` is one call of the decoder, and each `Resizing` one of `resize`. Both keep within a
limit of memory. The tensors in here go to the device with the batch's own, and the arrays stay.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape
from shardpipe.codecs.picture.common import Header
from shardpipe.geometry import Geometry, Size
from shardpipe.gpu import codec
from shardpipe.gpu.codec import Encoded, ImageColumn, ImageCrop
from shardpipe.gpu.resize import is_turned, padded_size, working_bytes
from shardpipe.job import Sample

CHECKED_IMAGES = 4

# Of a tensor within its column: nothing if it is the column, or else its row in that list, and for
# a field with a star also its place in the row's own list.
Place = tuple[int, ...]


class DeviceColumn(NamedTuple):
    """A tensor of images that the device makes. Each view of each of its rows has a slot."""

    name: str
    place: Place
    shape: Shape  # [..., 3, H, W]
    decoded: dict[int, torch.Tensor]  # the rows that went the usual way


class Resizing(NamedTuple):
    """Views of images of one stack, for one output."""

    output: int
    size: Size  # of a view, before it is turned
    is_turned: bool
    taps: int
    images: torch.Tensor | slice  # in the stack
    slots: torch.Tensor
    windows: torch.Tensor
    fill: torch.Tensor | None


class Stack(NamedTuple):
    """Images that are decoded into one tensor, since they have the same padded size."""

    shape: Shape  # [N, H, W, 3]
    files: NDArray[np.int64]  # for each: its start and stop in `jpegs`, height, width, and row
    resizings: list[Resizing]


Decoding = list[Stack]


class Check(NamedTuple):
    """All that the CPU needs to make one view too."""

    file: NDArray[np.int64]
    header: Header
    geometry: Geometry
    output: int
    slot: int


class Orders(NamedTuple):
    """A batch that lacks its `outputs`, and how to make them."""

    batch: Sample
    outputs: list[DeviceColumn]
    jpegs: NDArray[np.uint8]  # one after another, so that they leave a worker in shared memory
    decodings: list[Decoding]
    checks: list[Check]


class _Use(NamedTuple):
    output: int
    slot: int
    view: ImageCrop


class _OrderedImage(NamedTuple):
    encoded: Encoded
    file: tuple[int, ...]  # as in a `Stack`
    uses: list[_Use]


def write_orders(batch: Sample) -> Orders:
    """The `batch_transform` of the workers."""
    outputs: list[DeviceColumn] = []
    images: dict[int, _OrderedImage] = {}  # by the id of their JPEG, which several fields may share
    stop = 0
    for name, place, values in list(_take_images(batch)):
        shape = tuple(values[0].shape) if place else (len(values), *values[0].shape)
        outputs.append(DeviceColumn(name, place, shape, {}))
        for number, value in enumerate(values):
            if not isinstance(value, Encoded):
                outputs[-1].decoded[number] = value
                continue
            if id(value.jpeg) not in images:
                start, stop = stop, stop + sum(map(len, value.jpeg))
                file = start, stop, *value.header[:2], place[0] if place else number
                images[id(value.jpeg)] = _OrderedImage(value, file, [])
            views = enumerate(value.views, number * len(value.views))
            images[id(value.jpeg)].uses.extend(_Use(len(outputs) - 1, *view) for view in views)

    every = list(images.values())
    jpegs = b"".join(chain.from_iterable(image.encoded.jpeg for image in every))
    decodings = [[_stack(*pair) for pair in part.items()] for part in _divide(every)]
    checks = [
        Check(np.array(file), encoded.header, use.view.geometry, use.output, use.slot)
        for encoded, file, (use, *_) in every[:CHECKED_IMAGES]
    ]
    return Orders(batch, outputs, np.frombuffer(jpegs, np.uint8), decodings, checks)


def _take_images(batch: Sample) -> Iterator[tuple[str, Place, list[Any]]]:
    """The rows of each output. None is left in their place, which keeps the order of the keys."""
    for name, column in batch.items():
        if isinstance(column, ImageColumn):
            batch[name] = None
            yield name, (), column.rows
        elif isinstance(column, list):
            for row, value in enumerate(column):
                if isinstance(value, Encoded):
                    column[row] = None
                    yield name, (row,), [value]
                elif isinstance(value, list):
                    for number, item in enumerate(value):
                        if isinstance(item, Encoded):
                            value[number] = None
                            yield name, (row, number), [item]


def _divide(images: list[_OrderedImage]) -> Iterator[dict[Size, list[_OrderedImage]]]:
    """The images of each decoding, by their padded size."""
    part: defaultdict[Size, list[_OrderedImage]] = defaultdict(list)
    used = 0
    for image in images:
        padded = padded_size(image.encoded.header)
        if part and used + 3 * math.prod(padded) > codec.MAX_DECODED_BYTES:
            yield part
            part, used = defaultdict(list), 0
        part[padded].append(image)
        used += 3 * math.prod(padded)
    if part:
        yield part


def _stack(padded: Size, images: list[_OrderedImage]) -> Stack:
    alike: defaultdict[tuple[int, Size, bool], list[tuple[int, _Use]]] = defaultdict(list)
    for number, (encoded, _, uses) in enumerate(images):
        header = encoded.header
        for use in uses:
            size = header.as_stored(use.view.geometry.target)
            alike[use.output, size, is_turned(header)].append((number, use))
    resizings = []
    for (output, size, turned), views in alike.items():
        taps = max(use.view.taps for _, use in views)
        most = codec.MAX_RESIZING_BYTES // working_bytes(padded, size, taps)
        for start in range(0, len(views), most):
            resizings.append(Resizing(output, size, turned, taps, *_tables(views[start:][:most])))
    return Stack((len(images), *padded, 3), np.array([image.file for image in images]), resizings)


def _tables(
    views: list[tuple[int, _Use]],
) -> tuple[torch.Tensor | slice, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The last four fields of a `Resizing`."""
    numbers, uses = [number for number, _ in views], [use for _, use in views]
    run = range(numbers[0], numbers[-1] + 1)  # a slice of the stack needs no copy
    geometries = [use.view.geometry for use in uses]
    is_padded = any(geometry.is_padded for geometry in geometries)
    return (
        slice(run.start, run.stop) if numbers == list(run) else torch.tensor(numbers),
        torch.tensor([use.slot for use in uses]),
        torch.from_numpy(np.array([use.view.windows for use in uses], np.float32)),
        torch.tensor([g.fill for g in geometries], dtype=torch.uint8) if is_padded else None,
    )
