"""Walks a tar stream once, front to back, in ustar, GNU or PAX form, and reads members' names.

Python's `tarfile` takes a cut or a corrupt header for the end of the archive, and spends longer on
a header than we do on a whole small member. Here only the end-of-archive marker ends a tar.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import BinaryIO, Literal, NamedTuple

from zlib_ng.zlib_ng import adler32

from shardpipe.storage.filetypes import SHARD_SUFFIXES, identify, with_advice

TAR_BLOCK = 512
MAX_HEADER_BYTES = 1 << 20  # of all the long names and PAX records of one entry
MAX_NAME_BYTES = 1 << 14
MAX_PADDING_BYTES = 1 << 22  # of zeros after the end; tar itself pads to 10 KB
_USUAL_PADDING_BYTES = 1 << 16
_MAX_OCTAL_SIZE = 8**11
_CHUNK = 1 << 20
_ZEROS = bytes(TAR_BLOCK)
_BLANK_CHECKSUM = 8 * ord(" ")  # what the checksum's own field counts as

Kind = Literal["file", "hardlink", "symlink", "folder", "sparse", "special"]
_KINDS: dict[bytes, Kind] = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"1": "hardlink",
    b"2": "symlink",
    b"5": "folder",
    b"D": "folder",
    b"S": "sparse",
}
_BODILESS = (b"1", b"2", b"3", b"4", b"5", b"6")

Split = Literal["first", "last"]

_LITTER_FOLDER = re.compile(
    r"(^|/)(__MACOSX|\$RECYCLE\.BIN|System Volume Information|@eaDir|\.AppleDouble|\.Trashes"
    r"|\.Trash-\d+|\.Spotlight-V100|\.fseventsd|\.TemporaryItems|\.ipynb_checkpoints|\.git)/",
    re.IGNORECASE,
)
_LITTER_FILE = re.compile(
    r"(\..*|(eh)?thumbs\.db|desktop\.ini|Icon\r|.*Zone\.Identifier)$", re.IGNORECASE | re.DOTALL
)
_METADATA = re.compile(r"__[^/]*__($|/)")


class TarError(Exception):
    """The stream is not a whole, sound tar."""


class TarEntry(NamedTuple):
    """A file, link or folder in a tar, as its headers describe it."""

    name: str
    kind: Kind
    offset: int  # of the data
    size: int
    target: str  # of a link


class TarWalk:
    """An iterator over a tar's entries. `read` gives the data of the last; the rest is skipped."""

    def __init__(self, stream: BinaryIO, seekable: bool = False, name: str = "") -> None:
        self._name = name  # of the file, as a last clue to what it is if it is no tar
        self._stream = stream
        self._seekable = seekable  # at no cost: an unpacking stream seeks by reading
        self.position = 0
        self._header_start = 0  # of the coming entry's first header

    def __iter__(self) -> Iterator[TarEntry]:
        extra: dict[bytes, bytes] = {}  # what earlier headers said about the coming entry
        while (header := self._header()) is not None:
            flag, size = header[156:157], self._number(header[124:136])
            if flag in b"xXgLK":
                extra |= self._extension(flag, size)
                continue
            if flag == b"M":
                raise TarError("this is one volume of a multi-volume tar (repack it as shards)")
            name, kind = _until_nul(header[:100]), _KINDS.get(flag, "special")
            if header[345] and header[257:263] == b"ustar\0":
                name = _until_nul(header[345:500]) + b"/" + name
            target = _until_nul(header[157:257]) if header[157] else b""
            if extra:
                name = extra.get(b"GNU.sparse.name") or extra.get(b"path") or name
                target = extra.get(b"linkpath") or target
                size = self._number(extra[b"size"], 10) if extra.get(b"size") else size
                if any(key.startswith(b"GNU.sparse.") for key in extra):
                    kind = "sparse"
                if max(len(name), len(target)) > MAX_NAME_BYTES:
                    raise TarError(f"a name is past the limit of {MAX_NAME_BYTES:,} bytes")
                extra = {}
            more = flag == b"S" and header[482]
            while more:
                more = self.read(TAR_BLOCK)[504]
            if flag in _BODILESS:
                size = 0
            if kind == "file" and name.endswith(b"/"):
                kind = "folder"
            end = self.position + size + -size % TAR_BLOCK
            yield TarEntry(_text(name), kind, self.position, size, _text(target))
            self._skip_to(end)
            self._header_start = end
        if extra:
            raise TarError(f"corrupt tar: the entry before byte {self.position:,} has no header")
        self._check_padding()

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.position += len(data)
        if len(data) < size:
            raise TarError(f"the tar is cut short at byte {self.position:,}")
        return data

    def chunks(self, size: int) -> Iterable[bytes]:
        """Like `read`, in bounded memory."""
        if size <= _CHUNK:
            return [self.read(size)]
        return (self.read(min(size - done, _CHUNK)) for done in range(0, size, _CHUNK))

    @property
    def descriptor(self) -> int | None:
        """That of a tar on a disk, whose entries can be read again by their offsets."""
        return self._stream.fileno() if self._seekable else None

    def _skip_to(self, end: int) -> None:
        if end - self.position > _CHUNK and self._seekable:
            self.position = self._stream.seek(min(end, self._stream.seek(0, os.SEEK_END)))
        while self.position < end:
            self.read(min(end - self.position, _CHUNK))

    def _header(self) -> bytes | None:
        header = self._stream.read(TAR_BLOCK)
        start, self.position = self.position, self.position + len(header)
        if header == _ZEROS:
            return None
        if len(header) == TAR_BLOCK and _checksum_holds(header):
            return header
        if start == 0 and header[257:262] != b"ustar":
            raise TarError(_what_else(header, self._name))
        if len(header) < TAR_BLOCK:
            raise TarError(f"the tar is cut short at byte {self.position:,}, before its end marker")
        raise TarError(f"corrupt tar: the header at byte {start:,} fails its checksum")

    def _extension(self, flag: bytes, size: int) -> dict[bytes, bytes]:
        if (total := self.position + size - self._header_start) > MAX_HEADER_BYTES:
            raise TarError(
                f"a tar header of {total:,} bytes is past the limit of {MAX_HEADER_BYTES:,}"
            )
        data = self.read(size + -size % TAR_BLOCK)[:size]
        if flag in b"LK":
            return {b"path" if flag == b"L" else b"linkpath": _until_nul(data)}
        records, start = {}, 0
        while flag != b"g" and start < size and data[start]:  # each is "<length> <key>=<value>\n"
            space = data.find(b" ", start)
            stop = start + self._number(data[start : max(start, space)], 10)
            if not start < space < stop <= size or data[stop - 1] != ord("\n"):
                raise TarError(f"corrupt tar: a bad PAX record before byte {self.position:,}")
            key, _, records[key] = data[space + 1 : stop - 1].partition(b"=")
            start = stop
        return records

    def _number(self, field: bytes, base: int = 8) -> int:
        if field[:1] == b"\x80":  # GNU's form for 8 GiB and more
            return int.from_bytes(field[1:], "big")
        try:
            return int(b"0" + _until_nul(field).strip(), base)
        except ValueError:
            raise TarError(f"corrupt tar: a bad number before byte {self.position:,}") from None

    def _check_padding(self) -> None:
        """A download that reserved its file and never filled it also ends in zeros."""
        end = self.position - TAR_BLOCK
        while self.position - end <= MAX_PADDING_BYTES and (chunk := self._stream.read(_CHUNK)):
            self.position += len(chunk)
            if chunk.count(0) < len(chunk):
                raise TarError(
                    f"data follows the end marker at byte {end:,}: the tar is corrupt, or several "
                    "were joined with cat (use tar --concatenate)"
                )
        record = self.position & -self.position  # `tar -b 2048` pads to a multiple of 1 MB
        padding = self.position - end - 2 * TAR_BLOCK
        if padding > max(_USUAL_PADDING_BYTES, record) or self.position - end > MAX_PADDING_BYTES:
            raise TarError(f"only zeros from byte {end:,} on: an unfinished download?")


