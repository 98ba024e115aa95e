"""Show what a training run would do, from the index alone and through the real plan.

It reports what a TrainStream would do with one manifest, and needs the shards only for
thumbnails. For any other stream, use stream.report(). To look up a step, a key or a rank of a run,
give the settings of that run. The answers hold if it never changed its data, buckets or global
batch size.

examples:
  shardpipe inspect train.json --buckets 512 --batch-size 32 --world-size 8 --html report.html
  shardpipe inspect train.json --buckets 512 --batch-size 32 --world-size 8 --step 4120
  shardpipe inspect train.json --buckets 640 --crop letterbox --html report.html
  shardpipe inspect clips.json --buckets 256 --frames 17,33 --fps 16 --batch-size 256x17:8,256x33:4
  shardpipe inspect text.json --by npy --edges 128,256,512,1024 --budget 8192
  shardpipe inspect chats.json --by npy --budget 8192 --field npy=npy --field 'images=*.jpg' \\
      --crop 'NativeSize(28)'
"""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from shardpipe.cli.common import add_json_flag, at_least, progress, show
from shardpipe.cli.stream_flags import (
    add_source_arguments,
    parse_batch_size,
    source_arguments,
)
from shardpipe.dataset.condition import filter_or_refuse
from shardpipe.dataset.windows import cut_view
from shardpipe.errors import ShardpipeError, log, printable
from shardpipe.inspection import text
from shardpipe.inspection.tables import format_count
from shardpipe.manifest.location import origin_of
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import View
from shardpipe.plan.packs import Packs
from shardpipe.plan.position import Position
from shardpipe.storage.address import safe_repr
from shardpipe.storage.reader import Reader

if TYPE_CHECKING:
    from shardpipe.arrays import Ints
    from shardpipe.inspection.report import DryRuns

DEFAULT_BATCH_SIZE = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "docs/reference/commands.md explains the output."
    add_source_arguments(parser)
    group = parser.add_argument_group("the run, as in TrainStream")
    add = group.add_argument
    add(
        "--batch-size",
        type=parse_batch_size,
        metavar="N",
        help=f"on one rank (default: {DEFAULT_BATCH_SIZE}, or 1 pack); for each tier: "
        "256:64,512:16; with frames: 256x1:64,256x17:8",
    )
    add(
        "--budget",
        type=at_least(1),
        metavar="N",
        help="the tokens of a pack, from --by and the images under NativeSize; or with --edges, "
        "in place of --batch-size: batches of N // edge rows",
    )
    add("--world-size", type=at_least(1), default=1, metavar="N", help="ranks (default: 1)")
    add(
        "--global-batch-size",
        type=parse_batch_size,
        metavar="N",
        help="the samples of one step on all ranks, with gradient accumulation",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the order and the crops (default: 0)")
    add(
        "--shuffle",
        choices=("blocks", "full"),
        help="in blocks of neighbours (the default), or sample by sample",
    )
    add("--no-sync-buckets", action="store_true", help="each rank's batch picks its own bucket")

    group = parser.add_argument_group("what to show")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--step",
        type=at_least(0),
        metavar="N",
        help="each rank's keys and shards at a global step, counted from 0 across all epochs",
    )
    add(
        "--key",
        metavar="K",
        help="a sample's members, bucket and crop, and the step at which it comes",
    )
    add("--rank", type=at_least(0), metavar="R", help="every shard that a rank reads in an epoch")
    add("--left-out", action="store_true", help="every sample that is left out, and why")
    add = group.add_argument
    add("--html", metavar="FILE.html", help="also write a page with charts and thumbnails")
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
    if options.step is not None and options.epoch is not None:
        raise ShardpipeError("--step counts from the start of the run, so it takes no --epoch.")
    if options.html and (options.key is not None or options.rank is not None or options.left_out):
        raise ShardpipeError("--html is not allowed with --key, --rank or --left-out.")
    arguments, code = _stream_arguments(options)

    # Neither --help nor a mistake above should wait for these.
    from shardpipe.inspection import lookup
    from shardpipe.inspection.dry_run import TrainRun
    from shardpipe.inspection.report import Report, page_path

    page = options.html and page_path(options.html)
    runs, refusals = _plan_runs(options, **arguments)
    (manifest,), stream = runs.present.manifests, {"stream": code}
    report = Report(runs, code, lambda: Reader.for_shards(manifest.shards))
    if page:
        report.html(page, step=options.step, thumbnails=options.thumbnails)
    if options.step is not None:
        show(report.step(options.step), options.json, text.step_lines)
    elif options.key is not None:
        found = lookup.key_report(cast(TrainRun, runs.present), options.key)
        show(stream | found, options.json, text.key_lines)
    elif options.rank is not None:
        with progress(len(runs.present.steps), "steps") as bar:
            found = lookup.rank_report(runs.present, options.rank, bar.update)
        show(stream | found, options.json, text.rank_lines)
    elif options.left_out:
        found = lookup.left_out_report(runs.present.parts[0].selection.given, refusals)
        show(stream | found, options.json, text.left_out_list)
    else:
        show(report.summary, options.json, text.summary_lines)
    if page:
        log.info(printable(f"Wrote {options.html}."))
    return 0


