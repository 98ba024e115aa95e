"""The tables and lines of a summary that the terminal and the page both show."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from shardpipe.errors import abridge, describe, printable
from shardpipe.manifest.format import DAMAGED, TABLE_JOIN

MAX_LISTED = 10  # of faults and of ranks

_COLUMNS = {
    "samples": "{:,}",
    "share": "{:.1%}",
    "fillers": "{:,}",
    "mean_crop": "{:.1%}",
    "worst_crop": "{:.1%}",
    "mean_padding": "{:.1%}",
    "worst_padding": "{:.1%}",
    "enlarged": "{:,}",
    "moved": "{:,}",
    "waste": "{:.1%}",
}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def explain_undecoded_videos(extensions: list[str]) -> str:
    return (
        f"The clips ({abridge(extensions)}) stay bytes, and are not decoded. To decode them, pass "
        "--frames 17,33, or in a stream a Video field."
    )


def left_out_total(report: dict[str, Any]) -> str:
    """By the stream, the index and `pack`. Nobody knows how many a broken shard has lost."""
    left_out = report["left_out"]
    damaged = {(fault["shard"], fault["key"]) for fault in left_out["by_the_index"]}
    named = sum(key is not None for _, key in damaged)
    count = report["samples"] - report["samples_used"] + named + left_out["by_key"]
    count += left_out["by_the_view"]
    count += left_out["ignored_files"].get(DAMAGED, {}).get("count", 0)
    return f"{count:,}{'+' * (named < len(damaged))}"


def bucket_totals(report: dict[str, Any]) -> dict[str, Any]:
    """All buckets as one."""
    buckets = report["buckets"]
    total: dict[str, Any] = {"name": "total", "tier": ""}
    for name in _COLUMNS.keys() & buckets[0].keys():
        if name.startswith("mean_"):
            total[name] = sum(bucket[name] * bucket["share"] for bucket in buckets)
        else:
            total[name] = (max if name.startswith("worst_") else sum)(b[name] for b in buckets)
    return total | ({"waste": report["waste"]["total"]} if "waste" in report else {})


def bucket_table(report: dict[str, Any], buckets: list[dict[str, Any]]) -> list[list[str]]:
    """A head, a row for each of `buckets`, and the totals. Crops are shown where there are any."""
    tiers = {bucket["tier"] for bucket in report["buckets"]}
    forms = {"name": "{}", **({"tier": "{}"} if len(tiers) > 1 else {})}
    forms |= {name: form for name, form in _COLUMNS.items() if name in report["buckets"][0]}
    names = list(forms)[: 4 if tiers == {None} else None]
    if "waste" in report:
        names = [name for name in names if name not in ("tier", "enlarged")]
    rows = [
        [forms[name].format(row[name]) for name in names]
        for row in (*buckets, bucket_totals(report))
    ]
    return [["bucket", *(name.replace("_", " ") for name in names[1:])], *rows]


def frames_table(report: dict[str, Any]) -> list[list[str]]:
    """The samples of each size, from tallest to widest, by frame count. Empty with no frames."""
    buckets = [bucket for bucket in report["buckets"] if bucket["samples"] and "frames" in bucket]
    counts = sorted({bucket["frames"] for bucket in buckets})
    cells: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for bucket in sorted(buckets, key=lambda b: (b["shape"][1] / b["shape"][0], b["shape"])):
        cells[bucket["shape"][0], bucket["shape"][1]][bucket["frames"]] += bucket["samples"]
    rows = [(f"{w}x{h}", f"{w / h:.2f}", own) for (h, w), own in cells.items()]
    rows.append(("total", "", sum(cells.values(), Counter[int]())))
    head = ["size", "ratio", *(format_count(count, "frame") for count in counts)]
    body = ([size, ratio, *(f"{own[n]:,}" for n in counts)] for size, ratio, own in rows)
    return [head, *body] if buckets else []


def source_table(report: dict[str, Any]) -> list[list[str]]:
    """Empty unless the source is a Mix."""
    rows = [
        [own["name"], f"{own['samples']:,}", f"{own['visits']:,}", f"{own['share']:.1%}"]
        for own in report.get("sources", ())
    ]
    return rows and [["source", "samples", "visits", "share"], *rows]


def timeline_table(report: dict[str, Any]) -> list[list[str]]:
    """Empty unless the source is a Timeline."""
    rows = []
    for own in report.get("timeline", ()):
        sources, visits = own["sources"], own["visits"]
        shares = [f"{name} {quota / visits:.0%}" for name, quota in sources.items()]
        name = abridge(shares if len(shares) > 1 else list(sources))
        rows.append([name, f"{own['step']:,}", f"{own['samples']:,}", f"{visits:,}"])
    return rows and [["entry", "from step", "samples", "visits an epoch"], *rows]


def next_change_lines(report: dict[str, Any]) -> Iterator[str]:
    """A line if a timeline's next entry begins before the steps of the report are over."""
    first, count = report["first_step"], report["steps_per_epoch"]
    steps = (own["step"] for own in report.get("timeline", ()) if own["step"] > first)
    if (step := next(steps, first + count)) < first + count:
        yield (
            f"These counts are of the present entry, as if it lasted to the end of the epoch. The "
            f"next one takes over at step {step:,}."
        )


