"""What a rank asks of a store, counted at the server, and how fast it then runs.

    python tools/bench_remote.py cost  PHOTOS    requests and bytes: the same on any machine
    python tools/bench_remote.py speed PHOTOS    against local files, with 50 ms on every request
    python tools/bench_remote.py waits PHOTOS    the same, as a trainer that takes 100 ms a step

PHOTOS is a folder of JPEGs of about 100 KB. They are packed into one shard, which the server offers
under as many names as a dataset needs, so 64 ranks take no more disk than one.
"""

import argparse
import gc
import io
import multiprocessing
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice, product
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from statistics import mean, median
from typing import Any, NamedTuple

import psutil

import shardpipe as sp
from shardpipe.manifest.review import review
from shardpipe.manifest.scan import scan
from shardpipe.manifest.write import write_manifest

BATCH = 32
SHARD_SAMPLES = 800
STEP = 0.1  # seconds of training
EDGE = 20  # steps at the start of an epoch that count as its boundary
WAITS = START, BOUNDARY, WITHIN, COLLECTOR = "Start", "Boundary", "Elsewhere", "Collector"
RUNS = (
    ("Training", sp.TrainStream, 0),
    ("Training", sp.TrainStream, 4),
    ("Validation", sp.ValStream, 4),
)
HEAD = (
    b"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n"
    b'ETag: "1"\r\n\r\n'
)
SPAWN = multiprocessing.get_context("spawn")


class Store(NamedTuple):
    url: str
    counts: Any  # [requests, bytes], shared with the server's process

    def settled(self) -> tuple[int, int]:
        """The counts, once the read-ahead has come to rest."""
        before = None
        while before != (now := (self.counts[0], self.counts[1])):
            before = now
            time.sleep(1)
        return now


