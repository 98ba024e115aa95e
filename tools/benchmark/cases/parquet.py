"""`shardpipe pack` from Parquet, beside a loop of pyarrow and ShardWriter followed by `index`.

The files are laid out as on the Hub, and sorted by class. The large source has ten times the rows,
and is also written as one file with a single row group.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from tools.benchmark.data import PHOTOS, find_jpegs
from tools.benchmark.launch import Failure, run_command, run_function
from tools.benchmark.table import Figures, Row, Table, figure, ratios, spread, take_rounds

GROUP_ROWS = 100  # as the Hub has them for images
SHARD_BYTES = 500_000_000
LOOP = "loop and index"
SHARDPIPE = sys.executable, "-m", "shardpipe"


def run(scratch: Path, photos: Path = PHOTOS, samples: int = 1000, rounds: int = 2) -> Table:
    originals = [path.read_bytes() for path in find_jpegs(photos)]
    sources = {  # the files, the rows of each, and the rows of a group
        "1x": (1, samples, GROUP_ROWS),
        "10x": (10, samples, GROUP_ROWS),
        "10x, one row group": (1, 10 * samples, 10 * samples),
    }
    for name, layout in sources.items():
        _write_source(scratch / name, originals, *layout)

    def measure(row: Row) -> Figures:
        files, each, _ = sources[row["source"]]
        with tempfile.TemporaryDirectory(dir=scratch) as output:
            return _convert(row["way"], scratch / row["source"], Path(output), files * each)

    ways = "pack", "pack --no-shuffle", LOOP
    rows = {(source, way): Row(source=source, way=way) for source in sources for way in ways}
    take_rounds(list(rows.values()), measure, rounds)
    columns = {
        "Source": itemgetter("source"),
        "Way": itemgetter("way"),
        "Seconds": figure("seconds", ".2f"),
        "CPU seconds": figure("cpu", ".2f"),
        "Times as fast as the loop": lambda r: spread(
            ratios(rows[r["source"], LOOP], r, "seconds")
        ),
        "Time over that of 1x": lambda r: spread(ratios(r, rows["1x", r["way"]], "seconds")),
        "Peak memory, MB": figure("peak_pss", ",.0f", 1e-6),
    }
    about = f"Packing {samples:,} and {10 * samples:,} photos with a caption and a class."
    return Table(about, list(rows.values()), columns)  # type: ignore[arg-type]


def _write_source(folder: Path, originals: list[bytes], files: int, rows: int, group: int) -> None:
    import pyarrow
    import pyarrow.parquet

    def row(number: int) -> dict[str, Any]:
        data = originals[number % len(originals)] + b"%d" % number  # so that no two are equal
        image = {"bytes": data, "path": f"{number}.jpg"}
        return {"image": image, "text": f"photo {number}", "label": number // GROUP_ROWS}

    def batches(numbers: range) -> Iterator[Any]:
        for start in numbers[::GROUP_ROWS]:
            some = range(start, min(start + GROUP_ROWS, numbers.stop))
            yield pyarrow.RecordBatch.from_pylist(list(map(row, some)))

    folder.mkdir()
    for file in range(files):
        table = pyarrow.Table.from_batches(list(batches(range(file * rows, (file + 1) * rows))))
        path = folder / f"train-{file:05}-of-{files:05}.parquet"
        pyarrow.parquet.write_table(table, path, group, compression="none", use_dictionary=False)


def _convert(way: str, source: Path, output: Path, samples: int) -> Figures:
    manifest = output / "manifest.json"
    if way == LOOP:
        steps = [
            run_function(_loop, source, output, watch=True)[1],
            run_command(*SHARDPIPE, "index", output, "-o", manifest, watch=True),
        ]
    else:
        steps = [run_command(*SHARDPIPE, *way.split(), source, "-o", output, watch=True)]
    if (found := json.loads(manifest.read_text())["samples"]) != samples:
        raise Failure(f"it wrote {found} samples of {samples}")
    return {
        "seconds": sum(step.seconds for step in steps),
        "cpu": sum(step.cpu_seconds for step in steps),
        "peak_pss": max(max(step.pss.values()) for step in steps),
    }


def _loop(source: Path, output: Path) -> None:
    """What a user would write. It neither checks the images nor shuffles them."""
    import pyarrow.parquet
    import webdataset

    pattern = str(output / "train-%06d.tar")
    with webdataset.ShardWriter(pattern, maxsize=SHARD_BYTES, verbose=0) as shards:
        for path in sorted(source.glob("*.parquet")):
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(GROUP_ROWS)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                image = row.pop("image")
                members = {"jpg": image["bytes"], "txt": row["text"], "cls": row["label"]}
                row["image"] = image["path"]
                shards.write({"__key__": f"{path.stem}_{number:06}", "json": row, **members})
