"""Asks the stores whether remote shards have changed, once for all the ranks of a machine.

The first rank to get here asks for every shard, and leaves a digest of the answers in the cache.
Another takes it only if the asking began after its own process did. So every rank on every machine
sees each change that was made before the job began, and they agree without a word between them.
A later change is an error when the shard is read, as any change during a run is.
"""

import hashlib
import json
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from shardpipe.storage.cache.pins import Pin
from shardpipe.storage.sequential import look_up_all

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
