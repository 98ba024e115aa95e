"""Writes samples as WebDataset tars. The same samples always give the same bytes."""

import tarfile
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import adler32

from shardpipe.storage.tar import TAR_BLOCK

_NAME, _SIZE, _CHECKSUM = slice(0, 100), slice(124, 135), slice(148, 154)  # in a header
_MAX_STATED_SIZE = 8 ** (_SIZE.stop - _SIZE.start) - 1
_PADDINGS = [bytes(size) for size in range(TAR_BLOCK)]


class Permissions(NamedTuple):
    """What a tar's headers say of each member, beside its name and size. Its time is always 0."""

    mode: int = 0o644
    owner: str = ""  # the name of both the user and the group


class Entries(NamedTuple):
    """A sample's members, as they would follow what a tar has so far."""

    pieces: list[bytes]
    offsets: list[int]  # of each member's data
    end: int


class TarWriter:
    """Adds samples to one tar. Leaving the `with` block ends the tar, and leaves `file` open."""

    def __init__(self, file: BinaryIO, permissions: Permissions = Permissions()) -> None:  # noqa: B008
        self._file, self._permissions = file, permissions
        self.size = 0  # so far, without the end mark
        # All but the name and the size is the same in every header.
        blank = self._any_header("", 0)
        self._form = b"%b".join(
            [
                b"",
                blank[_NAME.stop : _SIZE.start],
                blank[_SIZE.stop : _CHECKSUM.start],
                blank[_CHECKSUM.stop :].replace(b"%", b"%%"),
            ]
        )
        self._checksum = int(blank[_CHECKSUM], 8) - sum(blank[_SIZE])

    def __enter__(self) -> "TarWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def add(self, key: str, members: Mapping[str, bytes]) -> None:
        """Store `members`, which are by extension, in the order given."""
        self.write(self.lay_out(key, members))

    def lay_out(self, key: str, members: Mapping[str, bytes]) -> Entries:
        """The first half of `add`, which stores nothing."""
        pieces, offsets, end = [], [], self.size
        for extension, data in members.items():
            size = len(data)
            header, padding = self._header(f"{key}.{extension}", size), -size % TAR_BLOCK
            pieces += [header, data, _PADDINGS[padding]]
            offsets.append(end := end + len(header))
            end += size + padding
        return Entries(pieces, offsets, end)

    def write(self, entries: Entries) -> None:
        self._file.writelines(entries.pieces)
        self.size = entries.end

    def finish(self) -> int:
        """End the tar, and return its size."""
        size = finished_size(self.size)
        self._file.write(bytes(size - self.size))
        return size

    def _header(self, name: str, size: int) -> bytes:
        """What `tarfile` gives, which takes longer over a header than all else for a member."""
        if len(name) > _NAME.stop or size > _MAX_STATED_SIZE or not name.isascii():
            return self._any_header(name, size)
        text, digits = name.encode(), b"%011o" % size
        # The low half of Adler-32 is the plain sum of up to 256 bytes, and far quicker than sum().
        checksum = self._checksum + (adler32(text + digits, 0) & 0xFFFF)
        return self._form % (text.ljust(_NAME.stop, b"\0"), digits, b"%06o" % checksum)

    def _any_header(self, name: str, size: int) -> bytes:
        header = tarfile.TarInfo(name)
        header.size, header.mode = size, self._permissions.mode
        header.uname = header.gname = self._permissions.owner
        return header.tobuf(tarfile.PAX_FORMAT)


def finished_size(written: int) -> int:
    """With the end mark, and the padding to a whole record."""
    size = written + 2 * TAR_BLOCK
    return size + -size % tarfile.RECORDSIZE


def replace_dots(key: str) -> str:
    """A key that readers will get back whole: WebDataset ends one at its name's first dot."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")
