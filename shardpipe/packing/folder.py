"""The samples of a folder: its images, each with the files and the labels that belong to it.

A video, a recording or an array that a sample is named after counts as an image throughout.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from pathlib import Path

from shardpipe.codecs.table import has_frames, is_recording, kind_of
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.format import NAME
from shardpipe.manifest.main_image import Presence
from shardpipe.manifest.records import Keep, Record, same_column
from shardpipe.packing.coco import CocoFile, coco_entries
from shardpipe.packing.collection import (
    ARRAYS,
    BOTH,
    CLIPS,
    RECORDINGS,
    Collection,
    LooseSample,
    SourceOptions,
    find_unwanted,
    note_count,
    parse_without,
)
from shardpipe.packing.copies import find_first_copies, remember_copies
from shardpipe.packing.files import (
    FoundFile,
    as_utf8,
    extension_of,
    find_manifests,
    make_keys,
    measure_files,
    read_file,
    walk_files,
)
from shardpipe.packing.labels import folder_labels, give_label
from shardpipe.packing.metadata import (
    METADATA_NAMES,
    PICTURE_COLUMN,
    caption_column,
    column_names,
    read_metadata,
    record_columns,
    row_entries,
    row_labels,
    row_pictures,
)
from shardpipe.packing.pairs import (
    Pairing,
    drop_annotation_folders,
    drop_extras,
    match_files,
    parse_pairings,
    refuse_parallel_arrays,
    refuse_unpaired,
)
from shardpipe.packing.sidecars import (
    Sidecars,
    count_strays,
    is_array,
    name_samples,
    refuse_lists,
)
from shardpipe.packing.splits import (
    SplitDeclaration,
    by_column,
    by_documents,
    by_loose_lists,
    by_names,
    choose_split,
)
from shardpipe.packing.spool import Lookup, Spool, sort
from shardpipe.packing.yolo import add_yolo_labels, declared_splits
from shardpipe.storage.filetypes import identify
from shardpipe.storage.tar import why_ignored

OTHER_TYPES, UNUSED = "files of other types", "files that no sample uses"
CLIPS_LEFT = "clips, which --video packs"


def collect_folder(
    root: Path, output: Path, options: SourceOptions, coco: CocoFile | None = None
) -> Collection:
    """The samples are the images of `coco`, or the rows of the metadata, or else all images."""
    collection = Collection(root=root)
    collection.needed = {path.resolve() for path in (options.metadata, coco and coco.path) if path}
    pictures, others, tables = _list_files(root, output, options.video, collection)
    if collection.video and (coco or options.yolo or options.mask):
        raise ShardpipeError(
            "Boxes and --mask are for pictures, and this packs clips. A second clip takes --pair."
        )
    records = None if coco else read_metadata(root, tables, options)
    if records and collection.ignored.get(CLIPS_LEFT):
        named = (record.text(options.picture_column or PICTURE_COLUMN) or "" for record in records)
        if any(map(has_frames, map(extension_of, named))):  # the table says what the samples are
            return collect_folder(root, output, options._replace(video=True))
    if not coco and (instead := _choose_other_files(pictures, others, records, options)):
        collection.video = False
        collection.noun = ARRAYS if is_array(instead[0]) else RECORDINGS
        pictures, others = instead, _sort_without(chain(pictures, others), instead)

    # `--mask npy` needs no search, since a.npy is a member of a.jpg in any case.
    arrays = [value for value in options.mask if value.strip(" .").lower() == "npy"]
    masks = [value for value in options.mask if value not in arrays]
    pairings = parse_pairings(root, masks, options.pair, collection.video)
    paired_columns = {column: p for p in pairings if (column := p.column(records or []))}
    by_name = [pairing for pairing in pairings if pairing not in paired_columns.values()]
    partners = match_files(by_name, chain(pictures, others))
    taken = {file for files in partners.values() for file in files}
    pictures = Spool(name for name in pictures if name not in taken) if taken else pictures
    pictures, others, absent = _settle_samples(pictures, others, taken, records, coco, collection)
    if not pictures:
        flags = " ".join(pairing.flag for pairing in by_name)
        raise ShardpipeError(
            f"{flags} matches every {collection.noun.one}, which leaves no sample."
        )

    # The entries of a COCO file hold its annotations, which are in memory as it is.
    keep: Keep = list if coco else Spool
    entries: Sequence[FoundFile]
    column = None
    if coco:
        entries = coco_entries(coco, pictures, options, collection)
    elif records is None:
        pictures = drop_annotation_folders(pictures, collection) if by_name else pictures
        entries = Spool(FoundFile(n, {}) if n in absent else FoundFile.of(n) for n in pictures)
    else:
        column = caption_column(records, options.caption_column) if records else None
        entries, records = _rows_of_one_split(
            records, pictures, others, column, paired_columns, options, collection
        )
        taken |= {file for pairing in paired_columns.values() for file in pairing.files}
    for pairing, files in partners.items():
        pairing.attach(files, entries := list(entries), collection)
    if is_plain := records is None and not coco:
        entries = drop_extras(entries, collection) if by_name else entries
        entries = _files_of_one_split(entries, others, options, collection)
    for pairing in by_name:
        collection.advice += pairing.count_missing(entries, collection.noun)
    free: Iterable[str] = (name for name in others if name not in taken)
    if options.yolo:
        labelled, known = add_yolo_labels(root, entries, collection)
        entries, free = keep(labelled), (name for name in free if name not in known)
        unknown = collection.ignored[OTHER_TYPES]
        unknown = Spool(name for name in unknown if name not in known and name not in taken)
        collection.ignored[OTHER_TYPES] = unknown

    sidecars = Sidecars(free, pictures)
    entries = keep(map(sidecars.attach, entries))
    collection.ignored[UNUSED] = unused = sidecars.unused()
    pictures = Spool(entry.picture for entry in entries)
    if is_plain:
        without = parse_without(options.without)
        refuse_lists(Spool(name for name in unused if extension_of(name) not in without), pictures)
    if is_plain and not options.yolo:
        others = Spool(chain(others, taken))
        entries = _label_by_folder(output, entries, pictures, others, collection)
    _add_samples(entries, pictures, options.without, collection)
    used = [options.picture_column or PICTURE_COLUMN, *paired_columns, *filter(None, [column])]
    record_columns(pictures, records or [], used, collection)
    collection.declare("--mask", arrays, "mask")
    return collection


def _list_files(
    root: Path, output: Path, video: bool, collection: Collection
) -> tuple[Sequence[str], Sequence[str], list[str]]:
    """The images, the other files that could be members, and the metadata files.

    Videos among images are taken only with `video`, since a phone keeps one beside each photo.
    """
    pictures, others = Spool[str](), Spool[str]()
    tables: list[str] = []
    named_by_flags = {os.path.relpath(path, root.resolve()) for path in collection.needed}
    for name in walk_files(root, avoid=output):
        if name in named_by_flags:
            continue
        if why := why_ignored(f"./{name}"):  # a leading __x__ means something only in a tar
            collection.ignored[why].append(name)
        elif posixpath.basename(name).lower() in METADATA_NAMES:
            tables.append(name)
        elif is_recording(extension_of(name)):
            others.append(name)
        elif (kind := kind_of(extension_of(name))) == "bytes":
            collection.ignored[OTHER_TYPES].append(name)
        else:
            (pictures if kind == "picture" else others).append(name)
    unknown = collection.ignored[OTHER_TYPES]
    clips = Spool(sort(name for name in unknown if has_frames(extension_of(name))))
    collection.ignored[OTHER_TYPES] = Spool(n for n in unknown if not has_frames(extension_of(n)))
    if pictures and not video:
        collection.ignored[CLIPS_LEFT] = clips
    elif clips:
        collection.noun, collection.video = BOTH if pictures else CLIPS, True
        pictures.extend(clips)
    if not pictures and not any(is_array(n) or is_recording(extension_of(n)) for n in others):
        raise _no_image_error(root, [*collection.ignored[OTHER_TYPES], *tables])
    return pictures, others, tables


def _choose_other_files(
    pictures: Sequence[str],
    others: Sequence[str],
    records: Sequence[Record] | None,
    options: SourceOptions,
) -> Sequence[str]:
    """The recordings or arrays, if those are the samples, and any images only lie beside them."""
    without = parse_without(options.without)
    recordings = Spool(name for name in others if is_recording(extension_of(name)))
    if records:
        column = options.picture_column or PICTURE_COLUMN
        named = next(filter(None, (record.text(column) for record in records)), "")
        if is_array(named):
            return Spool(filter(is_array, others))
        return recordings if is_recording(extension_of(named)) else []
    if not pictures:
        return recordings
    if options.mask or options.pair or options.yolo or options.video:
        return []

    def outnumber(files: Iterable[str]) -> bool:
        wanted = Spool(name for name in files if extension_of(name) not in without)
        return len(wanted) > len(pictures) and count_strays(wanted, pictures) > len(pictures)

    def formats(files: Iterable[str]) -> str:
        return ",".join(sorted(set(map(extension_of, files))))

    if outnumber(recordings):
        return recordings
    if not outnumber(arrays := Spool(filter(is_array, others))):
        return []
    if without.issuperset(map(extension_of, pictures)):
        return arrays
    raise ShardpipeError(
        printable(
            f"The folder has {len(pictures):,} picture(s), such as {pictures[0]}, and more arrays "
            f"that lie beside none. Pass `--without {formats(pictures)}` to pack the arrays, "
            f"`--without {formats(arrays)}` to pack the pictures, or --pair with a folder of "
            "arrays that belong to the pictures."
        )
    )


def _settle_samples(
    pictures: Sequence[str],
    others: Sequence[str],
    taken: set[str],
    records: Sequence[Record] | None,
    coco: CocoFile | None,
    collection: Collection,
) -> tuple[Sequence[str], Sequence[str], Container[str]]:
    """The samples' names, the other files in order, and the names that no file has."""
    if records is None and collection.noun == RECORDINGS:
        names = name_samples(pictures)
    elif not pictures and not coco:  # or none but masks
        arrays = Spool(name for name in others if is_array(name) and name not in taken)
        names = name_samples(arrays) if records is None else arrays
    else:
        return pictures, sort(others), ()
    files = Spool(chain(pictures, others))
    return names, _sort_without(files, names), Lookup.of(_sort_without(names, files))