def _plan_runs(
    options: argparse.Namespace,
    source: str,
    buckets: Any = None,
    fields: Any = None,
    crop: Any = "center",
    flip: bool = False,
    **order: Any,
) -> "tuple[DryRuns, list[tuple[str, Ints]]]":
    """As a `TrainStream` would, but it looks for no shard. Also why samples are left out."""
    from shardpipe.inspection.report import DryRuns
    from shardpipe.schedule.source import TrainSource
    from shardpipe.stream.parts import StreamParts

    parts = StreamParts(buckets=buckets, fields=fields, crop=crop, flip=flip, on_error="skip")
    refusals = []
    view = View(Manifest(source))
    if options.windows is not None:
        view = cut_view(view, **options.windows)
    view = filter_or_refuse(view, options.where)
    selection = parts.select(view, lambda *refusal: refusals.append(refusal))
    recipe = replace(parts.recipe, fields=selection.decoded_as)
    planned, start = TrainSource(selection, **order), Position(options.epoch or 0)
    return DryRuns(planned, recipe, options.world_size, start, options.budget), refusals


def _stream_arguments(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Also as code, so that a setting that differs from those of a real run stands out."""
    source, buckets = source_arguments(options)
    if options.budget and not options.edges:
        source["buckets"] = _packs(options)
        buckets = repr(source["buckets"])
    given = source | {
        "batch_size": _batch_size(options),
        "global_batch_size": options.global_batch_size,
        "seed": options.seed,
        "shuffle": options.shuffle,
        "sync_buckets": False if options.no_sync_buckets else None,
    }
    arguments = {name: value for name, value in given.items() if value is not None}
    as_code = {name: repr(value) for name, value in arguments.items()} | {"buckets": buckets}
    del as_code["source"]
    public = str(origin_of(options.manifest) or options.manifest)  # no password or signature
    calls = f".where({options.where!r})" if options.where else ""
    if options.windows is not None:
        cut = "".join(f"{name}={safe_repr(value)}" for name, value in options.windows.items())
        calls = f".windows({cut}){calls}"
    data = f"Dataset({public!r}){calls}" if calls else repr(public)
    code = ", ".join([data, *(f"{name}={value}" for name, value in as_code.items())])
    return arguments, f"TrainStream({code}) on {format_count(options.world_size, 'rank')}"


def _packs(options: argparse.Namespace) -> Packs:
    if options.buckets or (options.by is None and not getattr(options.crop, "keeps_whole", False)):
        raise ShardpipeError(
            "--budget packs samples by their length, so it takes no --buckets, and needs --by or "
            "--crop 'NativeSize(28)'."
        )
    return Packs(options.by, options.budget)


def _batch_size(options: argparse.Namespace) -> Any:
    if not (options.budget and options.edges):
        return options.batch_size or (1 if options.budget else DEFAULT_BATCH_SIZE)
    if options.batch_size:
        raise ShardpipeError("With --edges, --budget is not allowed with --batch-size.")
    if min(options.edges) <= 0 or max(options.edges) > options.budget:
        raise ShardpipeError("--budget needs --edges that are above 0 and at most the budget.")
    return {edge: int(options.budget // edge) for edge in sorted(options.edges)}
