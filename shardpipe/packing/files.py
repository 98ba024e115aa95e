"""The files under a folder: notice them, reading them, and making keys of their names."""

import hashlib
import os
import posixpath
import re
import stat
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.table import indexed_as, is_recording
from shardpipe.manifest.format import NAME
from shardpipe.packing.collection import Measure, Members, size_in_tar
from shardpipe.packing.spool import Lookup, Spool, sort
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.tar import why_ignored

# A path from the root, the bytes themselves, or a function of the members that were read before.
# Such a function has the files that it reads among its arguments, as paths.
Content = str | bytes | partial[bytes]

MAX_KEY_LENGTH = 72  # with a suffix and an extension, it still fits a plain tar header


class FoundFile(NamedTuple):
    """An image's path from the root, and where each member of its sample will come from."""

    picture: str
    members: dict[str, Content]

    @classmethod
    def of(cls, picture: str) -> "FoundFile":
        return cls(picture, {extension_of(picture): picture})

    @property
    def name(self) -> bytes:
        return os.fsencode(self.picture).decode(errors="backslashreplace").encode()

    def read(self, root: Path, unwanted: Collection[str] = ()) -> Members:
        """A member that is `unwanted` is read only if another may be made from it."""
        is_needed = any(map(callable, self.members.values())) if unwanted else True
        members = {NAME: self.name}
        for extension, content in self.members.items():
            if extension in unwanted and not is_needed:
                continue
            if isinstance(content, str):
                content = read_file(f"{root}/{content}")
            members[extension] = content if isinstance(content, bytes) else content(members)
        check_recording(extension_of(self.picture), members)
        for extension in unwanted:
            members.pop(extension, None)
        return members


def check_recording(main: str, members: Members) -> None:
    """A sample that is a recording is of no use if that is damaged. It takes PyAV to tell."""
    if is_recording(main) and main in members:
        indexed_as(main).probe(members[main])


def read_file(path: Path | str) -> bytes:
    irregular = "{} is no regular file, or a link that leads nowhere"
    try:
        with open(path, "rb", 0, opener=_open_at_once) as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                raise ValueError(irregular.format(os.path.basename(path)))
            if (size := found.st_size) > MAX_MEMBER_BYTES:
                raise ValueError(f"{size:,} bytes is past the limit of {MAX_MEMBER_BYTES:,}")
            return file.read()
    except OSError as error:
        cause = f"cannot read {{}}: {error.strerror}" if os.path.isfile(path) else irregular
        raise ValueError(cause.format(os.path.basename(path))) from None


def _open_at_once(path: str, flags: int) -> int:
    """A named pipe would wait for its writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def stamp_of(path: Path | str) -> tuple[int, ...]:
    """A file's size, and the times by which a change shows."""
    try:
        found = os.stat(path)
    except OSError:  # it is the sample's fault, once that is read
        return (0,)
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def measure_files(
    root: Path, entries: Sequence[FoundFile], tables: Iterable[Path], unwanted: set[str]
) -> Measure:
    """`tables` are other files that the members were made from."""
    version = hashlib.sha256(repr([stamp_of(path) for path in sorted(tables)]).encode())
    sizes = np.zeros(len(entries), np.int64)
    for number, entry in enumerate(entries):
        total = 0
        for extension, content in {NAME: entry.name, **entry.members}.items():
            if isinstance(content, bytes):
                version.update(content)
                stamp: tuple[int, ...] = (len(content),)
            elif isinstance(content, str):
                stamp = stamp_of(f"{root}/{content}")
            else:
                paths = (each for each in content.args if isinstance(each, Path))
                stamp = sum(map(stamp_of, paths), ()) or (0,)
            version.update(ascii((extension, stamp)).encode())
            total += 0 if extension in unwanted else size_in_tar(stamp[0])
        sizes[number] = total
    return Measure(version.hexdigest(), sizes)


