"""Takes a member of any size from a tar that is being scanned, in bounded memory.

Its codec must look at it out of order: an MP4's header may come last. So a huge one is read again
from the tar or, if that can only be read once, from a temporary copy.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO

from shardpipe.errors import ShardpipeError
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.retry import retry_disk
from shardpipe.storage.shard import Extent, Shard
from shardpipe.storage.stretches import Content, LargeMember, Stretches, measure_stretches
from shardpipe.storage.tar import TarEntry, TarError, TarWalk

MAX_HELD_BYTES = 16 << 20


@contextmanager
def take_member(
    tar: TarWalk, entry: TarEntry, stretch_bytes: int, is_needed: bool
) -> Iterator[tuple[Content, Stretches, int]]:
    """Its content if that `is_needed`, its stretches and its digest."""
    if not is_needed:
        yield b"", *measure_stretches(tar.chunks(entry.size), entry.size, stretch_bytes)
        return
    if entry.size <= MAX_HELD_BYTES:
        data = tar.read(entry.size)
        yield data, *measure_stretches([data], entry.size, stretch_bytes)
        return
    with ExitStack() as stack:
        chunks, descriptor, offset = tar.chunks(entry.size), tar.descriptor, entry.offset
        if descriptor is None:
            copy = stack.enter_context(TemporaryFile(buffering=0, dir=Cache().folder("scanning")))
            chunks, descriptor, offset = _copied(chunks, copy), copy.fileno(), 0
        stretches, digest = measure_stretches(chunks, entry.size, stretch_bytes)

        def read(part: Extent) -> bytes:
            data = retry_disk(entry.name, lambda: os.pread(descriptor, part.size, part.offset))
            if not part.matches(data):
                raise TarError("the tar changed while it was read")
            return data

        whole = Extent(Shard("", 0), offset, entry.size, int(stretches.crcs[-1]))
        yield LargeMember(whole, stretches, read), stretches, digest


def _copied(chunks: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        rest = memoryview(chunk)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:  # which must not pass for damage to the shard
            raise ShardpipeError(
                f"Cannot copy a large member to the cache, to index it: {error.strerror}. Set "
                "SHARDPIPE_CACHE to a folder with room for the largest."
            ) from None
        yield chunk
