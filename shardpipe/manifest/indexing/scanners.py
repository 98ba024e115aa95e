"""Scans shards side by side, each result going to a file of the cache.

Scans on many machines at once. The ranks share a folder, and never wait for each other.

Each scans its own share. Rank 0 then goes on to whatever is still missing, from the far end of the
others' shares, so a rank that is slow, late or dead costs time and nothing else.

Asks the stores whether remote shards have changed, once for all the ranks of a machine.

The first rank to get here asks for every shard, and leaves a digest of the answers in the cache.
Another takes it only if the asking began after its own process did. So every rank on every machine
sees each change that was made before the job began, and they agree without a word between them.
A later change is an error when the shard is read, as any change during a run is.
"""

import hashlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import FileLock
from tqdm import tqdm

from shardpipe.codecs.table import shaped_suffixes
from shardpipe.codecs.video import pyav_version
from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.machine import launched_as
from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import (
    SCAN_VERSION,
    ScanOptions,
    ShardScan,
    adopt_pillow_settings,
    fault_conditions,
    pillow_settings,
)
from shardpipe.manifest.pool import ProcessPool, WorkerDied, ask_parent
from shardpipe.storage.address import Address, is_remote
from shardpipe.storage.cache.folder import cache_folder, make_private
from shardpipe.storage.cache.pins import Pin
from shardpipe.storage.cache.quota import count_in
from shardpipe.storage.locations.expand import Location
from shardpipe.storage.sequential import look_up_all

MIN_PARALLEL_BYTES = 32 << 20  # less is scanned sooner than a process starts
# Each shard begins with a seek. Where shards are small that counts, so a process scans several.
SMALL_SHARD_BYTES = 64 << 20
THREADS = 3


