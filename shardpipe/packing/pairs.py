"""Masks and second images, which are members of another image's sample.

Those that no flag names would be trained on as samples, so they are left out or refused.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import filterfalse
from pathlib import Path

from shardpipe.codecs.table import (
    codec_for,
    has_frames,
    image_precedence,
    is_recording,
    is_spatial,
    shape_of,
)
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.geometry import same_ratio
from shardpipe.manifest.records import Record, same_column
from shardpipe.packing.collection import PICTURES, Collection, Members, Noun, note_count, role_of
from shardpipe.packing.files import (
    FoundFile,
    extension_of,
    fold_name,
    read_file,
    stem_of,
    walk_files,
)
from shardpipe.packing.rasters import raster_header
from shardpipe.packing.splits import (
    IMAGE_WORDS,
    MASK_WORDS,
    NEAR_LEVELS,
    names_a_part,
    names_annotations,
    split_in,
    words_without_parts,
)
from shardpipe.packing.spool import Lookup, Spool
from shardpipe.storage.locations.splits import splits_in, words
from shardpipe.storage.tar import why_ignored

_Path = tuple[str, ...]  # folders and then a stem, in lower case
_ANY_FOLDER = "/"  # in a `_Path`; no real folder has this name
_ANY_PARTS = "//"  # starts a `_Path` that leaves out folders such as `images` and `annotations`
_ENDING = re.compile(r"[._ -]+([^\W\d_][^._ -]*)$")
EXTRAS = "masks and second pictures that no flag names"

MAX_CHANCE_PARTNERS = (
    0.1  # up to this share of the files may happen to be named like another's partner
)


class Pairing:
    """What one --pair or --mask says.

    That is a column of the metadata, a name that ends a file's stem or a folder's, an extension,
    a name and an extension, or the path of a folder outside the one that is packed.
    """

    def __init__(self, root: Path, value: str, is_mask: bool, video: bool) -> None:
        self.flag = printable(f"--{'mask' if is_mask else 'pair'} {value}")
        self._root, self._value, self._extension = root, value, ""
        self._video = video  # whether videos are packed
        self.is_mask = is_mask or not {"mask", "masks"}.isdisjoint(words(value))
        self._must_fit = is_mask
        self.files: set[str] = set()  # that were made members
        self._folder, self._given = None, set[str]()  # the latter are images
        if "/" in value.rstrip("/") and os.path.isdir(path := Path(os.path.abspath(value))):
            value = next((part for part in path.parts[::-1] if not split_in(part)), "")
            self._folder = None if path.is_relative_to(os.path.abspath(root)) else path
        name = fold_name(value).strip("._-/\\* ")
        if (codec_for(name).maskable and name not in IMAGE_WORDS) or self._is_clip_format(name):
            name, self._extension = stem_of(name), extension_of(name)
        self._name = name
        self._suffix = re.compile(rf"(^|[._ -]+){re.escape(name)}s?$")
        plain = member_name(re.sub(r"[\W_]*file[\W_]?name$", "", name))
        self.member = plain or ("mask" if is_mask else "pair")

    def _is_clip_format(self, name: str) -> bool:
        return self._video and has_frames(name) and name != "video"  # which is a folder's name

    def column(self, records: Sequence[Record]) -> str | None:
        """The column that it names, as `mask` or `mask_file_name`, if there is one."""
        present = dict.fromkeys(column for record in records for column in record.columns)
        names = self._value, f"{self._value}_file_name"
        return next((c for name in names for c in present if same_column(c, name)), None)

    def matches(self, file: str) -> bool:
        usable = codec_for(extension := extension_of(file)).maskable
        usable |= (self._video and has_frames(extension)) or (
            is_recording(extension) and not self.is_mask
        )
        named = not self._name or any(map(self._suffix.search, _path(file)))
        return usable and named and self._extension in ("", extension)

    def give(self, entry: FoundFile, file: str, collection: Collection) -> None:
        """Make a file, given by its path from the root, a member of an entry."""
        member = f"{self.member}.{extension_of(file)}"
        self.files.add(file)
        entry.members[member] = partial(
            _read_paired, self._root / file, member, extension_of(entry.picture), self._must_fit
        )
        is_plain = not (
            is_spatial(extension_of(entry.picture)) or is_spatial(member) or self.is_mask
        )
        if codec_for(member).maskable and not is_plain:  # beside an array, it may be points
            collection.roles[member] = self.role(member)

    def role(self, member: str) -> dict[str, str]:
        return role_of(member, "mask" if self.is_mask else "picture")

    def check_fit(self, name: str, member: str, data: bytes, main: str, members: Members) -> None:
        """That a paired file lies the same way up as the image in `members[main]`."""
        _check_fit(name, member, data, main, members, self._must_fit)

    def attach(self, files: list[str], entries: list[FoundFile], collection: Collection) -> None:
        """Give each of the files that match to the entries that it is named after."""
        owners, (one, many) = defaultdict(list), collection.noun
        endings = _common_endings([entry.picture for entry in entries])
        for entry in entries:
            for path in _paths_to(entry.picture, endings[posixpath.dirname(entry.picture)]):
                owners[path].append(entry)
        given: dict[str, str] = {}
        orphans = []
        named = {file: file for file in files} or dict(self._find_outside())
        for file, name in named.items():
            found = next(filter(None, map(owners.get, self._owner_paths(name))), [])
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
            seen = f", such as {entries[0].picture}" if entries else ""
            seen += f": {orphans[0]} is named after none" if orphans else ""
            raise ShardpipeError(
                f"{self.flag} finds nothing for any {one}{printable(seen)}. It takes a column of "
                "the metadata, a folder's path, or a whole suffix: `mask` finds a_mask.png, "
                "a.mask.png or masks/a.png for a.jpg. An array must be a plain .npy."
            )
        self._given = set(given)
        collection.ignored[f"paired files that belong to no {one}"].extend(orphans)

    def count_missing(self, entries: Sequence[FoundFile], noun: Noun) -> Iterator[str]:
        return note_count(
            f"{noun.many.capitalize()} with nothing that matches {self.flag}",
            (entry.picture for entry in entries if entry.picture not in self._given),
            "They were packed without that member, and a stream that reads it leaves them out.",
        )

    def _find_outside(self) -> Iterator[tuple[str, str]]:
        """The files that match in a folder beside the images', as ADE20K and Cityscapes have.

        Each comes as its path from the root, and as the path that it would have inside the root.
        """
        root = Path(os.path.abspath(self._root))
        folders = {self._folder: self._name} if self._folder else dict(self._mirrors(root))
        for folder, name in folders.items():
            for file in walk_files(folder, avoid=root):
                if not why_ignored(f"./{file}") and self.matches(inside := f"{name}/{file}"):
                    yield os.path.relpath(folder / file, root), inside

    def _mirrors(self, root: Path) -> Iterator[tuple[Path, str]]:
        """`annotations/training` for `images/training`, with the name that differs."""
        for place in (root, *root.parents)[:NEAR_LEVELS]:
            for other in sorted(place.parent.glob("*")):
                is_named = self._name and self._suffix.search(fold_name(other.name))
                if other != place and (is_named or names_annotations(other.name)):
                    is_same_split = splits_in(other.name) in ((), splits_in(place.name))
                    if is_same_split and (folder := other / root.relative_to(place)).is_dir():
                        yield folder, other.name

    def _owner_paths(self, file: str) -> Iterator[_Path]:
        """Where its image may be, the likeliest first."""
        *folders, stem = _path(file)
        bare = self._suffix.sub("", stem) if self._name else stem
        yield *folders, bare
        named = [folder for folder in folders if self._name and self._suffix.search(folder)]
        for depth in map(folders.index, named):
            for instead in ([_ANY_FOLDER], []):
                yield *folders[:depth], *instead, *folders[depth + 1 :], bare
        plain = [folder for folder in _folders_without_parts(file) if folder not in named]
        yield _ANY_PARTS, *plain, bare
        if (ending := _ENDING.search(bare)) and ending[1] in folders:  # gtFine/a_gtFine_labelIds
            yield _ANY_PARTS, *plain, bare[: ending.start()]


def member_name(text: str) -> str:
    """A name as it can stand in an extension. Nothing may be left of it."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))


