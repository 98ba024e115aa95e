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
from typing import IO, Any

from tqdm import tqdm

from shardpipe.codecs.table import shaped_suffixes
from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.formats.names import Split
from shardpipe.manifest.indexing.conditions import (
    SCAN_VERSION,
    adopt_pillow_settings,
    fault_conditions,
    pillow_settings,
)
from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.storage.address import Address, is_remote
from shardpipe.storage.cache.folder import cache_folder
from shardpipe.storage.sequential import look_up_all

MIN_PARALLEL_BYTES = 32 << 20  # less is scanned sooner than a process starts
_SERVE = f"import sys; sys.path = sys.argv[1:]; from {__name__} import serve; serve()"


def stamp(url: str, split: Split) -> str:
    """A name for a scan's result, which changes whenever a local file may have."""
    facts: tuple[object, ...] = (SCAN_VERSION, shaped_suffixes(), pillow_settings(), url, split)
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
    """The file of each shard's scan. Shards that an earlier run scanned are not read again."""
    folder = folder or cache_folder("scans")
    paths = [folder / stamp(url, split) for url in urls]
    faulty = f".{fault_conditions()}"
    pairs = list(zip(urls, paths, strict=True))
    _forget_changed({u: kept for u, p in pairs if is_remote(u) and (kept := _kept(p, faulty))})
    todo = {url: path for url, path in pairs if not _kept(path, faulty)}
    sizes = {url: os.path.getsize(url) if os.path.isfile(url) else 0 for url in todo}
    workers = min(workers, len(todo))
    unit = "B"
    if any(map(is_remote, todo)):  # their sizes are not worth a request each
        sizes, unit = dict.fromkeys(todo, 1), "shard"
    total = sum(sizes.values())
    if workers > 1 and (total >= MIN_PARALLEL_BYTES or unit != "B"):
        done = _in_processes(todo, split, faulty, workers)
    else:
        done = (_scan_to(url, split, path, faulty) for url, path in todo.items())
    with _Progress(total=total, unit=unit, unit_scale=True, leave=False, disable=None) as progress:
        for count, url in enumerate(done, 1):
            progress.set_description(f"{count:,}/{len(todo):,} shards", refresh=False)
            progress.update(sizes[url])
    if len(todo) < len(urls):
        log.info(f"Scanned {len(todo):,} of {len(urls):,} shards; the others were scanned before.")
    return [_kept(path, faulty) or path.with_suffix(".broken") for path in paths]


def _kept(path: Path, faulty: str) -> Path | None:
    """A sound scan, or one whose faults were found under the conditions that `faulty` names."""
    return next(filter(Path.exists, (path, path.with_suffix(faulty))), None)


def _forget_changed(paths: dict[str, Path]) -> None:
    """Drop the scans of remote shards that have changed since, or have no version to tell by."""
    for url, now in zip(paths, look_up_all(list(paths)), strict=True):
        part = ShardScan.load(paths[url])
        if not part.version or now != (part.size, part.version):
            paths[url].unlink(missing_ok=True)


class _Progress(tqdm):  # type: ignore[type-arg]
    """Without the thread and the named semaphore that tqdm leaves behind for good."""

    monitor_interval = 0
    _lock = threading.RLock()


def _scan_to(url: str, split: Split, path: Path, faulty: str) -> str:
    if _kept(path, faulty):  # another rank got here first
        return url
    part = scan(url, split)
    # A broken shard goes under a name that no run looks for: its fault may be a passing one.
    broken = any(fault.key is None for fault in part.faults)
    part.save(path.with_suffix(".broken" if broken else faulty if part.faults else ""))
    return url


def _in_processes(todo: dict[str, Path], split: Split, faulty: str, workers: int) -> Iterator[str]:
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
        secret: Any = getattr(url, "secret", None)
        failure = None
        request = [url, callable(secret) or secret, split, str(todo[url]), faulty]
        scanner = idle.get()
        assert scanner.stdin and scanner.stdout
        try:
            answer = _exchange(scanner.stdin, scanner.stdout, [pillow_settings(), *request])
            while "sign" in answer:  # here, since the caller's function need not pickle
                try:
                    signed = {"url": _text_or_none(secret(answer["sign"]))}
                except Exception as error:
                    signed, failure = {}, error
                answer = _exchange(scanner.stdin, scanner.stdout, signed)
        except (BrokenPipeError, EOFError):
            cause = "its scanner died, perhaps out of memory."
            raise ShardpipeError(describe(url, None, cause)) from None
        finally:
            idle.put(scanner)
        if answer["problem"]:
            raise ShardpipeError(answer["problem"]) from failure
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


def _exchange(out: IO[bytes], back: IO[bytes], message: object) -> Any:
    out.write(json.dumps(message).encode() + b"\n")
    out.flush()
    if not (line := back.readline()):
        raise EOFError
    return json.loads(line)


def _text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) else None


def serve() -> None:
    """A scanner's life: one request a line, each answered with its problem or none."""
    with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as out:

        def sign(url: str) -> Any:
            """Fails, or returns what is no URL, if the parent's function did."""
            return _exchange(out, sys.stdin.buffer, {"sign": url})["url"]

        for line in sys.stdin.buffer:
            settings, url, secret, split, path, faulty = json.loads(line)
            adopt_pillow_settings(settings)
            place = Address.of(url, sign if secret is True else secret) if is_remote(url) else url
            problem = None
            try:
                _scan_to(place, split, Path(path), faulty)
            except ShardpipeError as error:
                problem = str(error)
            with suppress(BrokenPipeError):
                out.write(json.dumps({"problem": problem}).encode() + b"\n")
