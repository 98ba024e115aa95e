"""Writes samples as WebDataset tars. The same samples always give the same bytes."""

import io
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple


class Permissions(NamedTuple):
    """What a tar's headers say of each member, beside its name and size. Its time is always 0."""

    mode: int = 0o644
    owner: str = ""  # the name of both the user and the group


class TarWriter:
    """Adds samples to one tar. Leaving the `with` block ends the tar, and leaves `file` open."""

    def __init__(self, file: BinaryIO, permissions: Permissions = Permissions()) -> None:  # noqa: B008
        self._tar = tarfile.TarFile(fileobj=file, mode="w", format=tarfile.PAX_FORMAT)
        self._permissions = permissions

    def __enter__(self) -> "TarWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._tar.close()

    def add(self, key: str, members: Mapping[str, bytes]) -> None:
        """`members` are by extension, and are stored in the order given."""
        for extension, data in members.items():
            self._tar.addfile(self._header(key, extension, data), io.BytesIO(data))

    def size_with(self, key: str, members: Mapping[str, bytes]) -> int:
        """The size of the finished tar, if this sample were its last."""
        size = self._tar.offset + 2 * tarfile.BLOCKSIZE  # with the end mark
        for extension, data in members.items():
            size += len(self._header(key, extension, data).tobuf())
            size += len(data) + -len(data) % tarfile.BLOCKSIZE
        return size + -size % tarfile.RECORDSIZE

    def _header(self, key: str, extension: str, data: bytes) -> tarfile.TarInfo:
        header = tarfile.TarInfo(f"{key}.{extension}")
        header.size, header.mode = len(data), self._permissions.mode
        header.uname = header.gname = self._permissions.owner
        return header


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
        with open(path := next(paths), "wb") as file:
            with TarWriter(file, permissions) as tar:
                tar.add(*sample)
                while (sample := next(samples, None)) and tar.size_with(*sample) <= limit:
                    tar.add(*sample)
            file.flush()
            os.fsync(file.fileno())
        yield path


def replace_dots(key: str) -> str:
    """A key that readers will get back whole: WebDataset ends one at its name's first dot."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")
