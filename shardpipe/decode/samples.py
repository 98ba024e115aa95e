"""Rows read, decoded and fitted. Any number of threads may do this at once."""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, filterfalse, starmap
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Codec, Context, Pending, Played, RatioMismatch, Shape, WithExtras
from shardpipe.codecs.table import (
    codec_for,
    import_decoders,
    indexed_shape,
    outside_windows,
    shape_of,
    window_member,
)
from shardpipe.codecs.tensors import as_tensor
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.codecs.video.timing import Rate
from shardpipe.codecs.window import WINDOW
from shardpipe.crops import locate_in_original
from shardpipe.crops.patch import Block
from shardpipe.decode.collate import convert_affine, is_blank, no_rows
from shardpipe.decode.patches import block_keys, choose_block, count_axes
from shardpipe.decode.ranges import open_large_members
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.replay import Outs, replay, size_keys
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import explain_left_behind, explain_stretch, main_video
from shardpipe.fields.base import WITH_LENGTHS, BaseField
from shardpipe.geometry import Affine, Geometry, Size, same_ratio
from shardpipe.job import RAW_KEY, VISIT_COLUMN, ColumnRole, ColumnSpec, Member, Row, Sample
from shardpipe.plan.draws import derive
from shardpipe.selection.layout import videos_in
from shardpipe.selection.tokens import has_tokens
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent, Extents

import_decoders()

GROUP_BYTES = 2 << 20  # of members that a thread reads before it decodes their images

Decoder = Callable[[Codec, bytes, Context], Any]
_Read = Callable[[Member], bytes]
_Fills = list[
    tuple[str, Callable[[], object]]
]  # a row's pending work, with each member's extension


class Failed(Exception):
    """One sample cannot be made. The others may be sound."""


def _begin(codec: Codec, data: bytes, context: Context) -> Any:
    return codec.begin(data, context)


def load_samples(
    rows: Sequence[tuple[Row, Outs]],
    target: Size | None,
    recipe: Recipe,
    reader: Reader,
    decode: Decoder = _begin,
    frames: int | None = None,
) -> list[Sample | Failed]:
    """Read and decode rows, and fit them to the size `target`.

    With each row comes its memory in the batch, for each key that is decoded straight into it.
    `bench` passes a `decode` that stops before the resizing. `frames` is what videos are cut to.
    """

    loaded: list[Sample | Failed] = []
    if rows and rows[0][0].large:
        rows = [(open_large_members(row, recipe, reader), outs) for row, outs in rows]
    for part in group_by_bytes([_stored_bytes(row) for row, _ in rows]):
        group = rows[part]
        # Each step is done for all of a group before the next: see `Codec.begin`.
        read = _read_together(group, reader)
        begun = [_begin_row(row, target, outs, recipe, read, decode, frames) for row, outs in group]
        loaded += starmap(_finish_row, begun)
    return loaded


def load_sample(
    row: Row,
    target: Size | None,
    outs: Outs,
    recipe: Recipe,
    reader: Reader,
    decode: Decoder = _begin,
    frames: int | None = None,
) -> Sample | Failed:
    """The same for one row that joins no batch."""
    (sample,) = load_samples([(row, outs)], target, recipe, reader, decode, frames)
    if not isinstance(sample, Failed) and "affine" in sample:
        sample["affine"] = convert_affine(sample["affine"])
    return sample


def group_by_bytes(sizes: Sequence[int]) -> Iterator[slice]:
    """Rows of so many bytes each, cut into groups that are read and planned together."""
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        if (total := total + size) >= GROUP_BYTES or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0


def size_keys_of(geometry: Geometry, recipe: Recipe) -> Sample:
    """The keys that say where a row lies in its image."""
    keys: Sample = {
        "original_size": geometry.original,
        "target_size": geometry.target,
        "crop_top_left": geometry.corner,
    }
    if recipe.flip:
        keys["flipped"] = geometry.flipped
    keys["affine"] = geometry.affine_rows
    return keys


def _stored_bytes(row: Row) -> int:
    contents = (content for _, content in filter(None, row.members.values()))
    return sum(own.size if isinstance(own, Extent) else len(own) for own in contents)


def _read_together(rows: Sequence[tuple[Row, Outs]], reader: Reader) -> _Read:
    """Read the members of some rows. Returns the call that gives each one's bytes."""
    members = (member for row, _ in rows for member in row.members.values() if member)
    extents = dict.fromkeys(content for _, content in members if isinstance(content, Extent))
    found: dict[Extent, bytes] = {}
    if extents:
        with suppress(Exception):  # each is then read by itself, which retries or says why not
            contents = reader.read_all(Extents(*map(list, zip(*extents, strict=True))))
            found = dict(zip(extents, contents, strict=True))

    def read(member: Member) -> bytes:
        extension, content = member
        if not isinstance(content, Extent):  # bytes or, for a codec that takes one, a `LargeMember`
            return cast(bytes, content)
        if (data := found.get(content)) is None:
            try:
                data = found[content] = reader.read(content)
            except ValueError as error:
                reader.check_shard(content)
                raise Failed(f".{extension}: {error}") from None
        return data

    return read