def length_lines(report: dict[str, Any]) -> Iterator[str]:
    """What is wasted and filled, where samples are grouped or packed by their length."""
    if waste := report.get("waste"):
        yield (
            f"With each row as long as its edge, {waste['total']:.1%} is waste: "
            f"{waste['padding']:.1%} from the edges, {waste['remainders']:.1%} from whole batches."
        )
    if fill := report.get("fill"):
        yield (
            f"The samples fill {fill['share']:.1%} of the budget: {fill['budget']:,} a "
            f"{fill['unit']}, with {fill['count']:,} of those on all ranks."
        )


def fullest_buckets(report: dict[str, Any], most: int = 100) -> list[dict[str, Any]]:
    """The buckets that are worth a row, in their own order."""
    used = sorted((b for b in report["buckets"] if b["samples"]), key=lambda b: -b["samples"])
    return sorted(used[:most], key=lambda bucket: bucket["number"])


def left_out_lines(report: dict[str, Any]) -> Iterator[str]:
    left_out = report["left_out"]
    yield from left_out["by_the_stream"]
    if faults := left_out["by_the_index"]:
        yield f"Skipped by `index`, `precompute` or `windows`, {len(faults):,} in all:"
        yield from (f"  {describe(f['shard'], f['key'], f['cause'])}" for f in faults[:MAX_LISTED])
        if len(faults) > MAX_LISTED:
            yield "  and more, which --left-out lists"
    if left_out["by_the_view"]:
        yield f"The view leaves out {format_count(left_out['by_the_view'], 'sample')}."
    if left_out["by_key"]:
        yield f"The index excluded {format_count(left_out['by_key'], 'sample')} by key."
    for name, unmatched in left_out["joins"].items():
        for what, note in unmatched.items():
            if note["count"]:
                joined = name.capitalize() if name == TABLE_JOIN else f'The column "{name}"'
                yield f"{joined}, {what}: {note['count']:,}, such as {note['first'][0]}"
    for why, note in left_out["ignored_files"].items():
        yield f"Ignored {why}: {note['count']:,}, such as {note['first']}"


def format_size(count: float) -> str:
    text = tqdm.format_sizeof(count, "B") if count >= 1000 else f"{count:.0f}B"
    return re.sub(r"(?=[a-zA-Z])", " ", text, count=1)


def format_table(rows: Sequence[Sequence[object]], left: int = 1) -> list[str]:
    """Aligned columns: the first `left` of them to the left, and the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{{:{'<' if i < left else '>'}{width}}}" for i, width in enumerate(widths)]
    return [("  " + "  ".join(forms).format(*row)).rstrip() for row in cells]
