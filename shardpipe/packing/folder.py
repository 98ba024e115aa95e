"""A folder as a source: its pictures, with the files beside them, their class or their metadata."""

import json
import os
import posixpath
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardpipe.codecs.table import kind_of
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.formats.limits import MAX_MEMBER_BYTES
from shardpipe.formats.names import why_ignored
from shardpipe.manifest.packed import NAME
from shardpipe.packing import columns, layout
from shardpipe.packing.advice import advise
from shardpipe.packing.files import Names, manifests_in, subfolders, walk
from shardpipe.packing.unsupported import format_of
from shardpipe.packing.keys import safe_keys
from shardpipe.packing.labels import Labels, column_labels, folder_labels
from shardpipe.packing.metadata import FILE_NAMES, Record, read_records
from shardpipe.packing.sample import Collection, LooseSample, Members
from shardpipe.packing.splits import check_splits

OTHER_TYPES = "files of other types"


class _Entry(NamedTuple):
    picture: str  # its path from the root
    members: dict[str, str | bytes]  # a path from the root, or the content


def collect_folder(
    root: Path, output: Path, caption_column: str | None, allow_splits: bool
) -> Collection:
    collection = Collection()
    pictures: list[str] = []
    others: list[str] = []
    tables: list[str] = []
    for name in walk(root, avoid=output):
        if why := why_ignored(f"./{name}"):  # a leading __x__ means something only in a tar
            collection.ignored[why].append(name)
        elif posixpath.basename(name).lower() in FILE_NAMES:
            tables.append(name)
        elif (kind := kind_of(_extension(name))) == "bytes":
            collection.ignored[OTHER_TYPES].append(name)
        else:
            (pictures if kind == "picture" else others).append(name)
    if not pictures:
        raise _no_picture(root, [*collection.ignored[OTHER_TYPES], *tables])

    records: list[Record] = []
    column = None
    if tables:
        entries, records, column = _listed(root, tables, pictures, caption_column, collection)
    elif caption_column:
        raise ShardpipeError(f"--caption-column needs a {' or '.join(FILE_NAMES)} in the folder.")
    else:
        entries = [_Entry(name, {_extension(name): name}) for name in pictures]
    used = [entry.picture for entry in entries]
    if not allow_splits:
        collection.advice += advise(
            "Folders that are named like a split, and were packed with the rest",
            check_splits(used),
            "If they are held out, move them away and pack them on their own.",
        )
        collection.advice += layout.split_name_advice(used)
    strays, seconds = _attach(others, pictures, entries)
    collection.ignored["files that no sample uses"] = [*strays, *seconds]
    collection.caption_files = not column
    if column:  # a file beside the picture fills a gap in the column
        pairs = zip(records, entries, strict=True)
        own = [record for record, entry in pairs if not isinstance(entry.members.get("txt"), str)]
        collection.advice += columns.caption_advice(own, column)
    if not any("txt" in entry.members for entry in entries):
        collection.advice += columns.no_caption_advice(records, column)
    if not tables:
        _label_by_folder(root, output, entries, others, collection)

    collection.advice += layout.paired_advice(used)
    collection.advice += advise(
        "Files that were not packed, since their picture has that member already",
        [f"{name} (after {winner})" for name, winner in seconds.items()],
        "Remove the one that is not meant.",
    )
    collection.advice += layout.unused_advice([*strays, *collection.ignored[OTHER_TYPES]], used)
    collection.extensions = sorted({extension for entry in entries for extension in entry.members})
    keys = safe_keys([entry.picture for entry in entries])
    collection.samples = [
        LooseSample(key, entry.picture, partial(_read, root, entry))
        for key, entry in zip(keys, entries, strict=True)
    ]
    return collection


