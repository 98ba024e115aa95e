"""Writes a manifest from another, with fewer samples or other extras. It reads no shard."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardpipe.manifest.extras import Extras, describe_extras
from shardpipe.manifest.files import finish_tables, write_head
from shardpipe.manifest.head import VERSION
from shardpipe.manifest.keys import CHUNK
from shardpipe.manifest.read import FieldTable, Ints, Manifest
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import drafted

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

    with drafted(path) as draft:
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
