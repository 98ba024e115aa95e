"""Records how a row was cropped, flipped and cut, and loads it in the same way again.

So an image or video that is read beside its precomputed latents lines up with them. The record is
a JSON member of the sample, with the size keys and a `Visit`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arguments import given_arguments
from shardpipe.codecs.table import has_frames
from shardpipe.codecs.video.timing import ROUNDING, Rate
from shardpipe.codecs.window import Window
from shardpipe.crops import CROP_CLASSES, NAMED_CROPS, Crop, center_crop
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import has_audio, main_video
from shardpipe.geometry import Size, same_ratio
from shardpipe.job import ColumnSpec, Job, Row, Sample
from shardpipe.selection.catalog import LATENT_AXES

# In a record, beside the size keys:
AXES = "axes"  # the most that a value made from that image has, up to LATENT_AXES
VISIT = "visit"  # what fixed the crop, flip and frames, or None if nothing is known

Outs = Mapping[str, NDArray[np.uint8]]
Load = Callable[[Row, Size | None, Outs, Recipe, int | None], Sample]

_AGAIN = "Precompute into a new output, and leave cropping and flipping to that call's stream."


class Visit(NamedTuple):
    """How a sample was loaded for `precompute`. It is stored as JSON."""

    seed: int
    crop: str | dict[str, Any]  # a name, or a class with its arguments
    flip: bool
    size: Any = None  # of the main image, if it had one
    target: Any = None  # its bucket, if it was fitted to one
    frames: int | None = None
    fps: Rate = None
    times: Any = None  # of the main clip's first and last frame
    pictures: Any = ()  # the names of the `Picture` fields


def describe_visit(job: Job, row: Row, recipe: Recipe, times: Any) -> dict[str, Any]:
    """`times` are those of the row's main clip, or None."""
    visit = Visit(
        row.seed,
        _describe_crop(recipe.crop),
        recipe.flip,
        row.size,
        job.target,
        job.frames,
        _fps(recipe),
        None if times is None else [float(times[0]), float(times[-1])],
        _picture_fields(recipe),
    )
    return given_arguments(visit)


def size_keys(record: Mapping[str, Any]) -> Sample:
    """Those of a record, as a sample has them."""
    keys = {key: value for key, value in record.items() if key not in (AXES, VISIT)}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}


def replay(
    load: Load,
    record: Mapping[str, Any],
    row: Row,
    target: Size | None,
    outs: Outs,
    recipe: Recipe,
    frames: int | None,
) -> Sample:
    """Load a row as its record says. `load` takes the last five, and does so in the usual way."""
    keys = size_keys(record)
    if not (keys or record.get(VISIT)) or record.get(AXES, LATENT_AXES) < LATENT_AXES:
        return load(row, target, outs, recipe, frames)

    visit = _read_visit(record, row, recipe, frames)
    if cause := _find_conflict(visit, row, target, recipe, frames):
        raise _error(row, cause)
    if visit.times and has_audio(recipe.fields) and not main_video(recipe.fields):
        row = _cut_to_frames(row, visit)
    # A `Picture` that was not encoded has a geometry of its own, which each visit draws anew.
    members = dict(row.members)
    anew = [ColumnSpec(name) for name in _picture_fields(recipe) if name not in visit.pictures]
    unrelated = {column: members.pop(column) for column in anew}
    sample = load(
        row._replace(seed=visit.seed, size=row.size and _size(visit.size), members=members),
        target or _size(visit.target),
        outs if target else {},
        replace(recipe, crop=_make_crop(visit.crop), flip=visit.flip, training=False),
        frames or visit.frames,
    )
    if row.size and (cause := _find_difference(sample, keys, visit, recipe)):
        raise _error(row, cause)
    if unrelated:
        others = replace(recipe, fields={c.name: recipe.fields[c.name] for c in anew})
        sample |= load(row._replace(size=None, members=unrelated), None, outs, others, None)
    return sample | keys


def _cut_to_frames(row: Row, visit: Visit) -> Row:
    """So that sound which is read with no video keeps in step with the frames that were encoded."""
    if not (visit.frames and isinstance(visit.fps, float)):
        raise _error(row, "frames whose length only the video tells. Read its Video field too.")
    start, end = visit.times[0], visit.times[0] + visit.frames / visit.fps
    return row._replace(window=(row.window or Window())._replace(start=start, end=end, frames=None))


