"""The reports of `shardpipe inspect`, as lines for a terminal."""

import os
import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from shardpipe.codecs.table import listed_codec
from shardpipe.errors import abridge, describe
from shardpipe.inspection.tables import (
    MAX_LISTED,
    bucket_table,
    format_count,
    format_size,
    format_table,
    frames_table,
    fullest_buckets,
    left_out_lines,
    length_lines,
    next_change_lines,
    source_table,
    timeline_table,
)

MAX_LISTED_FIELDS = 30


def summary_lines(report: dict[str, Any]) -> Iterator[str]:
    total, shown = report["samples"], fullest_buckets(report)
    shards = format_count(len(report["shards"]), "shard")
    yield report["stream"]
    yield ""
    yield f"{format_count(total, 'sample')} in {shards}, {format_size(report['bytes'])}"
    fields = sorted(report["fields"].items(), key=lambda field: -field[1])
    yield from format_table(
        [(e, f"{n:,}", f"{n / total:.1%}") for e, n in fields[:MAX_LISTED_FIELDS]]
    )
    if rare := [extension for extension, _ in fields[MAX_LISTED_FIELDS:]]:
        yield f"  rarer fields: {abridge(rare, 5)}"
    yield f"  columns: {abridge(report['columns'], MAX_LISTED_FIELDS)}"
    for rows in filter(None, [timeline_table(report), source_table(report)]):
        yield from ("", *format_table(rows))

    yield ""
    span, used = "per epoch", format_count(report["samples_used"], "sample")
    if any(entry["step"] == report["first_step"] > 0 for entry in report.get("timeline", ())):
        span = f"from step {report['first_step']:,} to the end of epoch {report['epoch']}"
    if report["visits"] != report["samples_used"]:
        used = f"{format_count(report['visits'], 'visit')} to {used}"
    fillers = format_count(report["fillers"], "filler")
    yield f"{format_count(report['steps_per_epoch'], 'step')} {span}, with {used} and {fillers}"
    yield from next_change_lines(report)
    yield from format_table(bucket_table(report, shown))
    if others := [bucket for bucket in report["buckets"] if bucket not in shown]:
        word = "smaller" if any(bucket["samples"] for bucket in others) else "empty"
        yield f"  {len(others):,} {word} bucket(s): {abridge([b['name'] for b in others], 6)}"
    yield from length_lines(report)
    if by_frames := frames_table(report):
        yield from ("", "Frames by ratio", *format_table(by_frames))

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
        columns = [batch["keys"], list(map(os.path.basename, batch["shards"]))]
        if "packs" in batch:
            columns.append([f"pack {pack}" for pack in batch["packs"]])
            columns.append([format_count(length, "token") for length in batch["lengths"]])
        columns.append(["" if valid else "filler" for valid in batch["valid"]])
        yield from format_table(list(zip(*columns, strict=True)), 3)


def key_lines(report: dict[str, Any]) -> Iterator[str]:
    yield report["stream"]
    for sample in report["samples"]:
        yield from ("", f"{report['key']} in {sample['shard']}")
        members = sample["members"].items()
        yield from format_table(
            [(e, _format_shape(e, m["shape"]), format_size(m["bytes"])) for e, m in members], 2
        )
        if sample["left_out"]:
            yield "It is left out: by --where, or for the reason that --left-out gives."
            continue
        if sample["visits"] != 1:
            yield f"Epoch {report['epoch']} has {format_count(sample['visits'], 'visit')} to it."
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
    yield from format_table([(url, f"{count:,}") for url, count in report["shards"].items()])


def left_out_list(report: dict[str, Any]) -> Iterator[str]:
    yield report["stream"]
    yield from (describe(e["shard"], e["key"], e["reason"]) for e in report["left_out"])
    unnamed, unviewed = (format_count(report[n], "sample") for n in ("unnamed", "by_the_view"))
    if report["unnamed"]:
        yield (
            f"The manifest counts, but does not name, {unnamed} that `index` excluded by key, or "
            "that `pack` or `precompute` skipped."
        )
    if report["by_the_view"]:
        yield f"--where, or a count of 0, leaves out {unviewed}."
    if not (report["left_out"] or report["unnamed"] or report["by_the_view"]):
        yield "No sample is left out."


def _rank_lines(report: dict[str, Any]) -> Iterator[str]:
    steps, ranks = report["ranks"]["steps"], report["ranks"]["shards"]
    whole = steps == report["steps_per_epoch"]
    when = f"epoch {report['epoch']}" if whole else f"the first {format_count(steps, 'step')}"
    yield f"Shards read in {when}, numbered from 0 (--rank R names all of one rank's)"
    rows = [
        (f"rank {rank}", format_count(len(shards), "shard"), abridge(_format_ranges(shards), 8))
        for rank, shards in enumerate(ranks[:MAX_LISTED])
    ]
    yield from format_table(rows, 3)
    if rest := list(map(len, ranks[MAX_LISTED:])):
        yield f"  {len(rest):,} more rank(s), with {min(rest):,} to {max(rest):,} shard(s) each"


def _format_ranges(numbers: list[int]) -> list[str]:
    """[0, 1, 2, 5] as "0-2" and "5"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def _format_shape(extension: str, shape: list[int] | None) -> str:
    if not shape:
        return ""
    return listed_codec(extension).describe(tuple(shape))
