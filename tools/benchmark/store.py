"""A dataset of any size, on disk and on a web server that delays and counts requests.

One shard of photos has as many names as are needed, so 64 ranks take no more disk than one.
"""

import multiprocessing
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any

from tools.benchmark.data import find_jpegs, write_tar
from tools.benchmark.internals import index_copies

BATCH = 32
SHARD_SAMPLES = 800
DELAY = 0.05  # seconds
PACKET_BYTES = 1 << 16  # that one request sends in its turn on a slow link
CATCH_UP = 0.01  # seconds that a link makes up for, since sleeping and sending take their own time
PLACES = LOCAL, REMOTE = "Local", "HTTP, 50 ms"
HEAD = (
    b"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n"
    b'ETag: "1"\r\n\r\n'
)


@dataclass
class Store:
    """A running server, and the shard that it gives for every name."""

    shard: Path
    url: str
    counts: Any  # [requests, bytes], shared with the server's process

    @property
    def about(self) -> str:
        kilobytes = self.shard.stat().st_size / SHARD_SAMPLES / 1000
        return f"Samples of {kilobytes:.0f} KB, in batches of {BATCH}."

    def manifest(self, place: str, batches: int) -> Path:
        """A new manifest with enough shards for so many batches, in one of `PLACES`."""
        names = [f"{number:05}.tar" for number in range(-(-batches * BATCH // SHARD_SAMPLES))]
        for link in map(self.shard.with_name, names):
            if not link.exists():
                os.link(self.shard, link)
        folder = self.shard.parent if place == LOCAL else self.url
        path = self.shard.with_name(f"{time.time_ns()}.json")
        index_copies(path, self.shard, [f"{folder}/{name}" for name in names])
        return path

    def settled_counts(self) -> tuple[int, int]:
        """The requests and bytes so far, once read-ahead has come to rest."""
        before = None
        while before != (now := (self.counts[0], self.counts[1])):
            before = now
            time.sleep(1)
        return now


def write_photo_shard(scratch: Path, photos: Path) -> Path:
    shard, paths = scratch / "shard.tar", islice(cycle(find_jpegs(photos)), SHARD_SAMPLES)
    samples = ({"jpg": path.read_bytes(), "txt": path.stem.encode()} for path in paths)
    write_tar(shard, ((f"{number:05}", sample) for number, sample in enumerate(samples)))
    return shard


def serving(
    scratch: Path, photos: Path, delay: float = DELAY, rate: float | None = None
) -> AbstractContextManager[Store]:
    return serving_shard(write_photo_shard(scratch, photos), delay, rate)


@contextmanager
def serving_shard(shard: Path, delay: float = DELAY, rate: float | None = None) -> Iterator[Store]:
    """`rate` is the bytes a second of a link that all requests share."""
    spawn = multiprocessing.get_context("spawn")
    counts, port = spawn.Array("q", 2), spawn.SimpleQueue()
    process = spawn.Process(target=_serve, args=(shard, delay, rate, counts, port), daemon=True)
    process.start()
    try:
        yield Store(shard, f"http://127.0.0.1:{port.get()}", counts)
    finally:
        process.kill()


def _serve(shard: Path, delay: float, rate: float | None, counts: Any, port: Any) -> None:
    """As little of HTTP as will do: unlike a real store, it runs on the cores that are measured."""
    size, file = shard.stat().st_size, os.open(shard, os.O_RDONLY)
    link, free_at = threading.Lock(), 0.0

    def take_turn(wanted: int) -> int:
        """Wait for the link, and return how many of the bytes may be sent."""
        nonlocal free_at
        if rate:
            with link:
                wanted, now = min(wanted, PACKET_BYTES), time.monotonic()
                due = free_at = max(free_at, now - CATCH_UP) + wanted / rate
            time.sleep(max(due - now, 0))
        return wanted

    def count(requests: int, sent: int) -> None:
        with counts.get_lock():
            counts[0] += requests
            counts[1] += sent

    class Handler(StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            while asked := re.search(rb"bytes=(\d+)-(\d+)", self.connection.recv(4096)):
                start, stop = int(asked[1]), min(int(asked[2]) + 1, size)
                count(1, 0)
                time.sleep(delay)
                self.wfile.write(HEAD % (start, stop - 1, size, stop - start))
                while start < stop:
                    count(0, allowed := take_turn(stop - start))
                    end = start + allowed
                    while start < end:
                        start += os.sendfile(self.connection.fileno(), file, start, end - start)

    class Server(ThreadingTCPServer):
        request_queue_size = 256

        def handle_error(self, *_: object) -> None:
            """A loader that closes hangs up."""

    with Server(("127.0.0.1", 0), Handler) as server:
        port.put(server.server_address[1])
        server.serve_forever()
