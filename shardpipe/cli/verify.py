"""Read every sample of a manifest, and list what is damaged. The exit status is 1 if anything is.

It checks the manifest, and reads the members in their stored order, in long reads that suit a
network disk or a store. It reads the shards themselves, and never a copy in the cache. For shards
that need signed URLs or commands, set SHARDPIPE_URLS.

examples:
  shardpipe verify train.json                  check every member against its checksums
  shardpipe verify train.json --decode --json  decode it too, and report in JSON

keys of the JSON report:
  ok           whether `faults` is empty
  faults       a list of {shard, key, cause}; `key` is null for an error of a whole shard, and
               `shard` is null if the check itself failed
  samples      the number of samples that were checked
  bytes_read   the bytes of their good members
  decoded      whether --decode was given
  not_decoded  with --decode, the number of members in each field that has no decoder
  lacking      for each field that some samples lack, how many lack it
  left_out     what `shardpipe index --skip-bad` recorded
"""

import argparse
import json
from typing import Any

from tqdm import tqdm

from shardpipe.codecs.table import has_frames
from shardpipe.errors import ShardpipeError, abridge, describe
from shardpipe.inspection.damage import blank_report, verify
from shardpipe.manifest.indexing.review import MAX_LISTED_FAULTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "manifest", metavar="MANIFEST", help="the path or URL of a manifest from `shardpipe index`"
    )
    parser.add_argument(
        "--decode",
        action="store_true",
        help="also decode every member that has a decoder, and every frame of a video if PyAV is "
        "installed",
    )
    parser.add_argument("--json", action="store_true", help="report as one JSON object")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="processes that read (default: one for each core)"
    )


def run(options: argparse.Namespace) -> int:
    try:
        report = verify(options.manifest, decode=options.decode, workers=options.workers)
    except ShardpipeError as error:
        if not options.json:
            raise
        fault = {"shard": None, "key": None, "cause": str(error)}
        report = blank_report(options.decode) | {"faults": [fault]}
    print(json.dumps(report, indent=2) if options.json else "\n".join(_format_report(report)))
    return 0 if report["ok"] else 1


def _format_report(report: dict[str, Any]) -> list[str]:
    faults = report["faults"]
    lines = [describe(**fault) for fault in faults[:MAX_LISTED_FAULTS]]
    if len(faults) > MAX_LISTED_FAULTS:
        lines.append(f"and {len(faults) - MAX_LISTED_FAULTS:,} more, which --json lists")
    lines.append(
        f"{'Decoded' if report['decoded'] else 'Checked'} {report['samples']:,} samples, "
        f"{tqdm.format_sizeof(report['bytes_read'], 'B')}: "
        + (f"{len(faults):,} fault(s)." if faults else "no fault.")
    )
    if raw := [f".{name} ({count:,})" for name, count in report.get("not_decoded", {}).items()]:
        lines.append(f"  Not decoded, only checked against their CRC-32: {', '.join(raw)}.")
    if any(map(has_frames, report.get("not_decoded", ()))):
        lines.append("  To decode clips, install PyAV: pip install 'shardpipe[video]'")
    if lacking := [f".{name} ({count:,})" for name, count in report["lacking"].items()]:
        lines.append(f"  Some samples lack a field: {abridge(lacking)}.")
    if count := len(report["left_out"]):
        lines.append(f'  The index skipped {count:,} fault(s): see "left_out" in the manifest.')
    return lines