def parse_pairings(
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


def match_files(pairings: Sequence[Pairing], files: Iterable[str]) -> dict[Pairing, list[str]]:
    """The files that each pairing matches. Of `mask` and `hair_mask`, the longer name wins."""
    paired: dict[Pairing, list[str]] = {pairing: [] for pairing in pairings}
    longest_first = sorted(pairings, key=lambda pairing: -len(pairing.member))
    for file in files if pairings else ():
        if pairing := next((each for each in longest_first if each.matches(file)), None):
            paired[pairing].append(file)
    return paired


def drop_annotation_folders(pictures: Sequence[str], collection: Collection) -> Sequence[str]:
    """Beside the masks that a flag names, a folder such as `gtFine` has others."""
    folders = set(map(posixpath.dirname, pictures))
    annotated = {folder for folder in folders if any(map(names_annotations, folder.split("/")))}
    if not any(IMAGE_WORDS.intersection(words(folder)) for folder in folders - annotated):
        return pictures
    collection.ignored[EXTRAS].extend(p for p in pictures if posixpath.dirname(p) in annotated)
    return [picture for picture in pictures if posixpath.dirname(picture) not in annotated]


def drop_extras(entries: Sequence[FoundFile], collection: Collection) -> list[FoundFile]:
    """Beside `a.jpg` and its `a_seg.png`, `a_parts_1.png` and `a/1.png` are no samples either."""
    owners = {stem_of(entry.picture): entry.picture for entry in entries if len(entry.members) > 1}

    def is_extra(name: str) -> bool:
        return any(
            extension_of(owner) != extension_of(name) or MASK_WORDS & {*words(name[mark.end() :])}
            for mark in re.finditer("[._/ -]", name)
            if (owner := owners.get(name[: mark.start()]))
        )

    extras = {e.picture for e in entries if len(e.members) == 1 and is_extra(e.picture)}
    collection.ignored[EXTRAS].extend(extras)
    return [entry for entry in entries if entry.picture not in extras]


def refuse_unpaired(pictures: Sequence[str], noun: Noun) -> None:
    partners = _find_twins(pictures) | _find_masks(pictures)
    if len(partners) > MAX_CHANCE_PARTNERS * len(pictures):
        flags = "--mask or --pair" if noun == PICTURES else "--pair"
        raise ShardpipeError(
            printable(
                f"{len(partners):,} file(s) are named as part of another {noun.one}, such as "
                f"{min(partners)} (of {partners[min(partners)]}), and would become samples. Pass "
                f"{flags} with their suffix, folder or extension, as in `--pair depth`. If they "
                "are samples, pass --unpaired."
            )
        )


def refuse_parallel_arrays(arrays: Sequence[str]) -> None:
    """`latents/7.npy` and `embeddings/7.npy` are more likely one sample than two of two classes."""
    folders = Counter(map(posixpath.dirname, arrays))
    if len(folders) < 2 or len(set(folders.values())) > 1 or len(arrays) == len(folders):
        return
    first, second, *_ = folders
    names = Lookup.of(posixpath.basename(a) for a in arrays if posixpath.dirname(a) == first)
    if all(posixpath.basename(array) in names for array in arrays):
        raise ShardpipeError(
            printable(
                f"The folders {abridge([f'{folder}/' for folder in folders], 3)} hold arrays of "
                "the same names, and each would become a sample. If those of one name belong "
                f"together, pass `--pair {posixpath.basename(second)}`, and the same for every "
                "folder but one. If they are samples, pass --unpaired."
            )
        )


def _common_endings(pictures: list[str]) -> dict[str, str]:
    """By folder, the last word of all its images' stems, if they share one: `_leftImg8bit`."""
    endings: dict[str, str] = {}
    for picture in pictures:
        ending = match[0] if (match := _ENDING.search(_path(picture)[-1])) else ""
        if endings.setdefault(folder := posixpath.dirname(picture), ending) != ending:
            endings[folder] = ""
    return endings


def _path(file: str) -> _Path:
    return tuple(fold_name(stem_of(file)).split("/"))


def _folders_without_parts(file: str) -> list[str]:
    return [fold_name(folder) for folder in file.split("/")[:-1] if not names_a_part(folder)]


def _paths_to(picture: str, ending: str) -> Iterator[_Path]:
    """Each `_Path` by which a paired file may point at it."""
    *folders, stem = _path(picture)
    yield *folders, ""  # 7/mask.png for 7/image.png
    stems = dict.fromkeys([stem, stem.removesuffix(ending)])
    for name in *stems, fold_name(posixpath.basename(picture)):
        yield *folders, name
        for depth in range(len(folders)):
            yield *folders[:depth], _ANY_FOLDER, *folders[depth + 1 :], name
    for name in stems:
        yield _ANY_PARTS, *_folders_without_parts(picture), name


def _read_paired(path: Path, member: str, main: str, must_fit: bool, members: Members) -> bytes:
    _check_fit(str(path), member, data := read_file(path), main, members, must_fit)
    return data


def _check_fit(
    path: str, member: str, data: bytes, main: str, members: Members, must_fit: bool
) -> None:
    if not (is_spatial(main) and codec_for(member).maskable):
        return
    header = raster_header(members[main])
    try:
        size = raster_header(data).upright if is_spatial(member) else shape_of(member, data)[:2]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if len(size) == 2 and not same_ratio(size, header.upright):
        if header.orientation > 4 and same_ratio(size[::-1], header.upright):
            raise ValueError(
                f"its EXIF tag turns it, and {path} is not turned with it. Turn that file "
                "upright, or remove the picture's tag"
            )
        if must_fit:
            raise ValueError(
                f"it is {header.upright[1]}x{header.upright[0]}, and its mask {path} is "
                f"{size[1]}x{size[0]}. Correct the mask or, if it was stretched on purpose, pack "
                "it with --pair and read it with Mask(stretch=True)"
            )


def _find_twins(pictures: Sequence[str]) -> dict[str, str]:
    """Each image that has another's name in another format, with that other."""
    if len(set(map(extension_of, pictures))) == 1:
        return {}
    stills = Spool(
        (image_precedence(extension_of(name)), number, name)
        for number, name in enumerate(pictures)
        if is_spatial(extension_of(name))
    )
    by_stem = Lookup((stem_of(still[-1]), still) for still in stills)
    twins = {}
    for still in stills:
        stem = stem_of(name := still[-1])
        stems = dict.fromkeys([stem, posixpath.splitext(stem)[0]])
        firsts = (min(by_stem.find(each), default=still) for each in stems)
        other = next((first[-1] for first in firsts if first < still), name)
        if extension_of(other) != extension_of(name):
            twins[name] = other
    return twins


def _find_masks(pictures: Sequence[str]) -> dict[str, str]:
    """Each image that is named as a mask, by itself or its folder, with the one it is for."""
    shared = len(posixpath.commonpath(set(map(posixpath.dirname, pictures)) or [""]))

    def is_marked(name: str) -> bool:
        return not MASK_WORDS.isdisjoint(words(name[shared:]))

    def with_folder(name: str) -> str:
        return f"{posixpath.dirname(name)}/{_name_without_parts(name)}"

    if not (marked := Spool(filter(is_marked, pictures))):
        return {}
    unmarked = Spool(filterfalse(is_marked, pictures))
    beside = Lookup((with_folder(name), name) for name in unmarked)
    anywhere = Lookup((_name_without_parts(name), name) for name in unmarked)

    def elsewhere(mask: str) -> str | None:
        """Classes such as `mask` and `hat` may both have a 1.jpg, so the name is not enough."""
        if (picture := anywhere.first(_name_without_parts(mask))) is None:
            return None
        folders = posixpath.dirname(picture[shared:]).strip("/")
        plain = not folders or any(split_in(f) or names_a_part(f) for f in folders.split("/"))
        return picture if plain or extension_of(picture) != extension_of(mask) else None

    found = ((name, beside.first(with_folder(name)) or elsewhere(name)) for name in marked)
    return {mask: picture for mask, picture in found if picture}


def _name_without_parts(name: str) -> str:
    return " ".join(words_without_parts(stem_of(posixpath.basename(name))))
