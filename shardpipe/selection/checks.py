"""What the index says of a stream's fields before the first batch, and the refusals that follow."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.arrays import Npy
from shardpipe.codecs.base import Shape
from shardpipe.codecs.mask import Channels, explain_wrong_channels, mask_size
from shardpipe.codecs.table import codec_for, has_pixels, is_spatial
from shardpipe.codecs.video.timing import most_frames
from shardpipe.crops import Crop
from shardpipe.errors import ShardpipeError, describe, printable
from shardpipe.fields import (
    BaseField,
    Boxes,
    Choices,
    Field,
    ParsedFields,
    Video,
    explain_left_behind,
    explain_stretch,
    main_video,
)
from shardpipe.fields.array import Array, main_array
from shardpipe.geometry import Size, same_ratio
from shardpipe.job import ColumnRole, Member
from shardpipe.plan.population import CHUNK
from shardpipe.selection.layout import Columns
from shardpipe.selection.rasters import LOOKED_AT, check_rasters, is_cut_to_size
from shardpipe.selection.samples import BaseSelection, Selection
from shardpipe.storage.address import is_remote

MIN_MAP_SIDE = 16  # a smaller array with a picture's ratio is more likely a matrix, such as a pose
COSTLY = 4  # times the requests for each sample that the whole dataset would take


class BatchedSource(Protocol):
    """What the checks need to know of a planned source: its samples, and how they are batched."""

    batch_sizes: tuple[int, ...]
    moves_pictures: bool  # from their nearest bucket

    @property
    def selections(self) -> Mapping[int, BaseSelection]: ...

    @property
    def parts(self) -> list[Selection]: ...


def check_sources(parts: Sequence[Selection], crop: Crop, flip: bool, skip: bool) -> None:
    """Refuse fields that would come empty, stretched, or out of line with their picture."""
    for line in _find_unmatched(parts):
        raise ShardpipeError(f"{line} Correct the field, or drop it.")
    pictured = [p for p in parts if reads_main_picture(p.decoded_as, p.layout.columns, p.shaped)]
    if flip:
        check_flip(bool(pictured))
    for part in parts:
        _check_boxes(part)
        check_rasters(part, crop, has_picture=part in pictured)
    for part in pictured:
        _check_arrays(part, crop, flip)
        for line in () if skip else explain_stretched(part):
            raise ShardpipeError(f'{line} To go on without them, pass on_error="skip".')


def check_fills(fields: ParsedFields, crop: Crop) -> None:
    for name, field in fields.items():
        if crop.pads and field.lacks_fill:
            raise ShardpipeError(
                f'{type(crop).__name__} pads the mask "{name}", and any value could be a class. '
                f'Give the one that your loss ignores, as fields={{"{name}": '
                f'{type(field).__name__}("{field.extensions}", fill=255), ...}}.'
            )


def check_flip(has_picture: bool) -> None:
    """For flip=True. `has_picture` is what `reads_main_picture` says."""
    if not has_picture:
        raise ShardpipeError(
            "flip=True mirrors a sample's main picture and all that follows it, and no field is "
            "one: an array or an optional picture is not. Drop flip=, and mirror in a transform."
        )


def reads_main_picture(fields: ParsedFields, columns: Columns, main: Choices) -> bool:
    """Whether `main`, the member whose shape is used, is a picture that is read or followed."""
    if not (main and (main_array(fields) or all(map(has_pixels, main)))):
        return False
    return main in columns.values() or any(field.follows_crop for field in fields.values())


def explain_stretched(part: Selection) -> list[str]:
    """A line for each picture, clip or mask that has another aspect ratio than the main one."""
    if part.shape_of is None or not part.grouping.resizes:
        return []
    return part.store(len(part)).get("stretched", (), lambda: list(_find_stretched(part)))


def _find_stretched(part: Selection) -> Iterator[str]:
    assert part.shape_of is not None
    sides, main = part.manifest.shape_sides.astype(np.int64), part.shape_of
    main_sizes = part.layout.as_pictures(part.manifest.shape_table())[:, 1:3].astype(np.int64)
    for name, choices in _decoded_columns(part):
        field = part.decoded_as.get(name)
        if choices == part.shaped or not _must_fit(field, choices):
            continue
        channels = field.channels_at if field else None
        own, sizes, count, first = part.shapes_of(choices), sides[:, :2], 0, None
        if channels == "first" and sides.shape[1] > 2:
            sizes = np.where(part.manifest.shape_table()[:, :1] == 3, sides[:, 1:3], sizes)
        for start in range(0, len(own), CHUNK):
            rows = start + np.flatnonzero(own[start : start + CHUNK] != main[start : start + CHUNK])
            rows = rows[own[rows] != 0]  # a sample that lacks it has no shape
            rows = rows[~same_ratio(sizes[own[rows]].T, main_sizes[main[rows]].T)]
            count, first = count + len(rows), rows[:1] if first is None and len(rows) else first
        if first is not None:
            (row,), shape = part.rows(first, [0]), part.manifest.shape(own[first[0]])
            assert row.size
            height, width = sizes[own[first[0]]].tolist()
            cause = explain_stretch(name, field, (height, width), row.size)
            if channels and len(shape) == 3:
                cause = explain_wrong_channels(shape, channels, row.size) or cause
            first_one = describe(row.url, row.key, f"{cause}.")
            yield f"{count:,} sample(s) cannot be fitted to a bucket. The first is {first_one}"


def find_examples(parts: Sequence[Selection], name: str) -> list[Member]:
    """Some members of a batch key, from all over the source."""
    found: list[Member] = []
    for part in parts:
        if len(numbers := _pick_samples(part, part.members.get(name, ()))):
            rows = part.rows(numbers, [0] * len(numbers))
            found += filter(None, (row.member(name) for row in rows))
    return found


def find_uneven(source: BatchedSource, fields: ParsedFields, crop: Crop) -> Iterator[str]:
    """The columns that, as they are stored, would stack in some batches and not in others."""
    for selection in source.selections.values():
        for name in dict.fromkeys(name for part in selection.parts for name in part.members):
            if _is_uneven(source, selection, name, fields.get(name, Field("")), crop):
                yield name


def check_whole_videos(source: BatchedSource, fields: ParsedFields, crop: Crop) -> None:
    """Refuse videos that cannot stack, before a batch of them is decoded whole to find that out."""
    name = main_video(fields)
    if not isinstance(video := fields.get(name or ""), Video) or max(source.batch_sizes) == 1:
        return
    for selection in source.selections.values():
        if selection.grouping.splits or crop.keeps_whole:
            continue
        shapes: set[Shape] = set()
        for part in selection.parts:
            if part.catalog.reads_latent(part.layout):
                continue  # its videos get the frames and the size that were encoded
            numbers = _pick_samples(part, choices := part.members[name or ""])
            sides = part.manifest.shape_sides[part.shapes_of(choices)[numbers]]
            sizes = (video.own_size or size for size in sides[:, :2].tolist())
            frames = most_frames(sides, video.fps).tolist()
            shapes.update((count, *size) for count, size in zip(frames, sizes, strict=True))
        if len(shapes) > 1:
            raise ShardpipeError(
                f'The videos of "{name}" differ in (frames, height, width), as {min(shapes)} and '
                f"{max(shapes)} do, and cannot be stacked with each other. Pass "
                "buckets=Buckets.for_resolution(256, frames=[17, 33]), or batch_size=1."
            )


def explain_costly_requests(selection: Selection) -> str | None:
    """Reads do not run over other samples' bytes, so each run of neighbours is a request."""
    view, manifest = selection.view, selection.manifest
    if view.samples is None or not any(is_remote(shard.url) for shard in manifest.shards):
        return None
    runs = sum(int(flags[0]) + np.count_nonzero(flags[1:] > flags[:-1]) for flags in view.flags())
    length = len(view) / runs
    if COSTLY * length > manifest.block or runs <= len(manifest.shards):
        return None
    return printable(
        f"The stream uses {len(view) / len(manifest):.0%} of the samples of {manifest}, with "
        f"{length:.1f} of them in a row. Only their bytes are fetched, which takes about {runs:,} "
        "requests an epoch. `shardpipe pack` writes a saved view as shards that need far fewer."
    )


