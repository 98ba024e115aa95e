"""What a child process is asked to do, and what it answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

# "txt" has each sample's name. Beside it is "image", uint8[B, 3, H, W], or "bin", undecoded.
Batch = dict[str, Any]


class Failure(Exception):
    """A contender did not run, or did not do the work."""


@dataclass(frozen=True)
class Dataset:
    """Each shard holds all the originals once, so that no worker is dealt a heavier share."""

    folder: Path
    originals: tuple[Path, ...]  # a sample's name is its place here, in six digits
    reencoded: bool = False

    @property
    def shards(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.tar")))

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"


@dataclass(frozen=True)
class Step:
    """A training step: so many slices of Python, each followed by a wait that is as long."""

    slices: int
    spins: int
    wait: float  # seconds


@dataclass(frozen=True)
class Job:
    data: Dataset
    resolution: int | None  # None: the samples stay undecoded
    batch_size: int
    shuffle_buffer: int  # samples, for the peers that shuffle that way
    step: Step | None = None


class Speed(NamedTuple):
    samples_per_second: float
    cpu_per_sample: float  # seconds, over all processes
    slowdown: float | None = None  # of the training loop, as a share of its time alone


class Quality(NamedTuple):
    """PSNR against the fitting rule done with Pillow, in dB."""

    median: float
    fifth_percentile: float


class Trial(NamedTuple):
    quality: Quality | None
    rates: dict[int | None, float]  # samples per second, by worker count