def _begin_row(
    row: Row,
    target: Size | None,
    outs: Outs,
    recipe: Recipe,
    read: _Read,
    decode: Decoder,
    frames: int | None,
) -> tuple[Row, Sample | Failed, _Fills]:
    fills: _Fills = []

    def load(
        row: Row, target: Size | None, outs: Outs, recipe: Recipe, frames: int | None
    ) -> Sample:
        return _SampleLoader(row, target, outs, recipe, read, decode, frames, fills).load()

    try:
        if not row.has_recorded_crop:
            return row, load(row, target, outs, recipe, frames), fills
        members = dict(row.members)
        record = _read_record(members.pop(VISIT_COLUMN), read) or {}
        rest = row._replace(members=members)
        return row, replay(load, record, rest, target, outs, recipe, frames), fills
    except Failed as failed:
        return row, failed.with_traceback(None), fills


def _finish_row(row: Row, sample: Sample | Failed, fills: _Fills) -> Sample | Failed:
    """Even for a row that has failed, so that the first of its damaged members is the one named."""
    while fills:
        extension, fill = fills.pop(0)  # what it has decoded must not last as long as the group
        try:
            fill()
        except Exception as error:
            return _blame(row, extension, error)
    return sample


def _blame(row: Row, extension: str, error: Exception) -> Failed:
    """A codec's error as this sample's failure. One that is not this sample's fault is raised."""
    if isinstance(error, ShardpipeError):
        raise error
    cause = f".{extension}: {str(error) or type(error).__name__}"
    if is_systemic(error):
        raise ShardpipeError(describe(row.url, row.key, cause)) from error
    failed = Failed(cause)
    failed.__cause__ = error.__cause__
    return failed


def is_systemic(error: Exception) -> bool:
    """Whether a disk or the process is at fault, so that skipping a sample would hide that."""
    if isinstance(error, OSError):
        codes = errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM
        return error.errno in codes
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