def stamp(url: str, options: ScanOptions) -> str:
    """A name for a scan's result, which changes whenever a local file may have."""
    facts: tuple[object, ...] = (SCAN_VERSION, shaped_suffixes(), pyav_version(), pillow_settings())
    facts += (url, options)
    with suppress(OSError):
        stat = os.stat(url)
        facts += (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def pin_scans(cache_dir: Location | None = None) -> Pin:
    """Hold this from before `scan_all` until its files have been read."""
    return Pin(cache_folder("scans", cache_dir))


def scan_all(
    urls: Sequence[str],
    options: ScanOptions,
    workers: int,
    cache_dir: Location | None = None,
    outside: Path | None = None,
) -> list[Path]:
    """The file of each shard's scan. Shards that an earlier run scanned are not read again.

    The files are in the cache, unless a folder `outside` of it is given.
    """
    folder = outside or cache_folder("scans", cache_dir)
    paths = [folder / stamp(url, options) for url in urls]
    faulty = f".{fault_conditions()}"
    pairs = list(zip(urls, paths, strict=True))
    remote = {url: _kept(path, faulty) for url, path in pairs if is_remote(url)}
    _forget_changed({url: path for url, path in remote.items() if path})
    todo = {url: path for url, path in pairs if not _kept(path, faulty)}
    sizes = {url: os.path.getsize(url) if os.path.isfile(url) else 0 for url in todo}
    workers = min(workers, len(todo))
    unit = "B"
    if any(map(is_remote, todo)):  # their sizes are not worth a request each
        sizes, unit = dict.fromkeys(todo, 1), "shard"
    total = sum(sizes.values())
    if workers > 1 and (total >= MIN_PARALLEL_BYTES or unit != "B"):
        small = unit == "B" and total < SMALL_SHARD_BYTES * len(todo)
        done = _in_processes(todo, options, faulty, workers, THREADS if small else 1)
    else:
        done = (_scan_to(url, options, path, faulty) for url, path in todo.items())
    with _Progress(total=total, unit=unit, unit_scale=True, leave=False, disable=None) as progress:
        for count, url in enumerate(done, 1):
            progress.set_description(f"{count:,}/{len(todo):,} shards", refresh=False)
            progress.update(sizes[url])
            if not outside:
                count_in(cache_dir, [_result(todo[url], faulty)])
    if len(todo) < len(urls):
        log.info(f"Scanned {len(todo):,} of {len(urls):,} shards; the others were scanned before.")
    results = [_result(path, faulty) for path in paths]
    with suppress(OSError):  # another user's files
        for path in results:
            os.utime(path)  # eviction goes by this
    return results


def _result(path: Path, faulty: str) -> Path:
    return _kept(path, faulty) or path.with_suffix(".broken")


def _kept(path: Path, faulty: str) -> Path | None:
    """A sound scan, or one whose faults were found under the conditions that `faulty` names."""
    return next(filter(Path.exists, (path, path.with_suffix(faulty))), None)


def _forget_changed(paths: dict[str, Path]) -> None:
    """Drop the scans of remote shards that have changed since, or have no version to tell by."""
    for url, now in zip(paths, look_up_all(list(paths)), strict=True):
        result = ShardScan.load(paths[url])
        if not result.version or now != (result.size, result.version):
            paths[url].unlink(missing_ok=True)


class _Progress(tqdm):  # type: ignore[type-arg]
    """A progress bar, without the thread and the named semaphore that tqdm leaves behind."""

    monitor_interval = 0
    _lock = threading.RLock()


def _scan_to(url: str, options: ScanOptions, path: Path, faulty: str) -> str:
    if _kept(path, faulty):  # another rank got here first
        return url
    result = scan(url, options)
    # A broken shard goes under a name that no run looks for: its fault may be a passing one.
    broken = any(fault.key is None for fault in result.faults)
    if broken:
        path = path.with_suffix(".broken")
    elif result.faults or result.undecodable:
        path = path.with_suffix(faulty)
    result.save(path)
    return url


class _Task(NamedTuple):
    """A shard to scan, in a form that pickles."""

    url: str
    secret: str | bool | None  # True for a function of the caller's, which stays in the parent
    path: Path


def _in_processes(
    todo: dict[str, Path], options: ScanOptions, faulty: str, workers: int, threads: int
) -> Iterator[str]:
    failures: dict[str, Exception] = {}  # of the caller's signer, by shard

    def sign(url: str, signer: Any, name: str) -> object:
        try:
            signed = signer(name)
        except Exception as error:
            failures[url] = error
            return _SignerFailed()
        return str(signed) if isinstance(signed, str) else None

    function = partial(_in_worker, pillow_settings(), options, faulty)
    with ProcessPool(function, workers, threads) as pool:
        urls = {}
        for url, path in todo.items():
            secret = getattr(url, "secret", None)
            task = _Task(str(url), callable(secret) or secret, path)
            urls[pool.submit(task, partial(sign, url, secret))] = url
        for future in as_completed(urls):
            url = urls[future]
            try:
                future.result()
            except WorkerDied:
                cause = "its scanner died, perhaps out of memory."
                raise ShardpipeError(describe(url, None, cause)) from None
            except ShardpipeError as error:
                raise error from failures.get(url)
            yield url


def _in_worker(settings: dict[str, Any], options: ScanOptions, faulty: str, task: _Task) -> None:
    adopt_pillow_settings(settings)
    url = task.url
    if is_remote(url):
        url = Address.of(url, _sign_in_parent if task.secret is True else task.secret or None)
    _scan_to(url, options, task.path, faulty)


class _SignerFailed(Exception):
    """A stand-in for the error of the caller's signer, which need not pickle."""


def _sign_in_parent(name: str) -> Any:
    """Fails, or returns what is no URL, if the parent's function did."""
    if isinstance(signed := ask_parent(str(name)), _SignerFailed):
        raise signed
    return signed


def scan_together(
    urls: Sequence[str], options: ScanOptions, workers: int, manifest: Path | None
) -> list[Path] | None:
    """As `scan_all` on rank 0, and None on the others. `manifest` is None if it goes to a store."""
    if (launched := launched_as()) is None:
        raise ShardpipeError(
            "--distributed needs a launcher: start it with torchrun, srun or mpirun."
        )
    rank, world_size = launched
    folder = manifest and manifest.with_suffix(".scans")
    if folder:
        try:
            make_private(folder)
        except OSError as error:
            raise ShardpipeError(f"Cannot keep the scans in {folder}: {error.strerror}.") from None
    if rank:
        scan_all(urls[rank::world_size], options, workers, outside=folder)
        return None
    order = sorted(range(len(urls)), key=lambda i: (i % world_size > 0, -i))
    found = scan_all([urls[i] for i in order], options, workers, outside=folder)
    return [path for _, path in sorted(zip(order, found, strict=True))]


SPOT_CHECKS = 16  # shards that each rank asks for itself, in case it sees another store or upload
MAX_AGE = 60.0  # seconds from the last answer until a rank that comes late asks for itself
START_ERROR = 1.0  # seconds by which the system may report a process's start too early

_taken: dict[str, float] = {}  # by name: when the asking began that this process used last


def versions_digest(urls: Sequence[str], folder: Path) -> str:
    """Text that changes whenever a remote shard has. `folder` holds the cached manifests."""
    if len(urls) <= SPOT_CHECKS:
        return _digest(look_up_all(urls))
    arrived = time.time()
    spots = look_up_all(urls[:: -(-len(urls) // SPOT_CHECKS)])
    name = _digest([socket.gethostname(), urls, spots])  # another machine has another clock
    record = folder / f"{name}.versions"
    with ExitStack() as stack:
        stack.enter_context(Pin(folder / name))
        with suppress(OSError, ValueError):  # there is none yet, or the cache is read-only
            stack.enter_context(FileLock(record.with_suffix(".lock")))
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
