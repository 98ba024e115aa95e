"""Any file name to a key that every tar reader, file system and shell takes as it is."""

import hashlib
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

MAX_LENGTH = 72  # with a suffix and an extension, it still fits a plain tar header


def safe_keys(names: Sequence[str]) -> list[str]:
    """A key for each file name: the name without its extension, if that is safe and unique.

    Any other is spelt in ASCII and ends in a hash of the name, so that adding files to a folder
    does not hand one picture's key to another.
    """
    stems = [posixpath.splitext(name)[0] for name in names]
    uses = Counter(stem.lower() for stem in stems)
    keys = []
    for name, stem in zip(names, stems, strict=True):
        key = _plain(stem)
        if key != stem or uses[stem.lower()] > 1:
            whole = unicodedata.normalize("NFC", name).encode(errors="surrogateescape")
            key = f"{key}-{hashlib.sha256(whole).hexdigest()[:8]}".lstrip("-")
        keys.append(key)
    return unique(keys)


def unique(keys: Sequence[str]) -> list[str]:
    """The keys, with a number after each repeat."""
    taken, result = set(keys), []
    numbers: Counter[str] = Counter()
    for key in keys:
        numbers[key] += 1
        if numbers[key] > 1:
            while f"{key}-{numbers[key]}" in taken:
                numbers[key] += 1
            key = f"{key}-{numbers[key]}"
            taken.add(key)
        result.append(key)
    return result


def _plain(stem: str) -> str:
    letters = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    parts = re.sub(r"[^\w/-]+", "_", letters)[-MAX_LENGTH:].split("/")
    return "/".join(filter(None, (part.strip("_-") for part in parts)))
