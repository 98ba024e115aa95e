"""Writes a manifest. `index`, `pack`, `precompute` and `Dataset.save` all go through here.

`ManifestWriter` alone decides which arrays are stored and in what types, and how the JSON is laid
out. Its callers choose only the order of the arrays. That means nothing to a reader, but each
caller keeps to its own, so that the same input gives the same bytes as in earlier releases.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.arrays import Flags, Ints
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.format import (
    FORMAT,
    VERSION,
    Extras,
    describe_extras,
    dump_head,
    layout_crc,
)
from shardpipe.manifest.held import Held
from shardpipe.manifest.location import is_manifest, origin_of, tables_path, upload
from shardpipe.manifest.overwrite import back_up_manifest, check_replaceable
from shardpipe.manifest.read import FieldTable, Manifest
from shardpipe.storage.address import Address, Location, as_path
from shardpipe.storage.files import atomic_write, temporary_beside
from shardpipe.storage.stretches import Stretches
from shardpipe.storage.tar import TAR_BLOCK

_BLOCK_BYTES = 3_200_000  # of neighbouring samples that training reads together: about 32 photos
_MAX_BLOCK = 256  # which the format allows
_MIN_BLOCKS = 256  # in a dataset, so that a small one still shuffles well

ArrayName = tuple[str, ...]  # its path in the JSON, such as ("fields", "jpg", "crc")

# The entries of the JSON that the writer works out, and so does not take from an older manifest.
_WORKED_OUT = {"format", "version", "dataset", "samples", "block", "tables", "layout_crc32"}
_WORKED_OUT |= {"fields", "keys", "shapes", "columns", "repeats", "view_of", "extras_crc32"}
_WORKED_OUT |= {"windows", "window_list", "stretches"}
_LISTS = "ignored", "left_out", "shards"  # last in the JSON, since they are long


class ManifestWriter:
    """A manifest of `samples` samples that is being written, in a `with` block.

    Reserve each array, `append` its values in any number of pieces, and `finish`. So no array need
    ever be in memory whole. Until then, a manifest that is at `path` stays as it was.
    """

    def __init__(self, path: Path, samples: int) -> None:
        self._path, self._samples = path, samples
        self._layout: dict[str, Any] = {"fields": {}, "keys": {"end": "", "text": ""}, "shapes": {}}
        self._cursors: dict[ArrayName, tuple[int, np.dtype[Any]]] = {}  # where each goes on
        self._size = 0

    def __enter__(self) -> "ManifestWriter":
        with ExitStack() as stack:
            self._draft = stack.enter_context(temporary_beside(self._path))
            self._file = stack.enter_context(self._draft.open("w+b"))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def reserve_field(
        self, extension: str, members: int, largest: Mapping[str, int], is_joined: bool
    ) -> None:
        """`largest` bounds the values of each array. Those that would say nothing are left out.

        `is_joined` says whether some member lies outside its sample's shard.
        """
        for array, bound in largest.items():
            match array:
                case "sample" if members == self._samples:
                    continue
                case "sample":  # in a type that any sample's number can be looked up in
                    bound = max(bound, self._samples)
                case "shard" if not is_joined:
                    continue
                case "shape" | "digest" if not bound:
                    continue
            self._reserve(("fields", extension, array), members, bound)

    def store_held(self, extension: str, held: Held) -> None:
        """The members of a field that are in no tar."""
        for array, values in vars(held).items():
            largest = len(held.template) if array == "places" else 255
            self._reserve(("fields", extension, array), values.size, largest)
            self.append(("fields", extension, array), values.ravel())

    def reserve_keys(self, text_bytes: int, order: Sequence[str] = ("end", "text")) -> None:
        sizes = {"end": (self._samples, text_bytes), "text": (text_bytes, 255)}
        for array in order:
            self._reserve(("keys", array), *sizes[array])

    def append(self, name: ArrayName, values: Ints) -> None:
        """Add the next values of an array, unless it was left out."""
        if name in self._cursors:
            start, dtype = self._cursors[name]
            self._cursors[name] = self._write(start, values, dtype), dtype

    def store_keys(
        self,
        chunks: Callable[[], Iterable[tuple[Ints, Ints]]],
        order: Sequence[str] = ("end", "text"),
    ) -> None:
        """Reserve and append all keys. `chunks` gives them twice, as `Manifest.key_chunks` does."""
        self.reserve_keys(sum(len(text) for text, _ in chunks()), order)
        done = 0
        for text, lengths in chunks():
            self.append(("keys", "text"), text)
            self.append(("keys", "end"), done + lengths.cumsum())
            done += len(text)

    def store_shapes(self, table: Ints, in_one_type: bool = False) -> None:
        """`table` has each shape as its rank, and then its sides."""
        for array, values in ("rank", table[:, 0]), ("sides", table[:, 1:].ravel()):
            largest = int((table if in_one_type else values).max())
            self._reserve(("shapes", array), len(values), largest)
            self.append(("shapes", array), values)

    def store_stretches(self, entries: Iterable[tuple[int, bytes]]) -> None:
        """Those of large members, by digest. Of two for one digest, one with an outline stays."""
        first = end = self._size + -self._size % 8
        places: dict[int, tuple[int, int, int]] = {}  # the start, the size, and the outline's size
        for digest, stored in entries:
            outline = len(Stretches.parse(stored).outline)
            if digest not in places or outline > places[digest][2]:
                places[digest] = end - first, len(stored), outline
                end = self._write(end, np.frombuffer(stored, np.uint8), np.dtype(np.uint8))
        if not places:
            return
        self._reserve(("stretches", "data"), end - first, 255)
        table = np.array([(digest, *places[digest]) for digest in sorted(places)], np.int64)
        for array, values in zip(("digest", "start", "size", "outline"), table.T, strict=True):
            largest = 1 << 63 if array == "digest" else int(values.max())
            self._reserve(("stretches", array), len(values), largest)
            self.append(("stretches", array), values)

    def store_extras(self, extras: Extras) -> dict[str, Any]:
        """Returns their entries of the JSON, which are for `finish`."""

        def store(values: NDArray[Any]) -> str:
            start, description = self._allocate(values.dtype, values.size)
            self._write(start, values.ravel(), values.dtype)
            return description

        return describe_extras(extras, store)

    def finish(self, dataset: str, block: int, entries: Mapping[str, Any]) -> None:
        """Put the tables in place, and then the JSON that names them.

        `entries` are the JSON's others: `ignored`, `left_out` and `shards`, and any optional ones.
        """
        tables = self._finish_tables()
        roles = {e: r for e, r in entries.get("roles", {}).items() if e in self._layout["fields"]}
        head = {
            "format": FORMAT,
            "version": VERSION,
            "dataset": dataset,
            "samples": self._samples,
            "block": block,
            "tables": tables,
            **self._layout,
            **{name: entry for name, entry in entries.items() if name not in ("roles", *_LISTS)},
            **({"roles": dict(sorted(roles.items()))} if roles else {}),
            **{name: entries[name] for name in _LISTS},
        }
        head["layout_crc32"] = layout_crc(head)
        back_up_manifest(self._path, self._path, head)
        with atomic_write(self._path) as file:
            file.write(dump_head(head))
        _remove_other_tables(self._path, tables["crc32"])

    def _reserve(self, name: ArrayName, length: int, largest: int) -> None:
        dtype = np.min_scalar_type(largest)
        branch = self._layout
        for part in name[:-1]:
            branch = branch.setdefault(part, {})
        start, branch[name[-1]] = self._allocate(dtype, length)
        self._cursors[name] = start, dtype

    def _allocate(self, dtype: np.dtype[Any], length: int) -> tuple[int, str]:
        """Where the next array starts, and its description for the JSON."""
        start = self._size + -self._size % 8
        self._size = start + length * dtype.itemsize
        return start, f"{dtype.name}[{length}] at {start}"

    def _write(self, start: int, values: NDArray[Any], dtype: np.dtype[Any]) -> int:
        """Returns where the values end."""
        self._file.seek(start)
        return start + self._file.write(np.ascontiguousarray(values, dtype.newbyteorder("<")).data)

    def _finish_tables(self) -> dict[str, Any]:
        """Name the tables by their content, and return their entry in the JSON."""
        self._file.truncate(self._size)
        self._file.seek(0)
        crc = 0
        while chunk := self._file.read(1 << 20):
            crc = crc32(chunk, crc)
        os.fsync(self._file.fileno())
        self._file.close()
        self._draft.replace(tables_path(self._path, f"{crc:08x}"))
        self._cleanup.close()
        return {"bytes": self._size, "crc32": f"{crc:08x}"}


class ShapeTable:
    """The distinct shapes of a new manifest, numbered as they are met. Shape 0 means none."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {(): 0}

    def number(self, shapes: Iterable[tuple[int, ...]]) -> Ints:
        return np.array([self._numbers.setdefault(s, len(self._numbers)) for s in shapes], np.int64)

    def array(self) -> Ints:
        """For `store_shapes`."""
        width = max(2, *map(len, self._numbers))
        return np.array([(len(s), *s, *[0] * (width - len(s))) for s in self._numbers])


