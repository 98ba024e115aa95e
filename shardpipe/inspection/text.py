"""The reports of `shardpipe inspect`, as lines for a terminal."""

import os
import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from shardpipe.codecs.table import CLIPS, codec_for, is_clip
from shardpipe.errors import abridge, describe
from shardpipe.inspection.wording import (
    MAX_LISTED,
    bucket_table,
    counted,
    frames_table,
    fullest,
    left_out_lines,
    next_change,
    size,
    source_table,
    table,
    timeline_table,
    waste_line,
)

MAX_LISTED_FIELDS = 30


def summary_lines(report: dict[str, Any]) -> Iterator[str]:
    total, shown = report["samples"], fullest(report)
    shards = counted(len(report["shards"]), "shard")
    yield report["stream"]
    yield ""
    yield f"{counted(total, 'sample')} in {shards}, {size(report['bytes'])}"
    fields = sorted(report["fields"].items(), key=lambda field: -field[1])
    yield from table([(e, f"{n:,}", f"{n / total:.1%}") for e, n in fields[:MAX_LISTED_FIELDS]])
    if rare := [extension for extension, _ in fields[MAX_LISTED_FIELDS:]]:
        yield f"  rarer fields: {abridge(rare, 5)}"
    yield f"  columns: {abridge(report['columns'], MAX_LISTED_FIELDS)}"
    for rows in filter(None, [timeline_table(report), source_table(report)]):
        yield from ("", *table(rows))

    yield ""
    span, used = "per epoch", counted(report["samples_used"], "sample")
    if any(entry["step"] == report["first_step"] > 0 for entry in report.get("timeline", ())):
        span = f"from step {report['first_step']:,} to the end of epoch {report['epoch']}"
    if report["visits"] != report["samples_used"]:
        used = f"{counted(report['visits'], 'visit')} to {used}"
    fillers = counted(report["fillers"], "filler")
    yield f"{counted(report['steps_per_epoch'], 'step')} {span}, with {used} and {fillers}"
    yield from next_change(report)
    yield from table(bucket_table(report, shown))
    if others := [bucket for bucket in report["buckets"] if bucket not in shown]:
        word = "smaller" if any(bucket["samples"] for bucket in others) else "empty"
        yield f"  {len(others):,} {word} bucket(s): {abridge([b['name'] for b in others], 6)}"
    if "waste" in report:
        yield waste_line(report["waste"])
    if by_frames := frames_table(report):
        yield from ("", "Frames by ratio", *table(by_frames))

    yield ""
    yield from _rank_lines(report)
    yield ""
    left_out = list(left_out_lines(report))
    yield "Left out" if left_out else "Nothing is left out."
    yield from (f"  {line}" for line in left_out)
    if report["advice"]:
        yield from ("", "Advice")
    for line in report["advice"]:
        yield from textwrap.wrap(line, 100, initial_indent="  - ", subsequent_indent="    ")


def step_lines(report: dict[str, Any]) -> Iterator[str]:
    yield report["stream"]
    yield f"Step {report['step']:,} is step {report['step_in_epoch']:,} of epoch {report['epoch']}."
    for batch in report["batches"]:
        yield from ("", f"rank {batch['rank']}, bucket {batch['bucket']}")
        rows = zip(batch["keys"], batch["shards"], batch["valid"], strict=True)
        yield from table([(k, os.path.basename(s), "" if v else "filler") for k, s, v in rows], 3)


def key_lines(report: dict[str, Any]) -> Iterator[str]:
    yield report["stream"]
    for sample in report["samples"]:
        yield from ("", f"{report['key']} in {sample['shard']}")
        members = sample["members"].items()
        yield from table([(e, _shape(e, m["shape"]), size(m["bytes"])) for e, m in members], 2)
        if sample["left_out"]:
            yield "It is left out: by --where, or for the reason that --left-out gives."
            continue
        if sample["visits"] != 1:
            yield f"Epoch {report['epoch']} has {counted(sample['visits'], 'visit')} to it."
        if not sample["visits"]:
            continue
        notes = [f"{sample['crop']:.1%} cropped"] * (sample["crop"] > 0)
        if sample.get("padding"):
            notes.append(f"{sample['padding']:.1%} padding")
        notes += ["enlarged"] * sample["enlarged"] + ["moved from its nearest"] * sample["moved"]
        notes += ["flipped"] * sample.get("flipped", False)
        yield ", ".join([f"Bucket {sample['bucket']}", *notes]) + "."
        yield (
            f"In epoch {report['epoch']} it comes at step {sample['step']:,} of the run, on rank "
            f"{sample['rank']}, in row {sample['row']} of its batch {sample['batch']}."
        )
    if more := report["matches"] - len(report["samples"]):
        yield from ("", f"{more:,} more sample(s) have this key.")


def rank_lines(report: dict[str, Any]) -> Iterator[str]:
    yield report["stream"]
    yield f"In epoch {report['epoch']}, rank {report['rank']} reads this many rows of each shard:"
    yield from table([(url, f"{count:,}") for url, count in report["shards"].items()])


def left_out_list(report: dict[str, Any]) -> Iterator[str]:
    yield report["stream"]
    yield from (describe(e["shard"], e["key"], e["reason"]) for e in report["left_out"])
    if report["unnamed"]:
        yield (
            f"The manifest counts, but does not name, {counted(report['unnamed'], 'sample')} that "
            "`index` excluded by key, or that `pack` or `precompute` skipped."
        )
    if report["by_the_view"]:
        yield f"--where, or a count of 0, leaves out {counted(report['by_the_view'], 'sample')}."
    if not (report["left_out"] or report["unnamed"] or report["by_the_view"]):
        yield "No sample is left out."


def _rank_lines(report: dict[str, Any]) -> Iterator[str]:
    steps, ranks = report["ranks"]["steps"], report["ranks"]["shards"]
    whole = steps == report["steps_per_epoch"]
    when = f"epoch {report['epoch']}" if whole else f"the first {counted(steps, 'step')}"
    yield f"Shards read in {when}, numbered from 0 (--rank R names all of one rank's)"
    rows = [
        (f"rank {rank}", counted(len(shards), "shard"), abridge(_runs(shards), 8))
        for rank, shards in enumerate(ranks[:MAX_LISTED])
    ]
    yield from table(rows, 3)
    if rest := list(map(len, ranks[MAX_LISTED:])):
        yield f"  {len(rest):,} more rank(s), with {min(rest):,} to {max(rest):,} shard(s) each"


def _runs(numbers: list[int]) -> list[str]:
    """[0, 1, 2, 5] as "0-2" and "5"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def _shape(extension: str, shape: list[int] | None) -> str:
    if not shape:
        return ""
    return (CLIPS if is_clip(extension) else codec_for(extension)).describe(tuple(shape))