def states_size(header: bytes, size: int) -> bool:
    """Whether a header is that of a member of this size."""
    if size >= _MAX_OCTAL_SIZE:  # which is then stated elsewhere, or in another form
        return _checksum_holds(header)
    with suppress(ValueError):
        return int(header[124:136].strip(b"\0 "), 8) == size
    return False


def _until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _checksum_holds(header: bytes) -> bool:
    field = header[148:156]
    try:
        stated = int(_until_nul(field), 8)
    except ValueError:
        return False
    # The low half of Adler-32 is the plain sum of up to 256 bytes, and far quicker than sum().
    total = (adler32(header[:256], 0) & 0xFFFF) + (adler32(header[256:], 0) & 0xFFFF)
    return stated == total - sum(field) + _BLANK_CHECKSUM


def _what_else(start: bytes, name: str) -> str:
    if not start:
        return "not a tar: the file is empty"
    is_named_as_one = name.lower().endswith(SHARD_SUFFIXES)
    if (what := identify(start, "" if is_named_as_one else name)) is None:
        return f"not a tar: it starts with {start[:24]!r}"
    return f"not a tar but {with_advice(what)}; it starts with {start[:24]!r}"


def why_ignored(name: str) -> str | None:
    """Why a file in a tar belongs to no sample, or None if it does belong to one."""
    folder, _, file = name.rpartition("/")
    if _LITTER_FILE.match(file) or (folder and _is_litter_folder(folder)):
        return "hidden files and system litter"
    if _METADATA.match(name):
        return "__metadata__ entries"
    if "." not in file.rstrip("."):
        return "files with no extension"
    return None


@lru_cache(256)
def _is_litter_folder(folder: str) -> bool:
    return bool(_LITTER_FOLDER.search(f"{folder}/"))


def split_name(name: str, split: Split) -> tuple[str, str]:
    """A member's key and lower-case extension. Folders stay in the key."""
    start = name.rfind("/") + 1
    dot = name.index(".", start)
    if split == "last":
        stop = len(name) - 3 if name.lower().endswith(".gz") else len(name)
        dot = max(dot, name.rfind(".", start, stop))
    return name[:dot], name[dot + 1 :].lower()
