"""Time and memory of one rank in 1,024, on synthetic manifests of so many --millions of samples.

  plain     one manifest, in 17 buckets
  mix       that and one a tenth of its size, 3 to 1, in epochs as long as the first
  min-side  a limit that leaves out about a quarter of the pictures
  rescale   the job has changed its size --rescales times, in the first tenth of the epoch
  stored    a bucket for each of some 34,000 stored shapes
  view      a condition on two columns, which keeps about 85% of the samples
  timeline  nine tenths of the shards, and from the middle of epoch 7 all, in another manifest
  packs     a pack of 8,192 tokens a step; a sample is log-normal text and a photo at its own size
  packs-rescale   the same, after --rescales
  windows   each sample is one of 20 scenes of a film, which `index --windows` has listed
  regular   the same films in regular windows, of which there are about as many

A real Loader reads sparse files of zeros, undecoded. It needs Linux, and 6 GB for 100 million.
A resume is run with each count of --workers; its time, and a fresh start, are with the first.
In a --folder, the manifests stay for the next run.
"""

import os
import time
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shardpipe as sp
from tools.benchmark.cases.lengths import text_lengths
from tools.benchmark.internals import index_zeros, list_windows, memory
from tools.benchmark.launch import in_child, watching
from tools.benchmark.table import Figures, Row, Table, take_rounds

PER_SHARD = 1000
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
    "timeline",
    "packs",
    "packs-rescale",
    "windows",
    "regular",
)
SCENES, SCENE_SECONDS = 20, 6  # of a film, and of a scene on average
FILM = {"mp4": SIZES["jpg"], "json": SIZES["json"]}  # so that reading costs what it does for photos
EPOCH = 7  # in which a run resumes
CONDITION = "score > 0.1 and width >= 448"
STEPS_LEFT, STEPS_TAKEN = 150, 200  # by a resumed run, which so goes on into the next epoch


