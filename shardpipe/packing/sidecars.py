"""Which files of a folder become samples, and which are members of the one that they lie beside."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter

from shardpipe.codecs.table import is_recording, listed_codec
from shardpipe.errors import ShardpipeError, printable
from shardpipe.packing.files import FoundFile, NameMatcher, extension_of, stem_of
from shardpipe.packing.spool import Lookup, Spool, sort

_NAME = re.compile(r"[a-z][a-z0-9_-]*")  # as `tokens` in a.tokens.npy; a.001.npy has none


def is_array(file: str) -> bool:
    return extension_of(file) in ("npy", "npz", "safetensors")


class Sidecars:
    """Gives `a.jpg` the file `a.jpg.txt`, or else `a.txt`.

    An array or a recording may have a name of its own too, as `a.tokens.npy` has.
    """

    def __init__(self, files: Iterable[str], pictures: Sequence[str]) -> None:
        self._files, self._used = Spool(files), Spool[str]()
        self._beside = Lookup(_find_owners(self._files, pictures) if self._files else ())

    def attach(self, entry: FoundFile) -> FoundFile:
        picture, members = entry
        for member, file in self._beside.find(picture) + self._beside.find(stem_of(picture)):
            if members.setdefault(member, file) == file:
                self._used.append(file)
        return entry

    def unused(self) -> Spool[str]:
        """The files that no entry has got."""
        used = Lookup.of(self._used)
        return Spool(file for file in self._files if file not in used)


def count_strays(files: Sequence[str], pictures: Sequence[str]) -> int:
    """How many of the files lie beside none of the images."""
    sidecars = Sidecars(files, pictures)
    for name in pictures if files else ():
        sidecars.attach(FoundFile(name, {}))
    return len(sidecars.unused())


def refuse_lists(unused: Sequence[str], pictures: Sequence[str]) -> None:
    """`a.0.jpg` and `a.1.jpg` would each become a sample, and neither would get `a.json`."""
    if not unused:
        return
    numbered = (name for name in pictures if posixpath.splitext(stem_of(name))[1][1:].isdecimal())
    lists = Lookup((stem_of(stem_of(name)), name) for name in numbered)
    for file in unused:
        if picture := lists.first(stem_of(file)):
            raise ShardpipeError(
                printable(
                    f"{picture} would become a sample of its own, and {file} would be lost. For "
                    "samples with a list of images, use sp.Writer, or put the files in a tar and "
                    "run `shardpipe index`. To pack each image alone, pass "
                    f"--without {extension_of(file)}."
                )
            )


def name_samples(files: Sequence[str]) -> Sequence[str]:
    """Of the recordings or arrays in a folder with no image, one for each sample.

    `a.tokens.npy` belongs to `a.npy`. Where several samples have such a member, `a.npy` need not
    be there, and then only stands for the sample.
    """
    common = Lookup.of(filter(None, map(_own_name, files))).repeated()
    stems = Lookup.of(map(stem_of, files))

    def candidates() -> Iterator[tuple[str, str]]:
        for file in sort(files, lambda file: str(extension_of(file) != "npy")):
            name, whole = _own_name(file), stem_of(stem_of(file))
            if not name or not (whole in stems or name in common):
                yield stem_of(file) if is_array(file) else file, file
            elif whole not in stems:
                yield whole, f"{whole}.{extension_of(file)}"

    samples = groupby(sort(candidates(), itemgetter(0)), itemgetter(0))
    return sort((next(own)[1] for _, own in samples), lambda file: file.replace("/", "\0"))


def _find_owners(
    files: Iterable[str], pictures: Sequence[str]
) -> Iterator[tuple[str, tuple[str, str]]]:
    """The name or the stem of an image, with a member and the file for that."""
    owners = NameMatcher(chain(pictures, map(stem_of, pictures)))
    for file in files:
        owner, member = owners.find(stem_of(file)), extension_of(file)
        if owner is None and (name := _own_name(file)):
            owner, member = owners.find(stem_of(stem_of(file))), f"{name}.{member}"
        if owner is not None:
            yield owner, (member, file)


def _own_name(file: str) -> str:
    """What stands between the stem and the extension of an array or a recording."""
    if not (is_array(file) or is_recording(extension_of(file))):
        return ""
    name = posixpath.splitext(stem_of(file))[1][1:].lower()
    return name if _NAME.fullmatch(name) and not listed_codec(name).has_shape else ""
