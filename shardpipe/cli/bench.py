"""Time the loader on your data and this machine, for several batch sizes and worker counts.

examples:
  shardpipe bench train.json --buckets 512 --batch-sizes 16,32 --workers 0,2,4
  shardpipe bench train.json --buckets 224x224 --crop 'RandomResizedCrop()' --flip
  shardpipe bench clips.json --buckets 256 --frames 17,33 --fps 16
"""

import argparse
import math
import secrets
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from shardpipe.cli.common import add_json_flag, list_of, progress, show
from shardpipe.cli.stream_flags import add_source_arguments, source_arguments
from shardpipe.dataset.condition import filter_or_refuse
from shardpipe.dataset.windows import cut_view
from shardpipe.errors import warn
from shardpipe.fields import has_video, parse_fields
from shardpipe.inspection.tables import explain_undecoded_videos, format_size, format_table
from shardpipe.machine import usable_cores
from shardpipe.manifest.main_image import clip_members
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import View


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "docs/reference/commands.md explains the output."
    add_source_arguments(parser)
    parser.add_argument(
        "--batch-sizes",
        type=list_of(1),
        metavar="N,N",
        help="those to try (default: 16,32,64, or for videos 1,2,4)",
    )
    parser.add_argument(
        "--workers",
        type=list_of(0),
        metavar="N,N",
        help="the counts to try (default: 0, then doubling from 1 up to the number of cores)",
    )
    parser.add_argument(
        "--seconds",
        type=_duration,
        default=3.0,
        metavar="S",
        help="that each setting is timed for, after its warm-up (default: 3)",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    arguments, _ = source_arguments(options)
    manifest = Manifest(options.manifest)
    view = View(manifest)
    view = view if options.windows is None else cut_view(view, **options.windows)
    filter_or_refuse(view, options.where)  # a mistake in it is found here
    arguments |= {"where": options.where, "windows": options.windows}
    if not arguments["fields"] and (clips := clip_members(manifest)):
        warn(explain_undecoded_videos(clips))

    # These bring in torch, which neither --help nor a mistake above should wait for.
    from shardpipe.inspection.bench import measure, run_in_process, smallest_good, stage_times

    cores = usable_cores()
    counts = options.workers or sorted({0, cores, *(1 << n for n in range(cores.bit_length()))})
    sizes = options.batch_sizes or ([1, 2, 4] if has_video(arguments["fields"]) else [16, 32, 64])
    settings, results = list(product(sizes, counts)), []
    with progress(len(settings) + 1, "runs") as bar:
        smallest = partial(_stream, **arguments, batch_size=sizes[0])
        stages, _ = run_in_process(partial(stage_times, smallest, options.seconds))
        bar.update()
        for batch_size, workers in settings:
            new_stream = partial(_stream, **arguments, batch_size=batch_size)
            results.append(measure(new_stream, workers, options.seconds))
            bar.update()
    result = {
        "cores": cores,
        "settings": results,
        "seconds_per_sample_on_one_thread": stages,
        "recommended": smallest_good(results),
    }
    show(result, options.json, partial(_lines, can_fit_ahead=_can_fit_ahead(arguments)))
    return 0


def _stream(
    source: str, where: str | None, windows: dict[str, Any] | None, **arguments: Any
) -> Any:
    """Each run has its own order, or the first would fill the page cache for all the others."""
    from shardpipe.dataset.dataset import Dataset
    from shardpipe.stream.train import TrainStream

    warnings.simplefilter("ignore")  # they would come once a run; `inspect` gives them
    data = Dataset(source) if windows is None else Dataset(source).windows(**windows)
    data = data if where is None else data.where(where)
    return TrainStream(data, **arguments, seed=secrets.randbits(32), rank=0, world_size=1)


def _can_fit_ahead(arguments: dict[str, Any]) -> bool:
    """`pack --resize` keeps only the centre crop, so any other would change, and takes no clip."""
    fields = parse_fields(arguments["fields"] or {}).values()
    has_others = any(field.own_crop or field.has_frames for field in fields)
    return arguments.get("crop", "center") == "center" and not has_others


def _lines(result: dict[str, Any], can_fit_ahead: bool) -> Iterator[str]:
    chosen = result["recommended"]
    head = "batch size", "workers", "threads", "per batch", "per sample", "samples/s", "peak memory"
    rows = [
        (
            *(setting["batch_size"], setting["num_workers"], setting["threads"]),
            f"{setting['seconds_per_batch'] * 1e3:,.1f} ms",
            f"{setting['seconds_per_sample'] * 1e3:,.3f} ms",
            f"{setting['samples_per_second']:,.0f}",
            format_size(setting["peak_memory_bytes"]),
        )
        for setting in result["settings"]
    ]
    yield f"One rank on {result['cores']} core(s), with no model to wait for:"
    yield from format_table([head, *rows], left=0)

    stages = result["seconds_per_sample_on_one_thread"]
    total = sum(stages.values())
    yield ""
    yield "Per sample, on one thread:"
    yield from format_table(
        [(name, f"{t * 1e3:,.3f} ms", f"{t / total:.0%}") for name, t in stages.items()]
    )
    if can_fit_ahead and stages["resizing"] > total / 3:
        yield "  `shardpipe pack --resize` does the resizing once, ahead of training."

    best = max(setting["samples_per_second"] for setting in result["settings"])
    yield ""
    yield (
        f"Smallest setting within 5% of the best: batch_size={chosen['batch_size']}, "
        f"num_workers={chosen['num_workers']} ({chosen['samples_per_second']:,.0f} of {best:,.0f} "
        "samples/s)."
    )


def _duration(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number over 0, not {text!r}")
