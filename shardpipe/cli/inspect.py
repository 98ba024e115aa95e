"""Show what a training run would do, from the index alone and through the real plan.

To look up a step, a key or a rank of a run, give the settings of that run.

examples:
  shardpipe inspect train.json --buckets 512 --batch-size 32 --world-size 8 --html report.html
  shardpipe inspect train.json --buckets 512 --batch-size 32 --world-size 8 --step 4120
  shardpipe inspect train.json --buckets 640 --crop letterbox --html report.html
  shardpipe inspect clips.json --buckets 256 --frames 17,33 --fps 16 --batch-size 256x17:8,256x33:4
  shardpipe inspect text.json --by npy --edges 128,256,512,1024 --budget 8192
"""

import argparse
from pathlib import Path
from typing import Any

from shardpipe.cli import inspect_text
from shardpipe.cli.buckets import parse_batch_size
from shardpipe.cli.common import add_json_flag, at_least, progress, show
from shardpipe.cli.source import add_source_arguments, source_arguments
from shardpipe.errors import ShardpipeError, log, printable
from shardpipe.inspection.wording import counted
from shardpipe.manifest.location import origin_of
from shardpipe.storage.address import redact
from shardpipe.storage.cache.folder import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    group = parser.add_argument_group("the run, as in TrainStream")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--batch-size",
        type=parse_batch_size,
        default=32,
        metavar="N",
        help="on one rank (default: 32); for each tier: 256:64,512:16; with frames: "
        "256x1:64,256x17:8",
    )
    add("--budget", type=at_least(1), metavar="N", help="with --edges: batches of N // edge rows")
    add = group.add_argument
    add("--world-size", type=at_least(1), default=1, metavar="N", help="(default: 1)")
    add(
        "--global-batch-size", type=parse_batch_size, metavar="N", help="with gradient accumulation"
    )
    add("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    add("--shuffle", choices=("blocks", "full"), help="(default: blocks)")
    add("--no-sync-buckets", action="store_true", help="each rank's batch picks its own bucket")

    group = parser.add_argument_group("what to show")
    add = group.add_mutually_exclusive_group().add_argument
    add("--step", type=at_least(0), metavar="N", help="a step's keys; the run's first is 0")
    add("--key", metavar="K", help="a sample, and the step at which it comes")
    add("--rank", type=at_least(0), metavar="R", help="every shard that a rank reads in an epoch")
    add("--left-out", action="store_true", help="every sample that is left out, and why")
    add("--html", metavar="FILE.html", help="also write a page with charts and contact sheets")
    add = group.add_argument
    add("--epoch", type=at_least(0), metavar="N", help="the one to show (default: 0)")
    add(
        "--thumbnails",
        type=at_least(0),
        default=12,
        metavar="N",
        help="on each contact sheet (default: 12); with 0, no shard is read",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    if options.html and "://" in options.html:
        raise ShardpipeError("The page is a local file, not a URL. Copy it there afterwards.")
    if options.html and not options.html.lower().endswith((".html", ".htm")):
        raise ShardpipeError(f"A page's name ends in .html, and {redact(options.html)} does not.")
    if options.step is not None and options.epoch is not None:
        raise ShardpipeError("--step counts from the start of the run, so it takes no --epoch.")
    arguments, code = _stream_arguments(options)

    # These bring in torch, which neither --help nor a mistake above should wait for.
    from shardpipe.inspection import lookup, page, sheets, summary
    from shardpipe.inspection.dry_run import DryRun

    dry_run = DryRun(options.epoch or 0, options.world_size, **arguments)
    stream = {"stream": code}
    if options.step is not None:
        show(
            stream | lookup.step_report(dry_run, options.step),
            options.json,
            inspect_text.step_lines,
        )
    elif options.key is not None:
        show(stream | lookup.key_report(dry_run, options.key), options.json, inspect_text.key_lines)
    elif options.rank is not None:
        with progress(dry_run.steps, "steps") as bar:
            report = stream | lookup.rank_report(dry_run, options.rank, bar.update)
        show(report, options.json, inspect_text.rank_lines)
    elif options.left_out:
        show(stream | lookup.left_out_report(dry_run), options.json, inspect_text.left_out_list)
    else:
        report = stream | summary.summary(dry_run)
        if options.html:
            chosen = sheets.picks(dry_run, options.thumbnails)
            with progress(sum(map(len, chosen.values())), "pictures") as bar:
                tiles = sheets.sheets(dry_run, chosen, bar.update)
            with replacing(Path(options.html).expanduser()) as file:
                file.write(page.page(dry_run, report, tiles))
        show(report, options.json, inspect_text.summary_lines)
        if options.html:
            log.info(printable(f"Wrote {options.html}."))
    return 0


def _stream_arguments(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Also as code, so that a setting that differs from those of a real run stands out."""
    source, buckets = source_arguments(options)
    given = source | {
        "batch_size": _batch_size(options),
        "global_batch_size": options.global_batch_size,
        "seed": options.seed,
        "shuffle": options.shuffle,
        "sync_buckets": False if options.no_sync_buckets else None,
    }
    arguments = {name: value for name, value in given.items() if value is not None}
    spelt = {name: repr(value) for name, value in arguments.items()} | {"buckets": buckets}
    del spelt["source"]
    public = str(origin_of(options.manifest) or options.manifest)  # no password or signature
    code = ", ".join([repr(public), *(f"{name}={value}" for name, value in spelt.items())])
    return arguments, f"TrainStream({code}) on {counted(options.world_size, 'rank')}"


def _batch_size(options: argparse.Namespace) -> Any:
    if options.budget is None:
        return options.batch_size
    if not options.edges or min(options.edges) <= 0 or max(options.edges) > options.budget:
        raise ShardpipeError("--budget needs --edges, each above 0 and at most the budget.")
    return {edge: int(options.budget // edge) for edge in sorted(options.edges)}
