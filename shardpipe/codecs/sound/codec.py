"""The codec of sound.

Indexing uses it too, and must start without torch and PyAV, so those are imported where needed.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from shardpipe.arrays import Flags
from shardpipe.codecs.base import Codec, Context, Shape, WithExtras
from shardpipe.codecs.video.codec import import_pyav, pyav_version
from shardpipe.codecs.video.timing import time_frames
from shardpipe.codecs.window import Window
from shardpipe.storage.stretches import Content

if TYPE_CHECKING:
    from shardpipe.codecs.sound.samples import Sound
    from shardpipe.codecs.video.tracks import SoundTrack

MAX_SOUND_BYTES = 1 << 31  # of one row, decoded
_MAX_SAMPLES = (1 << 32) - 1  # that a manifest can hold
_MAX_PADDING = 0.1  # seconds by which an encoder may leave a clip's sound longer than its frames


@dataclass(frozen=True, eq=False)
class SoundCodec(Codec):
    """A stretch of sound as `float32[channels, time]`, with its length and where it is heard.

    A recording's shape is (samples, rate, channels), as it is stored.
    """

    # What an `Audio` field says.
    rate: int = 16_000
    channels: int = 1
    holds: Literal["recording", "clip", "image"] = "recording"  # by the member's extension

    name = "sound"
    has_shape = has_sound = needs_field = has_outline = True
    imports = ("shardpipe.codecs.sound.samples",)

    @property
    def is_installed(self) -> bool:
        return pyav_version() is not None

    @property
    def reads_ranges(self) -> bool:  # type: ignore[override]
        return self.holds != "image"

    def probe(self, data: Content) -> Shape:
        with self._open(data) as track:
            from shardpipe.codecs.sound.packets import measure

            assert track  # only a clip may have none
            shape = measure(track)
        if shape[0] > _MAX_SAMPLES:
            raise ValueError(f"the recording is past the limit of {_MAX_SAMPLES:,} samples")
        return shape

    def outline(self, data: Content) -> tuple[Shape, bytes]:
        shape = self.probe(data)
        from shardpipe.codecs.video.tracks import outline_media

        return shape, outline_media(data)

    def foresee(self, data: Content, context: Context) -> None:
        with self._open(data) as track:
            from shardpipe.codecs.sound.samples import packets_for

            if track:
                start, seconds = self._find_stretch(data, track, context)
                numbers = packets_for(track, start, round(self.rate * seconds) / self.rate)
                track.announce(numbers.start, numbers.stop)

    def decode(self, data: Content, context: Context) -> WithExtras:
        with self._open(data) as track:
            samples, heard = self._read(track, *self._find_stretch(data, track, context))
        length = length_heard(heard)
        if self.holds == "recording" and not (context.played or _window_of(context)):
            samples, heard = samples[:, :length], heard[:length]  # less the encoder's padding
        return WithExtras(samples, {"length": np.array(length), "mask": heard})

    def check_quickly(self, data: bytes) -> None:
        """`pack` copies a recording as it is, since most streams take it as bytes."""

    def check(self, data: bytes) -> None:
        with self._open(data) as track:
            from shardpipe.codecs.sound.packets import decode_packets

            for _ in decode_packets(track, range(len(track.stamps))) if track else ():
                pass

    def describe(self, shape: Shape) -> str:
        samples, rate, channels = shape
        return f"{samples / rate:,.2f} seconds at {rate:,} Hz in {channels} channel(s)"

    @contextmanager
    def _open(self, data: Content) -> Iterator["SoundTrack | None"]:
        """None for an image, and for a clip with no sound."""
        import_pyav(*self.imports, field="Audio")
        from shardpipe.codecs.sound.packets import check_whole
        from shardpipe.codecs.video.tracks import open_sound

        with nullcontext() if self.holds == "image" else open_sound(data) as track:
            track = track if track and not track.hidden.all() else None
            if self.holds == "recording":
                if not track:
                    raise ValueError("the recording has no sound")
                if isinstance(data, bytes) or not data.outline:  # or the index has found it whole
                    check_whole(track, data)
            yield track

    def _find_stretch(
        self, data: Content, track: "SoundTrack | None", context: Context
    ) -> tuple[float, float]:
        """When a row's sound begins, and how many seconds it has."""
        from shardpipe.codecs.sound.packets import origin_of, stated_end
        from shardpipe.codecs.video.clip import open_clip

        if context.played:
            return context.played
        window = _window_of(context)
        has_frames = self.holds == "clip" and (not track or track.origin is not None)
        if window and not (window.frames and has_frames):
            return window.start, window.end - window.start
        heard = max(0, stated_end(track) - origin_of(track)) if track else 0
        if not has_frames:
            return 0, heard
        with open_clip(data) as clip:
            frames = window.frames if window else None
            start, seconds = time_frames(clip.shape, clip.times, frames or range(len(clip.times)))
        # One frame may stand for a whole song.
        return start, heard if not window and heard > seconds + _MAX_PADDING else seconds

    def _read(self, track: "SoundTrack | None", start: float, seconds: float) -> "Sound":
        from shardpipe.codecs.sound.samples import Sound, read_sound

        count = round(self.rate * seconds)
        if (size := 4 * self.channels * count) > MAX_SOUND_BYTES:
            raise ValueError(
                f"{seconds:,.0f} seconds of sound are {size:,} bytes, past the limit of "
                f"{MAX_SOUND_BYTES:,} for a row (take parts of it, as with "
                "Dataset.windows(length=30))"
            )
        sound = Sound.absent(self.channels, count)
        if track and count:
            read_sound(track, start, self.rate, sound)
        return sound


def _window_of(context: Context) -> Window | None:
    """A tile of an array says nothing of time."""
    return context.window if context.window and not context.window.tile else None


def length_heard(heard: Flags) -> int:
    """Where a row's sound ends."""
    return len(heard) - int(heard[::-1].argmax()) if heard.any() else 0
