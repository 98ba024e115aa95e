"""What PyAV does not tell of a clip without decoding it: whether it is whole, and which way is up.

mp4       MP4 and MOV
matroska  MKV and WebM
"""

from typing import NamedTuple

import numpy as np

from shardpipe.formats.videos import matroska, mp4

# EXIF's orientations from 1 to 8, as the matrices that take a stored (x, y) to where it is shown.
_ORIENTATIONS = np.array(
    [
        [1, 0, 0, 1],
        [-1, 0, 0, 1],
        [-1, 0, 0, -1],
        [1, 0, 0, -1],
        [0, 1, 1, 0],
        [0, 1, -1, 0],
        [0, -1, -1, 0],
        [0, -1, 1, 0],
    ]
)


class Container(NamedTuple):
    """A clip's file, as far as its structure tells."""

    demuxer: str  # FFmpeg's name for its format
    orientation: int  # of its first video track, as in EXIF: the nearest quarter turn, or mirror


def read_container(data: bytes) -> Container:
    """Raises `ValueError` for a file that is not whole, or is of another format."""
    if data.startswith(matroska.MAGIC):
        demuxer, matrix = "matroska", matroska.display_matrix(data)
    elif data[4:8] in mp4.FIRST_BOXES:
        demuxer, matrix = "mov", mp4.display_matrix(data)
    else:
        found = f"it starts with {data[:12]!r}" if data else "it is empty"
        raise ValueError(f"not an MP4, MOV, MKV or WebM clip: {found}")
    return Container(demuxer, 1 + int((_ORIENTATIONS @ matrix.ravel()).argmax()))
