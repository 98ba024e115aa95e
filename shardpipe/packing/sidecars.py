"""Which files of a folder become samples, and which are members of the one that they lie beside."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from shardpipe.codecs.table import is_recording, listed_codec
from shardpipe.packing.files import FoundFile, NameMatcher, extension_of, stem_of

_NAME = re.compile(r"[a-z][a-z0-9_-]*")  # as `tokens` in a.tokens.npy; a.001.npy has none


def is_array(file: str) -> bool:
    return extension_of(file) in ("npy", "npz", "safetensors")


def attach_sidecars(files: list[str], pictures: list[str], entries: list[FoundFile]) -> list[str]:
    """Give `a.jpg` the file `a.jpg.txt`, or else `a.txt`, and return the files left over.

    An array or a recording may have a name of its own too, as `a.tokens.npy` has.
    """
    owners = NameMatcher([*pictures, *map(stem_of, pictures)])
    beside: defaultdict[str | None, list[tuple[str, str]]] = defaultdict(list)
    for file in files:
        owner, member = owners.find(stem_of(file)), extension_of(file)
        if owner is None and (name := _own_name(file)):
            owner, member = owners.find(stem_of(stem_of(file))), f"{name}.{member}"
        beside[owner].append((member, file))
    used = set()
    for picture, members in entries:
        for member, file in beside.get(picture, []) + beside.get(stem_of(picture), []):
            used.add(members.setdefault(member, file))
    return [file for file in files if file not in used]


def count_strays(files: list[str], pictures: list[str]) -> int:
    """How many of the files lie beside none of the images."""
    return len(attach_sidecars(files, pictures, [FoundFile(name, {}) for name in pictures]))


def name_samples(files: Sequence[str]) -> list[str]:
    """Of the recordings or arrays in a folder with no image, one for each sample.

    `a.tokens.npy` belongs to `a.npy`. Where several samples have such a member, `a.npy` need not
    be there, and then only stands for the sample.
    """
    uses = Counter(map(_own_name, files))
    stems = set(map(stem_of, files))
    samples: dict[str, str] = {}
    for file in sorted(files, key=lambda file: extension_of(file) != "npy"):
        name, whole = _own_name(file), stem_of(stem_of(file))
        if not name or not (whole in stems or uses[name] > 1):
            samples.setdefault(stem_of(file) if is_array(file) else file, file)
        elif whole not in stems:
            samples.setdefault(whole, f"{whole}.{extension_of(file)}")
    return sorted(samples.values(), key=lambda file: file.split("/"))


def _own_name(file: str) -> str:
    """What stands between the stem and the extension of an array or a recording."""
    if not (is_array(file) or is_recording(extension_of(file))):
        return ""
    name = posixpath.splitext(stem_of(file))[1][1:].lower()
    return name if _NAME.fullmatch(name) and not listed_codec(name).has_shape else ""
