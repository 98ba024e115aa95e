"""One step, one sample or one rank of a dry run, or all that it leaves out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError, printable
from shardpipe.inspection.dry_run import DryRun, Outcomes, TrainRun
from shardpipe.inspection.losses import share_cut_off
from shardpipe.manifest.format import DAMAGED
from shardpipe.manifest.keys import KeyIndex
from shardpipe.manifest.view import View

MAX_MATCHES = 20  # samples that share a key
STRIDE = 256  # steps at a time


def step_report(run: DryRun, step: int) -> dict[str, Any]:
    batches: list[dict[str, Any]] = []
    packs = run.packs(step)
    for number, (rank, (bucket, samples, valid)) in enumerate(run.step(step)):
        rows = run.rows(samples)
        batches.append(
            {
                "rank": rank,
                "bucket": run.bucket_name(bucket),
                "keys": [row.key for row in rows],
                "shards": [row.url for row in rows],
                **({"sources": [row.source for row in rows]} if rows[0].source else {}),
                "valid": valid.tolist(),
            }
        )
        if packs:
            lengths = run.population.lengths(samples % len(run.population))
            batches[-1] |= {"packs": packs[number].tolist(), "lengths": lengths.tolist()}
    batches.sort(key=lambda batch: batch["rank"])
    within = step - run.first_of_epoch
    return {"step": step, "epoch": run.epoch, "step_in_epoch": within, "batches": batches}


def key_report(run: TrainRun, key: str) -> dict[str, Any]:
    """For a run of one manifest. Shards may use the same key, so there can be several samples."""
    (manifest,) = run.manifests
    found = KeyIndex(manifest).find([key])[1].tolist()
    if not found:
        example = manifest.keys(np.zeros(1, np.int64))[0]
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
    counts = samples_by_shard(run, run.steps, tick)[rank].tolist()
    urls = (shard.url for manifest in run.manifests for shard in manifest.shards)
    shards = {url: count for url, count in zip(urls, counts, strict=True) if count}
    return {"rank": rank, "epoch": run.epoch, "shards": shards}


def left_out_report(view: View, refusals: list[tuple[str, Ints]]) -> dict[str, Any]:
    """`refusals` are a stream's, by reason. A key of None stands for the rest of a broken shard."""
    manifest, head = view.manifest, view.manifest.head
    entries = [
        {"shard": fault["shard"], "key": fault["key"], "reason": fault["cause"], "by": "index"}
        for fault in head["left_out"]
    ]
    for reason, refused in refusals:
        samples = refused.astype(np.int64)
        places = zip(manifest.shard_numbers(samples).tolist(), manifest.keys(samples), strict=True)
        entries += [
            {"shard": manifest.shards[shard].url, "key": key, "reason": reason, "by": "stream"}
            for shard, key in places
        ]
    unnamed = head.get("excluded", 0) + head["ignored"].get(DAMAGED, {}).get("count", 0)
    return {"left_out": entries, "unnamed": unnamed, "by_the_view": view.unselected}


def samples_by_shard(run: DryRun, steps: range, tick: Callable[[int], object] = int) -> Ints:
    """[rank, shard]: the rows that are read in some steps, padding rows included."""
    counts = np.zeros((run.world_size, sum(len(m.shards) for m in run.manifests)), np.uint32)
    for start in range(0, len(steps), STRIDE):
        ranks, visits = run.rows_by_rank(some := steps[start : start + STRIDE])
        np.add.at(counts, (ranks, run.shard_numbers(visits)), np.uint32(1))
        tick(len(some))
    return counts


def _sample(run: TrainRun, stored: int) -> dict[str, Any]:
    (manifest,), one = run.manifests, np.array([stored])
    members = {}
    for extension, field in manifest.fields.items():
        if (row := field.rows(one)[0]) >= 0:
            shape = () if field.shape is None else manifest.shape(field.shape[row])
            members[extension] = {"bytes": int(field.size[row]), "shape": list(shape) or None}
    facts = {"shard": manifest.shards[manifest.shard_numbers(one)[0]].url, "members": members}
    if not len(selected := run.parts[0].selection.view.indexes(one)):
        return {**facts, "left_out": True}
    visits = np.flatnonzero(run.outcomes.visit % len(run.population) == selected[0])
    facts |= {"left_out": False, "visits": len(visits)}
    if not len(visits):
        return facts

    step, index = min((run.step_of(index), index) for index in visits[:MAX_MATCHES].tolist())
    outcome = run.outcomes.at(np.array([index]))
    number, rank, row = next(
        (number, rank, row)
        for number, (rank, batch) in enumerate(run.step(step))
        for row in np.flatnonzero((batch.samples == outcome.visit) & batch.valid).tolist()
    )
    return {
        **facts,
        "bucket": run.bucket_name(outcome.bucket[0]),
        **_fit(run, int(selected[0]), outcome),
        "enlarged": outcome.enlarged.item(),
        "moved": outcome.moved.item(),
        "step": step,
        "step_in_epoch": step - run.first_of_epoch,
        "rank": rank,
        "batch": number // run.world_size,  # of the rank's in this step
        "row": row,
    }


def _fit(run: DryRun, sample: int, outcome: Outcomes) -> dict[str, Any]:
    """The crop or padding of one visit, and its flip if the run has any."""
    facts: dict[str, Any] = {"crop": 0.0}
    if run.loss:
        facts[run.loss] = round(outcome.loss.item(), 6)
    if (part := run.parts[0]).crops_picture:
        geometry = part.geometry(sample, outcome.bucket.item(), run.rows(outcome.visit)[0].seed)
        if not run.loss:
            facts["crop"] = round(share_cut_off(geometry), 6)
        if run.recipe.flip:
            facts["flipped"] = geometry.flipped
    return facts