def _no_picture(root: Path, files: list[str]) -> ShardpipeError:
    found = f"The folder {printable(str(root))} holds no picture"
    if manifests := manifests_in(root):
        return ShardpipeError(
            f"{found}. To pack its shards again, give the manifest in it: {abridge(manifests)}"
        )
    if forms := Counter(filter(None, map(format_of, files))):
        ((form, _),) = forms.most_common(1)
        first = printable(next(name for name in files if format_of(name) == form))
        return ShardpipeError(f"{found}, but {form.many}, such as {first}. {form.way_out}")
    return ShardpipeError(f"{found}. Pictures are known by their extension, as .jpg or .png.")


def _label_by_folder(
    root: Path, output: Path, entries: list[_Entry], others: list[str], collection: Collection
) -> None:
    if any("cls" in entry.members for entry in entries):
        why = "Other pictures have a .cls file beside them, so folders give no class."
    else:
        pictures = [entry.picture for entry in entries]
        labels = folder_labels(pictures, others, lambda folder: subfolders(root / folder, output))
        collection.classes = _label(entries, labels)
        if not collection.classes:
            return
        collection.advice += layout.class_advice(collection.classes)
        why = "They lie beside the class folders, and in none of them."
    unlabelled = [entry.picture for entry in entries if "cls" not in entry.members]
    collection.advice += advise("Pictures with no cls", unlabelled, why)


def _listed(
    root: Path,
    tables: list[str],
    pictures: list[str],
    caption_column: str | None,
    collection: Collection,
) -> tuple[list[_Entry], list[Record], str | None]:
    """An entry for each row of the metadata, those rows, and the column of their captions."""
    if len(set(map(posixpath.dirname, tables))) < len(tables):
        raise ShardpipeError(f"A folder has two metadata files. Keep one: {abridge(tables)}.")
    names, entries, records, lost = Names(pictures), [], [], []
    for table in tables:
        for record in read_records(root / table):
            typed = record.text("file_name") or ""
            paths = (
                os.path.relpath(root / posixpath.dirname(table) / spelling, root)
                for spelling in (typed, typed.replace("\\", "/"))
            )
            if picture := next(filter(None, map(names.find, paths)), None):
                document = json.dumps(record.columns).encode()
                entries.append(_Entry(picture, {_extension(picture): picture, "json": document}))
                records.append(record)
            else:
                cause = f'its file_name, "{typed}", is not a picture in the folder.'
                collection.faults.append(describe(record.place, None, cause))
                lost.append(record)

    column = columns.caption_column(records, caption_column) if records else None
    if column:
        for entry, record in zip(entries, records, strict=True):
            if (caption := record.text(column)) is not None:
                entry.members["txt"] = caption.encode(errors="surrogatepass")
    numbers, classes = column_labels(records + lost)  # a lost picture must not shift the classes
    collection.classes = _label(entries, Labels(numbers[: len(records)], classes))
    collection.advice += columns.label_advice(records + lost, Labels(numbers, classes))
    collection.advice += columns.split_advice(records)
    unlisted = set(pictures) - {entry.picture for entry in entries}
    collection.ignored["pictures that the metadata does not list"] = list(unlisted)
    collection.advice += columns.picture_advice(records, unlisted)
    return entries, records, column


def _attach(
    files: list[str], pictures: list[str], entries: list[_Entry]
) -> tuple[list[str], dict[str, str]]:
    """Give `a.jpg` the files named `a.txt` or `a.jpg.txt`, and return the files left over.

    First come those of no sample, then those that came second, each with what came before it.
    """
    owners = Names([*pictures, *map(_stem, pictures)])
    beside: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in files:
        beside[owners.find(_stem(name))].append(name)
    used, beaten = set(), {}
    for picture, members in entries:
        for name in beside.get(picture, []) + beside.get(_stem(picture), []):
            used.add(winner := members.setdefault(_extension(name), name))
            beaten[name] = winner if isinstance(winner, str) else "its row of the metadata"
    seconds = {name: winner for name, winner in beaten.items() if name not in used}
    return [name for name in files if name not in beaten], seconds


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
