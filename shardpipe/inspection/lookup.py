"""One step, one sample or one rank of a dry run, or all that it leaves out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, printable
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.losses import cut_off
from shardpipe.manifest.packed import DAMAGED
from shardpipe.plan.draws import Ints

MAX_MATCHES = 20  # samples that share a key
STRIDE = 256  # steps at a time


def step_report(run: DryRun, step: int) -> dict[str, Any]:
    batches = []
    for rank, (bucket, samples, valid) in run.step(step):
        rows = run.rows(samples)
        batches.append(
            {
                "rank": rank,
                "bucket": run.bucket_name(bucket),
                "keys": [row.key for row in rows],
                "shards": [row.url for row in rows],
                "valid": valid.tolist(),
            }
        )
    batches.sort(key=lambda batch: batch["rank"])
    epoch, within = divmod(step, run.steps)
    return {"step": step, "epoch": epoch, "step_in_epoch": within, "batches": batches}


def key_report(run: DryRun, key: str) -> dict[str, Any]:
    """Shards may use the same key, so there can be several samples."""
    found = run.manifest.find(key).tolist()
    if not found:
        example = run.manifest.keys(np.zeros(1, np.int64))[0]
        raise ShardpipeError(
            printable(f'No sample has the key "{key}". A key has no extension, as "{example}".')
        )
    samples = [_sample(run, number) for number in found[:MAX_MATCHES]]
    return {"key": key, "epoch": run.epoch, "matches": len(found), "samples": samples}


def rank_report(run: DryRun, rank: int, tick: Callable[[int], object]) -> dict[str, Any]:
    if rank >= run.world_size:
        raise ShardpipeError(
            f"--rank {rank} is outside --world-size {run.world_size}: ranks count from 0."
        )
    counts = samples_by_shard(run, run.epoch_steps(), tick)[rank].tolist()
    shards = {shard.url: n for shard, n in zip(run.manifest.shards, counts, strict=True) if n}
    return {"rank": rank, "epoch": run.epoch, "shards": shards}


def left_out_report(run: DryRun) -> dict[str, Any]:
    """A key of None stands for the rest of a broken shard."""
    manifest, head = run.manifest, run.manifest.head
    entries = [
        {"shard": fault["shard"], "key": fault["key"], "reason": fault["cause"], "by": "index"}
        for fault in head["left_out"]
    ]
    for reason, refused in run.refused:
        samples = refused.astype(np.int64)
        places = zip(manifest.shard_numbers(samples).tolist(), manifest.keys(samples), strict=True)
        entries += [
            {"shard": manifest.shards[shard].url, "key": key, "reason": reason, "by": "stream"}
            for shard, key in places
        ]
    unnamed = head.get("excluded", 0) + head["ignored"].get(DAMAGED, {}).get("count", 0)
    return {"left_out": entries, "unnamed": unnamed}


def samples_by_shard(run: DryRun, steps: range, tick: Callable[[int], object] = int) -> Ints:
    """[rank, shard]: the rows that are read in some steps, fillers included."""
    counts = np.zeros((run.world_size, len(run.manifest.shards)), np.uint32)
    for start in range(0, len(steps), STRIDE):
        ranks, samples = run.rows_by_rank(some := steps[start : start + STRIDE])
        np.add.at(counts, (ranks, run.manifest.shard_numbers(run.stored(samples))), np.uint32(1))
        tick(len(some))
    return counts


def _sample(run: DryRun, stored: int) -> dict[str, Any]:
    manifest, one = run.manifest, np.array([stored])
    members = {}
    for extension, field in manifest.fields.items():
        if (row := field.rows(one)[0]) >= 0:
            shape = () if field.shape is None else manifest.shape(field.shape[row])
            members[extension] = {"bytes": int(field.size[row]), "shape": list(shape) or None}
    facts = {"shard": manifest.shards[manifest.shard_numbers(one)[0]].url, "members": members}
    if (sample := run.selected(stored)) is None:
        return {**facts, "left_out": True}

    step, fates = run.step_of(sample), run.fates
    number, rank, row = next(
        (number, rank, row)
        for number, (rank, batch) in enumerate(run.step(step))
        for row in np.flatnonzero((batch.samples == sample) & batch.valid).tolist()
    )
    return {
        **facts,
        "left_out": False,
        "bucket": run.bucket_name(fates.bucket[sample]),
        **_fit(run, sample),
        "enlarged": bool(fates.enlarged[sample]),
        "moved": bool(fates.moved[sample]),
        "step": step,
        "step_in_epoch": step % run.steps,
        "rank": rank,
        "batch": number // run.world_size,  # of the rank's in this step
        "row": row,
    }


def _fit(run: DryRun, sample: int) -> dict[str, Any]:
    """The sample's crop or padding in this epoch, and its flip if the run has any."""
    facts: dict[str, Any] = {"crop": 0.0}
    if run.loss:
        facts[run.loss] = round(float(run.fates.loss[sample]), 6)
    if run.crops_picture:
        geometry = run.geometry(sample, run.rows(np.array([sample]))[0])
        if not run.loss:
            facts["crop"] = round(cut_off(geometry), 6)
        if run.recipe.flip:
            facts["flipped"] = geometry.flipped
    return facts
