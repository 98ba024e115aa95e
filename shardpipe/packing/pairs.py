"""Pictures that are members of another picture's sample, by their names or by a column."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from shardpipe.codecs.table import kind_of
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.packing.advice import advise
from shardpipe.packing.entry import Entry
from shardpipe.packing.files import extension_of, folded, stem_of
from shardpipe.packing.metadata import Record
from shardpipe.packing.sample import Collection

_Path = tuple[str, ...]  # folders and then a stem, folded
_ANY_FOLDER = "/"  # in a `_Path`; no real folder has this name


class Pairing:
    """What one --pair says: a name that ends a file's stem or a folder's, an extension, or both."""

    def __init__(self, flag: str) -> None:
        self.flag, self._extension = flag, ""
        if kind_of(extension_of(flag)) == "picture" and "." in flag:
            flag, self._extension = stem_of(flag), extension_of(flag)
        self._name = folded(flag.strip("._-/\\ "))
        self._suffix = re.compile(rf"(^|[._ -]+){re.escape(self._name)}s?$")
        self._member = member_name(self._name)

    def matches(self, picture: str) -> bool:
        named = not self._name or any(map(self._suffix.search, _path(picture)))
        return named and self._extension in ("", extension_of(picture))

    def attach(self, paired: list[str], entries: list[Entry], collection: Collection) -> None:
        """Give each of the pictures that match to the entries that it is named after."""
        if not paired:
            raise ShardpipeError(
                printable(
                    f"--pair {self.flag} matches no picture. `--pair mask` takes a_mask.png, "
                    "a.mask.png or masks/a.png for a.jpg, all within the folder that is packed."
                )
            )
        owners = defaultdict(list)
        for entry in entries:
            for path in _paths_to(entry.picture):
                owners[path].append(entry)
        given: dict[str, str] = {}
        orphans = []
        for name in paired:
            found = next(filter(None, map(owners.get, self._owner_paths(name))), [])
            pictures = sorted({entry.picture for entry in found})
            if len(set(map(stem_of, pictures))) > 1:
                raise ShardpipeError(
                    f"{printable(name)} could belong to {abridge(pictures, 3)}. Name the other "
                    "paired pictures with a --pair each, or move them away."
                )
            for entry in found:
                if (first := given.setdefault(entry.picture, name)) != name:
                    raise ShardpipeError(
                        printable(
                            f"Both {first} and {name} match --pair {self.flag} for "
                            f"{entry.picture}. Add the extension to the flag, or remove one."
                        )
                    )
                entry.members[f"{self._member}.{extension_of(name)}"] = name
            if not found:
                orphans.append(name)
        collection.ignored["paired pictures that belong to no picture"] += orphans
        collection.advice += advise(
            f"Files that match --pair {self.flag}, but belong to no picture",
            orphans,
            "They were not packed.",
        )
        collection.advice += advise(
            f"Pictures with nothing that matches --pair {self.flag}",
            [entry.picture for entry in entries if entry.picture not in given],
            "They were packed without that member.",
        )

    def _owner_paths(self, paired: str) -> Iterator[_Path]:
        """Where its picture may be, the likeliest first."""
        *folders, stem = _path(paired)
        if not self._name:
            yield *folders, stem
            return
        bare = self._suffix.sub("", stem)
        if bare != stem:
            yield *folders, bare
        for depth, folder in enumerate(folders):
            if self._suffix.search(folder):
                for instead in ([_ANY_FOLDER], []):
                    yield *folders[:depth], *instead, *folders[depth + 1 :], bare


def _path(name: str) -> _Path:
    return tuple(folded(stem_of(name)).split("/"))


def _paths_to(picture: str) -> Iterator[_Path]:
    *folders, stem = _path(picture)
    for name in (stem, folded(posixpath.basename(picture)), ""):  # "": 7/mask.png for 7/image.png
        yield *folders, name
    for depth in range(len(folders)):
        yield *folders[:depth], _ANY_FOLDER, *folders[depth + 1 :], stem


def add_picture_columns(
    records: list[Record],
    entries: list[Entry],
    find: Callable[[Record, str], str | None],
    collection: Collection,
) -> None:
    """Give each entry the pictures that its record's other columns name.

    A column counts if it names a picture that is no sample. One that only points at other samples,
    as `duplicate_of` would, stays a value in the `json`.
    """
    samples = {entry.picture for entry in entries}
    columns = dict.fromkeys(
        column
        for record in records
        for column, cell in record.columns.items()
        if isinstance(cell, str) and kind_of(extension_of(cell.strip())) == "picture"
    )
    taken: set[str] = set()
    for column in columns:
        pictures = [find(record, record.text(column) or "") for record in records]
        if samples.issuperset(filter(None, pictures)):
            continue
        name = member_name(re.sub(r"(?i)[\W_]*file[\W_]?name$", "", column))
        while name in taken:
            name += "_"
        taken.add(name)
        for entry, picture in zip(entries, pictures, strict=True):
            if picture:
                entry.members[f"{name}.{extension_of(picture)}"] = picture
        collection.advice += advise(
            f'Rows whose column "{column}" names no picture in the folder',
            [record.place for record, found in zip(records, pictures, strict=True) if not found],
            "They were packed without that member.",
        )


def member_name(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", text.lower())) or "pair"


def set_aside(
    pairings: Sequence[Pairing], pictures: list[str]
) -> tuple[list[str], dict[Pairing, list[str]]]:
    """The pictures that are samples, and those that each pairing matches."""
    paired: dict[Pairing, list[str]] = {pairing: [] for pairing in pairings}
    samples: list[str] = []
    for name in pictures:
        next((paired[p] for p in pairings if p.matches(name)), samples).append(name)
    if not samples:
        flags = abridge([pairing.flag for pairing in pairings])
        raise ShardpipeError(f"--pair {flags} matches every picture, which leaves no sample.")
    return samples, paired
