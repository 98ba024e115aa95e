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
from contextlib import closing
from typing import Any, cast

from tqdm import tqdm

from shardpipe.codecs.raster.files import has_bands, read_image
from shardpipe.codecs.table import BYTES, has_frames, indexed_as, is_spatial
from shardpipe.errors import ShardpipeError, abridge, describe, whole_number
from shardpipe.inspection.verify import Damage, verify
from shardpipe.machine import usable_cores
from shardpipe.manifest.indexing.review import MAX_LISTED_FAULTS
from shardpipe.manifest.read import Manifest
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.stretches import Content, LargeMember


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
    workers = usable_cores() if options.workers is None else options.workers
    workers = whole_number("workers", workers, least=1)
    report: dict[str, Any] = {
        "ok": False,
        "decoded": options.decode,
        "samples": 0,
        "bytes_read": 0,
        "lacking": {},
        "left_out": [],
    }
    if options.decode:
        report["not_decoded"] = {}
    faults: dict[Damage, None] = {}  # once each: every task of a lost shard reports it
    try:
        manifest = Manifest(options.manifest)
        report |= {"lacking": _lacking(manifest), "left_out": manifest.head.get("left_out", [])}
        if options.decode:
            report["not_decoded"] = _without_decoder(manifest)
        with (
            closing(verify(manifest, _decode if options.decode else None, workers)) as tasks,
            tqdm(total=len(manifest), unit=" samples", leave=False, disable=None) as progress,
        ):
            for done in tasks:
                report["samples"] += done.samples
                report["bytes_read"] += done.bytes_read
                faults |= dict.fromkeys(done.damage)
                progress.update(done.samples)
    except ShardpipeError as error:
        if not options.json:
            raise
        faults[Damage(None, None, str(error))] = None
    report |= {"ok": not faults, "faults": [fault._asdict() for fault in faults]}
    print(json.dumps(report, indent=2) if options.json else "\n".join(_format_report(report)))
    return 1 if faults else 0


def _decode(extension: str, member: Content) -> None:
    """A large member is decoded by range if a stream would do so, which checks its outline too."""
    if isinstance(member, LargeMember) and member.outline:
        if (codec := indexed_as(extension)).reads_ranges:
            codec.check(cast(bytes, member))
        if codec.has_outline:  # an array's header, which the index has read, is all that can fail
            return
    data = unzip_member(extension, member[:])
    if is_spatial(extension) and has_bands(data):
        read_image(data)
    else:
        indexed_as(extension).check(data)


def _without_decoder(manifest: Manifest) -> dict[str, int]:
    """The number of members of each field that stays bytes."""
    fields = manifest.fields.items()
    return {name: len(field.size) for name, field in fields if indexed_as(name) is BYTES}


def _lacking(manifest: Manifest) -> dict[str, int]:
    """How many samples lack each field."""
    counts = {name: len(manifest) - len(field.size) for name, field in manifest.fields.items()}
    return {name: count for name, count in counts.items() if count}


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
