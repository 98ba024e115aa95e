"""Compressed shards, and members that `.gz` wraps.

A shard's first bytes name its compression, and not its suffix.
"""

import bz2
import io
import lzma
import sys
from collections.abc import Callable
from io import BufferedReader, RawIOBase
from typing import Any, BinaryIO, cast

from zlib_ng import gzip_ng, zlib_ng

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_MEMBER_BYTES = 1 << 30
MAX_UNZIPPED_BYTES = 1 << 28

# What a damaged stream raises. BadGzipFile and bz2's complaints are OSErrors.
STREAM_ERRORS: tuple[type[Exception], ...]
STREAM_ERRORS = (OSError, EOFError, lzma.LZMAError, zstd.ZstdError, cast(Any, zlib_ng.error))


def decompress_shard(file: BufferedReader) -> tuple[BinaryIO, str | None]:
    """The tar inside a file, and the name of its compression if it has one."""
    start = file.peek(16)
    for name, (magics, opener) in _FORMATS.items():
        if start.startswith(magics):
            return opener(file), name
    return file, None


def unzip_member(extension: str, data: bytes) -> bytes:
    """The content of a member, which `.gz` wraps."""
    if not extension.endswith(".gz"):
        return data
    try:
        with gzip_ng.GzipNGFile(fileobj=io.BytesIO(data)) as file:
            data = file.read(MAX_UNZIPPED_BYTES + 1)
    except STREAM_ERRORS as error:
        raise ValueError(f"cannot be unzipped: {error}") from None
    if len(data) > MAX_UNZIPPED_BYTES:
        raise ValueError(f"unzips to more than the limit of {MAX_UNZIPPED_BYTES:,} bytes")
    return data


class _Frames(RawIOBase):
    """A file of xz or zstd frames, unpacked.

    bsdtar pads the frames with zeros, which `lzma.open` and `zstd.open` refuse.
    """

    def __init__(self, file: BinaryIO, new_frame: Callable[[], Any]) -> None:
        self._file, self._new_frame, self._frame = file, new_frame, new_frame()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._frame.eof:
                packed = self._frame.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(1 << 16)):
                        return 0
                self._frame = self._new_frame()
            elif self._frame.needs_input and not (packed := self._file.read(1 << 16)):
                raise EOFError("the stream is cut short")
            if data := self._frame.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


def _frames_opener(new_frame: Callable[[], Any]) -> Callable[[BinaryIO], Any]:
    return lambda file: BufferedReader(_Frames(file, new_frame), 1 << 16)


_FORMATS: dict[str, tuple[tuple[bytes, ...], Callable[[BinaryIO], Any]]] = {
    "gzip": ((b"\x1f\x8b\x08",), gzip_ng.open),
    "xz": ((b"\xfd7zXZ\x00",), _frames_opener(lzma.LZMADecompressor)),
    # pzstd starts with a frame to skip.
    "zstd": ((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), _frames_opener(zstd.ZstdDecompressor)),
    "bzip2": (tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)), bz2.open),
}
