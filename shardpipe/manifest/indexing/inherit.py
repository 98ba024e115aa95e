"""What a new manifest takes over from earlier ones, since the tars themselves do not say it.

Those are the manifest that it replaces, and any that `pack` wrote beside the tars.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.columns import Column, Piece, assemble
from shardpipe.manifest.fingerprints import fingerprints, match_indices
from shardpipe.manifest.format import PRECOMPUTED
from shardpipe.manifest.read import Manifest, open_if_sound
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import Cache

_PACKED_TAR = re.compile(r"(train|val)-\d{6,}\.tar")
_PACKED_MANIFESTS = {"train": "manifest.json", "val": "val.json"}


def inherit_entries(
    shards: list[str],
    joins: Mapping[str, list[str]],
    replaced: Manifest | None = None,
    cache: Cache | None = None,
) -> dict[str, Any]:
    """Those of the JSON that say what members mean: their roles, and which are stored values."""

    def find_earlier(tars: list[str]) -> list[Manifest]:
        return list(filter(None, [replaced, *_open_packed_beside(tars, cache)]))

    earlier = find_earlier(shards)
    roles = _inherit_roles(earlier, shards, "")
    for name, tars in joins.items():
        roles |= _inherit_roles(find_earlier(tars), tars, f"{name}.")
    entries = {PRECOMPUTED: _inherit_precomputed(earlier, shards), "roles": roles}
    return {name: entry for name, entry in entries.items() if entry}


def inherit_columns(new: Manifest, replaced: Manifest) -> tuple[dict[str, Column], int]:
    """The columns of the samples that both have, and the number of samples that only `new` has."""
    columns = dict(replaced.extras.columns)
    if not columns or new.dataset == replaced.dataset:
        return columns, 0
    ours, theirs = match_indices(*(np.concatenate(list(fingerprints(m))) for m in (new, replaced)))
    if not len(ours):
        return {}, len(new)
    for name, column in columns.items():
        columns[name] = assemble(name, len(new), [Piece(ours, column(theirs), replaced.name_of)])
    return columns, len(new) - len(ours)


def _inherit_roles(earlier: list[Manifest], tars: list[str], prefix: str) -> dict[str, Any]:
    """Which members are masks, depth maps and boxes. Joined ones have a `prefix`."""
    roles: dict[str, Any] = {}
    for manifest in earlier:
        if manifest.roles and _has_any(manifest, tars):
            for extension, role in manifest.roles.items():
                name = prefix + extension
                roles[name] = _merge_roles(name, roles.get(name, role), role)
    return roles


def _inherit_precomputed(earlier: list[Manifest], tars: list[str]) -> dict[str, Any]:
    """For tars that were packed from a result of `precompute`, and so hold its values themselves.

    Without this entry, a stream would crop an image otherwise than its latent was cropped.
    """
    if not any(PRECOMPUTED in manifest.head for manifest in earlier):
        return {}
    by_tar: dict[str, dict[str, Any]] = {}
    for manifest in earlier:  # those of `pack` come last and win, since the other may be outdated
        entry = manifest.head.get(PRECOMPUTED, {})
        is_packed = entry.get("source_shards") == 0
        by_tar |= {_real(shard.url): entry if is_packed else {} for shard in manifest.shards}
    first, *others = entries = [by_tar.get(_real(tar), {}) for tar in tars]
    for tar, entry in zip(tars[1:], others, strict=True):
        if any(entry.get(key) != first.get(key) for key in ("values", "aligned", "own")):
            raise ShardpipeError(
                printable(
                    f"{tars[0]} and {tar} were not packed with the same precomputed values. Keep a "
                    "manifest for each, and train on a Mix of them."
                )
            )
    return {key: value for key, value in first.items() if all(e.get(key) == value for e in entries)}


def _open_packed_beside(tars: Iterable[str], cache: Cache | None) -> Iterator[Manifest | None]:
    places = {}
    for tar in tars:
        folder, _, name = tar.rpartition("/")
        if match := _PACKED_TAR.fullmatch(name):
            places[folder, _PACKED_MANIFESTS[match[1]]] = tar
    for (folder, name), tar in places.items():
        place = tar.beside(name) if isinstance(tar, Address) else f"{folder}/{name}"
        yield open_if_sound(place, cache)


def _has_any(manifest: Manifest, tars: list[str]) -> bool:
    """Whether some of its samples are in these tars."""
    own = compress(manifest.shards, manifest.shard_samples)
    return not set(map(_real, tars)).isdisjoint(_real(shard.url) for shard in own)


def _real(url: str) -> str:
    return url if isinstance(url, Address) else os.path.realpath(url)


def _merge_roles(
    extension: str, first: Mapping[str, Any], second: Mapping[str, Any]
) -> Mapping[str, Any]:
    if any(first.get(key) != second.get(key) for key in ("kind", "format")):
        raise ShardpipeError(
            printable(
                f'The shards were packed with different meanings for "{extension}": {dict(first)} '
                f"and {dict(second)}. Keep a manifest for each, and train on a Mix of them."
            )
        )
    return {key: value for key, value in first.items() if second.get(key) == value}
