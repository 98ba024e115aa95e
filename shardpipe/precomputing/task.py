"""What is to be computed: with which settings, and for which samples."""

import hashlib
import json
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shardpipe.arguments import given_arguments, replace
from shardpipe.arrays import Flags, Ints, chunks_of, numbers_in
from shardpipe.codecs.window import WINDOW
from shardpipe.crops import CROP_CLASSES
from shardpipe.decode.recipe import Decode, Recipe
from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import BaseField, Mask
from shardpipe.manifest.fingerprints import digest_of, digests, own_extensions, size_and_crc
from shardpipe.manifest.keys import Hashes, hash_keys, hash_mix
from shardpipe.manifest.location import relative
from shardpipe.precomputing.function import has_hidden_inputs, identify
from shardpipe.selection.catalog import SIZES, is_picture_data
from shardpipe.selection.samples import Selection
from shardpipe.stream.base import cursor_of
from shardpipe.stream.val import ValStream
from shardpipe.writing.output import OutputFolder

MEMBER_BYTES = 24  # in a manifest's tables
_DIGESTED = np.uint64(1 << 63)  # is set in the digest of a sample whose members all have one
SMALL_IMAGE_BYTES = 1 << 16  # two versions of a larger PNG are all but sure to differ in size


class Computation:
    """One call's settings and samples. It is the same on every rank.

    Attributes:
        settings: All that shapes the values and can be compared, as JSON.
        buckets: The argument as it is written in code, for messages. The settings have a digest.
        ids: 64 bits for each sample of the stream. They stay as they are when the source grows.
        digests: 64 more bits for each, from its members' digests.
        function: What tells the function from another.
        may_differ: Whether the same `function` could still give other values.
        reads_image: Whether values may be aligned with one, or with latents that are read.
        sources: The selections by their names in a Mix. A plain source has the name "".
    """

    def __init__(self, stream: ValStream, function: Callable[..., Any], version: str) -> None:
        cursor = cursor_of(stream)
        self.selection = selection = cursor.source.selection
        self.sources = dict(zip(selection.names or [""], selection.parts, strict=True))
        self.settings = _settings(stream, cursor.recipe, version)
        self.buckets = repr(stream.buckets)
        own = [_identify_samples(*pair) for pair in self.sources.items()]
        ids, self.digests, self._is_doubtful = map(np.concatenate, zip(*own, strict=True))
        self.ids = _tell_duplicates_apart(ids)
        self._order = np.argsort(self.ids)
        recipe = cursor.recipe
        hooks = [getattr(f, n, None) for f in recipe.fields.values() for n in ("decode", "collate")]
        hooks = [recipe.transform, recipe.batch_transform, *hooks]
        self.function = identify(function, hooks)
        self.may_differ = not version and has_hidden_inputs(function, hooks)
        self.reads_image = any(
            any(map(is_picture_data, part.layout.extensions))
            or part.layout.array
            or part.catalog.reads_latent(part.layout)
            for part in selection.parts
        )

    def find(self, ids: Hashes, digests: Hashes | None) -> Ints:
        """The number of each stored sample, or -1 if it is gone or may have changed.

        A record of format 1 has no digests, and so vouches for a small PNG only to a manifest of
        its own time.
        """
        numbers = self._order.take(self.ids.searchsorted(ids, sorter=self._order), mode="clip")
        ours, doubtful = self.digests[numbers], self._is_doubtful[numbers]
        if digests is None:
            same = ~doubtful | (ours < _DIGESTED)
        else:
            unknown = (ours < _DIGESTED) | (digests < _DIGESTED)
            same = (ours == digests) | (unknown & ~doubtful)
        return np.where((self.ids[numbers] == ids) & same, numbers, -1)

    def manifest_bytes(self, values: int) -> int:
        """About the size of the result's tables, with so many values."""
        parts = self.sources.values()
        index = sum(p.manifest.head["tables"]["bytes"] * len(p) // len(p.manifest) for p in parts)
        return int(index + MEMBER_BYTES * (values + 1) * len(self.ids))

    def check(
        self, theirs: Mapping[str, Any], their_buckets: str | None, output: OutputFolder
    ) -> None:
        """Refuse to add to values that were made in another way."""
        changed = {
            name: (_format_setting(theirs.get(name)), _format_setting(ours))
            for name, ours in self.settings.items()
            if theirs.get(name) != ours
        }
        if "buckets" in changed:
            old = their_buckets if their_buckets != self.buckets else None
            changed["buckets"] = old or "of other sizes or rates", self.buckets
        if changes := [f"{n} {old}, and this call has {new}" for n, (old, new) in changed.items()]:
            raise ShardpipeError(
                printable(f"The output {output} was made with {'; with '.join(changes)}. ")
                + "Values made in two ways must not be mixed: choose another output, or remove it."
            )

    def digest(self, output: OutputFolder) -> str:
        """Of all that the manifest is made from, so a manifest that has it is up to date."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        digest.update(self.ids.astype("<u8").data)
        for part in self.sources.values():
            view, head = part.view, part.manifest.head
            urls = [relative(shard.url, output.manifest) for shard in part.manifest.shards]
            facts = [head["tables"], head.get("extras_crc32"), urls, list(view.added)]
            arrays = list(view.own_counts[:2]) if view.own_counts else []
            if (rows := _hash_table_rows(part)) is not None:
                arrays.append(rows)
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
    if decode:  # neither the cache nor a device changes a crop, or makes a visible difference
        decoding = _to_json(replace(decode, cache=False, device=None))
    return {
        "version": version,
        "buckets": grouping.name + (f" of {grouping.measured}" if grouping.measured else ""),
        "crop": _to_json(stream.crop),
        "flip": recipe.flip,
        "decode": decoding,
        "fields": {n: _to_json(f) for n, f in recipe.fields.items()} if stream.fields else None,
    }


def _to_json(value: Any) -> Any:
    """As JSON. Defaults are left out, so that a later release can add a setting."""
    if isinstance(value, (BaseField, Decode, *CROP_CLASSES)):
        given = {name: _to_json(own) for name, own in given_arguments(value).items()}
        if isinstance(value, BaseField):
            given["extensions"] = ";".join(value.choices)
        if isinstance(value, Mask) and value.fill == 0:  # the default when format 1 was written
            del given["fill"]
        return {type(value).__name__: given}
    if isinstance(value, tuple | list):
        return list(map(_to_json, value))
    if callable(value):
        return "a function"
    if isinstance(value, str | None):
        return value
    return number if (number := float(value)) == number else "nan"


def _format_setting(value: Any) -> str:
    """What `_to_json` gave, as it is written in code."""
    if isinstance(value, list):
        return f"({', '.join(map(_format_setting, value))})"
    if not isinstance(value, dict):
        return f"{value:g}" if isinstance(value, float) else repr(value).replace("'", '"')
    (name, inner), *others = value.items()
    if others or not name[:1].isupper() or any(key[:1].isupper() for key in inner):
        return (
            "{"
            + ", ".join(f'"{key}": {_format_setting(item)}' for key, item in value.items())
            + "}"
        )
    arguments = [_format_setting(item) for key, item in inner.items() if key == "extensions"]
    arguments += [
        f"{key}={_format_setting(item)}" for key, item in inner.items() if key != "extensions"
    ]
    return f"{name}({', '.join(arguments)})"


def _identify_samples(name: str, part: Selection) -> tuple[Hashes, Hashes, Flags]:
    """Their ids, their digests, and which have an image that an id cannot be trusted to tell.

    A fingerprint leaves out joined members. Those that are read count here. In a manifest with no
    digests, the name of a sample's shard stands for its digest.
    """
    manifest, numbers = part.manifest, part.view.numbers(np.arange(len(part)))
    ids = part.fingerprints()
    pairs = zip(digests(manifest), part.view.flags(), strict=True)
    strong = np.concatenate([chunk[flags] for chunk, flags in pairs])
    known, doubtful = strong != 0, np.zeros(len(ids), np.bool_)
    read = {SIZES, *part.layout.extensions}
    for extension in read.intersection(manifest.fields):
        field, salt = manifest.fields[extension], hash_keys([extension])
        rows = field.rows(numbers)
        has, rows = rows >= 0, rows[rows >= 0]
        if "png" in extension.split("."):
            doubtful[has] |= field.size[rows] <= SMALL_IMAGE_BYTES
        if extension not in own_extensions(manifest):
            ids[has] += hash_mix(salt, size_and_crc(field, rows))
            strong[has] += hash_mix(salt, content := digest_of(field, rows))
            known[has] &= content != 0
    if WINDOW in read and (documents := _hash_table_rows(part)) is not None:
        ids += documents
    shards = hash_keys(["/".join(shard.url.split("/")[-2:]) for shard in manifest.shards])
    strong = np.where(
        known, strong | _DIGESTED, shards[manifest.shard_numbers(numbers)] & ~_DIGESTED
    )
    return hash_mix(ids, hash_keys([name])[0]) if name else ids, strong, doubtful


def _hash_table_rows(part: Selection) -> Hashes | None:
    """Of the member `window`, where a table gave it and so no checksum covers it."""
    if not ((windows := part.manifest.extras.windows) and windows.documents):
        return None
    numbers = (part.view.numbers(numbers_in(some)) for some in chunks_of(len(part)))
    rows = chain.from_iterable(map(windows.documents, numbers))
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(part))


def _tell_duplicates_apart(ids: Hashes) -> Hashes:
    """Of samples that are the same to the byte, each later one gets its count mixed in."""
    ordered = np.sort(ids)
    if len(repeats := np.flatnonzero(ordered[1:] == ordered[:-1]) + 1):
        later = np.argsort(ids, kind="stable")[repeats]
        ids[later] = hash_mix(ids[later], repeats - ordered.searchsorted(ordered[repeats]))
    return ids
