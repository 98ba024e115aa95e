"""Writes a manifest with columns: from its members, or from tables."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.columns import Column, Piece, assemble
from shardpipe.manifest.fingerprints import fingerprints, match_indices
from shardpipe.manifest.format import TABLE_JOIN
from shardpipe.manifest.indexing.tables import table_columns
from shardpipe.manifest.read import Manifest, Roles, open_if_sound
from shardpipe.manifest.write import rewrite
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import Location


@contextmanager
def drafted_manifest(path: Path, write: Callable[[Path], None]) -> Iterator[Manifest]:
    """The index alone, in a hidden folder beside `path`. Columns are joined to it."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        write(Path(folder, path.name))
        yield Manifest(Path(folder, path.name))


def write_with_columns(
    manifest: Manifest,
    columns: Mapping[str, Column],
    tables: Sequence[str],
    path: Path,
    origin: Address | None = None,
) -> None:
    """A column that the manifest has already is replaced."""
    records = {}
    if tables:
        joined, record = table_columns(manifest, list(tables))
        if clash := sorted(joined.keys() & columns.keys()):
            raise ShardpipeError(
                f"The table has {abridge(clash)} too. Give the member's column another name, as in "
                f"my_{clash[0]}=json.{clash[0]}."
            )
        columns = {**columns, **joined}
        records["joins"] = manifest.head.get("joins", {}) | {TABLE_JOIN: record}
    extras = manifest.extras._replace(columns={**manifest.extras.columns, **columns})
    rewrite(manifest, None, extras, path, origin, **records)


_PACKED_TAR = re.compile(r"(train|val)-\d{6,}\.tar")
_PACKED_MANIFESTS = {"train": "manifest.json", "val": "val.json"}


def inherited_roles(
    shards: list[str],
    joins: Mapping[str, list[str]],
    replaced: Manifest | None = None,
    cache_dir: Location | None = None,
) -> Roles:
    """From the manifest that is being replaced, and those that `pack` wrote beside the tars."""
    roles: dict[str, Mapping[str, Any]] = {}
    for prefix, tars in [("", shards), *((f"{name}.", tars) for name, tars in joins.items())]:
        for manifest in filter(None, [replaced, *_packed_beside(tars, cache_dir)]):
            if manifest.roles and _has_any(manifest, tars):
                for extension, role in manifest.roles.items():
                    name = prefix + extension
                    roles[name] = _in_common(name, roles.get(name, role), role)
    return roles


def inherited_columns(new: Manifest, replaced: Manifest) -> tuple[dict[str, Column], int]:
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


def _packed_beside(tars: Iterable[str], cache_dir: Location | None) -> Iterator[Manifest | None]:
    places = {}
    for tar in tars:
        folder, _, name = tar.rpartition("/")
        if match := _PACKED_TAR.fullmatch(name):
            places[folder, _PACKED_MANIFESTS[match[1]]] = tar
    for (folder, name), tar in places.items():
        place = tar.beside(name) if isinstance(tar, Address) else f"{folder}/{name}"
        yield open_if_sound(place, cache_dir)


def _has_any(manifest: Manifest, tars: list[str]) -> bool:
    """Whether some of its samples are in these tars."""

    def real(url: str) -> str:
        return url if isinstance(url, Address) else os.path.realpath(url)

    own = compress(manifest.shards, manifest.shard_samples)
    return not set(map(real, tars)).isdisjoint(real(shard.url) for shard in own)


def _in_common(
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