def _read_visit(record: Mapping[str, Any], row: Row, recipe: Recipe, frames: int | None) -> Visit:
    """Format 1 has only the size keys. They show afterwards whether this crop was the one."""
    if VISIT in record:
        return Visit(**record[VISIT]) if record[VISIT] else Visit(0, "center", False)
    video = main_video(recipe.fields)
    if video and not frames and (member := row.member(video)) and has_frames(member[0]):
        raise _error(row, "frames that were not recorded. Pass the buckets that precompute had.")
    seed, flip = bool(record.get("flipped")) << 63, "flipped" in record
    crop, target = _describe_crop(recipe.crop), record.get("target_size")
    if crop == "random" and row.size and target:  # a seed that gives the stored corner
        scaled = center_crop(row.size, (target[0], target[1])).scaled
        places = max(scaled[0] - target[0], scaled[1] - target[1]) + 1
        seed += (int(max(record["crop_top_left"])) - seed) % places
    return Visit(seed, crop, flip, row.size, target, frames, _fps(recipe))


def _find_conflict(
    visit: Visit, row: Row, target: Size | None, recipe: Recipe, frames: int | None
) -> str | None:
    """What the stream asks for, and the stored values were not made with."""
    if not row.size:
        return None
    if not visit.size:
        return f"an image that the stream did not crop, so their crop is not known. {_AGAIN}"
    if not same_ratio(visit.size, row.size):
        return (
            f"an image of {_format_size(visit.size)}, and this one is {_format_size(row.size)}. "
            "If it is unrelated, give it a crop of its own, with Picture(..., size=224)."
        )
    buckets = "Pass the buckets that precompute had, or Buckets.by() with the value's name."
    if target and target != (encoded := _size(visit.target or visit.size)):
        theirs, ours = _format_size(encoded), _format_size(target)
        return f"a crop of {theirs}, and its bucket here is {ours}. {buckets}"
    if visit.frames and frames and visit.frames != frames:
        return f"{visit.frames} frames, and its bucket here has {frames}. {buckets}"
    if (visit.frames or visit.times) and main_video(recipe.fields) and visit.fps != _fps(recipe):
        return f"frames at another rate. Pass Video(..., fps={visit.fps!r})."
    if recipe.crop not in (center_crop, _make_crop(visit.crop)):
        return "another crop, which the image must have too. Leave out crop=."
    if recipe.flip and not visit.flip:
        return "an image that was never flipped. Leave out flip=True."
    return None


def _find_difference(sample: Sample, keys: Sample, visit: Visit, recipe: Recipe) -> str | None:
    """There is one if a transform or the function has cropped, flipped or cut by itself."""
    for name in "target_size", "crop_top_left", "flipped":
        if (ours := sample.get(name, False)) != (theirs := keys.get(name, False)):
            return f"an image with {name} {theirs}, and this stream can only give {ours}. {_AGAIN}"
    times = sample.get(f"{main_video(recipe.fields)}_times")
    if visit.times and times is not None:
        first, last = visit.times
        if max(abs(times[0] - first), abs(times[-1] - last)) > ROUNDING:
            return (
                f"the frames from {first:g} s to {last:g} s, and this stream can only give those "
                f"from {times[0]:g} s to {times[-1]:g} s. Pass the same Video fields."
            )
    return None


def _error(row: Row, cause: str) -> ShardpipeError:
    return ShardpipeError(describe(row.url, row.key, f"its stored values were made from {cause}"))


def _describe_crop(crop: Crop) -> str | dict[str, Any]:
    if isinstance(crop, CROP_CLASSES):
        return {type(crop).__name__: given_arguments(crop)}
    return next(name for name, named in NAMED_CROPS.items() if named is crop)


def _make_crop(described: str | Mapping[str, Any]) -> Crop:
    if isinstance(described, str):
        return NAMED_CROPS[described]
    ((name, arguments),) = described.items()
    crop: Crop = {kind.__name__: kind for kind in CROP_CLASSES}[name](**arguments)
    return crop


def _picture_fields(recipe: Recipe) -> tuple[str, ...]:
    return tuple(name for name, field in recipe.fields.items() if field.own_crop)


def _fps(recipe: Recipe) -> Rate:
    video = main_video(recipe.fields)
    return recipe.fields[video].fps if video else None


def _size(sides: Any) -> Size | None:
    return (sides[0], sides[1]) if sides else None


def _format_size(size: Any) -> str:
    return f"{size[1]}x{size[0]}"
