"""`sp.pack` is the command, with its flags as arguments."""

import argparse
import inspect
import re

import pytest
from support.commands import refusal, result, unpacked, write_folder

import shardpipe as sp
from shardpipe.cli import pack as command
from shardpipe.packing.arguments import name_arguments


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    files = {f"{n}.jpg": None for n in range(6)} | {f"{n}.txt": "a cat" for n in range(6)}
    return write_folder(tmp_path_factory.mktemp("scenes"), files)


def test_every_flag_is_an_argument_and_the_help_has_its_default():
    command.add_arguments(parser := argparse.ArgumentParser())
    parameters = inspect.signature(sp.pack).parameters
    assert vars(parser.parse_args(["in", "-o", "out"])).keys() - {"json"} == parameters.keys()
    assert f"(default: {parameters['shard_size'].default})" in " ".join(
        parser.format_help().split()
    )


def test_it_gives_what_the_command_gives(scenes, tmp_path):
    flags = "--val", "34%", "--seed", 3, "--shard-size", "30kB", "--resize", "32x32"
    printed = result("pack", scenes, "-o", tmp_path, *flags, "--without", "txt")
    shards = unpacked(tmp_path)
    arguments = {"val": 0.34, "seed": 3, "shard_size": 30_000, "resize": ["32x32"]}
    assert sp.pack(scenes, tmp_path, overwrite=True, without="txt", **arguments) == printed
    assert unpacked(tmp_path) == shards and len(shards) == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"quality": 80}, "quality= is a number from 1 to 100, and needs resize=."),
        ({"val": 1.5}, "val= must be a count, or a share"),
        ({"val": True}, "val= must be a count, or a share"),
        ({"val": 6}, "val= asks for 6 of 6"),
        ({"shard_size": 0}, "shard_size= must be a size"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"mask": [1]}, "mask= must be a name or a list"),
        ({"resize": "big"}, "resize=: "),
        ({"resize": sp.Buckets.by("cls")}, "buckets that have sizes"),
        ({"where": "a > 1"}, "where= is for a manifest"),
        ({"crowds": "apart"}, "crowds= is for a COCO file"),
        ({"split": "a", "allow_splits": True}, "either split= or allow_splits=True"),
        ({"distributed": True}, "distributed=True needs a launcher"),
    ],
)
def test_an_error_names_the_argument(scenes, tmp_path, arguments, cause):
    with pytest.raises(sp.ShardpipeError, match=re.escape(cause)) as caught:
        sp.pack(scenes, tmp_path / "out", **arguments)
    assert "--" not in str(caught.value) and not (tmp_path / "out").exists()


def test_the_command_names_the_flag(scenes, tmp_path):
    assert "--distributed needs a launcher" in refusal(
        "pack", scenes, "-o", tmp_path, "--distributed"
    )


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Pass --skip-bad to go on.", "Pass skip_bad=True to go on."),
        ("Pass --mask seg.png, or --mask 'a b'.", 'Pass mask="seg.png", or mask="a b".'),
        ("--mask --skip-bad is odd", "mask= skip_bad=True is odd"),
        ("--mask needs is unknown", 'mask="needs" is unknown'),
        ("Run `shardpipe index --skip-bad` on a--mask.jpg, with --table.", None),
    ],
)
def test_flags_and_their_values_become_arguments(message, reworded):
    defaults = {"skip_bad": False, "mask": ()}
    assert name_arguments(message, defaults, ["needs"]) == (reworded or message)
