"""The boxes that each crop picks. tests/jobs compares them with torchvision's own."""

import random

import numpy as np
import pytest

import shardpipe as sp
from shardpipe.geometry import Box


def sizes(count):
    """Originals and targets, from one pixel to thousands."""
    draw = np.random.default_rng(0)
    for seed in range(count):
        original, target = np.exp(draw.uniform(0, 8.5, (2, 2))).astype(int).tolist()
        yield tuple(original), tuple(target), seed


@pytest.mark.parametrize(
    "crop",
    [sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox(), sp.Letterbox(enlarge=False)],
    ids=repr,
)
def test_both_boxes_lie_within_their_pictures_and_affine_maps_one_to_the_other(crop):
    for original, target, seed in sizes(1000):
        geometry = crop(original, target, seed, flipped := seed % 2 == 1)
        corners = []
        for box, (h, w) in (geometry.source, original), (geometry.destination, target):
            assert min(box.top, box.left) >= 0 and min(box.height, box.width) > 0
            assert box.top + box.height <= h + 1e-9 and box.left + box.width <= w + 1e-9
            corners.append([[box.left, box.left + box.width], [box.top, box.top + box.height]])
        source, (across, down) = corners
        expected = [across[::-1] if flipped else across, down]
        assert np.allclose(geometry.affine @ [*source, [1, 1]], expected, atol=1e-6)


def test_random_boxes_spread_over_the_allowed_areas_ratios_and_places():
    crop = sp.RandomResizedCrop(scale=(0.1, 0.4), ratio=(0.5, 2))
    boxes = [crop((1000, 1000), (8, 8), seed, False).source for seed in range(4000)]
    top, left, height, width = np.array(boxes).T
    shares = [
        (height * width / 1e6 - 0.1) / 0.3,
        np.log2(width / height) / 2 + 0.5,
        top / (1000 - height),
        left / (1000 - width),
    ]
    for share in shares:  # each is uniform from 0 to 1
        assert np.allclose(
            np.quantile(share, np.linspace(0, 1, 9)), np.linspace(0, 1, 9), atol=0.03
        )
    assert abs(np.corrcoef(shares) - np.eye(4)).max() < 0.06


def test_a_random_box_is_not_tied_to_the_numbers_of_the_samples_transform():
    crop = sp.RandomResizedCrop(scale=(0.1, 0.4))
    boxes = [crop((1000, 1000), (8, 8), seed, False).source for seed in range(1000)]
    first = [random.Random(seed).random() for seed in range(1000)]
    assert abs(np.corrcoef([box.height * box.width for box in boxes], first)[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("original", "box"), [((10, 1000), Box(0, 493, 10, 13)), ((1000, 9), Box(494, 0, 12, 9))]
)
def test_a_strip_in_which_no_box_fits_gives_its_middle(original, box):
    assert sp.RandomResizedCrop()(original, (8, 8), 0, False).source == box


@pytest.mark.parametrize(
    ("share", "original", "scaled", "corner"),
    [
        (0.875, (375, 500), (256, 341), (16, 58)),  # 58.5 is rounded to the even side
        (0.875, (500, 333), (384, 256), (80, 16)),
        (0.95, (334, 500), (235, 351), (6, 64)),
        (224 / 232, (300, 300), (232, 232), (4, 4)),
        (1, (100, 150), (224, 336), (0, 56)),
    ],
)
def test_the_centre_is_rounded_as_in_torchvision(share, original, scaled, corner):
    geometry = sp.CenterCrop(share)(original, (224, 224), 0, False)
    assert (geometry.scaled, geometry.corner) == (scaled, corner)


@pytest.mark.parametrize(
    ("enlarge", "original", "destination"),
    [
        (True, (480, 1280), Box(200, 0, 240, 640)),
        (True, (200, 100), Box(0, 160, 640, 320)),
        (False, (200, 100), Box(220, 270, 200, 100)),
        (False, (480, 1280), Box(200, 0, 240, 640)),
    ],
)
def test_a_letterbox_keeps_all_of_the_picture_in_the_middle(enlarge, original, destination):
    geometry = sp.Letterbox(enlarge=enlarge)(original, (640, 640), 0, False)
    assert (geometry.source, geometry.destination) == (Box(0, 0, *original), destination)
    assert geometry.corner == (-destination.top, -destination.left)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sp.RandomResizedCrop(224), "The size goes in buckets"),
        (lambda: sp.RandomResizedCrop((224, 224)), "shares of the area"),
        (lambda: sp.RandomResizedCrop((1, 0.5)), r"scale must be \(least, most\)"),
        (lambda: sp.RandomResizedCrop(ratio=(0, 1)), "above 0"),
        (lambda: sp.CenterCrop(224), "The size goes in buckets"),
        (lambda: sp.CenterCrop(float("nan")), "share is"),
        (lambda: sp.Letterbox(fill=256), "each 0 to 255"),
        (lambda: sp.Letterbox(fill=(1, 2)), "red, green, blue"),
        (lambda: sp.Letterbox(enlarge="no"), "enlarge"),
    ],
)
def test_wrong_settings_name_their_cause(make, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        make()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"crop": sp.Letterbox()}, "needs a size to fit to"),
        ({"crop": sp.CenterCrop(), "buckets": "stored"}, "needs a size to fit to"),
        ({"crop": sp.Letterbox, "buckets": 32}, r"Letterbox\(\), .*not <class"),
    ],
)
def test_a_crop_that_cannot_be_used_is_refused(manifest, arguments, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.TrainStream(manifest, batch_size=1, **arguments)
