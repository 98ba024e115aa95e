"""What each column of the Parquet files stands for, and a row made a sample."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.main_image import Presence
from shardpipe.manifest.records import Record, as_json_values, same_column
from shardpipe.packing.collection import (
    CLIPS,
    RECORDINGS,
    Collection,
    LooseSample,
    Members,
    SourceOptions,
    find_unwanted,
)
from shardpipe.packing.files import check_recording, make_unique
from shardpipe.packing.metadata import LABEL, caption_column, column_name, row_members
from shardpipe.packing.pairs import Pairing, member_name, parse_pairings
from shardpipe.packing.parquet.cells import (
    BINARY,
    IMAGE_FORMATS,
    Embedded,
    Kind,
    Place,
    as_npy,
    as_python,
    format_of,
    guess_format,
    holds_numbers,
    kind_of_format,
    may_hold_files,
    media_format,
    replace_files,
)
from shardpipe.packing.parquet.table import Damage, Table
from shardpipe.packing.rasters import NPY
from shardpipe.packing.splits import MASK_WORDS
from shardpipe.storage.locations.splits import words

_DECLARED: dict[object, Kind] = {"Image": "image", "Video": "video", "Audio": "audio"}
_USUAL_NAMES = ("image", "img", "video", "audio")  # of a main column, among others of its kind
_SECOND_IMAGES = frozenset({"depth", "depths", "target", "targets", "conditioning"})


class _Files(NamedTuple):
    """What the first rows have at one place, in which each position in a list is 0."""

    kind: Kind | None
    formats: list[str]


class SampleMaker:
    """Makes a sample of each row. `folders` may hold the files that cells only name."""

    def __init__(
        self, tables: Sequence[Table], folders: list[Path], options: SourceOptions
    ) -> None:
        self._folders, schema, features = folders, tables[0].schema, tables[0].features
        types = {field.name: field.type for field in schema}
        self._with_files = [
            name for name in types if any(may_hold_files(t.schema.field(name).type) for t in tables)
        ]
        self._files = {
            place: found
            for name in self._with_files
            for place, found in _survey(tables, name, features.get(name, {}))
        }
        self._pairs = dict(_find_pairs(list(types), options))
        self._arrays = [
            name
            for name, form in types.items()
            if holds_numbers(
                form, name not in self._pairs and "shape" not in features.get(name, {})
            )
        ]
        self._documents = [n for n, said in features.items() if said.get("_type") == "Json"]
        self._names = dict(
            zip(types, make_unique([member_name(n) or "column" for n in types]), strict=True)
        )
        self._names |= {name: pairing.member for name, pairing in self._pairs.items()}

        self._unwanted = self._find_unwanted(list(types), options.without)
        self.columns = [name for name in types if name not in self._unwanted]
        self._files = {p: found for p, found in self._files.items() if p[0] in self.columns}
        self._arrays = [name for name in self._arrays if name in self.columns]
        if not (self._files or self._arrays):
            raise ShardpipeError(
                printable(
                    f"{tables[0].url} has no embedded image, clip, recording or array to pack, "
                    f"only the columns {abridge(self.columns)}. If one has the paths of local "
                    "files, give their folder, and the table as --metadata."
                )
            )
        self._main = self._choose_main(options.picture_column)
        self._check_pairs()
        plain = [name for name in self.columns if name not in self._with_files + self._arrays]
        first = {name: [] if types[name].num_fields else None for name in plain}  # type: ignore[var-annotated]
        self._caption = caption_column([Record("", tables[0].url, first)], options.caption_column)
        self._stored = {  # the columns for the manifest, and their names there
            name: column_name(name)
            for name in plain
            if not types[name].num_fields and not same_column(name, self._caption or "")
        }

    def describe(self, collection: Collection) -> None:
        """Tell the collection which members may come. An image may be in any format."""
        kinds = {found.kind for found in self._files.values()}
        collection.video = "video" in kinds
        if "image" not in kinds:
            collection.noun = CLIPS if collection.video else RECORDINGS
        members = [[f"{self._names[name]}.{NPY}"] for name in self._arrays]
        for place, (kind, formats) in self._files.items():
            is_open = kind == "image" and formats != ["tif"]
            members.append(
                [self._member(place, e) for e in (IMAGE_FORMATS if is_open else formats)]
            )
        rest = {"json", "txt", LABEL} - self._unwanted
        collection.presence = Presence.of_samples(
            {
                frozenset(own[n % len(own)] for own in members if own) | rest: 1
                for n in range(len(IMAGE_FORMATS))
            }
        )
        for pairing in self._pairs.values():
            for extension in (*IMAGE_FORMATS, NPY):
                member = f"{pairing.member}.{extension}"
                is_plain = extension == NPY and not pairing.is_mask  # such as tokens or points
                if member in collection.presence.extensions and not is_plain:
                    collection.roles[member] = pairing.role(member)
        collection.leave_out(self._unwanted)

    def read_rows(self, batch: Any) -> list[dict[str, Any] | ValueError]:
        """Each row of a record batch, or why it cannot be read. Arrays stay as Arrow has them."""
        try:
            plain = [name for name in batch.schema.names if name not in self._arrays]
            rows = as_python(batch.select(plain)) if plain else [{} for _ in range(len(batch))]
        except (ValueError, OverflowError) as error:  # text that is no UTF-8, or an absurd date
            if len(batch) == 1:
                return [ValueError(f"one of its cells cannot be read: {error}")]
            return [self.read_rows(batch.slice(n, 1))[0] for n in range(len(batch))]
        for name in self._arrays:
            for number, row in enumerate(rows):
                row[name] = batch.column(name).slice(number, 1)
        return cast(list[dict[str, Any] | ValueError], rows)

    def make(
        self, key: str, record: Record, label: int | None, more: Mapping[str, Any]
    ) -> LooseSample:
        """`more` are further columns. A bad row makes a sample that cannot be read."""
        try:
            members, row = self._take_members(record)
        except ValueError as error:
            return unreadable(key, record.place, error)
        main = next(iter(members), "") if self._main else ""
        record = record._replace(columns=row)
        members |= row_members(record, self._caption, label)
        for extension in self._unwanted if row else (*self._unwanted, "json"):
            members.pop(extension, None)
        if not members:
            return unreadable(key, record.place, ValueError("all its cells are empty"))
        columns = {stored: row[name] for name, stored in self._stored.items()}
        return LooseSample(
            key, record.place, partial(self._check, members, main), {**more, **columns}, main
        )

    def _take_members(self, record: Record) -> tuple[Members, dict[str, Any]]:
        """The row's files and arrays, the main one first, and what is left for its JSON."""
        members: Members = {}

        def take(place: Place, file: Embedded) -> str | None:
            data = file.read(record.file, self._folders)
            found = self._files.get(_first_like(place))
            if found and found.kind:
                extension = media_format(data, found.kind)
            else:  # a hash may start as an image does
                extension = format_of(data)
                extension = extension if extension == NPY or not found else BINARY
            if (member := self._member(place, extension)) in members:
                raise ValueError(f"another of the row's files is stored as .{member}")
            members[member] = data
            return member if len(place) > 1 else file.path

        row = {name: record.columns[name] for name in self.columns}
        try:
            for name in (*self._main, *(n for n in self.columns if n not in self._main)):
                if name in self._arrays:
                    if not (cell := row.pop(name)).null_count:
                        members[f"{self._names[name]}.{NPY}"] = as_npy(cell)
                elif name in self._with_files:
                    if (left := replace_files(row[name], (name,), take)) is None:
                        del row[name]
                    else:
                        row[name] = left
                elif name in self._documents and row[name]:
                    row[name] = json.loads(row[name])
                if self._main and name == self._main[-1] and not members:
                    raise ValueError("it is empty")
        except ValueError as error:
            raise ValueError(f'its "{name}": {error}') from None
        return members, as_json_values(row)

    def _check(self, members: Members, main: str) -> Members:
        check_recording(main, members)
        for pairing in self._pairs.values():
            for member, data in members.items():
                if main and member.rpartition(".")[0] == pairing.member:
                    pairing.check_fit(f".{member}", member, data, main, members)
        return members

    def _member(self, place: Place, extension: str) -> str:
        if place[0] in self._main:
            return extension
        inner = (member_name(str(step)) or "file" for step in place[1:])
        return ".".join([self._names[str(place[0])], *inner, extension])

    def _find_unwanted(self, names: list[str], typed: Sequence[str]) -> set[str]:
        """Columns, and the members that are made of the others."""
        return find_unwanted(typed, {name: [name] for name in (*names, "json", "txt", LABEL)})

    def _choose_main(self, wanted: str | None) -> list[str]:
        """The column of each kind whose files go by their extension alone."""
        by_kind: defaultdict[Kind, list[str]] = defaultdict(list)
        for (name, *inner), (kind, _) in self._files.items():
            if kind and not inner and name not in self._pairs:
                by_kind[kind].append(str(name))
        usable = [name for names in by_kind.values() for name in names]
        if wanted and not any(same_column(name, wanted) for name in usable):
            raise ShardpipeError(
                f"--picture-column {printable(wanted)} is none of the columns with one embedded "
                f"image, clip or recording in each row: {abridge(usable) or 'there is none'}."
            )
        main = []
        for kind in filter(by_kind.__contains__, cast(list[Kind], ["video", "image", "audio"])):
            names = by_kind[kind]
            likely = (
                [name for name in names if wanted and same_column(name, wanted)]
                or [name for name in names if name.lower() in _USUAL_NAMES]
                or [name for name in names if not MASK_WORDS.intersection(words(name))]
                or names
            )
            if len(likely) > 1:
                raise ShardpipeError(
                    f"The main {kind} could be the column {printable(' or '.join(likely))}. Pick "
                    "one with --picture-column. The others become members under their own names."
                )
            main += likely
        return main

    def _check_pairs(self) -> None:
        """A mask that is read as an image would have its classes blended."""
        for name, pairing in self._pairs.items():
            places = [place for place in self._files if place[0] == name]
            is_empty = name in self._with_files and not places  # as a test split's masks may be
            if not (name in self._arrays or is_empty or places == [(name,)]):
                raise ShardpipeError(
                    f"{pairing.flag} needs a column with one embedded file or array in each row."
                )
        for place, (kind, _) in self._files.items():
            name = str(place[0])
            is_free = (
                kind == "image" and len(place) == 1 and name not in (*self._main, *self._pairs)
            )
            if is_free and (MASK_WORDS - _SECOND_IMAGES).intersection(words(name)):
                raise ShardpipeError(
                    printable(
                        f'The column "{name}" is named like a mask. Pass --mask {name} to keep its '
                        f"values intact, --pair {name} if it is an ordinary image, or --without "
                        f"{name}."
                    )
                )


