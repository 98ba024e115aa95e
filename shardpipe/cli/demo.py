"""Write shards, index them, train a tiny model on two ranks, and resume it on one.

It needs no input and no network, and leaves nothing behind.

examples:
  shardpipe demo --images ~/Pictures
  shardpipe demo --video
"""

import argparse
import os
import tempfile
from itertools import islice
from pathlib import Path

from shardpipe.cli.index import summary
from shardpipe.codecs.video.codec import import_pyav
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.indexing.build import build_manifest
from shardpipe.manifest.read import Manifest

MAX_IMAGES = 500
VIDEOS = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--video", action="store_true", help="draw videos, and train on those")
    source.add_argument(
        "--images",
        type=lambda name: Path(name).expanduser(),
        metavar="FOLDER",
        help=f"use the first {MAX_IMAGES} images under this folder, instead of drawing some",
    )


def run(options: argparse.Namespace) -> int:
    from shardpipe.demo import data, training  # torch would make --help slow

    if options.video:
        import_pyav()
        source, extension, task = data.draw_videos(VIDEOS), "mp4", training.for_videos()
    else:
        images, extension, task = options.images, "img", training.for_images()
        source = data.find_images(images) if images else data.draw_images(MAX_IMAGES)
    samples = list(islice(source, MAX_IMAGES))
    if len(samples) < 2:
        raise ShardpipeError(
            f"The demo needs a picture to train on and one to validate on, and "
            f"{printable(str(options.images))} holds {len(samples)}."
        )
    parts = {"train": [s for i, s in enumerate(samples) if i % 5], "val": samples[::5]}
    with tempfile.TemporaryDirectory(prefix="shardpipe-demo-") as name:
        folder = Path(name)
        os.environ["SHARDPIPE_CACHE"] = name
        for part, members in parts.items():
            print(f"Writing and indexing the {part} shards")
            shards = data.write_shards(members, extension, folder, part)
            manifest = build_manifest(shards, folder / f"{part}.json")
            print(*summary(Manifest(manifest)), sep="\n")
        print(f"Training a denoiser on {training.RANKS} ranks", flush=True)
        training.train_on_two_ranks(folder, task)
        print("Resuming from the middle of the next epoch, on 1 rank with twice the batch size")
        if not training.resume_on_one_rank(folder, task):
            raise ShardpipeError("The resumed stream differs. This is a fault in shardpipe.")
    print("The two batches are the same.")
    return 0
