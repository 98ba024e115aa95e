"""What the names in a folder say about files that `pack` leaves out, or may take wrongly."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from shardpipe.codecs.table import is_spatial, preference
from shardpipe.errors import abridge
from shardpipe.packing.advice import PICTURES, Noun, advise
from shardpipe.packing.files import extension_of
from shardpipe.packing.splits import split_in
from shardpipe.packing.unsupported import TABLE, USE_TAR, Format, format_of
from shardpipe.packing.words import FILLERS, IMAGES, MASKS, is_filler, names_a_part, words

_ABOUT_PICTURES = MASKS | {"metadata", "caption", "captions", "coco", "boxes", "bbox", "keypoints"}
_DOCUMENTS = (".txt", ".json", ".xml", ".mat", ".npy", ".npz", ".pkl")
_PARTS = IMAGES | MASKS | FILLERS


def paired_advice(pictures: Sequence[str], noun: Noun) -> Iterator[str]:
    """Of pictures that belong to another one, and yet are samples."""
    pictures = list(dict.fromkeys(pictures))
    masks = _masks(pictures)
    flags, example = "--mask or --pair", "--mask mask"
    if noun != PICTURES:
        flags, example = "--pair", "--pair depth"
    yield from advise(
        f"{noun.many.capitalize()} that look like masks or targets, and became samples of "
        "their own",
        [f"{mask} (for {picture})" for mask, picture in masks.items()],
        f"To keep each with its {noun.one}, pass {flags} with its suffix or folder, as in "
        f"`{example}`.",
    )
    first: dict[str, str] = {}
    twins = []
    stills = (name for name in pictures if is_spatial(extension_of(name)))
    for name in sorted(stills, key=lambda name: preference(extension_of(name))):
        stem = posixpath.splitext(name)[0]
        other = first.get(stem) or first.get(posixpath.splitext(stem)[0])
        first.setdefault(stem, name)
        if other and name not in masks and extension_of(other) != extension_of(name):
            twins.append(f"{name} (beside {other})")
    yield from advise(
        "Pictures that have another's name, and became samples of their own",
        twins,
        f"To keep them together, pass {'--pair or --mask' if noun == PICTURES else flags} with the "
        "ending, as in `--pair png`.",
    )


def class_advice(classes: Sequence[str], noun: Noun) -> Iterator[str]:
    """Of classes made from folders such as `images` and `annotations`."""

    def is_part(name: str) -> bool:
        return bool(split_in(name)) or names_a_part(name)

    def holds_all_pictures(name: str) -> bool:
        said = {word for word in words(name) if not is_filler(word) and not split_in(word)}
        return bool(said) and said <= IMAGES

    pictures = any(map(holds_all_pictures, classes))
    labels = any(MASKS.intersection(words(name)) for name in classes)
    splits = {split_in(name) for name in classes} - {None}
    if pictures or (all(map(is_part, classes)) and (labels or len(splits) > 1)):
        yield (
            f"The folders {abridge(classes, 5)} became classes, but are named like parts of a "
            f"dataset. If they are, cls means nothing: pack the folder of {noun.many} alone."
        )


def split_name_advice(pictures: Sequence[str], noun: Noun) -> Iterator[str]:
    """Of a folder whose splits are in the names of its files, as `val_0001.jpg`."""
    stems = (posixpath.splitext(posixpath.basename(name))[0] for name in pictures)
    splits = Counter(filter(None, map(split_in, stems)))
    if len(splits) > 1 and 2 * splits.total() > len(pictures):
        yield (
            f"The {noun.many} are named after the splits {abridge(sorted(splits))}, which were "
            "packed together. To pack one, list it in a metadata.csv."
        )


def unused_advice(unused: Sequence[str], pictures: Sequence[str], noun: Noun) -> Iterator[str]:
    """Of files that are in no sample, and hold more than a README does."""
    if not unused:
        return
    packed = {posixpath.dirname(name) for name in unused if name.endswith(".tables")}
    subjects = set(map(_subject, pictures)) - {()}
    formats: defaultdict[Format, list[str]] = defaultdict(list)
    lists, labels = [], []
    for name in sorted(unused):
        if posixpath.dirname(name) in packed:  # an earlier output
            continue
        form, stem = format_of(name), posixpath.splitext(posixpath.basename(name))[0]
        if form:
            formats[form].append(name)
        elif _subject(name) in subjects or _subject(stem) in subjects:
            labels.append(name)
        elif name.lower().endswith(_DOCUMENTS):
            if _ABOUT_PICTURES.intersection(words(name)):
                labels.append(name)
            elif split_in(stem):
                lists.append(name)
    for form, names in formats.items():
        verb = "read" if form == TABLE else "packed"
        yield from advise(f"{form.many.capitalize()} that were not {verb}", names, form.way_out)
    yield from advise(
        "Files that look like labels or captions, and were not packed",
        labels,
        "A sample takes a.txt, a.json or a.npy from beside a.jpg, or a row of metadata.jsonl. "
        "For YOLO labels pass --yolo, and for COCO give the annotation file as the source. "
        + USE_TAR,
    )
    yield from advise(
        "Files that look like lists of splits, and were not read",
        lists,
        f"All {noun.many} were packed together. To pack one split, list it in a metadata.csv.",
    )


def _masks(pictures: list[str]) -> dict[str, str]:
    """Each picture that is named as a mask, by itself or its folder, with the one it is for."""
    shared = len(posixpath.commonpath([posixpath.dirname(name) for name in pictures] or [""]))
    marked = dict.fromkeys(name for name in pictures if MASKS.intersection(words(name[shared:])))
    if not marked:
        return {}
    beside: dict[tuple[str, tuple[str, ...]], str] = {}
    anywhere: dict[tuple[str, ...], str] = {}
    for name in pictures:
        if name not in marked:
            beside.setdefault((posixpath.dirname(name), _subject(name)), name)
            anywhere.setdefault(_subject(name), name)

    def elsewhere(mask: str) -> str | None:
        """Classes such as `mask` and `hat` may both have a 1.jpg, so the name is not enough."""
        if (picture := anywhere.get(_subject(mask))) is None:
            return None
        folders = posixpath.dirname(picture[shared:]).strip("/")
        plain = not folders or any(split_in(f) or names_a_part(f) for f in folders.split("/"))
        return picture if plain or extension_of(picture) != extension_of(mask) else None

    found = {
        name: beside.get((posixpath.dirname(name), _subject(name))) or elsewhere(name)
        for name in marked
    }
    return {mask: picture for mask, picture in found.items() if picture}


def _subject(name: str) -> tuple[str, ...]:
    """What `ulm_7_leftImg8bit.png` and `ulm_7_gtFine_labelIds.png` have in common."""
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return tuple(word for word in words(stem) if word not in _PARTS)
