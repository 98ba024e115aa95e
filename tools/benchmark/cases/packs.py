"""How much of a token budget holds tokens: packs, beside Grain's first fit and buckets by length.

A sample has log-normal text, as in `lengths`, and 0 to 3 photos at their own size, of at most a
megapixel. Every rank's batch is charged the whole budget. Nothing is timed or decoded, so the
figures are the same on any machine.
"""

import io
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import shardpipe as sp
from tools.benchmark.cases.lengths import SHORTEST_EDGE, text_lengths
from tools.benchmark.cases.scale import photo_sizes
from tools.benchmark.data import write_tar
from tools.benchmark.launch import Failure
from tools.benchmark.table import Figures, Row, Table, figure, take_rounds

CROP = sp.NativeSize(28, max_pixels=1_000_000)
PHOTOS, EDGES = 200, 30
BINS = 16, 128, 1024  # that Grain keeps open

Ints = NDArray[np.int64]
Batches = list[list[int]]  # the samples of each, step by step and rank by rank


def run(scratch: Path, samples: int = 20_000, ranks: int = 8, budget: int = 8192) -> Table:
    data, lengths = _write(scratch, samples)
    if lengths.max() > budget:
        raise Failure(f"The longest sample has {lengths.max():,} tokens. Raise --budget.")

    def measure(row: Row) -> Figures:
        if bins := row["bins"]:
            batches = list(_first_fit(lengths, budget, bins))
            batches += [[]] * (-len(batches) % ranks)
        else:
            batches = _ours(data, lengths, ranks, **arguments[row["batches"]])
        if sorted(sample for batch in batches for sample in batch) != list(range(samples)):
            raise Failure("It does not give each sample once.")
        if max(lengths[batch].sum() for batch in batches) > budget:
            raise Failure("It goes over the budget.")
        costs = np.array([np.square(lengths[batch]).sum() for batch in batches]).reshape(-1, ranks)
        return {
            "Fill, %": 100 * lengths.sum() / (len(batches) * budget),
            "Steps": len(costs),
            "Costliest rank / mean": costs.max(axis=1).mean() / costs.mean(),
        }

    edges = np.geomspace(lengths.max(), SHORTEST_EDGE, EDGES).round().astype(int).tolist()
    arguments: dict[str, dict[str, Any]] = {
        "Packs": {"buckets": sp.Packs("tokens", budget), "crop": CROP, "batch_size": 1},
        f"Buckets, {EDGES} edges": {
            "buckets": sp.Buckets.by("whole_length", edges),
            "batch_size": {edge: budget // edge for edge in edges},
        },
    }
    rows = [Row(batches=name, bins=0) for name in arguments]
    for bins in BINS:
        rows.append(Row(batches=f"Grain's first fit, {bins:,} bins", bins=bins))
        rows[-1].skipped = None if find_spec("grain") else "grain is not installed"
    about = f"{samples:,} samples of {lengths.mean():,.0f} tokens on average, on {ranks} ranks."
    columns = {"Batches": lambda row: row["batches"], "Fill, %": figure("Fill, %", ".1f")}
    columns |= {name: figure(name) for name in ("Steps", "Costliest rank / mean")}
    return Table(f"{about} The budget is {budget:,}.", take_rounds(rows, measure), columns)


def _ours(data: sp.Dataset, lengths: Ints, ranks: int, **arguments: Any) -> Batches:
    by_rank: list[Batches] = [[] for _ in range(ranks)]
    arguments |= {"fields": {"tokens": "npy", "images": "*.jpg"}, "decode": False}
    for rank, batches in enumerate(by_rank):
        stream = sp.TrainStream(data, rank=rank, world_size=ranks, **arguments)
        with sp.Loader(stream, num_workers=0) as loader:
            for batch in loader:
                samples = np.array(batch["__key__"], int)
                if "length" in batch and batch["length"].tolist() != lengths[samples].tolist():
                    raise Failure("Its lengths are not those that the others are given.")
                batches.append(samples[batch["valid"].numpy()].tolist())
    return [batch for step in zip(*by_rank, strict=True) for batch in step]


def _first_fit(lengths: Ints, budget: int, bins: int) -> Iterator[list[int]]:
    """Over one full shuffle for all ranks. A token is its sample's number, counted from 1."""
    grain = import_module("grain")
    samples = grain.MapDataset.range(len(lengths)).shuffle(seed=0)
    tokens = samples.map(lambda number: {"tokens": np.full(lengths[number], number + 1, np.int32)})
    packs = grain.experimental.FirstFitPackIterDataset(
        tokens.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"tokens": budget},
        num_packing_bins=bins,
    )
    for pack in packs:
        yield (np.unique(pack["tokens"][pack["tokens"] > 0]) - 1).tolist()


def _write(folder: Path, samples: int) -> tuple[sp.Dataset, Ints]:
    """The photos are blank, since only their sizes count."""
    rng, sizes, text = np.random.default_rng(1), photo_sizes(0)[:PHOTOS], text_lengths(samples)
    chosen = [rng.integers(PHOTOS, size=count) for count in rng.integers(0, 4, samples)]
    photos = []
    for height, width in sizes:
        Image.new("L", (width, height)).save(file := io.BytesIO(), "JPEG", optimize=True)
        photos.append(file.getvalue())

    def members(number: int) -> dict[str, bytes]:
        np.save(file := io.BytesIO(), np.ones(text[number], np.uint8))
        own = {f"{place}.jpg": photos[photo] for place, photo in enumerate(chosen[number])}
        return {"npy": file.getvalue(), **own}

    write_tar(folder / "chats.tar", ((str(number), members(number)) for number in range(samples)))
    data = sp.Dataset(sp.build_manifest(folder / "chats.tar", folder / "chats.json"))
    tokens = CROP.tokens(np.array(sizes))
    lengths = text + np.array([tokens[own].sum() for own in chosen])
    return data.with_column("whole_length", lengths), lengths