def _find_unmatched(parts: Sequence[Selection]) -> Iterator[str]:
    """A line for each field that samples may lack, and that all do."""
    found = {name for part in parts for name, choices in _decoded_columns(part) if choices}
    return (parts[0].explain_unmatched(name) for name in parts[0].fields or () if name not in found)


def _check_boxes(part: Selection) -> None:
    """Refuse a source of a mix whose labels lie in another member than the other sources'."""
    columns = dict(_decoded_columns(part))
    read = {extension for choices in columns.values() for extension in choices}
    unread = [e for e, role in part.manifest.roles.items() if role["kind"] == "boxes"]
    unread = [e for e in unread if e in part.manifest.fields and e not in read]
    for name, field in part.decoded_as.items():
        if unread and isinstance(field, Boxes) and not columns.get(name):
            raise ShardpipeError(
                printable(
                    f'fields: "{name}" reads "{field.extensions}", and {part.manifest} has its '
                    f'boxes in "{unread[0]}", so all its images would be backgrounds. Give each '
                    "member a Boxes field of its own, and join the two in a transform."
                )
            )


def _decoded_columns(part: Selection) -> Iterator[tuple[str, Choices]]:
    """The batch key and the extensions of each column that a field or its codec decodes."""
    columns = part.layout.columns.items()
    return ((c.name, own) for c, own in columns if c.role in (ColumnRole.VALUE, ColumnRole.MATCH))


def _must_fit(field: BaseField | None, choices: Choices) -> bool:
    if field is None:
        return bool(choices) and all(map(is_spatial, choices))
    return bool(choices) and field.must_match_ratio