def choose_block(samples: int, stored_bytes: int) -> int:
    """How many neighbouring samples the shuffle is to keep together."""
    return max(1, min(_BLOCK_BYTES * samples // stored_bytes, _MAX_BLOCK, samples // _MIN_BLOCKS))


def bytes_in_tar(sizes: Ints) -> int:
    """Of members with these sizes, for `choose_block`."""
    return int(sizes.sum()) + TAR_BLOCK * len(sizes)


def rewrite(
    manifest: Manifest,
    kept: Flags | None,
    extras: Extras,
    path: Path,
    origin: Address | None = None,
    **entries: Any,
) -> None:
    """Write a manifest from another, with fewer samples or other extras. It reads no shard.

    `kept` says which samples stay, if not all do, and `extras` are for those. `entries` replace
    those of the JSON. `origin` is where it is to be uploaded, which its shards are relative to.
    """
    head = manifest.whole_head(origin or path)
    head.update({"roles": manifest.roles, **entries})
    dataset, stays = manifest.dataset, np.ones(len(manifest), np.bool_) if kept is None else kept
    samples = int(np.count_nonzero(stays))
    if kept is not None:
        dataset = hashlib.sha256(dataset.encode() + np.packbits(kept).tobytes()).hexdigest()[:32]
        head["excluded"] = head.get("excluded", 0) + len(kept) - samples
        by_shard = np.split(kept, manifest.shard_samples.cumsum()[:-1])
        for shard, own in zip(head["shards"], by_shard, strict=True):
            shard["samples"] = int(np.count_nonzero(own))
    entries = {name: head[name] for name in head if name not in _WORKED_OUT}
    with ManifestWriter(path, samples) as writer:
        for extension, field in manifest.fields.items():
            _copy_field(writer, extension, field, stays)
        writer.store_keys(lambda: manifest.key_chunks(stays))
        writer.store_shapes(manifest.shape_table(), in_one_type=True)
        writer.store_stretches(manifest.stretches_of(stays))
        writer.finish(dataset, manifest.block, entries | writer.store_extras(extras))


def destination(name: str, output: Location) -> tuple[Path, Address | None]:
    """Check the argument that says where to write. Returns its path, and any address in a store."""
    output = as_path(name, output, "the path or URL of a .json file")
    origin = origin_of(output)
    path = Path(os.path.abspath(os.path.expanduser(origin.key if origin else output)))
    if not is_manifest(origin or path):
        raise ShardpipeError(f"A manifest's name ends in .json, and {path.name} does not.")
    return path, origin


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


def make_folder(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None


def _copy_field(writer: ManifestWriter, extension: str, field: FieldTable, kept: Flags) -> None:
    """Its arrays keep their types. Nothing is written if no sample that stays has the field."""
    stays = kept if field.sample is None else kept[field.sample]
    if not (members := int(np.count_nonzero(stays))):
        return
    arrays = field.arrays()
    largest = {name: int(np.iinfo(array.dtype).max) for name, array in arrays.items()}
    writer.reserve_field(extension, members, largest, is_joined=field.shard is not None)
    for name, array in arrays.items():
        values = array[stays]
        if name == "sample":  # counted among those that stay
            values = kept.cumsum(dtype=array.dtype)[values] - 1
        writer.append(("fields", extension, name), values)
    if field.held:
        writer.store_held(extension, field.held.take(stays))


def _remove_other_tables(manifest: Path, crc: str) -> None:
    current = tables_path(manifest, crc)
    outdated = re.compile(re.escape(manifest.stem) + r"\.[0-9a-f]{8}\.tables")
    for other in manifest.parent.iterdir():
        if other != current and outdated.fullmatch(other.name):
            other.unlink(missing_ok=True)
