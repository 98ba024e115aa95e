"""The `shardpipe` command: one module for each subcommand, imported only when it is run.

A module's docstring is its help, `add_arguments` declares its flags, and `run` does the work and
returns the exit status.

index, verify, inspect, bench, pack and demo are the subcommands. They share these:

common        kinds of argument, progress and output
stream_flags  the flags that stand for a stream's data, buckets, crop and fields
"""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from shardpipe.errors import ShardpipeError, log, printable
from shardpipe.storage.address import redact

COMMANDS = {
    "index": "scan tar shards and write their manifest",
    "verify": "read every sample of a manifest, and list what is damaged",
    "inspect": "show buckets, crops and steps from the index alone",
    "pack": "write shards and a manifest from a folder of images or videos",
    "bench": "find the best batch size and worker count on this machine",
    "demo": "train a tiny model on two ranks, and resume it on one",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    arguments = arguments or ["--help"]
    options = _parser(arguments[0]).parse_args(arguments)
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except ShardpipeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `shardpipe ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # a full disk, or a folder that may not be read
        place = f"{error.filename}: " if error.filename else ""
        print(printable(f"error: {place}{error.strerror or error}."), file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
    return status


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {redact(message)}. See `{self.prog} --help`.\n")


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="shardpipe",
        description="Exact, fast, resumable PyTorch batches from WebDataset tar shards.",
        epilog="Each command takes --help. An error exits with status 1, or 2 for a bad flag.",
        allow_abbrev=False,
    )
    if chosen == "--version":  # looking it up takes longer than the rest of the start
        parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or a new flag would break a script's abbreviation
        )
        if name == chosen:
            module = import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _version() -> str:
    return f"shardpipe {import_module('shardpipe').__version__}"
