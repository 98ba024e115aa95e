"""The samples of a folder: its pictures, each with the files and the labels that belong to it.

A clip that is packed counts as a picture throughout.
"""

import os
import posixpath
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from shardpipe.codecs.table import is_clip, kind_of
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.formats.names import why_ignored
from shardpipe.formats.records import Record, read_records
from shardpipe.packing import columns, layout
from shardpipe.packing.advice import BOTH, CLIPS, advise
from shardpipe.packing.coco import CocoFile, coco_entries
from shardpipe.packing.entry import Entry
from shardpipe.packing.files import Names, extension_of, manifests_in, stem_of, subfolders, walk
from shardpipe.packing.keys import safe_keys
from shardpipe.packing.labels import folder_labels, give_labels
from shardpipe.packing.pairs import pairings_of, set_aside
from shardpipe.packing.recorded import record_columns
from shardpipe.packing.rows import give_captions, row_entries
from shardpipe.packing.sample import Collection, LooseSample, SourceOptions
from shardpipe.packing.splits import check_splits
from shardpipe.packing.unsupported import format_of
from shardpipe.packing.yolo import add_yolo_labels, unread_labels_advice

FILE_NAMES = ("metadata.jsonl", "metadata.csv")
PICTURE_COLUMN = "file_name"
OTHER_TYPES = "files of other types"


def collect_folder(
    root: Path, output: Path, options: SourceOptions, coco: CocoFile | None = None
) -> Collection:
    """The samples are the images of `coco`, or the rows of the metadata, or else all pictures."""
    collection = Collection()
    collection.needed = {path.resolve() for path in (options.metadata, coco and coco.path) if path}
    pictures, others, tables = _list_files(root, output, options.video, collection)
    if collection.video and (coco or options.yolo or options.mask):
        raise ShardpipeError(
            "Boxes and --mask are for pictures, and this packs clips. A second clip takes --pair."
        )
    records = None if coco else _read_metadata(root, tables, options)

    # `--mask npy` needs no search, since a.npy is a member of a.jpg in any case.
    arrays = [value for value in options.mask if value.strip(" .").lower() == "npy"]
    masks = [value for value in options.mask if value not in arrays]
    pairings = pairings_of(root, masks, options.pair, collection.video)
    by_column = {column: p for p in pairings if (column := p.column(records or []))}
    by_name = set_aside([p for p in pairings if p not in by_column.values()], pictures + others)
    taken = {file for files in by_name.values() for file in files}
    if not (pictures := [name for name in pictures if name not in taken]):
        flags = " ".join(pairing.flag for pairing in by_name)
        raise ShardpipeError(
            f"{flags} matches every {collection.noun.one}, which leaves no sample."
        )

    picture_column = options.picture_column or PICTURE_COLUMN
    if coco:
        entries = coco_entries(coco, pictures, collection)
    elif records is None:
        entries = [Entry.of(name) for name in pictures]
    else:
        entries, records = row_entries(
            root, records, pictures, picture_column, by_column, collection
        )
    if not (coco or options.allow_splits):
        _check_splits([entry.picture for entry in entries], collection)
    for pairing, files in by_name.items():
        pairing.attach(files, entries, collection)
    if options.yolo:
        taken |= add_yolo_labels(root, entries, collection)
        collection.ignored[OTHER_TYPES] = sorted(set(collection.ignored[OTHER_TYPES]) - taken)
    elif not coco:
        collection.advice += unread_labels_advice(root)

    column = columns.caption_column(records, options.caption_column) if records else None
    if records and column:
        give_captions(entries, records, column)
    strays, seconds = _attach([name for name in others if name not in taken], pictures, entries)
    collection.caption_files = not column
    if records:
        _advise_on_captions(entries, records, column, [picture_column, *by_column], collection)
    if records is None and not (coco or options.yolo):
        _label_by_folder(root, output, entries, [*others, *taken], collection)
    collection.ignored["files that no sample uses"] = [*strays, *seconds]
    if not coco:  # whose folder may hold other splits, with their annotations
        unused = strays + collection.ignored[OTHER_TYPES]
        _advise_on_files([entry.picture for entry in entries], unused, seconds, collection)
    _add_samples(root, entries, collection)
    used = [picture_column, *by_column, *filter(None, [column])]
    record_columns([entry.picture for entry in entries], records or [], used, collection)
    collection.declare_masks(arrays)
    return collection


def _list_files(
    root: Path, output: Path, video: bool, collection: Collection
) -> tuple[list[str], list[str], list[str]]:
    """The pictures, the other files that could be members, and the metadata files.

    Clips among pictures are taken only with `video`, since a phone keeps one beside each photo.
    """
    pictures: list[str] = []
    others: list[str] = []
    tables: list[str] = []
    named_by_flags = {os.path.relpath(path, root.resolve()) for path in collection.needed}
    for name in walk(root, avoid=output):
        if name in named_by_flags:
            continue
        if why := why_ignored(f"./{name}"):  # a leading __x__ means something only in a tar
            collection.ignored[why].append(name)
        elif posixpath.basename(name).lower() in FILE_NAMES:
            tables.append(name)
        elif (kind := kind_of(extension_of(name))) == "bytes":
            collection.ignored[OTHER_TYPES].append(name)
        else:
            (pictures if kind == "picture" else others).append(name)
    if video or not pictures:
        unknown = collection.ignored[OTHER_TYPES]
        clips = {name for name in unknown if is_clip(extension_of(name))}
        collection.ignored[OTHER_TYPES] = [name for name in unknown if name not in clips]
        if clips:
            collection.noun = BOTH if pictures else CLIPS
        pictures, collection.video = pictures + sorted(clips), bool(clips)
    if not pictures:
        raise _no_picture(root, [*collection.ignored[OTHER_TYPES], *tables])
    return pictures, others, tables


