"""`Audio`: the sound of a recording or of a video."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from shardpipe.arguments import frozen
from shardpipe.codecs.base import Codec
from shardpipe.codecs.sound.codec import SoundCodec
from shardpipe.codecs.table import SUFFIXES, has_frames, is_recording, is_spatial
from shardpipe.codecs.video.codec import import_pyav
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.fields.base import BaseField, ParsedFields

MAX_RATE = 768_000
MAX_CHANNELS = 32


@frozen
class Audio(BaseField):
    """The sound of a recording or of a video, resampled and mixed down.

        fields = {"audio": Audio("flac;wav", rate=16000), "text": "txt"}
        fields = {"video": Video("mp4", fps=16), "audio": Audio("mp4", rate=16000)}

    It comes as `float32[B, channels, T]`, at full scale from -1 to 1, and padded with zeros. Two
    more keys tell sound that is absent from silence:

    - `NAME_length`, `int64[B]`, is where each row's sound ends. It is 0 for a video with no sound.
    - `NAME_mask`, `bool[B, T]`, is True where the file has sound. So it is False in the padding,
      before a track that starts late, and in a track's gaps.

    Without an `Audio` field, a recording stays `bytes`. It needs PyAV:
    `pip install 'shardpipe[video]'`.

    Args:
        extensions: Any of `wav`, `flac`, `mp3`, `m4a`, `ogg` and `opus`, or the extension of a
            video, joined by `;`. An image has no sound, so `"mp4;jpg"` goes with such a `Video`.
        rate: Samples a second.
        channels: 1 gives the mean of the stored channels. A file that has only one has it copied to
            all. Between other numbers FFmpeg mixes, as from 5.1 to stereo.

    **Beside a `Video`**, the sound begins with the row's first frame, and T is round(rate x frames
    / fps). With `fps=None` or `"fit"`, it lasts until the row's last frame is over. A recording
    beside a video is taken to begin with that video's first frame.

    **Otherwise** a row is its window, or the whole file. T is that of the longest row or, with
    `Buckets.by("seconds", edges=...)`, of the bucket's edge.

    A transform gets a row as `float32[channels, T]`, with its length and mask. If it changes the
    last axis, as a spectrogram does, both then count along the new one.
    """

    extensions: str
    _: KW_ONLY
    rate: int
    channels: int = 1

    has_sound = as_stored = True
    added_keys = "length", "mask"

    def __post_init__(self) -> None:
        import_pyav(*SoundCodec.imports, field="Audio")
        for name, most in ("rate", MAX_RATE), ("channels", MAX_CHANNELS):
            if (value := whole_number(name, getattr(self, name), least=1)) > most:
                raise ShardpipeError(f"{name} is at most {most:,}, not {value:,}.")
            object.__setattr__(self, name, value)

    def check(self, name: str) -> None:
        others = [choice for choice in self.choices if not is_spatial(choice)]
        if (
            self.is_pattern
            or not others
            or not all(is_recording(e) or has_frames(e) for e in others)
        ):
            recordings, videos = (
                ", ".join(filter(kind, SUFFIXES)) for kind in (is_recording, has_frames)
            )
            raise ShardpipeError(
                f'fields: "{name}" must be one recording ({recordings}) or video ({videos}): '
                f"{self.extensions!r}."
            )

    def codec(self, extension: str, name: str, fields: ParsedFields) -> Codec:
        if is_spatial(extension):
            return SoundCodec(self.rate, self.channels, "image")
        return SoundCodec(
            self.rate, self.channels, "clip" if has_frames(extension) else "recording"
        )

    def collate_keys(
        self, name: str, columns: Mapping[str, Any], measured: str | None, edge: float | None
    ) -> dict[str, Any] | None:
        from shardpipe.codecs.sound.padding import pad_sounds  # which brings in torch

        least = round(self.rate * edge) if edge and measured == "seconds" else 0
        padded = pad_sounds(columns[name], columns.get(f"{name}_mask"), least)
        return padded and dict(zip([name, f"{name}_length", f"{name}_mask"], padded, strict=True))
