"""The share of an epoch's tokens that is padding or fillers, counted in real batches.

Lengths are log-normal, with a median of 400 and a sigma of 0.7, and are capped at 2,048. Nothing is
timed, so the figures are the same on any machine.
"""

import io
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shardpipe as sp
from tools.benchmark.table import Figures, Row, Table, take_rounds

SHORTEST_EDGE, LONGEST = 64, 2048
RANDOM_BATCH = 32
SPACINGS: dict[str, Any] = {"geometric edges": np.geomspace, "even edges": np.linspace}


def run(
    scratch: Path, samples: int = 20_000, edges: int = 30, ranks: int = 2, budget: int = 8192
) -> Table:
    manifest = _write(scratch, samples)

    def measure(row: Row) -> Figures:
        arguments: dict[str, Any] = {"batch_size": RANDOM_BATCH}
        if spacing := SPACINGS.get(row["batches"]):
            chosen = spacing(LONGEST, SHORTEST_EDGE, edges).round().astype(int).tolist()
            sizes = {edge: max(1, budget // edge) for edge in chosen}
            arguments = {"buckets": sp.Buckets.by("tokens", chosen), "batch_size": sizes}
        arguments |= {"fields": {"tokens": sp.Field("npy", collate="pad")}, "world_size": ranks}
        used = spent = fillers = 0
        for rank in range(ranks):
            with sp.Loader(
                sp.TrainStream(manifest, rank=rank, **arguments), num_workers=0
            ) as loader:
                for batch in loader:
                    used += int(batch["tokens_length"][batch["valid"]].sum())
                    spent += batch["tokens"].numel()
                    fillers += int((~batch["valid"]).sum())
        return {"Waste, %": 100 * (1 - used / spent), "Fillers": fillers}

    rows = [Row(batches=name) for name in (*SPACINGS, f"random, of {RANDOM_BATCH}")]
    about = f"{samples:,} samples on {ranks} ranks, with {edges} edges and a budget of {budget:,}."
    return Table(about, take_rounds(rows, measure))


def text_lengths(samples: int) -> NDArray[np.int16]:
    lengths = np.random.default_rng(0).lognormal(np.log(400), 0.7, samples)
    return lengths.clip(1, LONGEST).astype(np.int16)


def _write(folder: Path, samples: int) -> Path | str:
    with tarfile.open(folder / "tokens.tar", "w") as tar:
        for number, length in enumerate(text_lengths(samples).tolist()):
            np.save(file := io.BytesIO(), np.ones(length, np.uint8))
            entry = tarfile.TarInfo(f"{number}.npy")
            entry.size = file.tell()
            tar.addfile(entry, io.BytesIO(file.getvalue()))
    return sp.build_manifest(folder / "tokens.tar", folder / "tokens.json")
