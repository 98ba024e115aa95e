"""Opens a shard as one stream of tar bytes. Its first bytes name the compression, not its name."""

import bz2
import lzma
import sys
from collections.abc import Callable
from io import BufferedReader
from typing import Any, BinaryIO, cast

from zlib_ng import gzip_ng, zlib_ng

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What a damaged stream raises. BadGzipFile and bz2's complaints are OSErrors.
STREAM_ERRORS: tuple[type[Exception], ...]
STREAM_ERRORS = (OSError, EOFError, lzma.LZMAError, zstd.ZstdError, cast(Any, zlib_ng.error))

_FORMATS: dict[str, tuple[tuple[bytes, ...], Callable[[BinaryIO], Any]]] = {
    "gzip": ((b"\x1f\x8b\x08",), gzip_ng.open),
    "xz": ((b"\xfd7zXZ\x00",), lzma.open),
    "zstd": ((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), zstd.open),  # pzstd starts with a skip
    "bzip2": (tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)), bz2.open),
}


def unpacking(file: BufferedReader) -> tuple[BinaryIO, str | None]:
    """The tar inside a file, and the name of its compression if it has one."""
    start = file.peek(16)
    for name, (magics, opener) in _FORMATS.items():
        if start.startswith(magics):
            return opener(file), name
    return file, None
