"""The files under a folder, and how names that were typed elsewhere find them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path


def walk(root: Path, avoid: Path) -> Iterator[str]:
    """Each file's path from `root`, in order of name. Links are followed, but not in circles."""

    def inside(folder: str, closed: frozenset[Path]) -> Iterator[str]:
        for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
            if not entry.is_dir() or entry.name.startswith("."):  # hidden: one name, for the count
                yield folder + entry.name
            elif (real := Path(entry).resolve()) not in closed:
                yield from inside(f"{folder}{entry.name}/", closed | {real})

    return inside("", frozenset({root.resolve(), avoid.resolve()}))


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
    return unicodedata.normalize("NFC", name).casefold()
