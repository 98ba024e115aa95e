"""Puts a manifest's two files in place: the tables first, so that an old one stays whole.

Writes a manifest from another, with fewer samples or other extras. It reads no shard.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.arrays import CHUNK, Ints
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.format import VERSION, Extras, describe_extras, dump_head
from shardpipe.manifest.location import is_manifest, origin_of, tables_path, upload
from shardpipe.manifest.overwrite import back_up_manifest, check_replaceable
from shardpipe.manifest.read import FieldTable, Manifest, layout_crc
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import atomic_write, temporary_beside
from shardpipe.storage.locations.expand import Location, as_path


def destination(name: str, output: Location) -> tuple[Path, Address | None]:
    """Check the argument that says where to write. Returns its path, and any address in a store."""
    output = as_path(name, output, "the path or URL of a .json file")
    origin = origin_of(output)
    path = Path(os.path.abspath(os.path.expanduser(origin.key if origin else output)))
    if not is_manifest(origin or path):
        raise ShardpipeError(f"A manifest's name ends in .json, and {path.name} does not.")
    return path, origin


def make_folder(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def local_or_uploaded(path: Path, origin: Address | None) -> Iterator[Path]:
    """The path to write a manifest at. One that is for a store is uploaded at the end."""
    if not origin:
        make_folder(path)
        check_replaceable(path)
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, path.name)
        back_up_manifest(origin, Path(folder, path.name))
        upload(Path(folder, path.name), origin)


def finish_tables(draft: Path, manifest: Path) -> dict[str, Any]:
    """Name the tables by their content, and return their entry in the JSON."""
    with draft.open("r+b") as file:
        tables = {"bytes": file.seek(0, os.SEEK_END), "crc32": _checksum(file)}
        os.fsync(file.fileno())
    draft.replace(tables_path(manifest, str(tables["crc32"])))
    return tables


def write_head(path: Path, head: dict[str, Any]) -> None:
    """Write the JSON, and remove the tables that it no longer names."""
    roles = {name: role for name, role in head.get("roles", {}).items() if name in head["fields"]}
    head = {name: value for name, value in head.items() if name != "roles"}
    if roles:  # before the long lists
        lists = {name: head.pop(name) for name in ("ignored", "left_out", "shards")}
        head |= {"roles": dict(sorted(roles.items())), **lists}
    head["layout_crc32"] = layout_crc(head)
    back_up_manifest(path, path, head)
    with atomic_write(path) as out:
        out.write(dump_head(head))
    current = tables_path(path, head["tables"]["crc32"])
    outdated = re.compile(re.escape(path.stem) + r"\.[0-9a-f]{8}\.tables")
    for other in path.parent.iterdir():
        if other != current and outdated.fullmatch(other.name):
            other.unlink(missing_ok=True)


def _checksum(file: BinaryIO) -> str:
    crc = file.seek(0)
    while chunk := file.read(1 << 20):
        crc = crc32(chunk, crc)
    return f"{crc:08x}"


_REWRITTEN = "columns", "repeats", "view_of", "extras_crc32", "layout_crc32"
_LISTS = "ignored", "left_out", "shards"  # last in the JSON, since they are long


def rewrite(
    manifest: Manifest,
    kept: NDArray[np.bool_] | None,
    extras: Extras,
    path: Path,
    origin: Address | None = None,
    **records: Any,
) -> None:
    """`kept` says which samples stay, if not all do. `extras` are for those that stay.

    `records` replace entries of the JSON.
    """
    head: dict[str, Any] = (
        manifest.whole_head(origin or path)
        | {"version": VERSION, "roles": manifest.roles}
        | records
    )
    counts = manifest.shard_samples
    if kept is not None:
        head["excluded"] = head.get("excluded", 0) + len(kept) - int(np.count_nonzero(kept))
        digest = hashlib.sha256(manifest.dataset.encode() + np.packbits(kept).tobytes())
        head["dataset"] = digest.hexdigest()[:32]
        counts = np.array([np.count_nonzero(own) for own in np.split(kept, counts.cumsum()[:-1])])
    head["samples"] = int(counts.sum())
    for entry, count in zip(head["shards"], counts.tolist(), strict=True):
        entry["samples"] = count

    with temporary_beside(path) as draft:
        with draft.open("wb") as file:
            tables = Tables(file)
            head |= _write_index(tables, manifest, kept)
            entries = describe_extras(extras, tables.store)
        head["tables"] = finish_tables(draft, path)
    first = {name: value for name, value in head.items() if name not in (*_REWRITTEN, *_LISTS)}
    write_head(path, first | entries | {name: head[name] for name in _LISTS})


class Tables:
    """A tables file, written one array after the other."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def store(self, array: NDArray[Any]) -> str:
        return self.store_chunks(array.dtype, [array.ravel()])

    def store_chunks(self, dtype: np.dtype[Any], chunks: Iterable[NDArray[Any]]) -> str:
        """Returns the description of the array, for the JSON."""
        self._file.write(bytes(-self._file.tell() % 8))
        start, length = self._file.tell(), 0
        for chunk in chunks:
            self._file.write(np.ascontiguousarray(chunk, dtype.newbyteorder("<")).data)
            length += len(chunk)
        return f"{dtype.name}[{length}] at {start}"


def _write_index(
    tables: Tables, manifest: Manifest, kept: NDArray[np.bool_] | None
) -> dict[str, Any]:
    kept = np.ones(len(manifest), np.bool_) if kept is None else kept

    def keys() -> Iterator[tuple[NDArray[np.uint8], Ints]]:
        done = 0
        for start in range(0, len(manifest), CHUNK):
            text, ends = manifest.key_bytes(start, start + CHUNK)
            lengths, stays = np.diff(ends, prepend=0), kept[start : start + CHUNK]
            yield text[np.repeat(stays, lengths)], done + lengths[stays].cumsum()
            done += int(lengths[stays].sum())

    size = sum(len(text) for text, _ in keys())
    shapes = manifest.shape_table()
    fields = {name: _write_field(tables, field, kept) for name, field in manifest.fields.items()}
    return {
        "fields": {extension: entry for extension, entry in fields.items() if entry},
        "keys": {
            "end": tables.store_chunks(np.min_scalar_type(size), (ends for _, ends in keys())),
            "text": tables.store_chunks(np.dtype(np.uint8), (text for text, _ in keys())),
        },
        "shapes": {"rank": tables.store(shapes[:, 0]), "sides": tables.store(shapes[:, 1:])},
    }


def _write_field(tables: Tables, field: FieldTable, kept: NDArray[np.bool_]) -> dict[str, str]:
    """Nothing, if no sample that stays has the field."""
    stays = kept if field.sample is None else kept[field.sample]
    if not stays.any():
        return {}
    arrays = {name: array for name, array in vars(field).items() if array is not None}
    arrays.pop("sample", None)
    entry = {name: tables.store(array[stays]) for name, array in arrays.items()}
    if field.sample is not None and np.count_nonzero(stays) < np.count_nonzero(kept):
        numbers = kept.cumsum(dtype=field.sample.dtype)
        entry["sample"] = tables.store(numbers[field.sample[stays]] - 1)
    return entry
