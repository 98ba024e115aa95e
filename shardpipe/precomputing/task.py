"""What is to be computed: with which settings, and for which samples."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardpipe.arguments import given_arguments, replace
from shardpipe.crops import CROP_CLASSES
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.settings import Decode
from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import BaseField
from shardpipe.manifest.files import relative
from shardpipe.manifest.fingerprints import own_extensions
from shardpipe.manifest.keys import Hashes, hashes_of, mixed
from shardpipe.manifest.precomputed import SIZES
from shardpipe.precomputing.output import Output
from shardpipe.schedule.mix import MixedSelection
from shardpipe.schedule.selection import Selection
from shardpipe.stream.base import cursor_of
from shardpipe.stream.val import ValStream


class Task:
    """It is the same on every rank.

    Attributes:
        settings: All that shapes the values and can be compared, as JSON.
        buckets: The argument as it is written in code, for messages. The settings have a digest.
        ids: 64 bits for each sample of the stream. They stay as they are when the source grows.
        sources: The selections by their names in a Mix. A plain source has the name "".
    """

    def __init__(self, stream: ValStream, version: str) -> None:
        cursor = cursor_of(stream)
        self.selection = selection = cursor.source.selection
        names = selection.names if isinstance(selection, MixedSelection) else [""]
        self.sources = dict(zip(names, selection.parts, strict=True))
        self.settings = _settings(stream, cursor.recipe, version)
        self.buckets = repr(stream.buckets)
        self.ids = _told_apart(np.concatenate([_ids(*pair) for pair in self.sources.items()]))

    def check(self, theirs: Mapping[str, Any], their_buckets: str | None, output: Output) -> None:
        """Refuse to add to values that were made in another way."""
        changed = {
            name: (json.dumps(theirs.get(name)), json.dumps(ours))
            for name, ours in self.settings.items()
            if theirs.get(name) != ours
        }
        if "buckets" in changed and their_buckets and their_buckets != self.buckets:
            changed["buckets"] = their_buckets, self.buckets
        if changes := [f"{n} {old}, and this call has {new}" for n, (old, new) in changed.items()]:
            raise ShardpipeError(
                printable(f"The output {output} was made with {'; with '.join(changes)}. ")
                + "Values made in two ways must not be mixed: choose another output, or remove it."
            )

    def digest(self, output: Output) -> str:
        """Of all that the manifest is made from, so a manifest that has it is up to date."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        digest.update(self.ids.astype("<u8").data)
        for part in self.sources.values():
            view, head = part.view, part.manifest.head
            urls = [relative(shard.url, output.manifest) for shard in part.manifest.shards]
            facts = [head["tables"], head.get("extras_crc32"), urls, list(view.added)]
            arrays = list(view.own_counts[:2]) if view.own_counts else []
            for column in view.added.values():
                facts += [column.kind, column.missing]
                labels = column.labels
                arrays += [column.values, *([labels.text, labels.ends] if labels else [])]
            digest.update(json.dumps(facts).encode())
            for array in arrays:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]


def _settings(stream: ValStream, recipe: Recipe, version: str) -> dict[str, Any]:
    grouping, decode = cursor_of(stream).source.selection.grouping, recipe.decode
    decoding: object = False
    if decode:  # the cache changes no pixel
        decoding = _plain(replace(decode, cache=False))
    return {
        "version": version,
        "buckets": grouping.name + (f" of {grouping.measured}" if grouping.measured else ""),
        "crop": _plain(stream.crop),
        "flip": recipe.flip,
        "decode": decoding,
        "fields": {name: _plain(field) for name, field in recipe.fields.items()} or None,
    }


def _plain(value: Any) -> Any:
    """As JSON. Defaults are left out, so that a later release can add a setting."""
    if isinstance(value, (BaseField, Decode, *CROP_CLASSES)):
        given = {name: _plain(own) for name, own in given_arguments(value).items()}
        if isinstance(value, BaseField):
            given["extensions"] = ";".join(value.choices)
        return {type(value).__name__: given}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if callable(value):
        return "a function"
    if isinstance(value, str | None):
        return value
    return number if (number := float(value)) == number else "nan"


def _ids(name: str, part: Selection) -> Hashes:
    """A fingerprint leaves out joined members. Those that are read count here."""
    ids, numbers = part.fingerprints(), part.view.numbers(np.arange(len(part)))
    read = {SIZES, *(extension for choices in part.members.values() for extension in choices)}
    for extension in read.difference(own_extensions(part.manifest)):
        if field := part.manifest.fields.get(extension):
            rows = field.rows(numbers)
            has, rows = rows >= 0, rows[rows >= 0]
            content = field.size[rows].astype(np.uint64) << np.uint64(32) | field.crc[rows]
            ids[has] += mixed(hashes_of([extension]), content)
    return mixed(ids, hashes_of([name])[0]) if name else ids


def _told_apart(ids: Hashes) -> Hashes:
    """Of samples that are the same to the byte, each later one gets its count mixed in."""
    ordered = np.sort(ids)
    if len(twins := np.flatnonzero(ordered[1:] == ordered[:-1]) + 1):
        later = np.argsort(ids, kind="stable")[twins]
        ids[later] = mixed(ids[later], twins - ordered.searchsorted(ordered[twins]))
    return ids