def unreadable(key: str, origin: str, error: ValueError) -> LooseSample:
    def read() -> Members:
        raise ValueError(str(error))

    return LooseSample(key, origin, read)


def _find_pairs(names: list[str], options: SourceOptions) -> Iterator[tuple[str, Pairing]]:
    header = [Record("", "", dict.fromkeys(names))]
    for pairing in parse_pairings(Path(), options.mask, options.pair, video=False):
        if (name := pairing.column(header)) is None:
            raise ShardpipeError(f"{pairing.flag} is none of the columns: {abridge(names)}.")
        yield name, pairing


def _survey(
    tables: Sequence[Table], column: str, said: dict[str, Any]
) -> Iterator[tuple[Place, _Files]]:
    """The files of a column, by the first rows that have any. Most of them decide their kind."""
    formats: defaultdict[Place, list[str]] = defaultdict(list)

    def note(place: Place, file: Embedded) -> None:
        formats[_first_like(place)].append(guess_format(file))

    for table in tables:
        with suppress(Damage):  # which is reported with the rows that it costs
            for cells in table.peek(column) if not formats else ():
                for cell in cells:
                    replace_files(cell, (column,), note)
                if formats:
                    break
    declared = _DECLARED.get(str(_innermost(said).get("_type")))
    for place, found in formats.items():
        kind = declared or Counter(map(kind_of_format, found)).most_common(1)[0][0]
        yield (
            place,
            _Files(kind, sorted({e for e in found if kind_of_format(e)}) if kind else [BINARY]),
        )


def _first_like(place: Place) -> Place:
    return tuple(0 if isinstance(step, int) else step for step in place)


def _innermost(said: dict[str, Any]) -> dict[str, Any]:
    """What `datasets` says of the items of a list."""
    return _innermost(inner) if isinstance(inner := said.get("feature"), dict) else said
