"""A folder as a source: its pictures, with the files beside them, their class or their metadata."""

import json
import os
import posixpath
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.manifest.names import kind_of, why_ignored
from shardpipe.manifest.packed import NAME
from shardpipe.manifest.probe import MAX_MEMBER_BYTES
from shardpipe.packing.files import Names, manifests_in, subfolders, walk
from shardpipe.packing.keys import safe_keys
from shardpipe.packing.labels import NO_NUMBER, NUMBER, Labels, column_labels, folder_labels
from shardpipe.packing.metadata import FILE_NAMES, Row, read_rows, same_column
from shardpipe.packing.sample import Members, Sample, Source

CAPTION_COLUMNS = ("text", "caption", "prompt")


class _Entry(NamedTuple):
    picture: str  # its path from the root
    members: dict[str, str | bytes]  # a path from the root, or the content


def folder_source(root: Path, output: Path, caption_column: str | None) -> Source:
    source = Source()
    pictures: list[str] = []
    others: list[str] = []
    tables: list[str] = []
    for name in walk(root, avoid=output):
        if why := why_ignored(f"./{name}"):  # a leading __x__ means something only in a tar
            source.ignored[why].append(name)
        elif posixpath.basename(name).lower() in FILE_NAMES:
            tables.append(name)
        elif (kind := kind_of(_extension(name))) == "bytes":
            source.ignored["files of other types"].append(name)
        else:
            (pictures if kind == "picture" else others).append(name)
    if not pictures:
        way_out = "For tar shards, run `shardpipe index` and pack their manifest."
        if manifests := manifests_in(root):
            way_out = f"To pack its shards again, give the manifest in it: {abridge(manifests)}"
        raise ShardpipeError(f"The folder {printable(str(root))} holds no picture. {way_out}")

    if tables:
        entries = _listed(root, tables, pictures, caption_column, source)
    elif caption_column:
        raise ShardpipeError(f"--caption-column needs a {' or '.join(FILE_NAMES)} in the folder.")
    else:
        entries = [_Entry(name, {_extension(name): name}) for name in pictures]
    source.ignored["files that no sample uses"] = _attach(others, pictures, entries)
    if not tables and not any("cls" in entry.members for entry in entries):
        labels = folder_labels(pictures, others, lambda folder: subfolders(root / folder, output))
        source.classes = _label(entries, labels)

    source.extensions = sorted({extension for entry in entries for extension in entry.members})
    keys = safe_keys([entry.picture for entry in entries])
    source.samples = [
        Sample(key, entry.picture, partial(_read, root, entry))
        for key, entry in zip(keys, entries, strict=True)
    ]
    return source


def _listed(
    root: Path, tables: list[str], pictures: list[str], caption_column: str | None, source: Source
) -> list[_Entry]:
    """One entry for each row of the metadata."""
    if len(set(map(posixpath.dirname, tables))) < len(tables):
        raise ShardpipeError(f"A folder has two metadata files. Keep one: {abridge(tables)}.")
    names, entries, rows, lost = Names(pictures), [], [], []
    for table in tables:
        for row in read_rows(root / table):
            typed = row.text("file_name") or ""
            paths = (
                os.path.relpath(root / posixpath.dirname(table) / spelling, root)
                for spelling in (typed, typed.replace("\\", "/"))
            )
            if picture := next(filter(None, map(names.find, paths)), None):
                document = json.dumps(row.columns).encode()
                entries.append(_Entry(picture, {_extension(picture): picture, "json": document}))
                rows.append(row)
            else:
                cause = f'its file_name, "{typed}", is not a picture in the folder.'
                source.faults.append(describe(row.place, None, cause))
                lost.append(row)

    if rows and (column := _caption_column(rows, caption_column)):
        for entry, row in zip(entries, rows, strict=True):
            if (caption := row.text(column)) is not None:
                entry.members["txt"] = caption.encode(errors="surrogatepass")
    else:
        source.text_columns = _text_columns(rows)
    numbers, classes = column_labels(rows + lost)  # a lost picture must not shift the classes
    source.classes = _label(entries, Labels(numbers[: len(rows)], classes))
    unlisted = set(pictures) - {entry.picture for entry in entries}
    source.ignored["pictures that the metadata does not list"] = list(unlisted)
    return entries


def _caption_column(rows: list[Row], wanted: str | None) -> str | None:
    columns = list(dict.fromkeys(column for row in rows for column in row.columns))
    choices = (wanted,) if wanted else CAPTION_COLUMNS
    found = [name for name in choices if any(same_column(name, column) for column in columns)]
    if wanted and not found:
        raise ShardpipeError(f"The metadata has no column {wanted!r}, only {abridge(columns)}.")
    if len(found) > 1:
        raise ShardpipeError(
            f"The caption could be the column {' or '.join(found)}. Pick one with --caption-column."
        )
    return found[0] if found else None


def _text_columns(rows: list[Row]) -> list[str]:
    columns = dict.fromkeys(
        column
        for row in rows
        for column, cell in row.columns.items()
        if isinstance(cell, str) and cell.lower() not in NO_NUMBER and not NUMBER.fullmatch(cell)
    )
    return [c for c in columns if not (same_column(c, "file_name") or same_column(c, "label"))]


def _attach(files: list[str], pictures: list[str], entries: list[_Entry]) -> list[str]:
    """Give `a.jpg` the files named `a.txt` or `a.jpg.txt`, and return the files left over."""
    owners = Names([*pictures, *map(_stem, pictures)])
    beside: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in files:
        beside[owners.find(_stem(name))].append(name)
    used = set()
    for picture, members in entries:
        for name in beside.get(picture, []) + beside.get(_stem(picture), []):
            used.add(members.setdefault(_extension(name), name))
    return [name for name in files if name not in used]


def _label(entries: list[_Entry], labels: Labels) -> list[str]:
    for entry, number in zip(entries, labels.numbers, strict=True):
        if number is not None:
            entry.members["cls"] = b"%d" % number
    return labels.classes


def _read(root: Path, entry: _Entry) -> Members:
    members = {NAME: os.fsencode(entry.picture).decode(errors="backslashreplace").encode()}
    for extension, content in entry.members.items():
        members[extension] = content if isinstance(content, bytes) else _file(root / content)
    return members


def _file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path.name} is no regular file, or a link that leads nowhere")
    try:
        if (size := path.stat().st_size) > MAX_MEMBER_BYTES:
            raise ValueError(f"{size:,} bytes is past the limit of {MAX_MEMBER_BYTES:,}")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path.name}: {error.strerror}") from None


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()
