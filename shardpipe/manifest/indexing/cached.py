"""Indexes tars into the cache, for a stream or a `Dataset` that is given no manifest.

A cached manifest is named by all that it depends on. So the ranks of a machine find the same one,
and the first to take its lock indexes for all.
"""

import hashlib
import json
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from shardpipe.errors import warn
from shardpipe.machine import usable_cores
from shardpipe.manifest.format import VERSION
from shardpipe.manifest.indexing.inherit import inherit_entries
from shardpipe.manifest.indexing.merge import all_tars, merge
from shardpipe.manifest.indexing.review import Choices
from shardpipe.manifest.indexing.scanners import (
    pin_scans,
    scan_all,
    stamp,
)
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.manifest.keys import KeyFilter
from shardpipe.manifest.read import Manifest
from shardpipe.storage.address import (
    is_remote,
)
from shardpipe.storage.cache.eviction import Pin
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.files import atomic_write, lock_file
from shardpipe.storage.locations.expand import Expansion
from shardpipe.storage.options import Signer
from shardpipe.storage.sequential import look_up_all

SPOT_CHECKS = 16  # shards that each rank asks for itself, in case it sees another store or upload
MAX_AGE = 60.0  # seconds from the last answer until a rank that comes late asks for itself
START_ERROR = 1.0  # seconds by which the system may report a process's start too early


_taken: dict[str, float] = {}  # by name: when the asking began that this process used last


def open_tars(
    found: Expansion,
    signer: Signer | None,
    cache: Cache,
    skip: bool,
    video: bool,
    dots_start_fields: bool,
) -> Manifest:
    """`signer` is that of the user's `Remote`, if any. The flags are those of `open_source`."""
    tars, folder = all_tars(found.shards, found.columns), cache.folder("manifests")
    options = ScanOptions(video=video)
    choices = Choices("samples" if skip else False, dots_start_fields, by_stream=True)
    stamps = [stamp(url, options) for url in tars]
    versions = _versions_digest(list(filter(is_remote, tars)), folder)
    layout = len(found.shards), list(found.columns)
    name = _digest([VERSION, stamps, versions, layout, choices])
    path, pin = folder / f"{name}.json", Pin(folder / name)
    if not path.exists():
        with lock_file(path.with_suffix(".lock")):
            if not path.exists():
                with pin_scans(cache):
                    _index_into_cache(found, options, path, cache, choices)
                cache.count_in(folder.glob(f"{name}.*"))
                cache.trim()
    with suppress(FileNotFoundError):  # every run hears them, not only the one that indexed
        for warning in json.loads(path.with_suffix(".warnings").read_bytes()):
            warn(warning)
    signed = [url for url in tars if getattr(url, "secret", None)]
    return Manifest(path, signer or Signer(signed or None), pin=pin)


def _index_into_cache(
    found: Expansion, options: ScanOptions, path: Path, cache: Cache, choices: Choices
) -> None:
    tars = all_tars(found.shards, found.columns)
    files = dict(zip(tars, scan_all(tars, options, usable_cores(), cache), strict=True))
    inherited = inherit_entries(found.shards, found.columns, cache=cache)
    merged = merge(files, found, found.columns, KeyFilter(None, set()), inherited, choices)
    if merged.warnings:
        with atomic_write(path.with_suffix(".warnings")) as file:
            file.write(json.dumps(merged.warnings).encode())
    merged.write(path)


def _versions_digest(urls: Sequence[str], folder: Path) -> str:
    """Text that changes whenever a remote shard has. `folder` holds the cached manifests.

    The stores are asked once for all the ranks of a machine. The first rank to get here asks for
    every shard, and leaves a digest of the answers in the cache. Another takes it only if the
    asking began after its own process did. So every rank on every machine sees each change that was
    made before the job began, and they agree without a word between them. A later change is an
    error when the shard is read, as any change during a run is.
    """
    if len(urls) <= SPOT_CHECKS:
        return _digest(look_up_all(urls))
    arrived = time.time()
    spots = look_up_all(urls[:: -(-len(urls) // SPOT_CHECKS)])
    name = _digest([socket.gethostname(), urls, spots])  # another machine has another clock
    record = folder / f"{name}.versions"
    with ExitStack() as stack:
        stack.enter_context(Pin(folder / name))
        with suppress(OSError, ValueError):  # there is none yet, or the cache is read-only
            stack.enter_context(lock_file(record.with_suffix(".lock")))
            began, ended, digest = json.loads(record.read_bytes())
            started = psutil.Process().create_time() + START_ERROR
            # Each is taken once, so that a second stream sees what has changed since the first.
            is_new = _taken.get(name) != began
            if is_new and started < began and arrived - MAX_AGE < ended <= time.time():
                _taken[name] = began
                return str(digest)
        began = _taken[name] = time.time()
        digest = _digest(look_up_all(urls))
        with suppress(OSError):
            record.write_text(json.dumps([began, time.time(), digest]))
        return str(digest)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
