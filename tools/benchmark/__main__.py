"""Measure shardpipe beside its peers, and print Markdown tables.

works:
  photos-256, photos-512  photos, decoded and fitted to buckets
  large                   large baseline JPEGs, to 512
  prefitted               photos after `pack --resize 512`, against webdataset on the originals
  small                   samples of 4 KB, undecoded
  index                   `shardpipe index` against `energon prepare`
  gil                     how much a loader slows a loop that holds the GIL half of the time
  soak                    shardpipe's memory over a long run; only when named

The figures count only while nothing else runs.
"""

import argparse
import json
import math
import platform
import re
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

from shardpipe.machine import usable_cores
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.data import find_jpegs
from tools.benchmark.launch import ROOT
from tools.benchmark.report import LEGEND, markdown
from tools.benchmark.results import Result, Row
from tools.benchmark.works import SECONDS, SOAK_SECONDS, WORKS, Bench

PHOTOS = ROOT.parent / "shared" / "data" / "photos"
LARGE = Path("/usr/share/backgrounds")  # Debian's mate-backgrounds and lomiri-wallpapers-16.04
PACKAGES = (
    "torch",
    "torchvision",
    "pillow",
    "simplejpeg",
    "webdataset",
    "megatron-energon",
    "spdl",
)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if unknown := [work for work in args.works if work not in WORKS]:
        parser.error(f"{unknown[0]!r} is not a work: choose from {', '.join(WORKS)}")
    if args.rounds < 1 or not (args.seconds is None or 0 < args.seconds < math.inf):
        parser.error("--rounds and --seconds must be above 0")
    works = args.works or [work for work in WORKS if work != "soak"]
    fields = {work: [n for n in WORKS[work] if n in (args.only or CONTENDERS)] for work in works}
    if not any(fields.values()):
        parser.error(f"{', '.join(args.only)} takes no part in {', '.join(works)}")

    record = {"machine": _machine(), "results": []}
    try:
        photos, large = find_jpegs(args.photos or PHOTOS), find_jpegs(args.large or LARGE, True)
        _save(record, args.json)  # a path that cannot be written fails now, not at the end
    except OSError as error:
        parser.error(str(error))
    for folder, found in ((args.photos, photos), (args.large, large)):
        if folder and not found:
            parser.error(f"{folder} is missing, or holds no JPEG that the benchmark can use")

    print(f"{record['machine']}\n\n{LEGEND}", flush=True)
    results = []
    with tempfile.TemporaryDirectory(prefix="shardpipe-benchmark-") as scratch:
        bench = Bench(Path(scratch), photos, large, args.rounds, args.seconds)
        for work, names in fields.items():
            if names:
                results.append(_run(bench, work, names))
                print(f"\n{markdown(results[-1])}", flush=True)
                _save(record | {"results": list(map(asdict, results))}, args.json)
    return int(any(row.failed for result in results for row in result.rows))


def _run(bench: Bench, work: str, names: list[str]) -> Result:
    option, pictures = ("--large", bench.large) if work == "large" else ("--photos", bench.photos)
    if work != "small" and not pictures:
        return Result(work, f"Skipped: give a folder of JPEGs with `{option}`.", [])
    row = Row("set-up")
    with row.noting_failure():
        return bench.run(work, names)
    return Result(work, "", [row])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tools.benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("works", nargs="*", metavar="WORK", help="default: all but soak")
    add("--only", nargs="+", choices=CONTENDERS, metavar="CONTENDER", help=", ".join(CONTENDERS))
    add("--rounds", type=int, default=2, metavar="N", help="timed runs of each (default: 2)")
    seconds = f"the least that a run is timed for (default: {SECONDS:g}; soak: {SOAK_SECONDS:g})"
    add("--seconds", type=float, metavar="S", help=seconds)
    add("--photos", type=Path, metavar="DIR", help="default: ../shared/data/photos")
    add("--large", type=Path, metavar="DIR", help=f"default: {LARGE}")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    return parser


def _machine() -> str:
    versions = {package.name.lower(): package.version for package in distributions()}
    names = [*PACKAGES, *(name for name in versions if name.startswith("nvidia-dali"))]
    software = ", ".join(f"{name} {versions[name]}" for name in names if name in versions)
    system = f"{usable_cores()} cores of {_processor()}, {platform.system()} {platform.machine()}"
    return f"{system}, Python {platform.python_version()}, {software}."


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return model[1] if model else platform.processor()


def _save(record: object, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    sys.exit(main())
