"""What buckets by length lose to padding and fillers, if every row is as long as its edge."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.inspection.dry_run import DryRun, TrainRun
from shardpipe.plan.lengths import moved_up

MUCH = 0.1  # of all that is computed


def waste(run: DryRun, buckets: list[dict[str, Any]]) -> dict[str, float]:
    """Shares of the epoch's rows, each as long as its edge. Each bucket gets its own as well.

    "padding" is what the edges alone cause. "remainders" is what whole batches add to that: the
    fillers, and the further padding of the samples that move up.
    """
    edges = np.array(run.population.edges, float)
    lengths = np.concatenate([part.lengths() for part in run.selection.parts])
    used = np.bincount(run.fates.bucket, lengths[run.fates.visit % len(lengths)], len(edges))
    spent = edges * [bucket["samples"] + bucket["fillers"] for bucket in buckets]
    for bucket, share in zip(buckets, _share(spent - used, spent).tolist(), strict=True):
        bucket["waste"] = share
    unmoved = edges @ _nearest_sizes(run)
    lost = {
        "total": spent.sum() - used.sum(),
        "padding": unmoved - used.sum(),
        "remainders": spent.sum() - unmoved,
    }
    return {name: float(_share(amount, spent.sum())) for name, amount in lost.items()}


def advice(run: TrainRun, shares: dict[str, float]) -> Iterator[str]:
    if shares["total"] <= MUCH:
        return
    start = f"{shares['total']:.0%} of what is computed is padding and fillers"
    if shares["padding"] >= shares["remainders"]:
        yield f"{start}, mostly because the edges are far apart. Use more edges."
        return
    way_out = "use a smaller batch"
    if run.plan.step_size.sizes != run.batch_sizes:
        way_out += ", or sync_buckets=False"
    fewer = ""
    if len(run.population.edges) > 1:
        halved = 1 - (1 - shares["total"]) * _cost(run, stride=1) / _cost(run, stride=2)
        fewer = f" Use fewer edges: every second one gives {halved:.0%}, with half as many shapes."
    yield (
        f"{start}, mostly from remainders: the buckets have too few samples for whole batches."
        f"{fewer} To waste less, {way_out}."
    )


def _cost(run: TrainRun, stride: int) -> float:
    """Of an epoch that keeps only every so many edges, counted from the last."""
    edges = run.population.edges
    kept = np.arange(len(edges))[::-stride][::-1]
    sizes: Ints = np.diff(np.cumsum(_nearest_sizes(run))[kept], prepend=0)
    batch, fewer = run.borders.batch[kept], tuple(edges[number] for number in kept)
    sizes = moved_up(sizes, batch, fewer)
    return float((sizes + -sizes % batch) @ np.array(fewer, float))


def _nearest_sizes(run: DryRun) -> Ints:
    """The visits of each bucket, if none moved."""
    population = run.population
    shapes = population.shape_of[run.fates.visit % len(population)]
    return np.bincount(population.nearest[shapes], minlength=population.bucket_count)


def _share(part: Any, whole: Any) -> NDArray[np.float64]:
    return np.asarray(part / np.where(whole > 0, whole, 1)).round(6)
