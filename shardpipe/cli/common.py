"""What several commands share: kinds of argument, progress and output."""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

from shardpipe.errors import ShardpipeError, printable


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]+\s*", text) or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} up, not {text!r}"
            )
        return int(text)

    return whole_number


def checked_by(parse: Callable[[str, str], object]) -> Callable[[str], str]:
    """Text that `parse` takes, given a flag's name and its value. Any other is a bad flag."""

    def checked(text: str) -> str:
        try:
            parse("", text)  # argparse puts the flag's name in front
        except ShardpipeError as error:
            raise argparse.ArgumentTypeError(str(error).strip(" .")) from None
        return text

    return checked


def list_of(least: int) -> Callable[[str], list[int]]:
    return lambda text: sorted({at_least(least)(part) for part in text.strip(", ").split(",")})


def parse_windows(text: str) -> dict[str, Any]:
    """The arguments of `Dataset.windows`: from seconds, the sides of a tile, or a table's name."""
    if re.fullmatch(r"[0-9]+(, *[0-9]+)+", text):
        return {"length": tuple(map(int, text.split(",")))}
    return {"length": float(text)} if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else {"table": text}


class AllOf(argparse.Action):
    """For a condition: given several times, all must hold."""

    def __call__(self, parser: Any, options: argparse.Namespace, text: Any, *_: Any) -> None:
        before = getattr(options, self.dest)
        setattr(options, self.dest, text if before is None else f"({before}) and ({text})")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def show(result: dict[str, Any], as_json: bool, lines: Callable[[Any], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print(*map(printable, lines(result)), sep="\n")


def progress(total: int, unit: str) -> "tqdm[Any]":
    """A bar on a terminal, and silence in a log."""
    tqdm.monitor_interval = 0  # no thread, since a command may fork
    return tqdm(total=total, unit=f" {unit}", leave=False, disable=None)
