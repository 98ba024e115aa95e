"""Whether `pack` takes ten times as long for ten times the data, and what memory it needs."""

import json
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tools.benchmark import workloads
from tools.benchmark.data import PHOTOS
from tools.benchmark.launch import Failure, in_child, run_command
from tools.benchmark.table import Column, Figures, Row, Table, figure, take_rounds

IMAGES = {"photos": (workloads.photos, "jpg"), "small": (workloads.thumbnails, "png")}
COUNTS = {"photos": 1_000, "small": 8_000}  # of the smaller run
SHARD_SIZES = {"photos": "20MB", "small": "5MB"}  # so that it has several
FACTOR = 10
ROW_GROUP = 100  # as on the Hub
FILE_ROWS = 2_500


def run(
    scratch: Path,
    only: tuple[str, ...] = tuple(COUNTS),
    sources: tuple[str, ...] = ("folder", "parquet"),
    scale: float = 1.0,
    photos: Path = PHOTOS,
    rounds: int = 1,
) -> Table:
    def pack(row: Row, samples: int) -> Figures:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            return _pack(Path(folder), row["data"], row["source"], photos, samples)

    def measure(row: Row) -> Figures:
        count = max(2, round(COUNTS[row["data"]] * scale))
        # Start-up is the time for one sample. The first run may have to compile, and fill caches.
        _, one, few, many = (pack(row, samples) for samples in (1, 1, count, FACTOR * count))
        ratios = {
            f"{clock} ratio": (many[clock] - one[clock]) / (few[clock] - one[clock])
            for clock in ("seconds", "cpu")
        }
        growth = (many["memory"] - few["memory"]) * 1e6 / (many["samples"] - few["samples"])
        return (
            {f"few {name}": value for name, value in few.items()}
            | many
            | ratios
            | {"growth": growth}
        )

    rows = [Row(data=name, source=source) for name in only for source in sources]
    take_rounds(rows, measure, rounds)
    columns: dict[str, Column] = {
        "Data": lambda row: row.name,
        "Samples": figure("samples", ",.0f"),
        "MB": figure("size", ",.0f"),
        "Seconds for a tenth": figure("few seconds", ".2f"),
        "For all": figure("seconds", ".2f"),
        "Ratio, less start-up": figure("seconds ratio", ".1f"),
        "Of CPU time": figure("cpu ratio", ".1f"),
        "Peak MB for a tenth": figure("few memory", ".0f"),
        "Peak MB for all": figure("memory", ".0f"),
        "Bytes more a sample": figure("growth", ",.0f"),
    }
    return Table("`shardpipe pack` on all of some data, and on a tenth.", rows, columns)


def _pack(scratch: Path, data: str, source: str, photos: Path, samples: int) -> Figures:
    folder, output = scratch / "source", scratch / "shards"
    in_child(_write, folder, data, source, photos, samples)
    command = "pack", folder, "-o", output, "--shard-size", SHARD_SIZES[data]
    process = run_command(sys.executable, "-m", "shardpipe", *command, watch=True)
    head = json.loads((output / "manifest.json").read_text())
    if head["samples"] != samples:
        raise Failure(f"it packed {head['samples']:,} samples of {samples:,}")
    return {
        "samples": samples,
        "size": sum(shard["bytes"] for shard in head["shards"]) / 1e6,
        "seconds": process.seconds,
        "cpu": process.cpu_seconds,
        "memory": max(process.pss.values()) / 1e6,
    }


def _write(folder: Path, data: str, source: str, photos: Path, count: int) -> None:
    """Images with captions. Each image has its number after its end, so that no two are equal."""
    folder.mkdir()
    make, extension = IMAGES[data]
    distinct = [own[extension] for own in islice(make(photos), min(count, 100))]
    samples = ((image + b"%d" % n, f"Photo {n}") for n, image in zip(range(count), cycle(distinct)))
    if source == "folder":
        for number, (image, caption) in enumerate(samples):
            (folder / f"{number:08}.{extension}").write_bytes(image)
            (folder / f"{number:08}.txt").write_text(caption)
        return
    for number in range(0, count, FILE_ROWS):
        rows = [
            {"image": {"bytes": image, "path": ""}, "text": caption}
            for image, caption in islice(samples, FILE_ROWS)
        ]
        path = folder / f"train-{number:08}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=ROW_GROUP)