def _sort_without(names: Iterable[str], unwanted: Iterable[str]) -> Sequence[str]:
    barred = Lookup.of(unwanted)
    return sort(name for name in names if name not in barred)


def _files_of_one_split(
    entries: Sequence[FoundFile],
    others: Sequence[str],
    options: SourceOptions,
    collection: Collection,
) -> Sequence[FoundFile]:
    """For a folder with no metadata, in which every image would become a sample."""
    root, names = collection.root, Spool(entry.picture for entry in entries)
    declarations = _find_splits(root, names, _by_json_files(root, names, others))
    kept = choose_split(declarations, names, options, collection)
    if not options.unpaired and collection.noun != RECORDINGS:
        refuse_unpaired(names := Spool(compress(names, kept)), collection.noun)
        if all(map(is_array, names)) and not (options.mask or options.pair):
            refuse_parallel_arrays(names)
    return entries if kept.all() else Spool(compress(entries, kept))


def _rows_of_one_split(
    records: Sequence[Record],
    pictures: Sequence[str],
    others: Sequence[str],
    caption: str | None,
    paired_columns: dict[str, Pairing],
    options: SourceOptions,
    collection: Collection,
) -> tuple[Sequence[FoundFile], Sequence[Record]]:
    """Classes are numbered over all splits, and over rows whose image is missing."""
    root, column = collection.root, options.picture_column or PICTURE_COLUMN
    numbers, collection.classes = row_labels(records, options)
    names = row_pictures(root, records, column)
    described = [name for name in column_names(records) if not same_column(name, column)]
    by_cells = [
        declaration
        for name in described
        for declaration in by_column(name, (row.text(name) or "" for row in records))
    ]
    kept = choose_split(_find_splits(root, names, by_cells), names, options, collection)
    elsewhere: Sequence[str] = ()
    if not kept.all():
        elsewhere = _sort_without(compress(names, ~kept), compress(names, kept))
        records, numbers = Spool(compress(records, kept)), Spool(compress(numbers, kept))
    return row_entries(
        root,
        records,
        numbers,
        pictures,
        others,
        elsewhere,
        column,
        caption,
        paired_columns,
        collection,
    )


