"""Nothing is lost by overwriting: a file where a manifest is to go is refused, or else backed up.

A manifest that the new one cannot stand in for stays beside it, as `NAME.DATASET.json`. DATASET
begins the digest that its states have, so a state's manifest is found with no listing.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.codecs.video.timing import are_revised
from shardpipe.errors import ShardpipeError, log, printable
from shardpipe.manifest.format import FORMAT, VERSION, dump_head
from shardpipe.manifest.location import tables_path, upload
from shardpipe.manifest.read import Manifest, open_if_sound
from shardpipe.storage.address import Address
from shardpipe.storage.files import atomic_write, temporary_beside
from shardpipe.storage.filetypes import HEAD_BYTES
from shardpipe.storage.options import Signer
from shardpipe.storage.sequential import open_sequential

_Place = Path | Address


def check_replaceable(place: _Place) -> bool:
    """Refuse any file but a manifest of ours, sound or damaged. Returns whether one is there."""
    if not (start := _read_start(place)):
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


def back_up_manifest(place: _Place, new: Path, head: dict[str, Any] | None = None) -> None:
    """Before the manifest `new` goes to `place`. `head` is its JSON, if that is not written yet."""
    if check_replaceable(place) and (old := open_if_sound(place)):
        origin = place if isinstance(place, Address) else None
        if not _can_stand_in(Manifest(new, origin=origin, head=head), old):
            _back_up(old, place)


def find_backups(manifest: Manifest, dataset: str) -> list[str]:
    """The manifests that this one has replaced, and whose states name `dataset`."""
    found: list[str] = []
    if re.fullmatch("[0-9a-f]+", dataset):  # a state must not be able to name a path
        for place in _backup_places(manifest.origin or manifest.path, dataset):
            if not open_if_sound(place):
                break
            found.append(str(place))
    return found


def _can_stand_in(new: Manifest, old: Manifest) -> bool:
    """Whether `new` has the same samples in the same order, and all that `old` knows of them."""
    if (new.dataset, new.block, len(new)) != (old.dataset, old.block, len(old)):
        return False
    if are_revised(new.shape_sides).any() and old.head["version"] < 3:
        return False
    columns, counts, parent, _, listed = new.extras
    if old.extras.window_list and (listed and listed.digest) != old.extras.window_list.digest:
        return False
    arrays: list[tuple[Any, Any]] = [(counts, old.extras.counts), (parent, old.extras.parent)]
    return (
        all(a is b or (a and b and all(map(np.array_equal, a, b))) for a, b in arrays)
        and all(new.roles.get(extension) == role for extension, role in old.roles.items())
        and all(
            extension in new.fields and np.array_equal(field.crc, new.fields[extension].crc)
            for extension, field in old.fields.items()
        )
        and all(
            name in columns and column.equals(columns[name])
            for name, column in old.extras.columns.items()
        )
    )


def _back_up(old: Manifest, place: _Place) -> None:
    for backup in _backup_places(place, (old.extras.parent or old).dataset):
        if not _read_start(backup):
            _copy(old, backup)
            break
        if (twin := open_if_sound(backup)) and twin.head == old.head:
            break
    log.info(printable(f"Kept the earlier {place} as {backup}, for its checkpoints and columns."))


def _copy(old: Manifest, place: _Place) -> None:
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


def _backup_places(place: _Place, dataset: str) -> Iterator[_Place]:
    """Views of one dataset, and manifests with other columns, are numbered from 2."""
    stem = Path(place.key if isinstance(place, Address) else place).stem
    for number in count(1):
        name = f"{stem}.{dataset[:8]}{f'-{number}' if number > 1 else ''}.json"
        yield place.beside(name) if isinstance(place, Address) else place.with_name(name)


def _read_start(place: _Place) -> bytes:
    """Nothing, if no file is there."""
    url = Signer()(place) if isinstance(place, Address) else str(place)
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
