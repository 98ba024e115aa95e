"""Each interface on each kind of data, against the plain code that a user would write.

A cell is shardpipe's speed as a multiple of the plain code's, by the clock and then by CPU time.
Batches are compared with webdataset, Pillow and NumPy in a DataLoader. Every DataLoader has two
workers, and the `Loader` its defaults. The commands are timed as whole processes, start-up and all,
against tools/benchmark/plain.py. `verify` decodes. `--data` keeps the inputs for another run.
"""

import json
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shardpipe as sp
from tools.benchmark import plain
from tools.benchmark.data import PHOTOS, write_tar
from tools.benchmark.launch import Failure, in_child, run_command
from tools.benchmark.plain import Sample
from tools.benchmark.table import Column, Figures, Row, Table, spread, take_rounds
from tools.benchmark.workloads import WORKLOADS

SHARDS = {
    "latents": 8,
    "tokens": 8,
    "large-arrays": 16,
    "masks-boxes": 2,
    "png": 6,
    "webp": 6,
    "small-shards": 1000,
}
LIBRARY = "Loader", "DataLoader", "bucket_batches", "Dataset"
COMMANDS = "index", "pack", "verify", "inspect"
SHUFFLE = 32  # samples in a buffer
WORKERS = 2
WARM_UP = 6  # batches, and at least half of --seconds
LEAST_PSNR = 40  # dB

Cost = tuple[float, float]  # seconds for each sample: by the clock, and of CPU time


def run(
    scratch: Path,
    only: tuple[str, ...] = tuple(SHARDS),
    through: tuple[str, ...] = (*LIBRARY, *COMMANDS),
    photos: Path = PHOTOS,
    data: Path | None = None,
    rounds: int = 1,
    seconds: float = 1,
) -> Table:
    def measure(row: Row) -> Figures:
        folder = (data or scratch).resolve() / row.name
        if not (folder / "manifest.json").exists():
            in_child(_write, folder, photos)
        commands = [name for name in COMMANDS if name in through]
        if "pack" in commands and not (folder / "files").exists():
            commands.remove("pack")
        costs = {name: _time_command(name, folder, scratch) for name in commands}
        if names := [name for name in LIBRARY if name in through]:
            costs |= in_child(_time_library, names, folder, seconds)
        return {
            f"{name}, {whose}, {clock}": value
            for name, pair in costs.items()
            for whose, cost in zip(("shardpipe", "plain"), pair, strict=True)
            for clock, value in zip(("clock", "cpu"), cost, strict=True)
        }

    rows = take_rounds([Row(data=name) for name in only], measure, rounds)
    columns: dict[str, Column] = {"Data": lambda row: row.name}
    columns |= {name: partial(_cell, name) for name in through}
    return Table("Times as fast as plain code: by the clock / by CPU time.", rows, columns)


def _cell(name: str, row: Row) -> str:
    def ratio(clock: str) -> str:
        ours, theirs = f"{name}, shardpipe, {clock}", f"{name}, plain, {clock}"
        return spread([run[theirs] / run[ours] for run in row.runs if ours in run], ".2f")

    return " / ".join(filter(None, map(ratio, ("clock", "cpu"))))


def _write(folder: Path, photos: Path) -> None:
    """Shards, both indexes of them, and loose files if there are images for `pack` to take."""
    (folder / "shards").mkdir(parents=True)
    workload = WORKLOADS[folder.name]
    distinct = list(islice(workload.samples(photos), workload.distinct))
    if has_images := not distinct[0].keys().isdisjoint(plain.PICTURES):
        (folder / "files").mkdir()
    for shard in range(SHARDS[folder.name]):
        samples = [(f"{shard:04}-{number:04}", members) for number, members in enumerate(distinct)]
        write_tar(folder / "shards" / f"{shard:04}.tar", samples)
        for key, members in samples if has_images else ():
            for extension, content in members.items():
                (folder / "files" / f"{key}.{extension}").write_bytes(content)
    plain.index(str(folder / "shards"), str(folder / "plain.json"))
    sp.build_manifest(_shards(folder), folder / "manifest.json", allow_overlap=True)


def _time_command(name: str, folder: Path, scratch: Path) -> tuple[Cost, Cost]:
    manifest, listing, output = folder / "manifest.json", folder / "plain.json", scratch / "output"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    masks = ["--mask", "mask"] * ("masks" in folder.name)
    words: dict[str, tuple[list[object], list[object]]] = {
        "index": (
            [folder / "shards", "--allow-overlap", "-o", output / "manifest.json"],
            [folder / "shards", output / "index.json"],
        ),
        "pack": (
            [folder / "files", *masks, "-o", output / "ours"],
            [folder / "files", output / "plain"],
        ),
        "verify": ([manifest, "--decode"], [listing]),
        "inspect": ([manifest], [listing]),
    }
    ours = run_command(sys.executable, "-m", "shardpipe", name, *words[name][0])
    theirs = run_command(sys.executable, plain.__file__, name, *words[name][1])
    samples = len(json.loads(next(output.rglob("index.json"), listing).read_text()))
    if json.loads(next(output.rglob("manifest.json"), manifest).read_text())["samples"] != samples:
        raise Failure(f"{name} did not find the {samples:,} samples")
    ours_cost, theirs_cost = (
        (f.seconds / samples, f.cpu_seconds / samples) for f in (ours, theirs)
    )
    return ours_cost, theirs_cost


