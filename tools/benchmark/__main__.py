"""Run one benchmark, and print a Markdown table. Timings count only while nothing else runs."""

import argparse
import inspect
import json
import math
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import get_args

from tools.benchmark.internals import usable_cores
from tools.benchmark.launch import Failure
from tools.benchmark.table import Table

BENCHMARKS = {  # name: its function in cases/, and what it measures
    "photos-256": ("loading:photos_256", "photos fitted to 256, against the peers"),
    "photos-512": ("loading:photos_512", "the same, to 512"),
    "large": ("loading:large", "large baseline JPEGs to 512"),
    "random-crop": ("loading:random_crop", "photos with RandomResizedCrop to 224, and a flip"),
    "random-crop-large": ("loading:random_crop_large", "the same, with the large JPEGs"),
    "prefitted": ("loading:prefitted", "photos after `pack --resize 512`"),
    "small": ("loading:small", "samples of 4 KB, undecoded"),
    "index": ("indexing:run", "`shardpipe index` against `energon prepare`"),
    "gil": ("gil:run", "how much a loader slows a loop that holds the GIL"),
    "soak": ("soak:run", "memory over a long run"),
    "remote-cost": ("remote_cost:run", "the requests and bytes that a rank asks of a store"),
    "remote-speed": ("remote_speed:run", "a store 50 ms away, against local files"),
    "remote-waits": ("remote_waits:run", "a trainer's longest waits for a batch"),
    "slow-link": ("slow_link:run", "the first batch over a link of 20 MB/s"),
    "slow-disk": ("slow_disk:run", "a mount with 20 ms a seek, against webdataset and no delay"),
    "large-members": ("large_members:run", "CPU time and memory with members of 50 MB"),
    "validation": ("validation:run", "many short passes, with training in between"),
    "lengths": ("lengths:run", "padding and fillers in batches under a token budget"),
    "video": ("video:hd", "33 frames from 720p H.264, against PyAV and torchcodec"),
    "video-real": ("video:real", "the same, from clips as they are"),
    "video-memory": ("video:over_many", "memory over 5,000 clips"),
    "pixel-cache": ("pixel_cache:run", "Decode(cache=True) against no cache, and a mapped array"),
    "gpu-overlap": ("gpu:overlap", "whether copies to a GPU overlap its work"),
    "cores": ("gpu:cores", "how speed grows with the cores, with and without a GPU"),
    "bounds": ("bounds:run", "the share under the GIL, and the trainer's own time, by job"),
    "scale": ("scale:run", "one rank of 1,024, on up to 100 million samples"),
}
MAY_BE_ZERO = ("workers", "step_ms")
PACKAGES = (
    "torch(vision|codec)?|av|pillow|simplejpeg|webdataset|megatron-energon|spdl|nvidia-dali.*"
)


def main(arguments: list[str]) -> int:
    name = _names().parse_args(arguments[:1]).name
    module, function = f"tools.benchmark.cases.{BENCHMARKS[name][0]}".split(":")
    benchmark = getattr(import_module(module), function)
    parser = _parser(name, import_module(module).__doc__)
    _add_options(parser, benchmark)
    options = vars(parser.parse_args(arguments[1:]))
    output, machine = options.pop("json"), _machine()
    try:
        if output:
            output.touch()  # a path that cannot be written fails now, not at the end
        with tempfile.TemporaryDirectory(prefix="shardpipe-benchmark-") as scratch:
            table: Table = benchmark(Path(scratch), **options)
    except (Failure, OSError) as error:
        parser.exit(2, f"{name}: {error}\n")
    print(f"{machine}\n\n## {name}\n\n{table.markdown()}")
    if output:
        result = {"work": name, "about": table.about, "rows": [row.record() for row in table.rows]}
        output.write_text(json.dumps({"machine": machine, "results": [result]}, indent=1) + "\n")
    return int(any(row.failed for row in table.rows))


def _parser(usage: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m tools.benchmark {usage}".strip(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _names() -> argparse.ArgumentParser:
    lines = [f"  {name:19}{about}" for name, (_, about) in BENCHMARKS.items()]
    parser = _parser("", "\n".join([__doc__, "", *lines]))
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="see NAME --help")
    return parser


def _add_options(parser: argparse.ArgumentParser, benchmark: Callable[..., Table]) -> None:
    """One for each of the function's parameters after the first."""
    for parameter in list(inspect.signature(benchmark).parameters.values())[1:]:
        default, several = parameter.default, isinstance(parameter.default, tuple)
        kind, *_ = get_args(parameter.annotation) or [parameter.annotation]
        parser.add_argument(
            "--" + parameter.name.replace("_", "-"),
            type=_number(kind, parameter.name in MAY_BE_ZERO) if kind in (int, float) else kind,
            nargs="+" if several else None,
            choices=default if several and kind is str else None,
            default=default,
            metavar=kind.__name__.upper(),
            help=f"default: {' '.join(map(str, default)) if several else default}",
        )
    parser.add_argument("--json", type=Path, metavar="PATH", help="write every round's figures")


def _number(kind: Callable[[str], float], may_be_zero: bool) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if 0 < value < math.inf or (may_be_zero and value == 0):
            return value
        least = "0 or more" if may_be_zero else "above 0"
        raise argparse.ArgumentTypeError(f"must be {least}, not {text}")

    return number


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    cores = f"{usable_cores()} cores of {model[1] if model else platform.processor()}"
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    packages = (found for found in distributions() if re.fullmatch(PACKAGES, found.name, re.I))
    return ", ".join([cores, system, *sorted(f"{p.name} {p.version}" for p in packages)]) + "."


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
