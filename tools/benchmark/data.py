"""The datasets of the benchmark, written once for a run."""

import io
import random
import sys
import tarfile
from pathlib import Path

from PIL import ExifTags, Image

from tools.benchmark.job import Dataset
from tools.benchmark.launch import run_command

SMALL_BYTES = 4096
SMALL_SAMPLES = 4096  # in a shard


def find_jpegs(folder: Path, baseline_only: bool = False) -> list[Path]:
    """Those that every contender reads alike: grey or RGB, and stored upright."""
    found = []
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg") and path.is_file():
            with Image.open(path) as image:
                plain = image.format == "JPEG" and image.mode in ("L", "RGB")
                upright = image.getexif().get(ExifTags.Base.Orientation, 1) <= 1
                if plain and upright and not (baseline_only and "progressive" in image.info):
                    found.append(path.resolve())
    return found


def small_files(folder: Path) -> list[Path]:
    folder.mkdir()
    files = [folder / f"{number}.bin" for number in range(SMALL_SAMPLES)]
    for number, file in enumerate(files):
        file.write_bytes(random.Random(number).randbytes(SMALL_BYTES))
    return files


def write_shards(folder: Path, originals: list[Path], extension: str, shards: int = 4) -> Dataset:
    folder.mkdir()
    for shard in range(shards):
        order = random.Random(shard).sample(range(len(originals)), len(originals))
        with tarfile.open(folder / f"{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in order:
                members = {extension: originals[number].read_bytes(), "txt": b"%06d" % number}
                for suffix, data in members.items():
                    info = tarfile.TarInfo(f"{shard:03}-{number:06}.{suffix}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    return Dataset(folder, tuple(originals))


def prefitted(data: Dataset, folder: Path, resolution: int) -> Dataset:
    index_for("shardpipe", data)
    run_command(shardpipe("pack", data.manifest, "-o", folder, "--resize", resolution))
    return Dataset(folder, data.originals, reencoded=True)


def shardpipe(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "shardpipe", *map(str, arguments)]


def script(name: str, *arguments: object) -> list[str]:
    """A peer's command, from this environment even if that is not activated."""
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def index_command(data: Dataset) -> list[str]:
    return shardpipe("index", *data.shards, "-o", data.manifest)


def prepare_command(data: Dataset, workers: int) -> list[str]:
    options = "--non-interactive --no-progress --split-ratio=1,0,0 --sample-type=CrudeWebdataset"
    return script("energon", "prepare", data.folder, *options.split(), f"--num-workers={workers}")


def index_for(library: str, data: Dataset) -> None:
    """Write the index that a library wants, so that no timed run includes it."""
    if library == "shardpipe" and not data.manifest.exists():
        run_command(index_command(data))
    if library == "energon" and not (data.folder / ".nv-meta").exists():
        run_command(prepare_command(data, workers=1))
    if library == "dali":
        for shard in data.shards:
            if not Path(f"{shard}.dali").exists():
                run_command(script("wds2idx", shard, f"{shard}.dali"))
