"""Run one benchmark, and print a Markdown table. Timings count only while nothing else runs."""

import argparse
import ast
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


def _find_cases() -> dict[str, tuple[str, str]]:
    """Each file in cases/ that has a `run`, and its docstring's first line. None is imported."""
    found = {}
    for path in sorted(Path(__file__).with_name("cases").glob("*.py")):
        module = ast.parse(path.read_bytes())
        if any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in module.body):
            about = (ast.get_docstring(module) or "").partition("\n")[0]
            found[path.stem.replace("_", "-")] = f"{path.stem}:run", about
    return found


BENCHMARKS = _find_cases() | {  # and the files with several: the function, and what it measures
    "photos-256": ("loading:photos_256", "Photos fitted to 256, against the peers."),
    "photos-512": ("loading:photos_512", "The same, to 512."),
    "large": ("loading:large", "Large baseline JPEGs to 512."),
    "random-crop": ("loading:random_crop", "Photos with RandomResizedCrop to 224, and a flip."),
    "random-crop-large": ("loading:random_crop_large", "The same, with the large JPEGs."),
    "prefitted": ("loading:prefitted", "Photos after `pack --resize 512`."),
    "small": ("loading:small", "Samples of 4 KB, undecoded."),
    "video": ("video:hd", "33 frames from 720p H.264, against PyAV and torchcodec"),
    "video-real": ("video:real", "The same, from clips as they are."),
    "video-memory": ("video:over_many", "Memory over 5,000 clips."),
    "gpu-overlap": ("gpu:overlap", "Whether copies to a GPU overlap its work."),
    "cores": ("gpu:cores", "How speed grows with the cores, with and without a GPU."),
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
    lines = [f"  {name:19}{about}" for name, (_, about) in sorted(BENCHMARKS.items())]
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
