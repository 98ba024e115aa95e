"""Puts a manifest's two files in place: the tables first, so that an old one stays whole."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from zlib_ng.zlib_ng import crc32

from shardpipe.errors import ShardpipeError
from shardpipe.manifest.head import dump_head
from shardpipe.manifest.kept import check_replaceable, make_way
from shardpipe.manifest.location import is_manifest, origin_of, tables_path, upload
from shardpipe.manifest.read import layout_crc
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import replacing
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
        make_way(origin, Path(folder, path.name))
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
    make_way(path, path, head)
    with replacing(path) as out:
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
