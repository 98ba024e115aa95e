"""A dry run's counts, as the JSON that `shardpipe inspect` prints."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.inspection.advice import advise_on_repeats, give_advice
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.lookup import samples_by_shard
from shardpipe.manifest.view import View
from shardpipe.plan.population import CHUNK, tally
from shardpipe.schedule.source import PlannedSource
from shardpipe.selection.samples import BaseSelection

MAX_WALKED_ROWS = 1 << 19  # to see which shards the ranks read; the rest needs no walk


def summarize(run: DryRun, budget: int | None = None) -> dict[str, Any]:
    buckets, heads = _buckets(run), [manifest.head for manifest in run.manifests]
    shards = [shard for manifest in run.manifests for shard in manifest.shards]
    rows = max(run.batch_sizes) * run.world_size * run.batches_per_step
    if run.grouping.budget:  # the batch size then counts packs
        rows = max(rows, int(run.sizes.sum()) // len(run.steps))
    steps = run.steps[: max(1, MAX_WALKED_ROWS // max(rows, 64))]
    given = [part.selection.given for part in run.parts]
    report: dict[str, Any] = {
        "samples": sum(map(len, given)),
        "samples_used": len(run.population),
        "visits": int(run.sizes.sum()),
        "shards": [shard.url for shard in shards],
        "bytes": sum(shard.size for shard in shards),
        "fields": dict(sum(map(_field_counts, given), Counter[str]())),
        "columns": sorted({name for view in given for name in view.columns}),
        **({"sources": _sources(run)} if run.selection.names else {}),
        "epoch": run.epoch,
        "first_step": run.steps.start,
        "steps_per_epoch": len(run.steps),
        "batches_per_step": run.batches_per_step,
        "fillers": sum(bucket["fillers"] for bucket in buckets),
        "buckets": buckets,
        "left_out": {
            "by_the_stream": [line for part in run.selection.parts for line in part.left_out],
            "by_the_view": sum(view.unselected for view in given),
            "by_the_index": [fault for head in heads for fault in head["left_out"]],
            "by_key": sum(head.get("excluded", 0) for head in heads),
            "joins": {name: own for head in heads for name, own in head.get("joins", {}).items()},
            "ignored_files": {why: own for head in heads for why, own in head["ignored"].items()},
        },
        "ranks": {
            "steps": len(steps),
            "shards": [np.flatnonzero(row).tolist() for row in samples_by_shard(run, steps)],
        },
    }
    if run.population.edges:
        report["waste"] = _measure_waste(run, buckets)
    if run.population.edges or run.grouping.budget:
        report["fill"] = _measure_fill(run, budget)
    return {**report, "advice": [*give_advice(run, report), *advise_on_repeats(run, steps)]}


def summarize_timeline(source: PlannedSource) -> dict[str, Any]:
    """The entries, if there are several."""
    entries = [
        {
            "step": step,
            "samples": len(selection),
            "visits": sum(share.quota for share in selection.shares()),
            "sources": dict(
                zip(_names(selection), (s.quota for s in selection.shares()), strict=True)
            ),
        }
        for step, selection in source.selections.items()
    ]
    return {"timeline": entries} if len(entries) > 1 else {}


def _names(selection: BaseSelection) -> list[str]:
    return selection.names or [str(selection.parts[0].manifest)]


def _field_counts(view: View) -> Counter[str]:
    fields = view.manifest.fields.items()
    return Counter(
        {e: len(view if f.sample is None else view.own_rows(f, f.sample)) for e, f in fields}
    )


def _sources(run: DryRun) -> list[dict[str, Any]]:
    visits = run.outcomes.visit
    chunks = (
        run.owners(visits[start : start + CHUNK])[0] for start in range(0, len(visits), CHUNK)
    )
    counts = np.sum([np.bincount(owners, minlength=len(run.parts)) for owners in chunks], axis=0)
    return [
        {"name": name, "samples": len(part), "visits": count, "share": count / len(visits)}
        for name, part, count in zip(
            _names(run.selection), run.selection.parts, counts.tolist(), strict=True
        )
    ]


def _buckets(run: DryRun) -> list[dict[str, Any]]:
    outcomes, sizes = run.outcomes, run.sizes
    count, buckets = len(sizes), run.population.buckets
    tiers = buckets.tiers if buckets else run.population.edges
    lost, worst = np.zeros(count), np.zeros(count, np.float32)
    for start in range(0, len(outcomes.bucket), CHUNK):
        bucket, loss = outcomes.bucket[start : start + CHUNK], outcomes.loss[start : start + CHUNK]
        lost += np.bincount(bucket, loss, count)
        np.maximum.at(worst, bucket, loss)

    losses = {
        f"mean_{run.loss}": (lost / np.maximum(sizes, 1)).round(6),
        f"worst_{run.loss}": worst.astype(float).round(6),
    }
    columns = {
        "samples": sizes,
        "share": sizes / sizes.sum(),
        "fillers": run.fillers(),
        **(losses if run.loss else {}),
        "enlarged": tally(outcomes.bucket[outcomes.enlarged], count),
        "moved": tally(outcomes.bucket[outcomes.moved], count),
    }
    return [
        {
            "number": number,
            "name": run.bucket_name(number),
            "shape": run.shapes[number],
            "tier": tiers[number] if tiers else None,
            **({"frames": buckets.frames[number]} if buckets and buckets.frames else {}),
            **{name: column[number].item() for name, column in columns.items()},
        }
        for number in range(count)
    ]


def _measure_waste(run: DryRun, buckets: list[dict[str, Any]]) -> dict[str, float]:
    """Shares of the epoch's rows, each as long as its edge. Each bucket gets its own as well.

    "padding" is what the edges alone cause. "remainders" is what whole batches add to that: the
    padding rows, and the further padding of the samples that move up.
    """
    edges = np.array(run.population.edges, float)
    used = np.bincount(run.outcomes.bucket, run.visit_lengths, len(edges))
    spent = edges * [bucket["samples"] + bucket["fillers"] for bucket in buckets]
    for bucket, share in zip(buckets, _share(spent - used, spent).tolist(), strict=True):
        bucket["waste"] = share
    unmoved = edges @ run.nearest_sizes()
    lost = {
        "total": spent.sum() - used.sum(),
        "padding": unmoved - used.sum(),
        "remainders": spent.sum() - unmoved,
    }
    return {name: float(_share(amount, spent.sum())) for name, amount in lost.items()}


def _measure_fill(run: DryRun, budget: float | None) -> dict[str, Any]:
    """The share that valid rows fill, if every pack or batch of every rank is given its budget.

    Where no budget was named, that of buckets by length is their largest batch.
    """
    count = len(run.steps) * run.world_size * run.batches_per_step
    if run.grouping.budget:
        unit, budget, count = "pack", run.grouping.budget, count * run.batch_sizes[0]
    else:
        padded = run.population.per_bucket(run.batch_sizes) * np.array(run.population.edges)
        unit, budget = "batch", budget or padded.max().item()
    share = _share(run.visit_lengths.sum(dtype=float), budget * count)
    return {"unit": unit, "budget": budget, "count": count, "share": float(share)}


def _share(part: Any, whole: Any) -> NDArray[np.float64]:
    return np.asarray(part / np.where(whole > 0, whole, 1)).round(6)
