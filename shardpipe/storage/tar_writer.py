"""Writes samples as WebDataset tars. The same samples always give the same bytes."""

import math
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

_BUFFER_BYTES = 1 << 20  # each write to the disk lets go of the GIL, and must win it back


class Permissions(NamedTuple):
    """What a tar's headers say of each member, beside its name and size. Its time is always 0."""

    mode: int = 0o644
    owner: str = ""  # the name of both the user and the group


class TarWriter:
    """Adds samples to one tar. Leaving the `with` block ends the tar, and leaves `file` open."""

    def __init__(self, file: BinaryIO, permissions: Permissions = Permissions()) -> None:  # noqa: B008
        self._file, self._permissions = file, permissions
        self._written = 0

    def __enter__(self) -> "TarWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.write(bytes(_finished_size(self._written) - self._written))

    def add(self, key: str, members: Mapping[str, bytes], limit: float = math.inf) -> bool:
        """Store `members`, which are by extension, in the order given.

        Returns False, and stores nothing, if the finished tar would then have over `limit` bytes.
        """
        pieces = []
        for extension, data in members.items():
            header = self._header(f"{key}.{extension}", len(data))
            pieces += [header, data, bytes(-len(data) % tarfile.BLOCKSIZE)]
        written = self._written + sum(map(len, pieces))
        if _finished_size(written) > limit:
            return False
        self._file.writelines(pieces)
        self._written = written
        return True

    def _header(self, name: str, size: int) -> bytes:
        header = tarfile.TarInfo(name)
        header.size, header.mode = size, self._permissions.mode
        header.uname = header.gname = self._permissions.owner
        return header.tobuf(tarfile.PAX_FORMAT)


def _finished_size(written: int) -> int:
    """With the end mark, and the padding to a whole record."""
    size = written + 2 * tarfile.BLOCKSIZE
    return size + -size % tarfile.RECORDSIZE


def write_tars(
    samples: Iterable[tuple[str, Mapping[str, bytes]]],
    paths: Iterator[str],
    limit: int,
    permissions: Permissions,
) -> Iterator[str]:
    """Fill one path after another, and yield each once its tar is on the disk.

    Only a sample of over `limit` bytes makes a tar larger than that.
    """
    samples = iter(samples)
    sample = next(samples, None)
    while sample:
        with open(path := next(paths), "wb", _BUFFER_BYTES) as file:
            with TarWriter(file, permissions) as tar:
                tar.add(*sample)
                while (sample := next(samples, None)) and tar.add(*sample, limit):
                    pass
            file.flush()
            os.fsync(file.fileno())
        yield path


def replace_dots(key: str) -> str:
    """A key that readers will get back whole: WebDataset ends one at its name's first dot."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")
