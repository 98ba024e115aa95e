"""A dry run's counts, as the JSON that `shardpipe inspect` prints."""

from typing import Any

import numpy as np

from shardpipe.inspection.advice import advice
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.lookup import samples_by_shard
from shardpipe.inspection.waste import waste
from shardpipe.plan.population import CHUNK, tally

MAX_WALKED_ROWS = 1 << 19  # to see which shards the ranks read; the rest needs no walk


def summary(run: DryRun) -> dict[str, Any]:
    manifest, buckets = run.manifest, _buckets(run)
    rows = max(run.plan.step_size.sizes) * run.plan.step_size.lanes
    steps = run.epoch_steps()[: max(1, MAX_WALKED_ROWS // max(rows, 64))]
    report: dict[str, Any] = {
        "samples": len(manifest),
        "samples_used": len(run.population),
        "shards": [shard.url for shard in manifest.shards],
        "bytes": sum(shard.size for shard in manifest.shards),
        "fields": {extension: len(field.size) for extension, field in manifest.fields.items()},
        "epoch": run.epoch,
        "steps_per_epoch": run.steps,
        "batches_per_step": run.batches_per_step,
        "fillers": sum(bucket["fillers"] for bucket in buckets),
        "buckets": buckets,
        "left_out": {
            "by_the_stream": run.selection.left_out,
            "by_the_index": manifest.head["left_out"],
            "by_key": manifest.head.get("excluded", 0),
            "joins": manifest.head.get("joins", {}),
            "ignored_files": manifest.head["ignored"],
        },
        "ranks": {
            "steps": len(steps),
            "shards": [np.flatnonzero(row).tolist() for row in samples_by_shard(run, steps)],
        },
    }
    if run.population.edges:
        report["waste"] = waste(run, buckets)
    return {**report, "advice": list(advice(run, report))}


def _buckets(run: DryRun) -> list[dict[str, Any]]:
    fates, sizes, batch = run.fates, run.borders.sizes, run.borders.batch
    count, buckets = len(sizes), run.population.buckets
    tiers = buckets.tiers if buckets else run.population.edges
    lost, worst = np.zeros(count), np.zeros(count, np.float32)
    for start in range(0, len(fates.bucket), CHUNK):
        bucket, loss = fates.bucket[start : start + CHUNK], fates.loss[start : start + CHUNK]
        lost += np.bincount(bucket, loss, count)
        np.maximum.at(worst, bucket, loss)

    fillers = -sizes % batch
    for _, (number, _, valid) in run.step(run.epoch_steps()[-1]):
        # With a bucket for each rank, the last step may have more ranks than batches.
        if run.plan.step_size.lanes > 1 and not valid.any():
            fillers[number] += len(valid)
    losses = {
        f"mean_{run.loss}": (lost / np.maximum(sizes, 1)).round(6),
        f"worst_{run.loss}": worst.astype(float).round(6),
    }
    columns = {
        "samples": sizes,
        "share": sizes / sizes.sum(),
        "fillers": fillers,
        **(losses if run.loss else {}),
        "enlarged": tally(fates.bucket[fates.enlarged], count),
        "moved": tally(fates.bucket[fates.moved], count),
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