def run(
    scratch: Path,
    millions: tuple[int, ...] = (1, 10, 100),
    cases: tuple[str, ...] = CASES,
    rescales: int = 1,
    workers: tuple[int, ...] = (0, 4),
    folder: Path | None = None,
) -> Table:
    def measure(row: Row) -> Figures:
        samples, home = row["millions"] * 10**6, (folder or scratch).absolute()
        if row["case"] in ("windows", "regular"):
            manifest = in_child(_films, home / f"films-{samples}", samples // SCENES)
        else:
            manifest = synthetic(home / str(samples), samples)
        index = sum(path.stat().st_size for path in manifest.parent.glob("manifest.*"))
        arguments = _arguments(row["case"], manifest, samples)
        state = in_child(_past_the_change, arguments) if row["case"] == "timeline" else None
        times = rescales if row["case"].endswith("rescale") else 0
        steps = in_child(_epoch_steps, arguments) if times else 0
        start = partial(in_child, _start, arguments, times, steps, state)
        fresh, resumed = start(workers[0], False), [start(count, True) for count in workers]
        peaks = [max(fresh["memory"], resumed[0]["memory"]), *(r["memory"] for r in resumed[1:])]
        return {
            "Index, bytes a sample": index / samples,
            "First batch, s": fresh["first"],
            "Resume, s": resumed[0]["first"],
            "Longest wait after it, ms": 1000 * max(run["longest"] for run in resumed),
            **{
                f"Memory, {count} workers, MB": peak / THOUSAND_KIB
                for count, peak in zip(workers, peaks, strict=True)
            },
            "Open files": max(run["files"] for run in resumed),
        }

    rows = [Row(case=case, millions=count) for case in cases for count in millions]
    about = (
        f"One rank of {RANKS:,}, with batches of {BATCH_SIZE} or of a pack. Rescales: {rescales}."
    )
    return Table(about, take_rounds(rows, measure))


def synthetic(folder: Path, samples: int) -> Path:
    manifest = folder / "manifest.json"
    if not manifest.exists():
        folder.mkdir(parents=True, exist_ok=True)
        index_zeros(manifest, samples // PER_SHARD, PER_SHARD, SIZES, _sizes_in_shard)
    return manifest


def _films(folder: Path, films: int) -> Path:
    """Their scenes last from 3 to 9 seconds, and lie end to end."""
    manifest = folder / "manifest.json"
    if not manifest.exists():
        folder.mkdir(parents=True, exist_ok=True)
        index_zeros(folder / "films.json", films // PER_SHARD, PER_SHARD, FILM, _film_shapes)
        cuts = np.random.default_rng(0).uniform(-0.25, 0.25, (films, SCENES + 1))
        cuts = (SCENE_SECONDS * (cuts + np.arange(SCENES + 1))).clip(0, SCENES * SCENE_SECONDS - 1)
        bounds = [cuts[:, :-1].ravel(), cuts[:, 1:].ravel(), np.zeros(films * SCENES, np.uint8)]
        list_windows(folder / "films.json", manifest, np.full(films, SCENES), bounds)
    return manifest


def _film_shapes(number: int) -> list[tuple[int, ...]]:
    """Of about two minutes, in common sizes and rates."""
    rng = np.random.default_rng(number % 1000)
    sizes = rng.choice(
        [(720, 1280), (1080, 1920), (1920, 1080), (480, 640), (816, 1920)], PER_SHARD
    )
    rates, ticks = rng.choice([(24, 1), (25, 1), (30, 1), (30000, 1001), (60, 1)], PER_SHARD).T
    frames = ((SCENES * SCENE_SECONDS - rng.random(PER_SHARD) / 2) * rates / ticks).astype(int)
    return list(map(tuple, np.column_stack([sizes, frames, frames * ticks, rates]).tolist()))


def _sizes_in_shard(number: int) -> list[tuple[int, ...]]:
    """They repeat after a million samples, so that larger manifests differ only in length."""
    return photo_sizes(number % 1000)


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
        return {
            "source": in_child(_with_column, manifest, "score"),
            "where": CONDITION,
            "buckets": 512,
        }
    if case == "timeline":
        fewer = samples * 9 // 10
        before = synthetic(manifest.parent.with_name(str(fewer)), fewer)
        steps = -(-fewer // (RANKS * BATCH_SIZE))
        timeline = sp.Timeline({0: before, EPOCH * steps + steps // 2: manifest})
        return {"source": timeline, "buckets": 512}
    if case.startswith("packs"):
        crop, packs = sp.NativeSize(28, max_pixels=1_000_000), sp.Packs("tokens", 8192)
        source = in_child(_with_column, manifest, "tokens")
        return {"source": source, "buckets": packs, "crop": crop, "batch_size": 1}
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


def _with_column(manifest: Path, name: str) -> Path:
    path = manifest.with_name(f"{name}.json")
    if not path.exists():
        data, rng = sp.Dataset(manifest), np.random.default_rng(0)
        values = rng.random(len(data), np.float32) if name == "score" else text_lengths(len(data))
        data.with_column(name, values).save(path)
    return path


def _stream(
    source: Any, where: str | None = None, windows: Any = None, **arguments: Any
) -> sp.TrainStream:
    """Rank 0 has the most to do, since it also gives advice."""
    source = source if windows is None else sp.Dataset(source).windows(**windows)
    source = sp.Dataset(source).where(where) if where else source
    arguments = {"batch_size": BATCH_SIZE} | arguments
    return sp.TrainStream(source, **arguments, decode=False, rank=0, world_size=RANKS)


def _epoch_steps(arguments: dict[str, Any]) -> int:
    return _stream(**arguments).steps_per_epoch


def _past_the_change(arguments: dict[str, Any]) -> dict[str, Any]:
    loader = sp.Loader(_stream(**arguments))
    loader.skip(max(arguments["source"].entries) + 1)
    return loader.state_dict()


def _start(
    arguments: dict[str, Any],
    rescales: int,
    epoch_steps: int,
    state: dict[str, Any] | None,
    workers: int,
    resume: bool,
) -> Figures:
    """Take the first batch, or the first after the rescales. Or resume, by default late."""
    _, new_loader = sp.Dataset, sp.Loader  # importing torch is not ours to time
    with watching(_memory_and_files, pause=0.1, share=1) as readings:
        start, waits = time.perf_counter(), []
        with new_loader(_stream(**arguments), num_workers=workers) as loader:
            if state and resume:
                loader.load_state_dict(state)
            elif rescales:
                progress = _progress(arguments, epoch_steps, rescales, resume)
                loader.load_state_dict(_in_later_epoch(loader) | {"progress": progress})
            elif resume:
                loader.load_state_dict(_in_later_epoch(loader))
                loader.skip(max(0, len(loader) - STEPS_LEFT))
                loader.load_state_dict(loader.state_dict())
            for _ in loader.batches(STEPS_TAKEN if resume else 1):
                waits.append(time.perf_counter() - start)
                time.sleep(STEP)
                start = time.perf_counter()
    peak, files = map(max, zip(*readings.values(), strict=True))
    return {"first": waits[0], "longest": max(waits[1:], default=0), "memory": peak, "files": files}


def _in_later_epoch(loader: "sp.Loader") -> dict[str, Any]:
    """A state at the start of `EPOCH`. Like a real one, it says at which step that began."""
    state = loader.state_dict()
    return state | {"epoch": EPOCH, "selection": f"{state['selection']} +{EPOCH * 1000}"}


def _progress(arguments: dict[str, Any], epoch_steps: int, rescales: int, resume: bool) -> str:
    """That of a job which ran on a half and a quarter of the ranks in turn, and then on all.

    Early rescales cost the most, since each leaves nearly the whole epoch to be planned again.
    """
    rows = RANKS * arguments.get("batch_size", BATCH_SIZE)
    steps = max(1, epoch_steps // 10 // rescales)  # steps of all ranks
    segments = [f"{steps * n}@{rows // n}" for n in islice(cycle([2, 4]), rescales)]
    if resume:
        segments.append(f"{max(1, epoch_steps - rescales * steps - STEPS_LEFT)}@{rows}")
    return " ".join(segments)


def _memory_and_files() -> tuple[int, int]:
    """The private memory of the rank with its workers, and the most files that one has open."""
    files = memory.tree_readings(os.getpid(), psutil.Process.num_fds)
    return memory.tree_total(os.getpid(), memory.private), max(files)
