"""Masks and second pictures, which are members of another picture's sample."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from shardpipe.codecs.table import codec_for, is_clip, is_spatial, shape_of
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.formats.pictures.header import picture_header
from shardpipe.formats.records import Record, same_column
from shardpipe.packing.advice import Finding, advise
from shardpipe.packing.entry import Entry, read_file
from shardpipe.packing.files import extension_of, folded, stem_of
from shardpipe.packing.sample import Collection, Members, same_ratio
from shardpipe.packing.words import IMAGES, names_a_part, words

_Path = tuple[str, ...]  # folders and then a stem, in lower case
_ANY_FOLDER = "/"  # in a `_Path`; no real folder has this name
_ANY_PARTS = "//"  # starts a `_Path` that leaves out folders such as `images` and `annotations`


class Pairing:
    """What one --pair or --mask says.

    That is a column of the metadata, a name that ends a file's stem or a folder's, an extension,
    or a name and an extension.
    """

    def __init__(self, root: Path, value: str, is_mask: bool, video: bool) -> None:
        self.flag = printable(f"--{'mask' if is_mask else 'pair'} {value}")
        self._root, self._value, self._extension = root, value, ""
        self._video = video  # whether clips are packed
        self._is_mask = is_mask or not {"mask", "masks"}.isdisjoint(words(value))
        name = folded(value).strip("._-/\\* ")
        if (codec_for(name).maskable and name not in IMAGES) or self._is_clip_format(name):
            name, self._extension = stem_of(name), extension_of(name)
        self._name = name
        self._suffix = re.compile(rf"(^|[._ -]+){re.escape(name)}s?$")
        plain = re.findall(r"[a-z0-9]+", re.sub(r"[\W_]*file[\W_]?name$", "", name))
        self.member = "_".join(plain) or ("mask" if is_mask else "pair")

    def _is_clip_format(self, name: str) -> bool:
        return self._video and is_clip(name) and name != "video"  # which is a folder's name

    def column(self, records: list[Record]) -> str | None:
        """The column that it names, as `mask` or `mask_file_name`, if there is one."""
        present = dict.fromkeys(column for record in records for column in record.columns)
        names = self._value, f"{self._value}_file_name"
        return next((c for name in names for c in present if same_column(c, name)), None)

    def matches(self, file: str) -> bool:
        codec = codec_for(extension := extension_of(file))
        usable = codec.maskable if self._is_mask else codec.spatial
        usable |= self._video and is_clip(extension)
        named = not self._name or any(map(self._suffix.search, _path(file)))
        return usable and named and self._extension in ("", extension)

    def give(self, entry: Entry, file: str, collection: Collection) -> None:
        """Make a file, given by its path from the root, a member of an entry."""
        member = f"{self.member}.{extension_of(file)}"
        entry.members[member] = partial(
            _read_paired, self._root / file, member, extension_of(entry.picture)
        )
        if self._is_mask and not is_clip(member):
            collection.masks.add(member)

    def attach(self, files: list[str], entries: list[Entry], collection: Collection) -> None:
        """Give each of the files that match to the entries that it is named after."""
        owners, (one, many) = defaultdict(list), collection.noun
        for entry in entries:
            for path in _paths_to(entry.picture):
                owners[path].append(entry)
        given: dict[str, str] = {}
        orphans = []
        for file in files:
            found = next(filter(None, map(owners.get, self._owner_paths(file))), [])
            pictures = sorted({entry.picture for entry in found})
            if len(set(map(stem_of, pictures))) > 1:
                raise ShardpipeError(
                    f"{printable(file)} could belong to {abridge(pictures, 3)}. Name the other "
                    f"paired {many} with a --pair or --mask each, or move them away."
                )
            for entry in found:
                if (first := given.setdefault(entry.picture, file)) != file:
                    raise ShardpipeError(
                        printable(
                            f"Both {first} and {file} match {self.flag} for {entry.picture}. "
                            "Give more of the name or the extension, or remove one."
                        )
                    )
                self.give(entry, file, collection)
            if not found:
                orphans.append(file)
        if not given:
            raise ShardpipeError(
                f"{self.flag} finds nothing for any {one}. It takes a column of the metadata, "
                "or a name: `mask` finds a_mask.png, a.mask.png or masks/a.png for a.jpg, within "
                "the folder that is packed."
            )
        collection.ignored[f"paired files that belong to no {one}"] += orphans
        collection.advice += advise(
            f"Files that match {self.flag}, but belong to no {one}",
            orphans,
            "They were not packed.",
        )
        collection.advice += advise(
            f"{many.capitalize()} with nothing that matches {self.flag}",
            [entry.picture for entry in entries if entry.picture not in given],
            "They were packed without that member, and a stream that reads it leaves them out.",
        )

    def _owner_paths(self, file: str) -> Iterator[_Path]:
        """Where its picture may be, the likeliest first."""
        *folders, stem = _path(file)
        bare = self._suffix.sub("", stem) if self._name else stem
        yield *folders, bare
        named = [folder for folder in folders if self._name and self._suffix.search(folder)]
        for depth in map(folders.index, named):
            for instead in ([_ANY_FOLDER], []):
                yield *folders[:depth], *instead, *folders[depth + 1 :], bare
        yield _ANY_PARTS, *(f for f in _without_parts(file) if f not in named), bare


def pairings_of(
    root: Path, masks: Sequence[str], pairs: Sequence[str], video: bool
) -> list[Pairing]:
    pairings = [Pairing(root, value, True, video) for value in dict.fromkeys(masks)]
    pairings += [Pairing(root, value, False, video) for value in dict.fromkeys(pairs)]
    first: dict[str, Pairing] = {}
    for pairing in pairings:
        if (other := first.setdefault(pairing.member, pairing)) is not pairing:
            raise ShardpipeError(
                f"{other.flag} and {pairing.flag} would both be stored as {pairing.member}. "
                "Keep one: a name with no extension matches every format."
            )
    return pairings


def set_aside(pairings: Sequence[Pairing], files: list[str]) -> dict[Pairing, list[str]]:
    """The files that each pairing matches. Of `mask` and `hair_mask`, the longer name wins."""
    paired: dict[Pairing, list[str]] = {pairing: [] for pairing in pairings}
    longest_first = sorted(pairings, key=lambda pairing: -len(pairing.member))
    for file in files:
        if pairing := next((each for each in longest_first if each.matches(file)), None):
            paired[pairing].append(file)
    return paired


def _path(file: str) -> _Path:
    return tuple(folded(stem_of(file)).split("/"))


def _without_parts(file: str) -> list[str]:
    return [folded(folder) for folder in file.split("/")[:-1] if not names_a_part(folder)]


def _paths_to(picture: str) -> Iterator[_Path]:
    """Each `_Path` by which a paired file may point at it."""
    *folders, stem = _path(picture)
    yield *folders, ""  # 7/mask.png for 7/image.png
    for name in stem, folded(posixpath.basename(picture)):
        yield *folders, name
        for depth in range(len(folders)):
            yield *folders[:depth], _ANY_FOLDER, *folders[depth + 1 :], name
    yield _ANY_PARTS, *_without_parts(picture), stem


def _read_paired(
    path: Path, member: str, main: str, members: Members, found: list[Finding]
) -> bytes:
    """Its bytes, once it is known to lie the same way up as the picture in `members[main]`."""
    if is_clip(main) or is_clip(member):
        return read_file(path)
    data, header = read_file(path), picture_header(members[main])
    try:
        size = picture_header(data).upright if is_spatial(member) else shape_of(member, data)[:2]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if len(size) == 2 and not same_ratio(size, header.upright):
        if header.orientation > 4 and same_ratio(size[::-1], header.upright):
            raise ValueError(
                f"its EXIF tag turns it, and {path} is not turned with it. Turn that file "
                "upright, or remove the picture's tag"
            )
        found.append(
            Finding(
                f"Samples whose .{member} has another aspect ratio than their picture",
                "Streams and --resize stretch it over the picture.",
            )
        )
    return data