def _find_splits(
    root: Path, pictures: Sequence[str], by_cells: Iterable[SplitDeclaration]
) -> Iterator[SplitDeclaration]:
    """The plainest statement of the splits comes first."""
    yield from by_cells
    yield from declared_splits(root, pictures)
    yield from by_loose_lists(root, pictures)
    yield from by_names(pictures)


def _by_json_files(
    root: Path, pictures: Sequence[str], others: Sequence[str]
) -> Iterator[SplitDeclaration]:
    if not (files := Spool(name for name in others if extension_of(name) == "json")):
        return
    sidecars = Sidecars(files, pictures)

    def read(number: int) -> bytes:
        name = sidecars.attach(FoundFile(pictures[number], {})).members.get("json")
        return read_file(root / name) if isinstance(name, str) else b""

    yield from by_documents(len(pictures), read)


def _add_samples(
    entries: Sequence[FoundFile],
    pictures: Sequence[str],
    without: Sequence[str],
    collection: Collection,
) -> None:
    root, kinds = collection.root, Counter(frozenset(entry.members) for entry in entries)
    present = {member: [member] for member in {NAME}.union(*kinds)}
    passed_over = parse_without(without).intersection(map(extension_of, collection.ignored[UNUSED]))
    unwanted = find_unwanted(without, {extension: [] for extension in passed_over} | present)
    kept: Counter[frozenset[str]] = Counter()
    for members, count in kinds.items():
        kept[members - unwanted] += count
    collection.presence = Presence.of_samples(kept)
    collection.leave_out(unwanted)
    collection.measure = partial(measure_files, root, entries, collection.needed, unwanted)
    collection.find_originals = partial(find_first_copies, root, pictures)
    keys = make_keys(Spool(map(as_utf8, pictures)))

    def sample(number: int) -> LooseSample:
        entry = entries[number]
        return LooseSample(keys[number], entry.picture, partial(entry.read, root, unwanted))

    collection.keys, collection.sample = keys, sample
    if unwanted and not unwanted.isdisjoint(map(extension_of, pictures)):
        remember_copies(collection)


