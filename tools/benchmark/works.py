"""The works: which data, which contenders, and which kind of comparison."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tools.benchmark import data
from tools.benchmark.indexing import compare_indexing
from tools.benchmark.job import Dataset, Job
from tools.benchmark.loading import compare, soak, step_within_reach
from tools.benchmark.results import Result

SECONDS = 2.0
SOAK_SECONDS = 1800.0
INDEX_SHARDS = 32

_OURS = ["shardpipe", "shardpipe-best"]
_PICTURES = [*_OURS, "webdataset", "webdataset-torchvision", "energon", "dali", "spdl", "limit"]

WORKS = {
    "photos-256": _PICTURES,
    "photos-512": _PICTURES,
    "large": [*_PICTURES[:3], "webdataset-draft", *_PICTURES[3:]],
    "prefitted": [*_OURS, "webdataset"],
    "small": [*_OURS, "webdataset", "energon", "dali", "spdl"],
    "index": ["shardpipe", "energon"],
    "gil": [*_OURS, "dataloader"],
    "soak": ["shardpipe"],
}


@dataclass
class Bench:
    """Writes each dataset into `scratch` when a work first needs it."""

    scratch: Path
    photos: list[Path]
    large: list[Path]
    rounds: int
    seconds: float | None

    def run(self, work: str, names: list[str]) -> Result:
        seconds = self.seconds or (SOAK_SECONDS if work == "soak" else SECONDS)
        if work == "index":
            tars = data.write_shards(self.scratch / work, self.photos, "jpg", INDEX_SHARDS)
            about = f"Indexing {len(self.photos) * INDEX_SHARDS:,} photos in {INDEX_SHARDS} tars."
            return Result(work, about, compare_indexing(tars, names, self.rounds))

        job, about = self._job(work)
        about += f", in batches of {job.batch_size}."
        if work == "soak":
            return Result(work, f"{about} One run of {seconds:g} s.", [soak(job, seconds)])
        if work == "gil":
            step = step_within_reach(job, seconds)
            job = replace(job, step=step)
            about += f" A step takes {2e3 * step.slices * step.wait:.0f} ms, half of it in Python."
        jobs = dict.fromkeys(names, job)
        if work == "prefitted":
            fitted = data.prefitted(job.data, self.scratch / work, 512)
            jobs |= {name: replace(job, data=fitted) for name in names if name in _OURS}
            about += " shardpipe reads them after `pack --resize 512`; webdataset, the originals."
        return Result(work, about, compare(jobs, self.rounds, seconds))

    def _job(self, work: str) -> tuple[Job, str]:
        if work == "small":
            files = data.small_files(self.scratch / "files")
            tars = data.write_shards(self.scratch / work, files, "bin")
            return Job(tars, None, 256, 1000), f"{len(files):,} samples of 4 KB, undecoded"
        if work == "large":
            tars = data.write_shards(self.scratch / work, self.large, "jpg")
            return Job(tars, 512, 4, 16), f"{len(self.large)} large baseline JPEGs to 512"
        side = 256 if work in ("photos-256", "gil") else 512
        return Job(self._photo_tars, side, 16, 100), f"{len(self.photos)} photos to {side}"

    @cached_property
    def _photo_tars(self) -> Dataset:
        return data.write_shards(self.scratch / "photos", self.photos, "jpg")
