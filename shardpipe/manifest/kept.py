"""Nothing is lost by overwriting: what lies where a manifest is to go is refused, or else kept.

A manifest that the new one cannot stand in for is kept beside it, as `NAME.DATASET.json`. DATASET
begins the digest that its states have, so a state's manifest is found with no listing.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, log, printable
from shardpipe.manifest.columns import Column
from shardpipe.manifest.format import FORMAT, VERSION, dump_head
from shardpipe.manifest.location import tables_path, upload
from shardpipe.manifest.read import Manifest
from shardpipe.storage.access import Access
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import atomic_write, temporary_beside
from shardpipe.storage.filetypes import HEAD_BYTES
from shardpipe.storage.locations.expand import Location
from shardpipe.storage.sequential import open_sequential

Place = Path | Address


def check_replaceable(place: Place) -> bool:
    """Refuse any file but a manifest of ours, sound or damaged. Returns whether one is there."""
    if not (start := _start_of(place)):
        return False
    # Our own JSON opens with its format, but a tool may have sorted the keys since.
    if f'"format": "{FORMAT}"'.encode() not in start and not open_if_sound(place):
        raise ShardpipeError(
            printable(
                f"{place} is not a shardpipe manifest, and would be lost. Choose another name."
            )
        )
    if (version := re.search(rb'"version": (\d{1,9})', start)) and int(version[1]) > VERSION:
        raise ShardpipeError(
            printable(f"{place} is a manifest of a later release. Choose another name, or upgrade.")
        )
    return True


def make_way(place: Place, new: Path, head: dict[str, Any] | None = None) -> None:
    """Before the manifest `new` goes to `place`. `head` is its JSON, if that is not written yet."""
    if check_replaceable(place) and (old := open_if_sound(place)):
        origin = place if isinstance(place, Address) else None
        if not _stands_in(Manifest(new, origin=origin, head=head), old):
            _keep(old, place)


def keep_columns(place: Path, new: Path) -> None:
    """For `pack`, which replaces the tars too: only a column is then worth keeping."""
    if (old := open_if_sound(place)) and old.extras.columns.keys() - Manifest(
        new
    ).extras.columns.keys():
        _keep(old, place)


def kept_beside(manifest: Manifest, dataset: str) -> list[str]:
    """The manifests that this one has replaced, and whose states name `dataset`."""
    found: list[str] = []
    if re.fullmatch("[0-9a-f]+", dataset):  # a state must not be able to name a path
        for place in _kept_places(manifest.origin or manifest.path, dataset):
            if not open_if_sound(place):
                break
            found.append(str(place))
    return found


def _stands_in(new: Manifest, old: Manifest) -> bool:
    """Whether `new` has the same samples in the same order, and all that `old` knows of them."""
    if (new.dataset, new.block, len(new)) != (old.dataset, old.block, len(old)):
        return False
    columns, counts, parent = new.extras
    arrays: list[tuple[Any, Any]] = [(counts, old.extras.counts), (parent, old.extras.parent)]
    return (
        all(a is b or (a and b and all(map(np.array_equal, a, b))) for a, b in arrays)
        and all(new.roles.get(extension) == role for extension, role in old.roles.items())
        and all(
            extension in new.fields and np.array_equal(field.crc, new.fields[extension].crc)
            for extension, field in old.fields.items()
        )
        and all(
            name in columns and same_values(column, columns[name])
            for name, column in old.extras.columns.items()
        )
    )


def same_values(first: Column, second: Column) -> bool:
    def arrays(column: Column) -> list[Any]:
        return [column.values, *([column.labels.text, column.labels.ends] if column.labels else [])]

    pairs = zip(arrays(first), arrays(second), strict=False)
    is_alike = (first.kind, first.missing) == (second.kind, second.missing)
    return is_alike and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _keep(old: Manifest, place: Place) -> None:
    for kept in _kept_places(place, (old.extras.parent or old).dataset):
        if not _start_of(kept):
            _copy(old, kept)
            break
        if (twin := open_if_sound(kept)) and twin.head == old.head:
            break
    log.info(printable(f"Kept the earlier {place} as {kept}, for its checkpoints and columns."))


def _copy(old: Manifest, place: Place) -> None:
    """Into its own folder, so the paths of its shards still hold."""
    if isinstance(place, Address):
        with tempfile.TemporaryDirectory() as folder:
            _copy(old, path := Path(folder, Path(place.key).name))
            upload(path, place)
        return
    crc = old.head["tables"]["crc32"]
    with temporary_beside(tables := tables_path(place, crc)) as draft:
        try:
            os.link(tables_path(old.path, crc), draft)
        except OSError:  # some file systems have no links
            shutil.copyfile(tables_path(old.path, crc), draft)
        draft.replace(tables)
    with atomic_write(place) as file:
        file.write(dump_head(old.whole_head(old.origin or place)))


def _kept_places(place: Place, dataset: str) -> Iterator[Place]:
    """Views of one dataset, and manifests with other columns, are numbered from 2."""
    stem = Path(place.key if isinstance(place, Address) else place).stem
    for number in count(1):
        name = f"{stem}.{dataset[:8]}{f'-{number}' if number > 1 else ''}.json"
        yield place.beside(name) if isinstance(place, Address) else place.with_name(name)


def _start_of(place: Place) -> bytes:
    """Nothing, if no file is there."""
    url = Access()(place) if isinstance(place, Address) else str(place)
    try:
        with open_sequential(url) as whole:
            return whole.file.read(HEAD_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except ShardpipeError as error:  # S3 says 403 for a missing object, to whoever may not list
        if getattr(error.__context__, "status", None) == 403:
            return b""
        raise
    except OSError as error:
        raise ShardpipeError(printable(f"Cannot write {place}: {error.strerror}.")) from None


def open_if_sound(place: Location, cache_dir: Location | None = None) -> Manifest | None:
    with suppress(ShardpipeError):
        return Manifest(place, cache_dir=cache_dir)
    return None
