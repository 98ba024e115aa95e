"""Where a loader's time has gone, and the setting that would help."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from shardpipe import machine
from shardpipe.decode.recipe import Recipe
from shardpipe.runtime.executors import RunSettings
from shardpipe.stopwatch import Stage
from shardpipe.stream.defaults import FEW_CORES, has_work

KEEPS_UP = 0.05  # a share of waiting that is not worth a change

_REMEDIES = {
    "reading": "Put the shards on a faster disk, or name only the members that you use in fields=.",
    "decoding": (
        "Name only the members that you use in fields=. For images, decode less with "
        "decode=Decode(cache=True), or with shards from `shardpipe pack --resize`."
    ),
    "transform": (
        "Leave crops and flips to crop= and flip=, and do the rest on the GPU or once, with "
        "precompute. If a transform waits and does not compute, raise num_workers past the cores."
    ),
    "copying": "Keep images uint8 until they are on the GPU, and pass device= to copy them there.",
    "planning": "It has a cost for each batch, so raise batch_size.",
    "fetching": (
        "Keep what is fetched from a store with cache_dir=, or fetch further ahead with "
        "remote=Remote(read_ahead=...)."
    ),
}


class Stats(dict[str, float]):
    """A dict of numbers, which any logger takes, with a sentence of `advice` that prints too."""

    advice = ""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.advice}".rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` accepts


def stage_seconds(seconds: Mapping[Stage, float]) -> dict[str, float]:
    """Under the names that `Loader.stats` gives them."""
    loading = seconds.get(Stage.LOADING, 0.0)
    reading = min(seconds.get(Stage.READING, 0.0), loading)  # it is an estimate
    return {
        "reading_seconds": reading,
        "decoding_seconds": loading - reading,
        "transform_seconds": seconds.get(Stage.TRANSFORMS, 0.0),
        "copying_seconds": seconds.get(Stage.COPYING, 0.0),
        "planning_seconds": seconds.get(Stage.PLANNING, 0.0),
        "fetching_seconds": seconds.get(Stage.FETCHING, 0.0),
    }


def advise(
    stats: Mapping[str, float],
    waited: float,
    recipe: Recipe,
    settings: RunSettings,
    why_no_workers: str | None,
) -> str:
    """`waited` is the seconds that the trainer has waited for batches."""
    if stats["wait_share"] < KEEPS_UP:
        return "The loader keeps up." if stats["samples"] else ""
    seconds = {stage: stats[f"{stage}_seconds"] for stage in _REMEDIES}
    # No worker takes these off the trainer's thread, so they are measured against its wait.
    for stage in "fetching", "planning":
        if (own := seconds.pop(stage)) > waited / 2:
            share = min(own / waited, 1)
            return f"{stage.capitalize()} takes {share:.0%} of the wait. {_REMEDIES[stage]}"
    stage = max(seconds, key=seconds.__getitem__)
    name = "The transforms take" if stage == "transform" else f"{stage.capitalize()} takes"
    finding = f"{name} {seconds[stage] / (sum(seconds.values()) or 1):.0%} of the work."
    cores = machine.rank_cores()
    if not has_work(recipe) or _busy_cores(stage, settings) >= cores:
        return f"{finding} {_REMEDIES[stage]}"
    remedy = f"Pass num_workers={cores} to use all of this rank's cores."
    if why_no_workers:
        return f"{finding} It runs without workers. {why_no_workers} If that is harmless: {remedy}"
    return f"{finding} {remedy}"


def _busy_cores(stage: str, settings: RunSettings) -> int:
    """How many cores a stage can use. A process transforms and collates on one thread."""
    if stage in ("transform", "copying"):
        return settings.workers or 1
    threads = settings.threads or machine.default_threads(settings.workers or 1)
    return settings.workers * threads or min(threads, FEW_CORES)