def walk_files(root: Path, avoid: Path, in_order: bool = True) -> Iterator[str]:
    """Each file's path from `root`, in order of name. Links are followed, but not in circles."""

    def listed(folder: str) -> Iterator[tuple[str, bool]]:
        with os.scandir(root / folder) as entries:
            for entry in entries:  # a hidden folder is one name, for the count
                yield entry.name, entry.is_dir() and not entry.name.startswith(".")

    def inside(folder: str, closed: frozenset[Path]) -> Iterator[str]:
        names = sort(listed(folder), itemgetter(0)) if in_order else listed(folder)
        for name, is_folder in names:
            if not is_folder:
                yield folder + name
            elif (real := (root / folder / name).resolve()) not in closed:
                yield from inside(f"{folder}{name}/", closed | {real})

    return inside("", frozenset({root.resolve(), avoid.resolve()}))


def entries_in(folder: Path) -> Iterator[os.DirEntry[str]]:
    """One at a time, where `glob` and `iterdir` hold them all. A closed folder has none."""
    try:
        entries = os.scandir(folder)
    except OSError:
        return
    with entries:
        yield from entries


def folders_in(folder: Path) -> Iterator[Path]:
    """Links to folders count."""
    return (
        folder / entry.name
        for entry in entries_in(folder)
        if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
    )


def list_class_folders(folder: Path, output: Path) -> set[str]:
    """Those that could be a class: not litter, a link back up, or what `pack` writes."""
    return {
        path.name
        for path in folders_in(folder)
        if not why_ignored(f"./{path.name}/a.jpg")
        and not any(inner.resolve().is_relative_to(path.resolve()) for inner in (folder, output))
        and not find_manifests(path)
    }


def find_manifests(folder: Path) -> list[str]:
    """A manifest is told from other JSON by the tables beside it."""
    tables = (entry.name for entry in entries_in(folder) if entry.name.endswith(".tables"))
    paths = {folder / f"{name.rsplit('.', 2)[0]}.json" for name in tables}
    return sorted(str(path) for path in paths if path.is_file())


class NameMatcher:
    """Windows and macOS ignore case, and the two store an accent in different ways."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spellings = Lookup((fold_name(name), name) for name in names)

    def find(self, name: str) -> str | None:
        """The name itself, or else the only one that differs from it in such ways."""
        spellings = set(self._spellings.find(fold_name(name)))
        return name if name in spellings else spellings.pop() if len(spellings) == 1 else None


def fold_name(name: str) -> str:
    return (name if name.isascii() else unicodedata.normalize("NFC", as_utf8(name))).casefold()


def as_utf8(name: str) -> str:
    """A file's name as it reads in a UTF-8 locale. An ASCII one leaves its letters as bytes."""
    with suppress(UnicodeError):
        return name.encode(errors="surrogateescape").decode()
    return name


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def make_keys(names: Sequence[str]) -> Sequence[str]:
    """A key for each file name: the name without its extension, if that is safe and unique.

    Any other is spelt in ASCII and ends in a hash of the name, so that adding files to a folder
    does not hand one image's key to another.
    """
    stems = Spool(posixpath.splitext(name)[0] for name in names)
    shared = Lookup.of(map(str.lower, stems)).repeated()
    keys = Spool[str]()
    for name, stem in zip(names, stems, strict=True):
        key = _to_ascii(stem)
        if key != stem or stem.lower() in shared:
            whole = unicodedata.normalize("NFC", name).encode(errors="surrogateescape")
            key = f"{key}-{hashlib.sha256(whole).hexdigest()[:8]}".lstrip("-")
        keys.append(key)
    return make_unique(keys)


def make_unique(keys: Sequence[str]) -> Sequence[str]:
    """The keys, with a number after each repeat. If there is none, it is the same object."""
    taken = Lookup.of(keys)
    if not (repeated := taken.repeated()):
        return keys
    repeats = sort(((key, n) for n, key in enumerate(keys) if key in repeated), itemgetter(0))

    def new_keys() -> Iterator[tuple[str, str]]:
        for key, uses in groupby(repeats, itemgetter(0)):
            numbered = (f"{key}-{number}" for number in count(2))
            free = (new for new in numbered if new not in taken)
            yield from ((str(place), next(free)) for _, place in islice(uses, 1, None))

    by_place = Lookup(new_keys())
    return Spool(by_place.first(str(place)) or key for place, key in enumerate(keys))


def _to_ascii(stem: str) -> str:
    letters = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    parts = re.sub(r"[^\w/-]+", "_", letters)[-MAX_KEY_LENGTH:].split("/")
    return "/".join(filter(None, (part.strip("_-") for part in parts)))
