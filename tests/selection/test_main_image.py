"""Which member is the main image, how recorded members are read, and what most samples lack."""

import io
import re
import warnings

import numpy as np
import pytest
from PIL import Image
from support import picture, valid_keys, write_tar

import shardpipe as sp
from shardpipe.manifest.main_image import Presence, main_clip, main_image
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.write import rewrite

JPG, PNG = picture(16, 16), picture(16, 16, format="PNG")


def presence(samples):
    return Presence.of_samples({frozenset(own.split()): count for own, count in samples.items()})


def tar_of(folder, samples):
    each = [own.split() for own, count in samples.items() for _ in range(count)]
    content = {"jpg": JPG, "png": PNG, "txt": b"text"}
    members = {f"{n:03}.{e}": content[e[-3:]] for n, own in enumerate(each) for e in own}
    return write_tar(folder / "a.tar", members)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ({"jpg": 3, "png": 2}, "jpg png"),
        ({"jpg png": 5}, "jpg"),
        ({"jpg png": 1, "png": 99}, "png jpg"),
        ({"jpg png": 1, "png": 60, "jpg": 39}, "png jpg"),
        ({"jpg png": 99, "png": 1}, "jpg"),  # a mask whose image is missing
        ({"jpg mask.png": 1, "mask.png": 99}, "jpg"),
        ({"image.png": 4, "jpg": 1}, "image.png jpg"),
        ({"a.jpg a.png b.png": 1, "a.png b.png": 9}, "a.png a.jpg"),
        ({"txt": 1}, ""),
    ],
)
def test_the_main_image(samples, expected):
    assert main_image(presence(samples)) == tuple(expected.split())


def test_a_mask_is_never_the_main_image_and_clips_have_the_same_rule():
    assert main_image(presence({"png tif": 2}), but=["png"]) == ("tif",)
    assert main_clip(presence({"mkv mp4 depth.mp4": 1, "mp4 depth.mp4": 9})) == ("mp4", "mkv")


def test_a_rare_second_format_leaves_out_nothing(tmp_path):
    source = tar_of(tmp_path, {"jpg png": 1, "png": 9})
    with warnings.catch_warnings():
        warnings.simplefilter("error", sp.ShardpipeWarning)
        stream = sp.ValStream(source, batch_size=1, buckets=16, transform=lambda sample: sample)
        assert len(valid_keys(stream)) == 10
    assert "image" in sp.Dataset(source)[5]


@pytest.mark.parametrize(
    ("samples", "condition"),
    [
        ({"jpg": 8, "png": 1}, "has('jpg')"),
        ({"jpg png": 8, "png": 20}, "has('jpg')"),
        ({"jpg png": 8, "png": 5}, "not has('jpg')"),
    ],
)
@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
def test_a_view_and_its_saved_copy_share_their_states(tmp_path, samples, condition):
    view = sp.Dataset(sp.build_manifest(tar_of(tmp_path, samples), tmp_path / "a.json"))
    view = view.where(condition)
    first, second = (
        sp.Loader(sp.TrainStream(source, batch_size=2, buckets=16), num_workers=0)
        for source in (view, view.save(tmp_path / "view.json"))
    )
    first.skip(1)
    second.load_state_dict(first.state_dict())
    assert valid_keys(first) == valid_keys(second)


@pytest.mark.filterwarnings("ignore:.*samples are left out")
@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize(
    ("samples", "fields"),
    [
        ({"jpg": 4, "png": 5}, {"image": "jpg"}),
        ({"jpg txt": 4, "jpg": 3, "txt": 3}, {"image": "jpg", "caption": "txt"}),
        ({"jpg": 4, "txt": 5}, None),
    ],
)
def test_a_stream_refuses_to_leave_out_most_and_its_way_on_works(tmp_path, kind, samples, fields):
    source, options = tar_of(tmp_path, samples), {"batch_size": 4, "buckets": 16, "fields": fields}
    with pytest.raises(sp.ShardpipeError, match="most would be left out") as error:
        next(iter(kind(source, **options)))
    view = sp.Dataset(source).where(re.search(r'where\("(.*)"\)', str(error.value))[1])
    batch = next(iter(kind(view, **options)))
    assert sorted(valid_keys([batch])) == ["000", "001", "002", "003"]


