"""The extras of boxes lie on their objects under every crop, on any ranks and after a resume."""

import random

import pytest
from support.contents import contents
from support.instances import EXTRAS, check_target, pack_coco, pack_yolo

import shardpipe as sp

COUNT = 12
CROPS = ["random", sp.RandomResizedCrop((0.3, 1)), sp.CenterCrop(), sp.Letterbox(), sp.Mosaic()]
RESIZE = "--resize", "64x64", "--quality", 98


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each with its member, its format, and the extras that it has."""
    coco = "boxes.json", "xywh", set(EXTRAS) - {"corners"}
    turned = "boxes.txt", "yolo", set(EXTRAS) - {"keypoints"}
    pose = "boxes.txt", "yolo", {"keypoints", "index"}
    folder = tmp_path_factory.mktemp
    return [
        source
        for flags in ((), RESIZE)
        for source in (
            (pack_coco(folder("coco"), COUNT, *flags), *coco),
            (pack_yolo(folder("turned"), COUNT, *flags), *turned),
            (pack_yolo(folder("pose"), COUNT, *flags, pose=True), *pose),
        )
    ]


@pytest.mark.parametrize("seed", range(30))  # each source with each crop
def test_extras_follow_the_crop(sources, seed):
    manifest, member, format, extras = sources[seed % len(sources)]
    arguments = {
        "buckets": [random.Random(seed).choice(["64x64", "80x48", "56x72"])],
        "crop": CROPS[seed % len(CROPS)],
        "fields": {"image": "png;jpg", "t": sp.Boxes(member, format=format, extras=extras)},
        "flip": True,
        "seed": seed,
    }

    def loader(batch_size=4, **more):
        stream = sp.TrainStream(manifest, batch_size=batch_size, **arguments, **more)
        return sp.Loader(stream, num_workers=0)

    whole = loader()
    batches = list(whole.batches(2))
    resumed = loader()
    resumed.load_state_dict(whole.state_dict())
    batches += whole.batches(1)
    assert contents(resumed.batches(1)) == contents(batches[2:])
    halves = [next(iter(loader(2, rank=rank, world_size=2))) for rank in range(2)]
    assert [row for half in contents(halves) for row in half] == contents(batches)[0]

    for batch in batches:
        for image, target in zip(batch["image"], batch["t"], strict=True):
            assert target.keys() == {"boxes", "labels", *extras}
            assert "masks" not in extras or target["masks"].shape[1:] == image.shape[1:]
            assert "keypoints" not in extras or target["keypoints"].shape[1:] == (3, 3)
            assert target["index"].equal(target["labels"] - 1) or seed % 6 > 2
            check_target(image, target)
    assert sum(len(target["boxes"]) for batch in batches for target in batch["t"]) > COUNT / 2
