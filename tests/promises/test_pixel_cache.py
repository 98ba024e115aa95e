"""The pixel cache changes no batch: cold, warm or resumed on other ranks, with any crop."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageCms
from support import SIZES, picture, sample, write_shards
from support.contents import contents

import shardpipe as sp

SAMPLES = 24
CROPS = ["center", "random", sp.CenterCrop(), sp.Letterbox(fill=(1, 2, 3)), sp.Letterbox(9, False)]
CROPS += [sp.RandomResizedCrop(), sp.CenterCrop(0.3)]
FIELDS = {
    "pair": sp.Field("pair.png", stretch=True),
    "mask": sp.Mask("jpg", fill=0),
    "views": sp.Picture("jpg", size=12, crop="random", flip=True, views=2),
    "thumb": sp.Picture("jpg", size="40x33", crop=sp.Letterbox()),
    "boxes": sp.Picture("jpg;jpeg", size=40, crop=sp.RandomResizedCrop(), flip=True, views=2),
    "maybe": sp.Field("extra.jpg", optional=True, stretch=True),
    "all": sp.Field("*.png"),
    "raw": sp.Field("jpg", decode=False),
}


def members(number, prefix):
    """Every EXIF orientation, JPEGs that the decoder shrinks, a strip, and a damaged picture."""
    key, exif = f"{number:05}", Image.Exif()
    exif[0x0112] = number % 8 + 1
    width, height = (side * (1 + number % 4) + number % 3 for side in SIZES[number % len(SIZES)])
    jpeg = picture(*((600, 20) if number == 5 else (width, height)), number, exif=exif)
    found = {f"{key}.jpg": jpeg, f"{key}.pair.png": picture(30, 30, number, "PNG")}
    if number % 2:
        found[f"{key}.extra.jpg"] = picture(40, 30, number)
    if number == 9:
        found[f"{key}.jpg"] = jpeg[:-200]
    return sample(number) | found


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixels")
    return sp.build_manifest(write_shards(folder, SAMPLES, 2, make=members), folder / "train.json")


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    """One for all seeds, so that an entry which other settings wrongly took would show."""
    return tmp_path_factory.mktemp("shared-cache")


def brighten(sample):
    sample["image"].add_(random.randrange(9))  # in place, which must not reach the cache
    return sample


@pytest.mark.filterwarnings("ignore:.*(left out|fillers|to padding)")
@pytest.mark.parametrize("seed", range(14))
def test_batches_are_identical_with_the_cache(source, cache_dir, seed):
    draw = random.Random(seed)
    arguments = {
        "buckets": draw.choice([48, ["32x32"], [32, 48]]),
        "crop": CROPS[seed % len(CROPS)],
        "flip": seed > 1,
        "fields": {"image": "jpg"} | dict(draw.sample(sorted(FIELDS.items()), 3)),
        "transform": brighten if seed % 3 == 0 else None,
        "on_error": "skip",
        "cache_dir": cache_dir,
    }

    def loader(cache, workers=0, batch_size=4, **more):
        decode = sp.Decode(cache=cache)
        stream = sp.TrainStream(source, batch_size=batch_size, decode=decode, **arguments, **more)
        return sp.Loader(stream, num_workers=workers)

    with loader(False) as plain, loader(True, workers=2 * (seed % 4 == 1)) as cached:
        assert contents(cached) == contents(plain)
        state, expected = cached.state_dict(), list(plain)
        assert contents(cached) == contents(expected)
        assert cached.stats()["cache_hits"] >= SAMPLES / 2
    with loader(True, batch_size=2, rank=1, world_size=2) as rank:
        rank.load_state_dict(state)
        halves = [{name: column[2:] for name, column in batch.items()} for batch in expected]
        assert contents(rank, valid_only=True) == contents(halves, valid_only=True)
        assert rank.stats()["cache_hits"] > rank.stats()["cache_misses"]


@pytest.mark.parametrize("buckets", [None, "stored"])
def test_pictures_at_their_own_size_are_identical_too(source, cache_dir, buckets):
    def one_pass(decode):
        arguments = {"fields": {"image": "jpg"}, "flip": True, "on_error": "skip"}
        stream = sp.ValStream(
            source, batch_size=1, buckets=buckets, decode=decode, cache_dir=cache_dir, **arguments
        )
        return contents(loader := sp.Loader(stream)), loader.stats().get("cache_hits")

    (expected, _), (cold, _), warm = map(one_pass, [True, *[sp.Decode(cache=True)] * 2])
    assert cold == expected and warm == (expected, SAMPLES - 1)


def noise(size, seed, mode="RGB", format="JPEG", **options):
    """No two rows are alike, so a row that was not read, or is from another scale, shows."""
    values = np.random.default_rng(seed).integers(0, 256, (size[1] // 2, size[0] // 2, 4), np.uint8)
    Image.fromarray(values).resize(size).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
KINDS = [
    {},
    {"subsampling": 0},
    {"subsampling": 1},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"icc_profile": SWAPPED},
    {"mode": "L"},
    {"mode": "CMYK"},
    {"mode": "RGBA", "format": "PNG", "icc_profile": SWAPPED},
    {"format": "WEBP"},
]
BLEMISHED = len(KINDS)


def every_kind(number, prefix):
    """Sizes at which boxes ask for every shrink, and second images that are smaller or larger."""
    key, exif = f"{number:05}", Image.Exif()
    exif[0x0112] = number % 8 + 1
    width, height = 330 + number, 300 - 3 * number
    main = noise((width, height), number, exif=exif, **KINDS[number % len(KINDS)])
    if number == BLEMISHED:  # a stray marker near its end, which only Pillow reads past
        main = main[:-900] + b"\xff\xd3" + main[-898:]
    second = [(32, 32), (width // 2, height // 2), (2 * width + 1, 2 * height)][number % 3]
    return {f"{key}.jpg": main, f"{key}.second.jpg": noise(second, 99 + number)}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    shards = write_shards(folder, BLEMISHED + 2, 1, make=every_kind)
    return sp.build_manifest(shards, folder / "train.json")


PAIR = {"image": "jpg", "second": sp.Field("second.jpg", stretch=True)}
DINO = {
    "global": sp.Picture("jpg", size=32, crop=sp.RandomResizedCrop((0.4, 1)), flip=True, views=2),
    "local": sp.Picture("jpg", size=12, crop=sp.RandomResizedCrop((0.05, 0.4)), views=3),
}


@pytest.mark.parametrize(
    ("fields", "crop", "color_profile"),
    [
        (PAIR, sp.RandomResizedCrop((0.01, 1)), False),
        (PAIR, sp.RandomResizedCrop((0.01, 1)), True),
        (PAIR, sp.RandomResizedCrop((0.97, 1)), False),  # which keeps a 32 x 32 one as stored
        (PAIR | DINO, sp.RandomResizedCrop(), True),
        (DINO | {"image": "jpg", "plain": sp.Picture("jpg", size=20)}, "random", False),
    ],
)
def test_every_random_box_has_the_same_pixels(kinds, cache_dir, fields, crop, color_profile):
    def run(cache):
        decode = sp.Decode(cache=cache, color_profile=color_profile)
        arguments = {"buckets": ["32x32"], "crop": crop, "flip": True, "cache_dir": cache_dir}
        stream = sp.TrainStream(kinds, batch_size=4, fields=fields, decode=decode, **arguments)
        with sp.Loader(stream, num_workers=0) as loader:
            return [contents(loader) for _ in range(6)], loader.stats()

    (expected, _), (batches, stats) = run(False), run(True)
    assert batches == expected
    assert stats["cache_hits"] > stats["cache_misses"]
