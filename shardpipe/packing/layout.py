"""Masks and second pictures that no flag names, and that would be trained on as samples."""

import posixpath
from collections.abc import Sequence

from shardpipe.codecs.table import is_spatial, preference
from shardpipe.errors import ShardpipeError, printable
from shardpipe.packing.advice import PICTURES, Noun
from shardpipe.packing.files import extension_of, stem_of
from shardpipe.packing.splits import split_in
from shardpipe.packing.words import MASKS, names_a_part, without_parts
from shardpipe.storage.locations.splits import words

CHANCE = 0.1  # up to this share of the files may happen to be named like another's partner


def refuse_unpaired(pictures: Sequence[str], noun: Noun) -> None:
    partners = _twins(pictures) | _masks(pictures)
    if len(partners) > CHANCE * len(pictures):
        flags = "--mask or --pair" if noun == PICTURES else "--pair"
        raise ShardpipeError(
            printable(
                f"{len(partners):,} file(s) are named as part of another {noun.one}, such as "
                f"{min(partners)} (of {partners[min(partners)]}), and would become samples. Pass "
                f"{flags} with their suffix, folder or extension, as in `--pair depth`. If they "
                "are samples, pass --unpaired."
            )
        )


def _twins(pictures: Sequence[str]) -> dict[str, str]:
    """Each picture that has another's name in another format, with that other."""
    first: dict[str, str] = {}
    twins = {}
    stills = (name for name in pictures if is_spatial(extension_of(name)))
    for name in sorted(stills, key=lambda name: preference(extension_of(name))):
        stem = stem_of(name)
        other = first.get(stem) or first.get(posixpath.splitext(stem)[0])
        first.setdefault(stem, name)
        if other and extension_of(other) != extension_of(name):
            twins[name] = other
    return twins


def _masks(pictures: Sequence[str]) -> dict[str, str]:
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
    return without_parts(stem_of(posixpath.basename(name)))
