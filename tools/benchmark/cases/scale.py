"""Time and memory of a machine's --ranks, of 1,024, on manifests of so many --millions of samples.

  plain     one manifest, in 17 buckets
  mix       that and one a tenth of its size, 3 to 1, in epochs as long as the first
  min-side  a limit that leaves out about a quarter of the pictures
  rescale   the job has changed its size --rescales times, in the first tenth of the epoch
  stored    a bucket for each of some 34,000 stored shapes
  view      a condition on two columns, which keeps about 85% of the samples
  repeats   each sample one and a half times an epoch
  timeline  nine tenths of the shards, and from the middle of epoch 7 all, in another manifest
  packs     a pack of 8,192 tokens a step; a sample is log-normal text and a photo at its own size
  packs-rescale   the same, after --rescales
  windows   each sample is one of 20 scenes of a film, which `index --windows` has listed
  regular   the same films in regular windows, of which there are about as many
  validation   a pass over the plain manifest

The ranks start together in the middle of an epoch, with an empty cache, and then again from the
state that they saved. They then skip to --steps before the epoch's end, and go on into the next.
A real Loader reads sparse files of zeros, undecoded. It needs Linux, and 6 GB for 100 million.
A larger index has holes for all but the shapes, so it has no columns, and its members are empty.
In a --folder, the manifests stay for the next run.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import shardpipe as sp
from tools.benchmark.cases.lengths import text_lengths
from tools.benchmark.internals import batches_left, index_zeros, list_windows, memory
from tools.benchmark.launch import in_child, watching
from tools.benchmark.table import Figures, Row, Table, take_rounds

PER_SHARD = 1000
PERIOD = 10**6  # samples, after which their shapes and columns repeat
MAX_WRITTEN = 10**8  # samples: a larger index has holes for all that planning does not read
SIZES = {"jpg": 100_000, "txt": 80, "json": 600}  # bytes
RANKS, BATCH_SIZE = 1024, 32
STEP = 0.1  # seconds of training
THOUSAND_KIB = 1_024_000  # this table's MB
CASES = (
    "plain",
    "mix",
    "min-side",
    "rescale",
    "stored",
    "view",
    "repeats",
    "timeline",
    "packs",
    "packs-rescale",
    "windows",
    "regular",
    "validation",
)
SCENES, SCENE_SECONDS = 20, 6  # of a film, and of a scene on average
FILM = {"mp4": SIZES["jpg"], "json": SIZES["json"]}  # so that reading costs what it does for photos
EPOCH = 7  # in which a run resumes
CONDITION = "score > 0.1 and width >= 448"
STEPS_INTO_NEXT = 20  # that a restarted run takes of the next epoch


class Start(NamedTuple):
    """What one rank took for its first batch, and for those after it."""

    seconds: float
    cpu_seconds: float
    peak: int  # bytes of private memory, up to the first batch
    held: int  # the same, at that batch
    longest_wait: float
    state: dict[str, Any]


def run(
    scratch: Path,
    millions: tuple[int, ...] = (1, 10, 100),
    cases: tuple[str, ...] = CASES,
    ranks: int = 2,
    rescales: int = 1,
    workers: int = 0,
    steps: int = 150,
    folder: Path | None = None,
) -> Table:
    def measure(row: Row) -> Figures:
        samples, home = row["millions"] * 10**6, (folder or scratch).absolute()
        if row["case"] in ("windows", "regular"):
            manifest = in_child(_films, home / f"films-{samples}", samples // SCENES)
        else:
            manifest = in_child(synthetic, home / str(samples), samples)
        arguments = _arguments(row["case"], manifest, samples)
        progress = ""
        if row["case"].endswith("rescale"):
            progress = _progress(arguments, in_child(_epoch_steps, arguments), rescales)

        with TemporaryDirectory(dir=scratch) as cache, ThreadPoolExecutor(ranks) as pool:

            def together(*how: object) -> list[Start]:
                start = partial(in_child, _start, arguments | {"cache_dir": cache}, workers, *how)
                return list(pool.map(start, range(ranks)))

            first = together(progress, 0)
            shared = sum(path.stat().st_size for path in Path(cache).glob("plans/*"))
            again = together(first[0].state, steps)
        return {
            "First start, s": max(rank.seconds for rank in first),
            "Its CPU, s": max(rank.cpu_seconds for rank in first),
            "Its peak, MB": max(rank.peak for rank in first) / THOUSAND_KIB,
            "Restart, s": max(rank.seconds for rank in again),
            "Restart's CPU, s": max(rank.cpu_seconds for rank in again),
            "Restart's peak, MB": max(rank.peak for rank in again) / THOUSAND_KIB,
            "Private, MB": max(rank.held for rank in again) / THOUSAND_KIB,
            "Shared plan, MB": shared / THOUSAND_KIB,
            "Longest wait, ms": 1000 * max(rank.longest_wait for rank in again),
        }

    rows = [Row(case=case, millions=count) for case in cases for count in millions]
    about = (
        f"The worst of {ranks} ranks of {RANKS:,}, each with {workers} workers, and batches of "
        f"{BATCH_SIZE} or of a pack. Rescales: {rescales}."
    )
    return Table(about, take_rounds(rows, measure))


def synthetic(folder: Path, samples: int) -> Path:
    """Photos, with a score and a length of text. A larger manifest begins as a smaller one does."""
    manifest = folder / "manifest.json"
    if not manifest.exists():
        folder.mkdir(parents=True, exist_ok=True)
        period, sparse = min(samples, PERIOD), samples > MAX_WRITTEN
        sizes = np.concatenate([photo_sizes(shard) for shard in range(period // PER_SHARD)])
        scores = np.random.default_rng(0).random(period, np.float32)
        columns: dict[str, NDArray[Any]] = {"score": scores, "tokens": text_lengths(period)}
        index_zeros(manifest, samples, PER_SHARD, SIZES, sizes, {} if sparse else columns, sparse)
    return manifest


def _films(folder: Path, films: int) -> Path:
    """Their scenes last from 3 to 9 seconds, and lie end to end."""
    manifest = folder / "manifest.json"
    if not manifest.exists():
        folder.mkdir(parents=True, exist_ok=True)
        index_zeros(folder / "films.json", films, PER_SHARD, FILM, _film_shapes(min(films, PERIOD)))
        cuts = np.random.default_rng(0).uniform(-0.25, 0.25, (films, SCENES + 1))
        cuts = (SCENE_SECONDS * (cuts + np.arange(SCENES + 1))).clip(0, SCENES * SCENE_SECONDS - 1)
        bounds = [cuts[:, :-1].ravel(), cuts[:, 1:].ravel(), np.zeros(films * SCENES, np.uint8)]
        list_windows(folder / "films.json", manifest, np.full(films, SCENES), bounds)
    return manifest


def _film_shapes(films: int) -> NDArray[np.int64]:
    """Of about two minutes, in common sizes and rates."""
    rng = np.random.default_rng(0)
    sizes = rng.choice([(720, 1280), (1080, 1920), (1920, 1080), (480, 640), (816, 1920)], films)
    rates, ticks = rng.choice([(24, 1), (25, 1), (30, 1), (30000, 1001), (60, 1)], films).T
    frames = ((SCENES * SCENE_SECONDS - rng.random(films) / 2) * rates / ticks).astype(int)
    return np.column_stack([sizes, frames, frames * ticks, rates])


@cache
def photo_sizes(seed: int) -> list[tuple[int, ...]]:
    """Half have one of a few common ratios. A million have some 34,000 distinct sizes."""
    rng = np.random.default_rng(seed)
    common = rng.choice([4 / 3, 3 / 2, 3 / 4, 1], PER_SHARD, p=[0.55, 0.2, 0.15, 0.1])
    ratios = np.where(rng.random(PER_SHARD) < 0.5, common, rng.lognormal(0.15, 0.3, PER_SHARD))
    heights = 48 * rng.integers(8, 28, PER_SHARD)
    widths = np.rint(heights * ratios).astype(np.int64)
    return list(zip(heights.tolist(), widths.tolist(), strict=True))


def _arguments(case: str, manifest: Path, samples: int) -> dict[str, Any]:
    """Those of a stream that tell the cases apart."""
    if case == "mix":
        small = synthetic(manifest.parent.with_name(str(samples // 10)), samples // 10)
        mix = sp.Mix({"large": (manifest, 3), "small": (small, 1)}, epoch_size=samples)
        return {"source": mix, "buckets": 512}
    if case == "view":
        return {"source": manifest, "where": CONDITION, "buckets": 512}
    if case == "repeats":
        return {"source": manifest, "repeat": 1.5, "buckets": 512}
    if case == "validation":
        return {"source": manifest, "buckets": 512, "resume": True}
    if case == "timeline":
        fewer = samples * 9 // 10
        before = synthetic(manifest.parent.with_name(str(fewer)), fewer)
        steps = -(-fewer // (RANKS * BATCH_SIZE))
        timeline = sp.Timeline({0: before, EPOCH * steps + steps // 2: manifest})
        return {"source": timeline, "buckets": 512}
    if case.startswith("packs"):
        crop, packs = sp.NativeSize(28, max_pixels=1_000_000), sp.Packs("tokens", 8192)
        return {"source": manifest, "buckets": packs, "crop": crop, "batch_size": 1}
    if case in ("windows", "regular"):
        return {
            "source": manifest,
            "windows": {"length": SCENE_SECONDS} if case == "regular" else {},
            "buckets": sp.Buckets.for_resolution(512, frames=[17, 81]),
            "fields": {"video": sp.Video("mp4", fps=16), "json": "json"},
        }
    if case == "min-side":
        return {"source": manifest, "buckets": sp.Buckets.for_resolution(512, min_side=512)}
    return {"source": manifest, "buckets": "stored" if case == "stored" else 512}


def _stream(
    source: Any,
    where: str | None = None,
    windows: Any = None,
    repeat: float | None = None,
    rank: int = 0,
    **arguments: Any,
) -> sp.TrainStream | sp.ValStream:
    dataset = partial(sp.Dataset, source, cache_dir=arguments.get("cache_dir"))
    source = source if windows is None else dataset().windows(**windows)
    source = dataset().where(where) if where else source
    source = dataset().repeat(repeat) if repeat else source
    kind = sp.ValStream if "resume" in arguments else sp.TrainStream
    arguments = {"batch_size": BATCH_SIZE} | arguments
    return kind(source, **arguments, decode=False, rank=rank, world_size=RANKS)


def _epoch_steps(arguments: dict[str, Any]) -> int:
    return _stream(**arguments).steps_per_epoch


def _start(
    arguments: dict[str, Any], workers: int, saved: dict[str, Any] | str, steps: int, rank: int
) -> Start:
    """Start from a `saved` state or, the first time, after the rescales that it lists."""
    _, new_loader = sp.Dataset, sp.Loader  # importing torch is not ours to time
    private = partial(memory.tree_total, os.getpid(), memory.private)
    with ExitStack() as stack:
        with watching(private, pause=0.1, share=0.05) as readings:
            start, cpu = time.perf_counter(), time.process_time()
            loader = new_loader(stream := _stream(**arguments, rank=rank), num_workers=workers)
            stack.enter_context(loader)
            if isinstance(saved, dict):
                loader.load_state_dict(saved)
            elif isinstance(stream, sp.TrainStream):
                _go_to_the_middle(loader, stream.source, saved)
            next(iter(loader))
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        held, state = private(), loader.state_dict()
        goes_on = steps and isinstance(stream, sp.TrainStream)
        longest = _longest_wait(loader, steps) if goes_on else 0
    return Start(seconds, cpu, max(held, *readings.values()), held, longest, state)


def _go_to_the_middle(loader: "sp.Loader", source: object, progress: str) -> None:
    """That of `EPOCH`, or just after the last rescale or change in it."""
    if isinstance(source, sp.Timeline):
        loader.skip(max(source.entries) + 1)
        return
    state = loader.state_dict()  # like a real one, it says at which step its epoch began
    state |= {"epoch": EPOCH, "selection": f"{state['selection']} +{EPOCH * 1000}"}
    loader.load_state_dict(state | {"progress": progress} if progress else state)
    if not progress:
        loader.skip(len(loader) // 2)


def _longest_wait(loader: "sp.Loader", steps: int) -> float:
    """For a batch, from about so many steps before the end of the epoch on into the next."""
    left = batches_left(loader)
    loader.skip(max(0, left - steps))
    waits, start = [], time.perf_counter()
    for _ in loader.batches(min(left, steps) + STEPS_INTO_NEXT):
        waits.append(time.perf_counter() - start)
        time.sleep(STEP)
        start = time.perf_counter()
    return max(waits[1:])


def _progress(arguments: dict[str, Any], epoch_steps: int, rescales: int) -> str:
    """That of a job which ran on a half and a quarter of the ranks in turn, and then on all.

    Early rescales cost the most, since each leaves nearly the whole epoch to be planned again.
    """
    rows = RANKS * arguments.get("batch_size", BATCH_SIZE)
    steps = max(1, epoch_steps // 10 // rescales)  # steps of all ranks
    return " ".join(f"{steps * n}@{rows // n}" for n in islice(cycle([2, 4]), rescales))