class _SampleLoader:
    """The work on one row. What its codecs leave for later is appended to `fills`."""

    def __init__(
        self,
        row: Row,
        target: Size | None,
        outs: Outs,
        recipe: Recipe,
        read: _Read,
        decode: Decoder,
        frames: int | None,
        fills: _Fills,
    ) -> None:
        self._row, self._target, self._frames, self._outs = row, target, frames, outs
        self._recipe, self._read, self._decode, self._fills = recipe, read, decode, fills
        self._shared: defaultdict[str, dict[Any, Any]] = defaultdict(dict)  # by extension
        self._video = main_video(recipe.fields)
        self._main_times: NDArray[np.float64] | None = None  # of that, once it is decoded
        self._played: Played | None = None  # likewise
        self._flipped = recipe.flips(row.seed)
        self._geometry = row.size and self._crop(row.size)
        self._block: Block | None = None

    def load(self) -> Sample:
        row, recipe = self._row, self._recipe
        needs_placing = recipe.places_by_members or (row.window and row.window.tile)
        if needs_placing and recipe.decode and not self._target:
            self._place()
        sample = self._own_keys()
        if self._block:
            sample |= block_keys(self._block)
        members = row.members
        if video := self._video:  # it goes first, since other clips follow its times
            members = {ColumnSpec(video): None} | members
        for column, member in members.items():
            _ADD[column.role](self, sample, column.name, member)
        if recipe.decode:
            self._learn_blanks(sample)
            self._check_left_behind(sample)
        return sample

    def _place(self) -> None:
        """Find a geometry that the index does not give: see `patches`."""
        row, recipe = self._row, self._recipe
        tile, sides = row.window.tile if row.window else None, row.size
        array = recipe.main_array and row.member(recipe.main_array)
        if recipe.main_array and array:
            self._row, axes = row._replace(size=None), count_axes(recipe.crop, tile)
            sides = self._value(recipe.main_array, array, decode=partial(_find_sides, axes))
        if not sides:
            return

        def read_field(name: str) -> Any:
            return self._value(name, member) if (member := row.member(name)) else None

        try:
            self._block = block = choose_block(recipe.crop, tile, sides, row.seed, read_field)
        except ValueError as error:
            raise Failed(str(error)) from None
        self._row = row._replace(size=(size := (sides[-2], sides[-1])))
        self._geometry = geometry = block.geometry(self._flipped) if block else self._crop(size)
        self._target = geometry.target if block else None

    def _add_value(self, sample: Sample, name: str, member: Member | None) -> None:
        if not member:
            sample[name] = self._recipe.absent(name, self._geometry and self._geometry.target)
            return
        sample |= _by_key(name, value := self._value(name, member))
        if name == self._video and isinstance(value, WithExtras):
            self._main_times, self._played = value.extras["times"], value.played

    def _add_match(self, sample: Sample, name: str, member: Member | None) -> None:
        if member:
            sample[name].append(self._value(name, member, is_match=True))

    def _add_fit(self, sample: Sample, name: str, member: Member | None) -> None:
        """Make the size keys those of the image as it was before `pack` resized it."""
        if not self._geometry:
            self._add_value(sample, name, member)
        elif member:
            try:
                placement = locate_in_original(self._geometry, _read_record(member, self._read))
            except ValueError as error:
                raise Failed(f".{member[0]}: {error}") from None
            sample["original_size"], sample["crop_top_left"] = placement.original, placement.corner
            sample["affine"] = Affine(*map(tuple, placement.affine.tolist()))

    def _add_sizes(self, sample: Sample, name: str, member: Member | None) -> None:
        sample |= size_keys(_read_record(member, self._read) or {})

    def _add_raw(self, sample: Sample, name: str, member: Member | None) -> None:
        if member:
            sample.setdefault(RAW_KEY, {})[name] = self._read(member)

    def _learn_blanks(self, sample: Sample) -> None:
        """A padded column keeps its type and axes in a batch whose rows all lack it."""
        recipe = self._recipe
        for name, field in recipe.fields.items():
            if name not in recipe.blanks and field.collation in WITH_LENGTHS:
                values = chain([sample.get(name)], self._examples(name))
                if (value := next(filterfalse(is_blank, values), None)) is not None:
                    recipe.blanks.setdefault(name, no_rows(value))
                elif name in recipe.examples:  # so that they are read only once
                    recipe.blanks.setdefault(name, no_rows())

    def _examples(self, name: str) -> Iterator[Any]:
        for member in self._recipe.examples.get(name, ()):
            row = self._row._replace(size=None, members={ColumnSpec(name): member})
            loader = _SampleLoader(row, None, {}, self._recipe, self._read, self._decode, None, [])
            with suppress(Failed):  # which is reported in that sample's own turn
                yield loader._value(name, member)

    def _check_left_behind(self, sample: Sample) -> None:
        """Refuse a value with the very size of a picture that has moved without it.

        Only a field's first value is looked at, or sooner or later one would match by chance.
        """
        row, recipe, geometry = self._row, self._recipe, self._geometry
        unchecked = row.members.keys() - recipe.checked
        if not (geometry and unchecked) or geometry.only_scales:
            return
        recipe.checked.update(c for c in unchecked if c.role is not ColumnRole.VALUE)
        following = recipe.following(c.name for c in row.members if c.role is ColumnRole.VALUE)
        # Beside a cropped picture, a decoder of the user's own is the way to the uncropped truth.
        only_annotations = following and all(field.is_annotation for field in following.values())
        allows_own = not (geometry.flipped or only_annotations)
        for column in unchecked - recipe.checked:
            name = column.name
            field, value = recipe.fields.get(name), sample.get(name, ())
            if value is None or (allows_own and field and field.has_own_decoder):
                continue
            if name not in following and (not field or field.is_left_behind):
                for shape in _shapes_in(value):
                    if geometry.original in (shape[:2], shape[-2:]):
                        cause = explain_left_behind(name, shape, geometry.original)
                        raise ShardpipeError(describe(row.url, row.key, cause))
            recipe.checked.add(column)

    def _crop(self, size: Size) -> Geometry:
        return self._recipe.crop(size, self._target or size, self._row.seed, self._flipped)

    def _own_keys(self) -> Sample:
        row, recipe, geometry = self._row, self._recipe, self._geometry
        sample: Sample = {"__key__": row.key, "__url__": row.url}
        if row.source is not None:
            sample["source"] = row.source
        return sample | size_keys_of(geometry, recipe) if geometry else sample

    def _value(
        self, name: str, member: Member, is_match: bool = False, decode: Decoder | None = None
    ) -> Any:
        extension, window = member[0], self._row.window
        if window and extension == WINDOW:
            data = window_member(window, lambda: self._read(member))
        else:
            data = self._read(member)
        if not (settings := self._recipe.decode):
            return data
        codec, field = self._recipe.codec(name, extension), self._recipe.fields.get(name)
        codec = codec if window else outside_windows(codec)
        if isinstance(codec, VideoCodec):
            followers = tuple(self._followers()) if name == self._video else ()
            codec = codec.for_row(self._frames, self._recipe.training, self._main_times, followers)
        try:
            data = unzip_member(extension, data) if codec.unzips else data
            context = Context(
                geometry=self._geometry if self._target else None,
                flipped=self._flipped and bool(self._geometry),
                background=settings.background,
                out=None if is_match else self._outs.get(name),
                color_profile=settings.color_profile,
                size=self._row.size,
                seed=derive(self._row.seed, extension) if is_match else self._row.seed,
                shared=self._shared[extension],
                stretch=name == self._video or bool(field and field.stretch),
                window=window,
                block=self._block,
                played=self._played,
            )
            if self._recipe.crop.keeps_whole:
                context = self._keep_whole(context, field, extension)
            elif (
                is_match and codec.spatial and codec is codec_for(extension) and not context.stretch
            ):
                context = context._replace(geometry=self._unstretched(codec, data, context))
            is_cropped_video = field and field.has_frames and field.follows_crop
            if is_cropped_video and self._target and not context.stretch:
                height, width, *_ = codec.probe(data)
                context.geometry_for((height, width))  # refuses a second camera of another ratio
            value = (decode or self._decode)(codec, data, context)
            if isinstance(value, Pending):
                value, fill = value
                self._fills.append((extension, fill))
            if name == self._recipe.measured and field and field.path:
                self._check_measured(name, extension, data, value)
        except RatioMismatch as error:
            raise Failed(explain_stretch(name, field, error.size, error.main)) from None
        except Exception as error:
            raise _blame(self._row, extension, error) from error.__cause__
        if isinstance(value, WithExtras):
            return value._replace(value=_for_torch(value.value, codec))
        return _for_torch(value, codec)

    def _check_measured(self, name: str, extension: str, data: bytes, value: Any) -> None:
        """Of a member with several arrays, the index has only one shape."""
        if not (codec_for(extension).has_tensors and hasattr(value, "shape")):
            return
        if (indexed := shape_of(extension, data)) and indexed != tuple(value.shape):
            cause = (
                f'Buckets.by("{name}") sorts by the array with the most axes in a member, which is '
                f"{indexed} here, and the field reads one of {tuple(value.shape)}. Group by a "
                "column, or store that array as a member of its own."
            )
            raise ShardpipeError(describe(self._row.url, self._row.key, cause))

    def _followers(self) -> Iterator[tuple[Shape, Rate]]:
        """The shape and `fps` of each clip but the main one."""
        for name, field in videos_in(self._recipe.fields).items():
            member = self._row.member(name)
            if name != self._video and member:
                with suppress(ValueError):  # damage is reported when its own turn comes
                    shape = indexed_shape(member[0], self._read(member), strict=True)
                    if len(shape) > 2:
                        yield shape, field.fps

    def _keep_whole(self, context: Context, field: BaseField | None, extension: str) -> Context:
        """Each image and video gets a size of its own. Masks and boxes follow the main one."""
        if has_tokens(field, extension):
            return context._replace(own_crop=self._recipe.crop)
        return context._replace(geometry=self._geometry)

    def _unstretched(self, codec: Codec, data: bytes, context: Context) -> Geometry | None:
        """A picture in a list need not show what the main one does, so it may get its own crop."""
        height, width = codec.probe(data)
        if context.geometry and not same_ratio((height, width), context.geometry.original):
            return self._crop((height, width))
        return context.geometry


