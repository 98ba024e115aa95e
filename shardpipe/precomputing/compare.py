"""Compares the values that a function gives now with those that are stored.

Floats need only be close, since their last bits hang on the batch's shape and on the device.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from zlib import crc32

import numpy as np
import safetensors.torch
import torch

from shardpipe.arrays import Ints
from shardpipe.precomputing.parts import Part
from shardpipe.storage.tar import TAR_BLOCK
from shardpipe.writing.output import OutputFolder

TRIED_AGAIN = 8  # stored samples, to see whether the function still gives their values

# How far a value's floats may be off, as a share of their norm.
ROUNDINGS = 4  # times the precision of their dtype
MIN_TOLERANCE = 1e-4  # float32 errors add up, and a Python float is mostly one of those

Values = dict[tuple[int, str], bytes]  # members, by the sample's number and the extension


def samples_to_try(part: Part) -> Ints:
    return np.sort(part.numbers[part.numbers >= 0][:TRIED_AGAIN])


def matches_stored(
    values: Values, part: Part, extensions: Iterable[str], output: OutputFolder
) -> bool:
    """Whether the new values of `samples_to_try` are the part's members with those extensions."""
    tried = set(samples_to_try(part).tolist())
    held: Values = {}
    in_tar = {}
    for extension in part.members.keys() & extensions:
        for row, (place, offset, size, crc) in enumerate(part.members[extension][:, :4].tolist()):
            if (number := int(part.numbers[place])) not in tried:
                continue
            if extension in part.held:
                (held[number, extension],) = part.held[extension].contents(np.array([row]))
            else:
                in_tar[number, extension] = offset * TAR_BLOCK, size, crc
    if held.keys() | in_tar.keys() != values.keys():
        return False
    if all(crc32(values[key]) == crc for key, (_, _, crc) in in_tar.items()):
        return are_close(values | held, values)
    assert part.tar
    tar = output.read(part.tar)
    stored = {key: tar[at : at + size] for key, (at, size, _) in in_tar.items()}
    return are_close(stored | held, values)


def are_close(first: Values, second: Values) -> bool:
    """The samples of one value count together, since a single score may be nearly 0."""
    if first.keys() != second.keys():
        return False
    errors, limits = defaultdict[str, float](float), defaultdict[str, float](float)  # squared
    for key, data in first.items():
        extension = key[1]
        try:
            exact, floats = _split_floats(extension, data)
            other_exact, other_floats = _split_floats(extension, second[key])
        except (ValueError, safetensors.SafetensorError):  # the tar is damaged
            return False
        if exact != other_exact:
            return False
        tolerance = max(ROUNDINGS * torch.finfo(floats.dtype).eps, MIN_TOLERANCE)
        ours, theirs = floats.double(), other_floats.double()
        finite = ours.isfinite() & theirs.isfinite()
        if not ours[~finite].allclose(theirs[~finite], equal_nan=True):
            return False
        errors[extension] += float((ours - theirs)[finite].square().sum())
        limits[extension] += tolerance**2 * float(ours[finite].square().sum())
    return all(errors[extension] <= limits[extension] for extension in errors)


def _split_floats(extension: str, data: bytes) -> tuple[object, torch.Tensor]:
    """What must be equal in two members, and their floats."""
    if extension.endswith(".json"):
        floats: list[float] = []

        def take(text: str) -> type:
            floats.append(float(text))
            return float

        document = json.loads(data, parse_float=take, parse_constant=take)
        return document, torch.tensor(floats, dtype=torch.float64)
    if extension.endswith(".safetensors"):
        (tensor,) = safetensors.torch.load(data).values()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if tensor.is_floating_point():
            return (tensor.dtype, tensor.shape), tensor
    return data, torch.zeros(0)