def _no_image_error(root: Path, files: Sequence[str]) -> ShardpipeError:
    found = f"The folder {printable(str(root))} holds no picture"
    if manifests := find_manifests(root):
        return ShardpipeError(
            f"{found}. To pack its shards again, give the manifest in it: {abridge(manifests)}"
        )
    types = {name: identify(name=name.removesuffix(".gz")) for name in files}
    for what, _ in Counter(filter(None, types.values())).most_common(1):
        first = printable(next(name for name in files if types[name] == what))
        way_out = "To keep such files as they are, put them in a tar and run `shardpipe index`."
        if what.kind == "tar":
            way_out = "For tar shards, run `shardpipe index` and pack their manifest."
        elif what.kind == "archive":
            way_out = "Unpack it first."
        elif first.lower().endswith(".parquet"):
            way_out = "To pack the files that it embeds, give a pattern such as 'data/*.parquet'."
        return ShardpipeError(f"{found} that can be read: {first} is {what.name}. {way_out}")
    return ShardpipeError(
        f"{found}. Pictures are known by their extension, as .jpg or .png. Arrays must be .npy, "
        ".npz or .safetensors."
    )


def _label_by_folder(
    output: Path,
    entries: Sequence[FoundFile],
    pictures: Sequence[str],
    others: Sequence[str],
    collection: Collection,
) -> Sequence[FoundFile]:
    many = collection.noun.many
    if any("cls" in entry.members for entry in entries):
        why = f"Other {many} have a .cls file beside them, so folders give no class."
    else:
        numbers, collection.classes = folder_labels(collection.root, output, pictures, others)
        if not collection.classes:
            return entries
        entries = Spool(map(give_label, entries, numbers))
        why = "They lie beside the class folders, and in none of them."
    unlabelled = (entry.picture for entry in entries if "cls" not in entry.members)
    collection.advice += note_count(f"{many.capitalize()} with no cls", unlabelled, why)
    return entries
