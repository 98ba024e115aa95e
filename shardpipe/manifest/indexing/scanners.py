"""Scans many shards side by side, in processes and on many machines.

Each result goes to a file of the cache, named by all that it depends on, so no shard is scanned
twice. A scan with errors is kept only for the same versions and limits, which may have caused them.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from shardpipe.codecs.table import shaped_suffixes
from shardpipe.codecs.video.codec import pyav_version
from shardpipe.errors import ShardpipeError, describe, log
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
from shardpipe.ranks.launch import find_ranks
from shardpipe.storage.address import Address, is_remote
from shardpipe.storage.cache.eviction import Pin
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.files import make_private
from shardpipe.storage.sequential import look_up_all

MIN_PARALLEL_BYTES = 32 << 20  # less is scanned sooner than a process starts
# Each shard begins with a seek. Where shards are small that counts, so a process scans several.
_SMALL_SHARD_BYTES = 64 << 20
_THREADS = 3


def scan_all(
    urls: Sequence[str],
    options: ScanOptions,
    workers: int,
    cache: Cache | None = None,
    outside: Path | None = None,
) -> list[Path]:
    """The file of each shard's scan. Shards that an earlier run scanned are not read again.

    The files are in the cache, unless a folder `outside` of it is given.
    """
    cache = cache or Cache()
    folder = outside or cache.folder("scans")
    paths = [folder / stamp(url, options) for url in urls]
    fault_suffix = f".{fault_conditions()}"
    pairs = list(zip(urls, paths, strict=True))
    remote = {url: _find_scan(path, fault_suffix) for url, path in pairs if is_remote(url)}
    _forget_changed({url: path for url, path in remote.items() if path})
    todo = {url: path for url, path in pairs if not _find_scan(path, fault_suffix)}
    sizes = {url: os.path.getsize(url) if os.path.isfile(url) else 0 for url in todo}
    workers = min(workers, len(todo))
    unit = "B"
    if any(map(is_remote, todo)):  # their sizes are not worth a request each
        sizes, unit = dict.fromkeys(todo, 1), "shard"
    total = sum(sizes.values())
    if workers > 1 and (total >= MIN_PARALLEL_BYTES or unit != "B"):
        small = unit == "B" and total < _SMALL_SHARD_BYTES * len(todo)
        done = _scan_in_processes(todo, options, fault_suffix, workers, _THREADS if small else 1)
    else:
        done = (_scan_to(url, options, path, fault_suffix) for url, path in todo.items())
    with ProgressBar(
        total=total, unit=unit, unit_scale=True, leave=False, disable=None
    ) as progress:
        for count, url in enumerate(done, 1):
            progress.set_description(f"{count:,}/{len(todo):,} shards", refresh=False)
            progress.update(sizes[url])
            if not outside:
                cache.count_in([_result_path(todo[url], fault_suffix)])
    if len(todo) < len(urls):
        log.info(f"Scanned {len(todo):,} of {len(urls):,} shards; the others were scanned before.")
    results = [_result_path(path, fault_suffix) for path in paths]
    with suppress(OSError):  # another user's files
        for path in results:
            os.utime(path)  # eviction goes by this
    return results


def scan_together(
    urls: Sequence[str], options: ScanOptions, workers: int, manifest: Path | None
) -> list[Path] | None:
    """`scan_all` on rank 0, and None on the others. `manifest` is None if it goes to a store.

    The ranks share a folder, and never wait for each other. Each scans its own share. Rank 0 then
    goes on to whatever is still missing, from the far end of the others' shares, so a rank that is
    slow, late or dead costs time and nothing else.
    """
    ranks = find_ranks(distributed=True)
    folder = manifest and manifest.with_suffix(".scans")
    if folder:
        try:
            make_private(folder)
        except OSError as error:
            raise ShardpipeError(f"Cannot keep the scans in {folder}: {error.strerror}.") from None
    order = ranks.share(len(urls)) if ranks.rank else ranks.turns(len(urls))
    found = scan_all([urls[i] for i in order], options, workers, outside=folder)
    if ranks.rank:
        return None
    return [path for _, path in sorted(zip(order, found, strict=True))]


def stamp(url: str, options: ScanOptions) -> str:
    """A name for a scan's result, which changes whenever a local file may have."""
    facts: tuple[object, ...] = (SCAN_VERSION, shaped_suffixes(), pyav_version(), pillow_settings())
    facts += (url, options)
    with suppress(OSError):
        stat = os.stat(url)
        facts += (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def pin_scans(cache: Cache) -> Pin:
    """Hold this from before `scan_all` until its files have been read."""
    return Pin(cache.folder("scans"))


def _result_path(path: Path, fault_suffix: str) -> Path:
    return _find_scan(path, fault_suffix) or path.with_suffix(".broken")


def _find_scan(path: Path, fault_suffix: str) -> Path | None:
    """A sound scan, or one whose errors were found under the conditions that the suffix names."""
    return next(filter(Path.exists, (path, path.with_suffix(fault_suffix))), None)


def _forget_changed(paths: dict[str, Path]) -> None:
    """Drop the scans of remote shards that have changed since, or have no version to tell by."""
    for url, now in zip(paths, look_up_all(list(paths)), strict=True):
        result = ShardScan.load(paths[url])
        if not result.version or now != (result.size, result.version):
            paths[url].unlink(missing_ok=True)


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A progress bar, without the thread and the named semaphore that tqdm leaves behind."""

    monitor_interval = 0
    _lock = threading.RLock()


def _scan_to(url: str, options: ScanOptions, path: Path, fault_suffix: str) -> str:
    if _find_scan(path, fault_suffix):  # another rank got here first
        return url
    result = scan(url, options)
    # A broken shard goes under a name that no run looks for: its fault may be a passing one.
    broken = any(fault.key is None for fault in result.faults)
    if broken:
        path = path.with_suffix(".broken")
    elif result.faults or result.undecodable:
        path = path.with_suffix(fault_suffix)
    result.save(path)
    return url


class _ScanTask(NamedTuple):
    """A shard to scan, in a form that pickles."""

    url: str
    secret: str | bool | None  # True for a function of the caller's, which stays in the parent
    path: Path


def _scan_in_processes(
    todo: dict[str, Path], options: ScanOptions, fault_suffix: str, workers: int, threads: int
) -> Iterator[str]:
    failures: dict[str, Exception] = {}  # of the caller's signer, by shard

    def sign(url: str, signer: Any, name: str) -> object:
        try:
            signed = signer(name)
        except Exception as error:
            failures[url] = error
            return _SignerFailed()
        return str(signed) if isinstance(signed, str) else None

    function = partial(_scan_in_worker, pillow_settings(), options, fault_suffix)
    with ProcessPool(function, workers, threads) as pool:
        urls = {}
        for url, path in todo.items():
            secret = getattr(url, "secret", None)
            task = _ScanTask(str(url), callable(secret) or secret, path)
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


def _scan_in_worker(
    settings: dict[str, Any], options: ScanOptions, fault_suffix: str, task: _ScanTask
) -> None:
    adopt_pillow_settings(settings)
    url = task.url
    if is_remote(url):
        url = Address.of(url, _sign_in_parent if task.secret is True else task.secret or None)
    _scan_to(url, options, task.path, fault_suffix)


class _SignerFailed(Exception):
    """A stand-in for the error of the caller's signer, which need not pickle."""


def _sign_in_parent(name: str) -> Any:
    """Fails, or returns what is no URL, if the parent's function did."""
    if isinstance(signed := ask_parent(str(name)), _SignerFailed):
        raise signed
    return signed