def _read_metadata(root: Path, tables: list[str], options: SourceOptions) -> list[Record] | None:
    """The rows of all metadata files, or None if there is no such file."""
    column = options.picture_column or PICTURE_COLUMN

    def read(path: Path) -> list[Record]:
        way_out = "Name the column of the pictures with --picture-column."
        return read_records(str(path), path.read_bytes(), column, way_out)

    if options.metadata:
        if not options.metadata.is_file():
            raise ShardpipeError(printable(f"--metadata {options.metadata} is no file."))
        return read(options.metadata)
    if len(set(map(posixpath.dirname, tables))) < len(tables):
        raise ShardpipeError(f"A folder has two metadata files. Keep one: {abridge(tables)}.")
    if tables:
        return [record for table in tables for record in read(root / table)]
    if options.caption_column or options.picture_column:
        flag = "--caption-column" if options.caption_column else "--picture-column"
        raise ShardpipeError(
            f"{flag} needs a {' or '.join(FILE_NAMES)} in the folder, or --metadata."
        )
    return None


def _check_splits(pictures: list[str], collection: Collection) -> None:
    collection.advice += advise(
        "Folders that are named like a split, and were packed with the rest",
        check_splits(pictures),
        "If they are held out, move them away and pack them on their own.",
    )
    collection.advice += layout.split_name_advice(pictures, collection.noun)


def _advise_on_captions(
    entries: list[Entry],
    records: list[Record],
    column: str | None,
    picture_columns: list[str],
    collection: Collection,
) -> None:
    if column:  # a file beside the picture fills a gap in the column
        rows = zip(records, entries, strict=True)
        own = [record for record, entry in rows if not isinstance(entry.members.get("txt"), str)]
        collection.advice += columns.caption_advice(own, column)
    if not any("txt" in entry.members for entry in entries):
        collection.advice += columns.no_caption_advice(records, column, picture_columns)


def _advise_on_files(
    pictures: list[str], unused: list[str], seconds: dict[str, str], collection: Collection
) -> None:
    collection.advice += layout.paired_advice(pictures, collection.noun)
    collection.advice += advise(
        f"Files that were not packed, since their {collection.noun.one} has that member already",
        [f"{name} (after {winner})" for name, winner in seconds.items()],
        "Remove the one that is not meant.",
    )
    collection.advice += layout.unused_advice(unused, pictures, collection.noun)


def _add_samples(root: Path, entries: list[Entry], collection: Collection) -> None:
    combinations = {frozenset(entry.members) for entry in entries}
    collection.extensions = sorted(set[str]().union(*combinations))
    collection.together = lambda first, second: any({first, second} <= c for c in combinations)
    keys = safe_keys([entry.picture for entry in entries])
    collection.samples = [
        LooseSample(key, entry.picture, partial(entry.read, root))
        for key, entry in zip(keys, entries, strict=True)
    ]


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
    root: Path, output: Path, entries: list[Entry], others: list[str], collection: Collection
) -> None:
    many = collection.noun.many
    if any("cls" in entry.members for entry in entries):
        why = f"Other {many} have a .cls file beside them, so folders give no class."
    else:
        pictures = [entry.picture for entry in entries]
        labels = folder_labels(pictures, others, lambda folder: subfolders(root / folder, output))
        give_labels(entries, labels.numbers)
        collection.classes = labels.classes
        if not collection.classes:
            return
        collection.advice += layout.class_advice(collection.classes, collection.noun)
        why = "They lie beside the class folders, and in none of them."
    unlabelled = [entry.picture for entry in entries if "cls" not in entry.members]
    collection.advice += advise(f"{many.capitalize()} with no cls", unlabelled, why)


def _attach(
    files: list[str], pictures: list[str], entries: list[Entry]
) -> tuple[list[str], dict[str, str]]:
    """Give `a.jpg` the files named `a.txt` or `a.jpg.txt`, and return the files left over.

    First come those of no sample, then those that came second, each with what came before it.
    """
    owners = Names([*pictures, *map(stem_of, pictures)])
    beside: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in files:
        beside[owners.find(stem_of(name))].append(name)
    used, beaten = set(), {}
    for picture, members in entries:
        for name in beside.get(picture, []) + beside.get(stem_of(picture), []):
            used.add(winner := members.setdefault(extension_of(name), name))
            beaten[name] = winner if isinstance(winner, str) else "its row of the metadata"
    seconds = {name: winner for name, winner in beaten.items() if name not in used}
    return [name for name in files if name not in beaten], seconds
