"""The largest members that are read, and the unzipping of a member within that limit."""

import io

from zlib_ng import gzip_ng

from shardpipe.storage.compression import STREAM_ERRORS

MAX_MEMBER_BYTES = 1 << 30
MAX_UNZIPPED_BYTES = 1 << 28


def unzipped(extension: str, data: bytes) -> bytes:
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
