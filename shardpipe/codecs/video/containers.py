"""What PyAV does not tell of a clip without decoding it: whether it is whole, and how it is shown.

track      a video track's turn and crop
mp4        MP4 and MOV
matroska   MKV and WebM
animation  how long each frame of a GIF, PNG, WebP or AVIF is shown
"""

from typing import NamedTuple

from shardpipe.codecs.video import matroska, mp4
from shardpipe.codecs.video.track import Track

_STREAMED = 0xFFFFFFFF  # the length of an AVI whose writer could not go back to fill it in


class Container(NamedTuple):
    """A clip's file, as far as its structure tells."""

    demuxer: str  # FFmpeg's name for its format
    tracks: list[Track]  # of video, in order; AVI has nothing to say of them


def read_container(data: bytes) -> Container:
    """Raises `ValueError` for a file that is not whole, or is of another format."""
    if data.startswith(matroska.MAGIC):
        return Container("matroska", matroska.read_tracks(data))
    if data[4:8] in mp4.FIRST_BOXES:
        return Container("mov", mp4.read_tracks(data))
    if data.startswith(b"RIFF") and data.startswith(b"AVI ", 8):
        _check_avi(data)
        return Container("avi", [])
    found = f"it starts with {data[:12]!r}" if data else "it is empty"
    raise ValueError(f"not an MP4, MOV, MKV, WebM or AVI clip: {found}")


def _check_avi(data: bytes) -> None:
    """Some writers count the file's first 8 bytes in its length, so those may seem to lack."""
    length = int.from_bytes(data[4:8], "little")
    if length != _STREAMED and length > len(data):
        raise ValueError("the clip is cut short")