@pytest.mark.filterwarnings("ignore:.*samples are left out")
def test_a_streams_own_state_does_not_lift_the_refusal(tmp_path):
    source = tar_of(tmp_path, {"jpg": 4, "png": 5})
    stream = sp.TrainStream(source, batch_size=4, fields={"image": "jpg"})
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(sp.ShardpipeError, match="most would be left out"):
        next(iter(stream))


def test_half_may_be_left_out_with_a_warning(tmp_path):
    source = tar_of(tmp_path, {"jpg": 4, "png": 4})
    with pytest.warns(sp.ShardpipeWarning, match="4 of 8 samples are left out"):
        assert len(valid_keys(sp.ValStream(source, batch_size=4, fields={"image": "jpg"}))) == 4


def test_a_report_shows_a_run_that_is_refused(tmp_path):
    manifest = sp.build_manifest(tar_of(tmp_path, {"jpg": 1, "png": 2}), tmp_path / "a.json")
    stream = sp.TrainStream(manifest, batch_size=1, fields={"image": "jpg"})
    assert stream.report().summary["advice"][0].startswith("A new run is refused. 2 of 3 samples")


@pytest.fixture
def recorded(tmp_path):
    """A 16 x 16 image, with a mask of the classes 0 and 7, a depth map and a box."""

    def png(left, right, dtype):
        values = np.repeat(np.array([[left, right]] * 16, dtype), 8, axis=1)
        Image.fromarray(values).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    members = {
        "a.jpg": JPG,
        "a.mask.png": png(0, 7, np.uint8),
        "a.depth.png": png(1000, 40_000, np.uint16),
        "a.boxes.txt": b"3 0.5 0.5 0.5 0.5\n",
    }
    roles = {
        "mask.png": {"kind": "mask"},
        "depth.png": {"kind": "depth"},
        "boxes.txt": {"kind": "boxes", "format": "yolo"},
    }
    plain = Manifest(sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json"))
    rewrite(plain, None, plain.extras, tmp_path / "roles.json", roles=roles)
    return tmp_path / "roles.json"


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_with_no_fields_members_are_read_as_recorded(recorded, in_a_mix):
    source = sp.Mix({"a": (recorded, 1)}) if in_a_mix else recorded
    (batch,) = sp.ValStream(source, batch_size=1, buckets=["40x40"])
    assert batch["mask.png"].shape == (1, 1, 40, 40)
    assert batch["mask.png"].unique().tolist() == [0, 7]
    assert batch["depth.png"].unique().tolist() == [1000, 40_000]
    assert batch["boxes.txt"][0]["boxes"].tolist() == [[10, 10, 30, 30]]


def test_a_bare_extension_of_a_recorded_mask_is_a_mask_and_not_the_main_image(recorded):
    fields = {"seg": "mask.png", "photo": "jpg", "rgb": sp.Field("mask.png")}
    (batch,) = sp.ValStream(recorded, batch_size=1, buckets=["40x40"], fields=fields)
    assert batch["seg"].unique().tolist() == [0, 7] and batch["rgb"].shape[1] == 3
    (raw,) = sp.ValStream(recorded, batch_size=1, decode=False)
    assert raw["boxes.txt"] == [b"3 0.5 0.5 0.5 0.5\n"]


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
def test_an_image_beside_its_latent_stays_in_its_nearest_bucket(tmp_path):
    sizes = [(16, 16)] * 5 + [(24, 12)] * 2 + [(12, 24)]
    members = {f"{n}.jpg": picture(*size, n) for n, size in enumerate(sizes)}
    options = {"batch_size": 4, "buckets": ["16x16", "24x12", "12x24"]}
    stream = sp.ValStream(write_tar(tmp_path / "a.tar", members), **options)
    stored = sp.precompute(stream, lambda batch: {"latent": batch["image"]}, tmp_path / "out")
    train = sp.TrainStream(stored, fields={"image": "jpg", "latent": "latent"}, **options)
    batches = list(sp.Loader(train, num_workers=0))
    assert len(batches) == 4 and sorted(valid_keys(batches)) == list("01234567")
    assert all(batch["image"].equal(batch["latent"]) for batch in batches)  # the fillers too
