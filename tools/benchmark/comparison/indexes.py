"""The command with which each library indexes its shards."""

import sys
from pathlib import Path

from tools.benchmark.data import Dataset
from tools.benchmark.launch import run_command

SHARDPIPE = sys.executable, "-m", "shardpipe"
SCRIPTS = Path(sys.executable).parent  # of this environment, even if it is not activated


def shardpipe_index(data: Dataset) -> list[object]:
    return [*SHARDPIPE, "index", *data.shards, "-o", data.manifest]


def energon_prepare(data: Dataset, workers: int) -> list[object]:
    options = "--non-interactive --no-progress --split-ratio=1,0,0 --sample-type=CrudeWebdataset"
    return [
        SCRIPTS / "energon",
        "prepare",
        data.folder,
        *options.split(),
        f"--num-workers={workers}",
    ]


def index_for(library: str, data: Dataset) -> None:
    """Write the index that a library wants, so that no timed run includes it."""
    if library == "shardpipe" and not data.manifest.exists():
        run_command(*shardpipe_index(data))
    if library == "energon" and not (data.folder / ".nv-meta").exists():
        run_command(*energon_prepare(data, workers=1))
    if library == "dali":
        for shard in data.shards:
            if not Path(f"{shard}.dali").exists():
                run_command(SCRIPTS / "wds2idx", shard, f"{shard}.dali")
