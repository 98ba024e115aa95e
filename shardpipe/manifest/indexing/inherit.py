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
from shardpipe.manifest.read import Manifest, Roles, open_if_sound
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import Cache

_PACKED_TAR = re.compile(r"(train|val)-\d{6,}\.tar")
_PACKED_MANIFESTS = {"train": "manifest.json", "val": "val.json"}


def inherit_roles(
    shards: list[str],
    joins: Mapping[str, list[str]],
    replaced: Manifest | None = None,
    cache: Cache | None = None,
) -> Roles:
    """Which members are masks, depth maps and boxes. A joined member has its join's name first."""
    roles: dict[str, Mapping[str, Any]] = {}
    for prefix, tars in [("", shards), *((f"{name}.", tars) for name, tars in joins.items())]:
        for manifest in filter(None, [replaced, *_open_packed_beside(tars, cache)]):
            if manifest.roles and _has_any(manifest, tars):
                for extension, role in manifest.roles.items():
                    name = prefix + extension
                    roles[name] = _merge_roles(name, roles.get(name, role), role)
    return roles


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

    def real(url: str) -> str:
        return url if isinstance(url, Address) else os.path.realpath(url)

    own = compress(manifest.shards, manifest.shard_samples)
    return not set(map(real, tars)).isdisjoint(real(shard.url) for shard in own)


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