def _check_arrays(part: Selection, crop: Crop, flip: bool) -> None:
    """Refuse an array that in most samples lies over a picture that moves without it."""
    values = part.catalog.value_extensions  # which were made from an image that had moved already
    for name, choices in _decoded_columns(part):
        field = part.decoded_as.get(name, Field(""))
        is_array = all(codec_for(e).is_probed and not is_spatial(e) for e in choices)
        if not (choices and field.leaves_arrays_behind and is_array) or values.intersection(
            choices
        ):
            continue
        numbers, shapes = _pick_samples(part, choices), part.shapes_of(choices)
        over, moves = [], flip
        for number, row in zip(numbers, part.rows(numbers, [0] * len(numbers)), strict=True):
            if row.size and _lies_over(shape := part.manifest.shape(shapes[number]), row.size):
                over.append(describe(row.url, row.key, explain_left_behind(name, shape, row.size)))
                moves = moves or _is_cut(part, number, row.size, crop)
        if moves and 2 * len(over) > len(numbers):
            raise ShardpipeError(over[0])


def _lies_over(shape: Shape, size: Size) -> bool:
    """With its other axes first or last, at the picture's size or scaled."""
    pairs = (shape[:2], shape[-2:]) if len(shape) > 1 else ()
    return any(p == size or (min(p) >= MIN_MAP_SIDE and same_ratio(p, size)) for p in pairs)


def _is_cut(part: Selection, number: int, size: Size, crop: Crop) -> bool:
    """Whether a picture is cut or padded in its nearest bucket."""
    if not part.grouping.resizes:
        return is_cut_to_size(part, crop)
    target = part.grouping.bucket(part.population.nearest[part.population.shape_of[number]]).target
    return not crop(size, target or size, 0, False).only_scales


def _pick_samples(part: Selection, choices: Choices) -> Ints:
    """The numbers of a few samples that have a member."""
    having = None
    if all(part.manifest.fields[extension].sample is not None for extension in choices):
        having = np.flatnonzero(part.view.by_index(part.has(choices)))
    count = len(part if having is None else having)
    places = np.arange(0, count, max(1, -(-count // LOOKED_AT)))
    return places if having is None else having[places]


def _is_uneven(
    source: BatchedSource, selection: BaseSelection, name: str, field: BaseField, crop: Crop
) -> bool:
    is_mask, parts = bool(field.channels_at) and not field.path, selection.parts
    if field.collation or isinstance(field, Array) or not (is_mask or field.is_plain):
        return False
    codecs = {codec_for(e) for part in parts for e in part.members.get(name, ())}
    if not any(codec.stacks or codec.has_tensors for codec in codecs):
        return False
    if any(part.count_lacking(part.members.get(name, ())) for part in parts):
        return True
    if not is_mask and len({kind for part in parts for kind in _kinds(part, name)}) > 1:
        return True
    is_single = max(source.batch_sizes) == 1 and not selection.grouping.budget
    if is_single or all(codec.spatial for codec in codecs):
        return False  # pictures of several sizes are refused when they meet
    is_cut = all(is_cut_to_size(part, crop) for part in parts)
    settings = name, field, source.moves_pictures, is_cut
    store = selection.store(len(selection), lambda: settings)
    return store.get(("shapes meet", name), (), lambda: _shapes_meet(selection, *settings))


def _kinds(part: Selection, name: str) -> Iterator[str]:
    """Of a column's values. A precomputed one is an array, where other safetensors are dicts."""
    for extension in part.members.get(name, ()):
        codec = codec_for(extension)
        is_array = codec.has_tensors and extension in part.catalog.value_extensions
        yield Npy.name if is_array else codec.name


def _shapes_meet(
    selection: BaseSelection, name: str, field: BaseField, moves: bool, is_cut: bool
) -> bool:
    """Whether a column can have two shapes in one batch. `moves` is that of the source."""
    population, resizes = selection.population, selection.grouping.resizes
    by_bucket = not (population.edges or (moves and resizes and not population.pinned))
    numbers: dict[Shape, int] = {}  # every manifest numbers its shapes in its own way
    seen, done = np.full(population.bucket_count, -1), 0  # [bucket]: a shape
    for part in selection.parts:
        shapes = (tuple(sides[:rank]) for rank, *sides in part.manifest.shape_table().tolist())
        if channels := field.channels_at:
            shapes = (_as_mask(shape, channels, resizes or is_cut) for shape in shapes)
        renumbered = np.array([numbers.setdefault(shape, len(numbers)) for shape in shapes])
        shape_of = part.shapes_of(part.members[name])
        for start in range(0, len(shape_of), CHUNK):
            own = renumbered[shape_of[start : start + CHUNK]]
            buckets: Ints = np.zeros(len(own), np.intp)
            if by_bucket:
                buckets = population.nearest[population.shape_of[done : done + len(own)]]
            new = seen[buckets] < 0
            seen[buckets[new]] = own[new]
            if (seen[buckets] != own).any():
                return True
            done += len(own)
    return False


def _as_mask(shape: Shape, channels: Channels, fitted: bool) -> Shape:
    """The channels of a stored shape and, unless it is fitted to a bucket, its size."""
    count = shape[0 if channels == "first" else 2] if len(shape) == 3 else 1
    return (count,) if fitted else (count, *mask_size(shape, channels))
