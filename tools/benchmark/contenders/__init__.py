"""The contenders. Each is a generator of endless shuffled batches, which cleans up when closed."""

from collections.abc import Generator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.internals import usable_cores

Batches = Generator[Batch, None, None]


@dataclass(frozen=True)
class Contender:
    name: str
    library: str  # the module of this package
    function: str
    workers: Literal["default", "loader", "processes", "threads"]  # what the trial varies
    needs: tuple[str, ...] = ()
    peer: bool = True
    fits: bool = True  # False: it hands over no pixels

    def batches(self, job: Job, workers: int | None) -> Batches:
        module = import_module(f"{__name__}.{self.library}")
        batches: Batches = getattr(module, self.function)(job, workers)
        return batches

    def worker_counts(self, job: Job) -> list[int | None]:
        """The counts worth a trial, the likeliest first."""
        cores = usable_cores()
        if self.workers == "default":
            return [None]
        if self.workers == "loader":
            counts = [0, 1, cores // 4, cores]
        elif self.workers == "processes":
            counts = [cores, cores + max(1, cores // 2)] + ([] if job.resolution else [0])
        else:
            counts = [cores, 2 * cores] + ([] if job.resolution else [1])
        return list(dict.fromkeys(counts))

    def missing(self) -> list[str]:
        return [module for module in self.needs if not installed(module)]


def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False


CONTENDERS = {
    contender.name: contender
    for contender in [
        Contender("shardpipe", "shardpipe", "loader", "default", peer=False),
        Contender("shardpipe-best", "shardpipe", "loader", "loader", peer=False),
        Contender("dataloader", "shardpipe", "stock_dataloader", "processes"),
        Contender("webdataset", "webdataset", "with_pillow", "processes"),
        Contender("webdataset-draft", "webdataset", "with_pillow_draft", "processes"),
        Contender(
            "webdataset-torchvision",
            "webdataset",
            "with_torchvision",
            "processes",
            ("torchvision",),
        ),
        Contender("energon", "energon", "with_pillow", "processes", ("megatron.energon",)),
        Contender("dali", "dali", "on_cpu", "threads", ("nvidia.dali",)),
        Contender("spdl", "spdl", "with_torchvision", "threads", ("spdl", "torchvision")),
        Contender("limit", "limit", "decode_only", "threads", peer=False, fits=False),
    ]
}