def _time_library(names: list[str], folder: Path, seconds: float) -> dict[str, tuple[Cost, Cost]]:
    entries = json.loads((folder / "plain.json").read_text())
    by_key = {entry["key"]: entry for entry in entries}
    arguments = WORKLOADS[folder.name].arguments()
    side = int(arguments["buckets"][0].split("x")[0]) if "buckets" in arguments else None
    size, costs = arguments["batch_size"], {}

    if streams := [name for name in names if name != "Dataset"]:
        theirs = time_items(_plain_batches(folder, size, side), size, seconds)
    for name in streams:
        batches = _batches(name, folder, arguments)
        batch = next(batches)
        for row, key in enumerate(batch["__key__"]):
            _check(_take_row(batch, row), plain.decode(plain.read(by_key[key]), side))
        costs[name] = time_items(batches, size, seconds), theirs
        del batches  # which ends its workers

    if "Dataset" in names:
        dataset = sp.Dataset(folder / "manifest.json")
        order = random.Random(0).sample(range(len(entries)), len(entries))
        for number in order[:8]:
            _check(dataset[number], plain.decode(plain.read(entries[number])))
        costs["Dataset"] = (
            time_items((dataset[n] for n in cycle(order)), 1, seconds),
            time_items((plain.decode(plain.read(entries[n])) for n in cycle(order)), 1, seconds),
        )
    return costs


def _batches(name: str, folder: Path, arguments: dict[str, Any]) -> Iterator[Sample]:
    import webdataset as wds

    if name == "bucket_batches":
        stage = sp.bucket_batches(**dict[str, Any](buckets=None, shuffle=SHUFFLE) | arguments)
        shards = sp.ShardList(_shards(folder))
        yield from _in_workers(wds.DataPipeline(shards, sp.read_shards(), stage))
    stream = sp.TrainStream(folder / "manifest.json", **arguments)
    if name == "DataLoader":
        yield from _in_workers(stream)
    with sp.Loader(stream) as loader:
        yield from loader.batches(10**9)


def _plain_batches(folder: Path, size: int, side: int | None) -> Iterator[Sample]:
    import webdataset as wds

    data = wds.WebDataset(_shards(folder), resampled=True, shardshuffle=False).shuffle(SHUFFLE)
    return _in_workers(data.map(partial(plain.decode, side=side)).batched(size, _collate))


def _collate(samples: list[Sample]) -> Sample:
    import torch

    def column(values: list[Any]) -> Any:
        if not isinstance(values[0], np.ndarray):
            return values
        tensors = list(map(torch.from_numpy, values))
        if all(tensor.shape == tensors[0].shape for tensor in tensors):
            return torch.utils.data.default_collate(tensors)
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    return {name: column([sample[name] for sample in samples]) for name in samples[0]}


def _shards(folder: Path) -> list[str]:
    return sorted(map(str, (folder / "shards").glob("*.tar")))


def _in_workers(batches: Any) -> Iterator[Sample]:
    from torch.utils.data import DataLoader

    keep: Callable[[Any], Any] = _unchanged
    return iter(DataLoader(batches, batch_size=None, num_workers=WORKERS, collate_fn=keep))


def _unchanged(batch: Sample) -> Sample:
    return batch


def time_items(items: Iterable[object], samples_each: int, seconds: float) -> Cost:
    items = iter(items)
    next(items)
    warm = time.perf_counter() + seconds / 2
    for count, _ in enumerate(items):
        if count >= WARM_UP and time.perf_counter() > warm:
            break
    count, cpu, start = 0, _cpu_seconds(), time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += samples_each * sum(1 for _ in islice(items, WORKERS))
    return elapsed / count, (_cpu_seconds() - cpu) / count


def _cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def _take_row(batch: Sample, row: int) -> Sample:
    sample = {name: batch[name][row] for name in batch if np.iterable(batch[name])}
    if "tokens_length" in sample:
        sample["npy"] = sample["tokens"][: sample["tokens_length"]]
    return sample


def _check(ours: Sample, expected: Sample) -> None:
    for name, value in expected.items():
        mine = ours[name] if name in ours else ours[f"{name}.png"][:1]  # a mask with no field
        if name == "image":
            error = np.square(np.asarray(mine, float) - value).mean()
            is_same = error < 255**2 / 10 ** (LEAST_PSNR / 10)
        elif name == "mask":
            is_same = (np.asarray(mine) == value).mean() > 0.97
        elif name == "targets":
            is_same = np.array_equal(mine["labels"], value["labels"])
            is_same = is_same and np.allclose(mine["boxes"], value["boxes"], atol=0.1)
        else:
            is_same = np.array_equal(mine, value)
        if not is_same:
            raise Failure(f'"{name}" of {ours["__key__"]} differs from the plain code\'s')
