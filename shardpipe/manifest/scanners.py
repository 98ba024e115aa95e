"""Scans shards side by side, each result going to a file of the cache.

The scanners are plain subprocesses. `multiprocessing` would either fork a trainer that has threads
and a GPU, or import the user's script again, which then needs a `__main__` guard.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from tqdm import tqdm

from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.manifest.names import Split
from shardpipe.manifest.part import Part
from shardpipe.manifest.scan import scan
from shardpipe.storage.address import Address, is_remote
from shardpipe.storage.cache import cache_folder
from shardpipe.storage.whole import look_up_all

SCAN_VERSION = 1  # raise it whenever the same tar would give another Part
MIN_PARALLEL_BYTES = 32 << 20  # less is scanned sooner than a process starts
_SERVE = f"import sys; sys.path = sys.argv[1:]; from {__name__} import serve; serve()"


def stamp(url: str, split: Split) -> str:
    """A name for a scan's result, which changes whenever a local file may have."""
    facts: tuple[object, ...] = (SCAN_VERSION, url, split)
    with suppress(OSError):
        stat = os.stat(url)
        facts += (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def stamps(urls: Sequence[str]) -> str:
    """Text that changes whenever any of the shards may have."""
    versions = look_up_all(list(filter(is_remote, urls)))
    return "".join(stamp(url, "first") for url in urls) + "".join(map(str, versions))


def scan_all(
    urls: Sequence[str], split: Split, workers: int, folder: Path | None = None
) -> list[Path]:
    """The file of each shard's `Part`. Shards that an earlier run scanned are not read again."""
    folder = folder or cache_folder("scans")
    paths = [folder / stamp(url, split) for url in urls]
    _forget_changed({url: path for url, path in zip(urls, paths, strict=True) if is_remote(url)})
    todo = {url: path for url, path in zip(urls, paths, strict=True) if not path.exists()}
    sizes = {url: os.path.getsize(url) if os.path.isfile(url) else 0 for url in todo}
    workers = min(workers, len(todo))
    unit = "B"
    if any(map(is_remote, todo)):  # their sizes are not worth a request each
        sizes, unit = dict.fromkeys(todo, 1), "shard"
    total = sum(sizes.values())
    if workers > 1 and (total >= MIN_PARALLEL_BYTES or unit != "B"):
        done = _in_processes(todo, split, workers)
    else:
        done = (_scan_to(url, split, str(path)) for url, path in todo.items())
    with _Progress(total=total, unit=unit, unit_scale=True, leave=False, disable=None) as progress:
        for count, url in enumerate(done, 1):
            progress.set_description(f"{count:,}/{len(todo):,} shards", refresh=False)
            progress.update(sizes[url])
    if len(todo) < len(urls):
        log.info(f"Scanned {len(todo):,} of {len(urls):,} shards; the others were scanned before.")
    return [path if path.exists() else path.with_suffix(".broken") for path in paths]


def _forget_changed(paths: dict[str, Path]) -> None:
    """Drop the scans of remote shards that have changed since, or have no version to tell by."""
    scanned = [url for url, path in paths.items() if path.exists()]
    for url, now in zip(scanned, look_up_all(scanned), strict=True):
        part = Part.load(paths[url])
        if not part.version or now != (part.size, part.version):
            paths[url].unlink(missing_ok=True)


class _Progress(tqdm):  # type: ignore[type-arg]
    """Without the thread and the named semaphore that tqdm leaves behind for good."""

    monitor_interval = 0
    _lock = threading.RLock()


def _scan_to(url: str, split: Split, path: str) -> str:
    if os.path.exists(path):  # another rank got here first
        return url
    part = scan(url, split)
    # A broken shard goes under a name that no run looks for: its fault may be a passing one.
    broken = any(fault.key is None for fault in part.faults)
    part.save(Path(path).with_suffix(".broken" if broken else ""))
    return url


def _in_processes(todo: dict[str, Path], split: Split, workers: int) -> Iterator[str]:
    scanners = [
        subprocess.Popen(
            [sys.executable, "-c", _SERVE, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the parent, which then stops them
        )
        for _ in range(workers)
    ]
    idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
    for scanner in scanners:
        idle.put(scanner)

    def ask(url: str) -> str:
        scanner, answer = idle.get(), b""
        assert scanner.stdin and scanner.stdout
        with suppress(BrokenPipeError):
            request = [url, getattr(url, "secret", None), split, str(todo[url])]
            scanner.stdin.write(json.dumps(request).encode() + b"\n")
            answer = scanner.stdout.readline()
        idle.put(scanner)
        if not answer:
            raise ShardpipeError(describe(url, None, "its scanner died, perhaps out of memory."))
        if problem := json.loads(answer):
            raise ShardpipeError(problem)
        return url

    threads = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([threads.submit(ask, url) for url in todo]):
            yield future.result()
    finally:
        for scanner in scanners:
            scanner.kill()
        threads.shutdown(cancel_futures=True)
        for scanner in scanners:
            scanner.communicate()


def serve() -> None:
    """A scanner's life: one request a line, answered with an error or null, until the pipe ends."""
    for line in sys.stdin:
        problem = None
        try:
            url, secret, split, path = json.loads(line)
            _scan_to(Address.of(url, secret) if is_remote(url) else url, split, path)
        except ShardpipeError as error:
            problem = str(error)
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), json.dumps(problem).encode() + b"\n")
