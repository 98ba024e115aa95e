"""Under `Mosaic`, a row is the same on any topology, over a resume, and beside damaged partners."""

import random

import pytest
from PIL import Image
from support import SIZES, picture, valid_keys, write_shards
from support.contents import contents

import shardpipe as sp

SAMPLES, DAMAGED = 26, {"00003", "00011"}
FIELDS = {"image": "jpg", "pair": sp.Field("pair.png", stretch=True), "caption": "txt"}


def members(number, prefix):
    """Every EXIF orientation, JPEGs that the decoder shrinks, a strip, and two kinds of damage."""
    key, exif = f"{number:05}", Image.Exif()
    exif[0x0112] = number % 8 + 1
    width, height = (side * (1 + number % 4) + number % 3 for side in SIZES[number % len(SIZES)])
    jpeg = picture(*((600, 2) if number == 5 else (width, height)), number, exif=exif)
    return {
        f"{key}.jpg": jpeg[:-60] if number == 3 else jpeg,
        f"{key}.pair.png": picture(30, 30, number, "PNG"),
        f"{key}.txt": f"caption {number}".encode(),
        f"{key}.box.txt": b"0 x" if number == 11 else b"%d .5 .5 .8 .6" % number * (number % 4 > 0),
        f"{key}.seg.png": picture(20, 20, number, "PNG"),
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mosaic")
    return sp.build_manifest(write_shards(folder, SAMPLES, 2, make=members), folder / "train.json")


def rows(batches):
    found = []
    for batch in batches:
        targets = batch.pop("targets")
        batch |= {key: [target[key].tolist() for target in targets] for key in ("boxes", "labels")}
        batch |= {key: batch[key].contiguous() for key in ("image", "pair")}  # as after a spare
        found += contents([batch])[0]
    return found


@pytest.mark.filterwarnings("ignore:.*(left out|fillers)")
@pytest.mark.parametrize("seed", range(6))
def test_rows_are_the_same_however_they_are_divided(source, tmp_path, seed):
    draw = random.Random(seed)
    whole, size = [(8, 4), (6, 3), (6, 1), (12, 6), (2, 1), (10, 5)][seed]
    ranks = draw.choice([n for n in (1, 2, 3) if whole // size % n == 0])
    annotations = {
        "targets": sp.Boxes("box.txt", format="yolo"),
        "mask": sp.Mask("seg.png", fill=255, stretch=True),
    }
    arguments = {
        "buckets": draw.choice([["32x32"], ["40x24", "24x40"]]),
        "crop": sp.Mosaic(share=draw.choice([1, 0.6]), until=draw.choice([2, None])),
        "flip": True,
        "fields": FIELDS | annotations,
        "on_error": sp.Skip(limit=0.5),
        "global_batch_size": whole,
        "seed": seed,
        "cache_dir": tmp_path,
    }

    def loader(batch_size, threads=1, workers=0, **more):
        stream = sp.TrainStream(source, batch_size=batch_size, **arguments, **more)
        return sp.Loader(stream, num_workers=workers, threads=threads)

    with loader(whole) as one:
        first = list(one)
        state = one.state_dict()
        later = list(one) + list(one)
    keys = {f"{number:05}" for number in range(SAMPLES)} - DAMAGED
    assert sorted(valid_keys(first)) == sorted(keys)
    shown = [row for batch in later for row in batch["mosaic_keys"]]
    assert {key for row in shown for key in row} == keys and {1, 4} >= set(map(len, shown)) >= {4}

    by_rank = []
    for rank in range(ranks):
        decode = sp.Decode(cache=(seed + rank) % 2 == 1)
        with loader(size, 3, int(seed == 1), rank=rank, world_size=ranks, decode=decode) as own:
            own.load_state_dict(state)
            by_rank.append(list(own) + list(own))
    joined = rows(batch for step in zip(*by_rank, strict=True) for batch in step)
    for ours, expected in zip(joined, rows(later), strict=True):
        assert dict(ours) == dict(expected)
