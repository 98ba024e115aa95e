"""The files under a folder, and how names that were typed elsewhere find them."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardpipe.storage.tar import why_ignored


def walk(root: Path, avoid: Path) -> Iterator[str]:
    """Each file's path from `root`, in order of name. Links are followed, but not in circles."""

    def inside(folder: str, closed: frozenset[Path]) -> Iterator[str]:
        for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
            if not entry.is_dir() or entry.name.startswith("."):  # hidden: one name, for the count
                yield folder + entry.name
            elif (real := Path(entry).resolve()) not in closed:
                yield from inside(f"{folder}{entry.name}/", closed | {real})

    return inside("", frozenset({root.resolve(), avoid.resolve()}))


def subfolders(folder: Path, output: Path) -> set[str]:
    """Those that could be a class: not litter, a link back up, or what `pack` writes."""
    return {
        path.name
        for path in folder.iterdir()
        if path.is_dir()
        and not why_ignored(f"./{path.name}/a.jpg")
        and not any(inner.resolve().is_relative_to(path.resolve()) for inner in (folder, output))
        and not manifests_in(path)
    }


def manifests_in(folder: Path) -> list[str]:
    """A manifest is told from other JSON by the tables beside it."""
    paths = {folder / f"{tables.name.rsplit('.', 2)[0]}.json" for tables in folder.glob("*.tables")}
    return sorted(str(path) for path in paths if path.is_file())


class Names:
    """Windows and macOS ignore case, and the two store an accent in different ways."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spellings: defaultdict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            self._spellings[folded(name)].append(name)

    def find(self, name: str) -> str | None:
        """The name itself, or else the only one that differs from it in such ways."""
        spellings = self._spellings.get(folded(name), [])
        return name if name in spellings else spellings[0] if len(spellings) == 1 else None


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", as_utf8(name)).casefold()


def as_utf8(name: str) -> str:
    """A file's name as it reads in a UTF-8 locale. An ASCII one leaves its letters as bytes."""
    with suppress(UnicodeError):
        return name.encode(errors="surrogateescape").decode()
    return name


def first_copies(root: Path, names: Sequence[str]) -> list[str]:
    """For each file, the first name that has the same bytes. Only files of one size are read."""
    first = {name: name for name in names}
    by_size = defaultdict(list)
    for name in sorted(first):
        if (root / name).is_file():
            by_size[(root / name).stat().st_size].append(name)
    for same_size in by_size.values():
        seen: dict[bytes, str] = {}
        for name in same_size if len(same_size) > 1 else ():
            with suppress(OSError):  # it is the sample's fault, once that is read
                digest = hashlib.sha256((root / name).read_bytes()).digest()
                first[name] = seen.setdefault(digest, name)
    return [first[name] for name in names]


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()