def serve(shard: Path, delay: float, counts: Any, port: Any) -> None:
    """As little of HTTP as will do: unlike a real store, it runs on the cores that are measured."""
    size, file = shard.stat().st_size, os.open(shard, os.O_RDONLY)

    class Handler(StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            while asked := re.search(rb"bytes=(\d+)-(\d+)", self.connection.recv(4096)):
                start, stop = int(asked[1]), min(int(asked[2]) + 1, size)
                with counts.get_lock():
                    counts[0] += 1
                    counts[1] += stop - start
                time.sleep(delay)
                self.wfile.write(HEAD % (start, stop - 1, size, stop - start))
                while start < stop:
                    start += os.sendfile(self.connection.fileno(), file, start, stop - start)

    class Server(ThreadingTCPServer):
        request_queue_size = 256

        def handle_error(self, *_: object) -> None:
            """A loader that closes hangs up."""

    with Server(("127.0.0.1", 0), Handler) as server:
        port.put(server.server_address[1])
        server.serve_forever()


@contextmanager
def store(shard: Path, delay: float) -> Iterator[Store]:
    counts, port = SPAWN.Array("q", 2), SPAWN.SimpleQueue()
    process = SPAWN.Process(target=serve, args=(shard, delay, counts, port), daemon=True)
    process.start()
    try:
        yield Store(f"http://127.0.0.1:{port.get()}", counts)
    finally:
        process.kill()


def find_jpegs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


def pack(paths: list[Path], shard: Path) -> None:
    with tarfile.open(shard, "w") as tar:
        for number, path in enumerate(islice(cycle(paths), SHARD_SAMPLES)):
            for extension, data in ("jpg", path.read_bytes()), ("txt", path.stem.encode()):
                info = tarfile.TarInfo(f"{number:05}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def dataset(shard: Path, place: str, samples: int) -> Path:
    """A manifest of the one shard under many names. Scanning each would give the same."""
    part, path = scan(str(shard), "first"), shard.with_name(f"{time.time_ns()}.json")
    parts = [(f"{place}/{number:05}.tar", part) for number in range(-(-samples // SHARD_SAMPLES))]
    write_manifest(path, lambda: parts, review(parts, False, "first"))
    return path


def cost(shard: Path, options: argparse.Namespace) -> None:
    """From making the stream until it rests, so all that it reads ahead in vain counts too."""
    print("| Stream | Ranks | Workers | Samples a request | Bytes sent / needed |")
    print("|---|---|---|---|---|")
    with store(shard, 0) as served:
        for ranks in options.ranks:
            manifest = dataset(shard, served.url, options.steps * BATCH * ranks)
            settings: Any = {"batch_size": BATCH, "buckets": 512, "decode": False}
            settings |= {"rank": ranks // 2, "world_size": ranks, "batch_transform": len}
            for name, kind, workers in RUNS:
                before = served.settled()
                with sp.Loader(kind(manifest, **settings), num_workers=workers) as loader:
                    for _ in range(options.epochs):
                        sum(loader)
                    requests, sent = (b - a for a, b in zip(before, served.settled(), strict=True))
                    stats = loader.stats()
                figures = f"{stats['samples'] / requests:.1f} | {sent / stats['bytes_read']:.2f}"
                print(f"| {name} | {ranks} | {workers} | {figures} |", flush=True)


class Timing(NamedTuple):
    rate: float  # samples a second, from the first batch on
    sustained: float  # in the second epoch alone, its boundary included
    first: float  # seconds
    longest: float  # of the waits after the first tenth
    megabytes: float  # the peak of the main process and its spool


def timed(manifest: Path, workers: int) -> Timing:
    kind, process, peak, waits = sp.TrainStream, psutil.Process(), 0, []
    mark = time.perf_counter()
    stream = kind(manifest, batch_size=BATCH, buckets=512)
    with sp.Loader(stream, num_workers=workers, start_method="fork") as loader:
        for _ in loader.batches(2 * len(loader)):
            waits.append(-mark + (mark := time.perf_counter()))
            peak = max(peak, process.memory_info().rss + spooled(loader))
    first, *later = waits
    rate, sustained = BATCH / mean(later), BATCH / mean(waits[len(waits) // 2 :])
    return Timing(rate, sustained, first, max(later[len(later) // 10 :]), peak / 1e6)


def spooled(loader: sp.Loader) -> int:
    """The bytes of a file in memory are in no process's RSS."""
    spool = loader._run and loader._run.spool
    return os.fstat(spool.descriptor).st_blocks * 512 if spool else 0


def link(shard: Path, samples: int) -> None:
    for number in range(-(-samples // SHARD_SAMPLES)):
        os.link(shard, shard.with_name(f"{number:05}.tar"))


def spread(ratios: list[float]) -> str:
    low, high = min(ratios), max(ratios)
    return f"{median(ratios):.2f}" + (f" ({low:.2f} to {high:.2f})" if low < high else "")


def speed(shard: Path, options: argparse.Namespace) -> None:
    """Two epochs, so that one boundary falls within a run."""
    link(shard, samples := options.steps * BATCH)
    shares = "Of local | In epoch 2"
    print(f"| Shards | Workers | Samples/s | {shares} | First batch | Longest wait | Memory |")
    print("|---|---|---|---|---|---|---|---|")
    with store(shard, 0.05) as served:
        places = {"Local": str(shard.parent), "HTTP, 50 ms": served.url}
        for workers in options.workers:
            runs: dict[str, list[Timing]] = {name: [] for name in places}
            for name in list(places) * options.rounds:
                with ProcessPoolExecutor(1, SPAWN) as fresh:
                    run = fresh.submit(timed, dataset(shard, places[name], samples), workers)
                    runs[name].append(run.result())
            for name, timings in runs.items():
                rate, _, first, longest, memory = map(median, zip(*timings, strict=True))
                pairs = list(zip(timings, runs["Local"], strict=True))
                whole = spread([ours.rate / local.rate for ours, local in pairs])
                second = spread([ours.sustained / local.sustained for ours, local in pairs])
                print(
                    f"| {name} | {workers} | {rate:,.0f} | {whole} | {second} | {first:.2f} s | "
                    f"{longest:.2f} s | {memory:,.0f} MB |",
                    flush=True,
                )


def trained(manifest: Path, ranks: int, workers: int) -> list[float]:
    """The longest of each kind of wait in `WAITS`, after the first batch."""
    marks: list[float] = []  # each collection's start and end
    gc.callbacks.append(lambda *_: marks.append(time.perf_counter()))
    stream = sp.TrainStream(
        manifest, batch_size=BATCH, buckets=512, rank=ranks // 2, world_size=ranks
    )
    longest = dict.fromkeys(WAITS, 0.0)
    with sp.Loader(stream, num_workers=workers, start_method="fork") as loader:
        next(batches := loader.batches(3 * len(loader)))
        for number in range(1, 3 * len(loader)):
            marks.clear()
            time.sleep(STEP)
            start = time.perf_counter()
            next(batches)
            wait = time.perf_counter() - start
            pauses = list(zip(marks[::2], marks[1::2], strict=False))
            longest[COLLECTOR] = max([longest[COLLECTOR], *(end - begin for begin, end in pauses)])
            wait -= sum(end - max(begin, start) for begin, end in pauses if end > start)
            epoch, step = divmod(number, len(loader))
            kind = WITHIN if step >= EDGE else BOUNDARY if epoch else START
            longest[kind] = max(longest[kind], wait)
    return list(longest.values())


def waits(shard: Path, options: argparse.Namespace) -> None:
    """Three epochs, since the first boundary is not like later ones."""
    link(shard, options.steps * BATCH * max(options.ranks))
    print(f"| Shards | Ranks | Workers | {' | '.join(WAITS)} |")
    print("|---|---|---|---|---|---|---|")
    with store(shard, 0.05) as served:
        places = {"Local": str(shard.parent), "HTTP, 50 ms": served.url}
        for ranks, workers, name in product(options.ranks, options.workers, places):
            manifest = dataset(shard, places[name], options.steps * BATCH * ranks)
            with ProcessPoolExecutor(1, SPAWN) as fresh:
                longest = fresh.submit(trained, manifest, ranks, workers).result()
            figures = " | ".join(f"{seconds * 1000:.0f} ms" for seconds in longest)
            print(f"| {name} | {ranks} | {workers} | {figures} |", flush=True)


def main() -> None:
    measures = {"cost": cost, "speed": speed, "waits": waits}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--steps", type=int, default=200, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=1, help="for cost")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 8, 64], help="not for speed")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2], help="not for cost")
    parser.add_argument("--rounds", type=int, default=11, help="for speed")
    options = parser.parse_args()
    if not (photos := find_jpegs(options.photos)):
        parser.error(f"{options.photos} is not a folder with JPEGs in it")
    with tempfile.TemporaryDirectory() as folder:
        pack(photos, shard := Path(folder, "shard.tar"))
        print(f"Samples of {shard.stat().st_size / SHARD_SAMPLES / 1000:.0f} KB\n")
        measures[options.measure](shard, options)


if __name__ == "__main__":
    main()
