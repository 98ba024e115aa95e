"""Where a manifest is: on a disk, or in a store, from which it is copied into the cache."""

import hashlib
import json
import os
import posixpath
import re
import shutil
from contextlib import suppress
from pathlib import Path

from shardpipe.errors import ShardpipeError
from shardpipe.manifest.format import check_start
from shardpipe.storage.address import Address, Location, has_suffix, is_remote, parse_address
from shardpipe.storage.cache.eviction import Pin
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.files import atomic_write, lock_file
from shardpipe.storage.filetypes import HEAD_BYTES
from shardpipe.storage.options import Signer
from shardpipe.storage.sequential import open_sequential

_MAX_HEAD_BYTES = 1 << 31


def is_manifest(location: Location) -> bool:
    return has_suffix(os.fspath(location), ".json")


def tables_path(manifest: Path, crc: str) -> Path:
    """Named by content, so that new tables never overwrite those of the manifest in use."""
    return manifest.with_name(f"{manifest.stem}.{crc}.tables")


def origin_of(location: Location) -> Address | None:
    """The address of a manifest that is in a store."""
    return parse_address(location) if isinstance(location, str) and is_remote(location) else None


def relative(url: str, manifest: Path | Address) -> str:
    """A shard's location as a manifest keeps it."""
    if isinstance(manifest, Address):
        return manifest.relative(url)
    if is_remote(url):
        return str(url)
    path = os.path.relpath(url, manifest.parent)
    if path.startswith(".."):  # which leads out of where the folder really is, not out of a link
        shard = Path(url)
        path = os.path.relpath(shard.parent.resolve() / shard.name, manifest.parent.resolve())
    return path


def download(origin: Address, signer: Signer, cache: Cache) -> tuple[Path, Pin]:
    """A copy that never changes, and its pin. The JSON is read every time, the tables only once."""
    try:
        with open_sequential(signer(origin)) as whole:
            start = whole.file.read(HEAD_BYTES)
            check_start(start, str(origin))
            text = start + whole.file.read() if whole.size <= _MAX_HEAD_BYTES else b""
    except FileNotFoundError as error:
        raise ShardpipeError(
            f"Cannot read the manifest {origin}: {error.strerror}. `shardpipe index` writes one."
        ) from None
    name = hashlib.sha256(json.dumps(origin).encode() + text).hexdigest()[:32]
    pin = Pin(cache.folder("manifests") / name)
    path = cache.folder(f"manifests/{name}") / posixpath.basename(origin.key)
    if not path.exists():
        with lock_file(path.parent / "lock"):
            if not path.exists():
                if crc := _tables_crc(text):  # if it has none, reading the copy says what is wrong
                    _download_tables(origin, tables_path(path, crc), signer)
                with atomic_write(path) as file:
                    file.write(text)
                cache.count_in(path.parent.iterdir())
                cache.trim()
    return path, pin


def upload(path: Path, origin: Address) -> None:
    """The tables go first, so that a manifest in the store is always whole."""
    from shardpipe.storage.remote import requests

    tables = tables_path(path, _tables_crc(path.read_bytes()) or "")
    signer = Signer()
    requests.upload({signer(origin.beside(tables.name)): tables, signer(origin): path})


def _tables_crc(text: bytes) -> str | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if match := re.fullmatch("[0-9a-f]{8}", json.loads(text)["tables"]["crc32"]):
            return match[0]
    return None


def _download_tables(origin: Address, path: Path, signer: Signer) -> None:
    url = signer(origin.beside(path.name))
    with atomic_write(path) as file:
        try:
            with open_sequential(url) as whole:
                shutil.copyfileobj(whole.file, file)
        except FileNotFoundError as error:
            raise ShardpipeError(
                f"Cannot read {url}: {error.strerror}. It holds the tables of {origin}: copy, move "
                "and rename the two together."
            ) from None