# A `VISIT` column is not here: it says how all the others are loaded, so `_begin_row` takes it.
_ADD = {
    ColumnRole.VALUE: _SampleLoader._add_value,
    ColumnRole.MATCH: _SampleLoader._add_match,
    ColumnRole.FIT: _SampleLoader._add_fit,
    ColumnRole.SIZES: _SampleLoader._add_sizes,
    ColumnRole.RAW: _SampleLoader._add_raw,
}


def _find_sides(axes: int, codec: Any, data: bytes, context: Context) -> Any:
    return codec.sides(data, context, axes)


def _read_record(member: Member | None, read: _Read) -> Any:
    """A JSON member that shardpipe wrote for itself, or None if the sample has none."""
    if not member:
        return None
    try:
        return codec_for(member[0]).decode(read(member), Context())
    except ValueError as error:
        raise Failed(f".{member[0]}: {error}") from None


def _for_torch(value: Any, codec: Codec) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    # A spatial value keeps its strides, since it may be a view of its row of the batch.
    return torch.from_numpy(value) if codec.spatial else as_tensor(value)


def _shapes_in(value: Any) -> Iterator[Shape]:
    """Of an array or a Pillow image, or of those in a dict or a list."""
    items = value.values() if isinstance(value, dict) else value if type(value) is list else [value]
    for item in items:
        if isinstance(item, Image.Image):
            yield item.height, item.width
        elif isinstance(item, np.ndarray | torch.Tensor):
            yield tuple(item.shape)


def _by_key(name: str, value: Any) -> Sample:
    if not isinstance(value, WithExtras):
        return {name: value}
    extras = {f"{name}_{suffix}": as_tensor(array) for suffix, array in value.extras.items()}
    return {name: value.value, **extras}
