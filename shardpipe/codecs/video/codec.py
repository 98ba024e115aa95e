"""The codec of videos.

Indexing uses it too, and must start without torch and PyAV, so those are imported where needed.
"""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Codec, Context, Shape, WithExtras
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.video.animation import Animation, decode_animation, open_animation
from shardpipe.codecs.video.timing import (
    Floats,
    Followers,
    Rate,
    choose_frames,
    count_frames,
    draw_place,
    follow_frames,
    frames_between,
    time_row,
)
from shardpipe.codecs.window import Window
from shardpipe.crops import center_crop
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Geometry, Size
from shardpipe.storage.stretches import Content

if TYPE_CHECKING:
    from shardpipe.codecs.video.clip import Clip

MAX_CLIP_BYTES = 1 << 31  # of one row, decoded and fitted

_PICTURES = PictureCodec()


@dataclass(frozen=True, eq=False)
class VideoCodec(Codec):
    """Some frames of a clip, as upright RGB: `uint8[3, time, height, width]`, and their times.

    The channels are last in memory.
    """

    # What a `Video` field says.
    fps: Rate = None
    still: bool = False  # the bytes are an image, which is one frame unless it is animated
    size: Size | None = None
    matrix: str | None = None

    # What differs from row to row. `for_row` sets these.
    frames: int | None = None
    training: bool = False
    main_times: Floats | None = None
    followers: Followers = ()

    name = "video"
    has_shape = spatial = has_frames = stacks = needs_field = True
    imports = ("shardpipe.codecs.video.fit",)

    @property
    def is_installed(self) -> bool:
        return pyav_version() is not None

    @property
    def has_outline(self) -> bool:  # type: ignore[override]
        return not self.still

    reads_ranges = has_outline

    def for_row(
        self,
        frames: int | None,
        training: bool = False,
        main_times: Floats | None = None,
        followers: Followers = (),
    ) -> "VideoCodec":
        """A copy that knows which frames one row wants.

        Args:
            frames: How many the clip is cut to. None takes all of it.
            training: Whether the start is drawn from the seed. Otherwise it takes the middle.
            main_times: For a second clip, the times of the main clip's frames in this row.
            followers: For the main clip, the shape and `fps` of each clip that follows it.
        """
        return replace(
            self, frames=frames, training=training, main_times=main_times, followers=followers
        )

    def probe(self, data: Content) -> Shape:
        if isinstance(data, bytes) and (animation := open_animation(data)):
            return animation.shape
        if self.still:
            return _PICTURES.probe(data[:])
        with _open(data) as clip:
            return clip.shape

    def outline(self, data: Content) -> tuple[Shape, bytes]:
        if isinstance(data, bytes) and (animation := open_animation(data)):
            return animation.shape, b""
        import_pyav()
        from shardpipe.codecs.video.tracks import outline_clip

        return outline_clip(data)

    def foresee(self, data: Content, context: Context) -> WithExtras:
        if animation := self._open_animation(data):
            return self._with_times(
                None, animation, self._choose_frames(animation, context, (1, 1))
            )
        with _open(data) as clip:
            from shardpipe.codecs.video.frames import announce_frames

            numbers = self._choose_frames(clip, context, (1, 1))
            announce_frames(clip, numbers.tolist())
            return self._with_times(None, clip, numbers)

    def decode(self, data: Content, context: Context) -> WithExtras:
        if self.size:
            height, width, *_ = self.probe(data)
            geometry = center_crop((height, width), self.size)
            context = context._replace(geometry=geometry, flipped=False)
        if animation := self._open_animation(data):
            return self._decode_animation(data[:], animation, context)
        if self.still:
            return self._decode_still(data[:], context)
        return self._decode_clip(data, context)

    def collate(self, values: list[Any]) -> Any:
        return _PICTURES.collate(values)

    def check(self, data: Content) -> None:
        if isinstance(data, bytes) and (animation := open_animation(data)):
            every = range(len(animation.times))
            _exhaust(decode_animation(data, animation.header, every, Context()))
        elif self.still:
            _PICTURES.check(data[:])
        else:
            with _open(data) as clip:
                from shardpipe.codecs.video.colour import colour_tags
                from shardpipe.codecs.video.frames import decode_all

                for _, frame in decode_all(clip):
                    colour_tags(frame, clip.tags, clip.decoder.name, None)

    def decode_only(self, data: Content, context: Context) -> None:
        if animation := self._open_animation(data):
            numbers = self._choose_frames(animation, context, (1, 1)).tolist()
            _exhaust(decode_animation(data[:], animation.header, numbers, context))
        elif self.still:
            _PICTURES.decode_only(data[:], context)
        else:
            with _open(data) as clip:
                from shardpipe.codecs.video.frames import decode_frames

                _exhaust(decode_frames(clip, self._choose_frames(clip, context, (1, 1)).tolist()))

    def describe(self, shape: Shape) -> str:
        return _PICTURES.describe(shape) + (f" with {shape[2]:,} frames" if shape[2:] else "")

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape | None:
        size = self.size or size
        if size and frames and math.prod(shape := (frames, *size, 3)) <= MAX_CLIP_BYTES:
            return shape
        return None

    def view(self, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.moveaxis(buffer, -1, -4)

    def _open_animation(self, data: Content) -> Animation | None:
        """A row of one frame gets an animation's first, which is the picture that it stands for."""
        is_picture = self.still and self.frames == 1 and self.main_times is None
        return None if is_picture or not isinstance(data, bytes) else open_animation(data)

    def _decode_clip(self, data: Content, context: Context) -> WithExtras:
        with _open(data) as clip:
            from shardpipe.codecs.video.fit import fit_frames

            geometry, numbers, out = self._lay_out(clip, context)
            fit_frames(clip, numbers, geometry, out, self.matrix, context.background)
            return self._with_times(self.view(out), clip, numbers)

    def _decode_animation(self, data: bytes, animation: Animation, context: Context) -> WithExtras:
        from shardpipe.codecs.video.fit import fit_frame

        geometry, numbers, out = self._lay_out(animation, context)
        for number, pixels in decode_animation(data, animation.header, numbers.tolist(), context):
            fit_frame(pixels, animation.header, geometry, out, numbers == number)
        return self._with_times(self.view(out), animation, numbers)

    def _decode_still(self, data: bytes, context: Context) -> WithExtras:
        count, out = self.frames or 1, context.out
        picture = _PICTURES.decode(data, context._replace(out=None if out is None else out[0]))
        if out is None:
            out = picture.transpose(1, 2, 0)[None].repeat(count, axis=0)
        out[1:] = out[0]
        seconds = count / self.fps if self.fps and self.fps != "fit" else 0
        return WithExtras(self.view(out), {"times": np.zeros(count)}, (0, seconds))

    def _with_times(self, value: Any, clip: "Clip | Animation", numbers: Ints) -> WithExtras:
        played = time_row(clip.shape, clip.times, self.fps, numbers)
        return WithExtras(value, {"times": clip.times[numbers]}, played)

    def _lay_out(
        self, clip: "Clip | Animation", context: Context
    ) -> tuple[Geometry, Ints, NDArray[np.uint8]]:
        """A row's crop, the numbers of its frames, and the memory for them."""
        size, out = clip.header.upright, context.out
        geometry = context.geometry or context.geometry_for(size)
        numbers = self._choose_frames(clip, context, geometry.target)
        shape = len(numbers), *geometry.target, 3
        if out is None or out.shape != shape:
            out = np.empty(shape, np.uint8)
        return geometry, numbers, out

    def _choose_frames(self, clip: "Clip | Animation", context: Context, size: Size) -> Ints:
        main, fps, within = self.main_times, self.fps, self._find_window(clip, context.window)
        count = self.frames or count_frames(clip.shape, fps, within)
        if main is not None and fps in (None, "fit"):
            count = len(main)
        if (total := count * size[0] * size[1] * 3) > MAX_CLIP_BYTES:
            raise ValueError(
                f"{count:,} frames of {size[1]}x{size[0]} are {total:,} bytes, past the limit of "
                f"{MAX_CLIP_BYTES:,} for a decoded clip (ask for fewer or smaller ones, as with "
                "buckets=Buckets.for_resolution(256, frames=[33]))"
            )
        if main is not None:
            return follow_frames(clip.shape, clip.times, fps, count, main)
        place = draw_place(context.seed) if self.training else None
        return choose_frames(clip.shape, clip.times, fps, count, place, self.followers, within)

    def _find_window(self, clip: "Clip | Animation", window: Window | None) -> range | None:
        """Its frames. The numbers that a window may have are those of the main clip."""
        if not window or window.tile:
            return None
        if window.frames and self.main_times is None:
            return window.frames
        return frames_between(clip.shape, clip.times, window.start, window.end)


@cache
def pyav_version() -> str | None:
    """None if it is not installed. This does not import it."""
    versions = (found.version for found in distributions(name="av"))
    return next(versions, "unknown") if find_spec("av") else None


def import_pyav(*modules: str, field: str = "Video") -> None:
    """Import it, and any modules that need it. It is an extra, so it is imported late."""
    try:
        import_module("av")
    except ImportError:
        raise ShardpipeError(f"{field} needs PyAV: pip install 'shardpipe[video]'") from None
    for module in modules:
        import_module(module)


def _open(data: Content) -> AbstractContextManager["Clip"]:
    import_pyav()
    from shardpipe.codecs.video.clip import open_clip

    return open_clip(data)


def _exhaust(frames: Iterable[object]) -> None:
    for _ in frames:
        pass
