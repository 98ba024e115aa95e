"""What a job is expected to take, against the batch that it makes."""

import numpy as np
import pytest
from support import write_tar
from support.rasters import noise, npy, png

import shardpipe as sp
from shardpipe.runtime.memory import COPIES, job_bytes

IMAGE, VOLUME = 3 * 40 * 48, 4 * 110 * 100 * 100
ARRAY = {"image": sp.Array("npy")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    members = {f"a.{number}.png": png(noise((40, 48, 3), "uint8")) for number in range(5)}
    write_tar(folder / "a.tar", members | {"a.npy": npy(np.zeros((110, 100, 100), np.float32))})
    return sp.Dataset(sp.build_manifest(str(folder / "a.tar"), folder / "a.json"))


def expected(source, **options):
    cursor = sp.TrainStream(source, batch_size=1, **options)._cursor
    return job_bytes(cursor.schedule().job(cursor.position()), cursor.recipe, sent=0)


def test_every_image_counts(data):
    one, five = {"image": "0.png"}, {"images": "*.png"}
    assert expected(data, fields=one) == (1 + COPIES) * IMAGE
    assert expected(data, fields=five) >= (1 + COPIES) * 5 * IMAGE
    resized = expected(data, fields=one | five, buckets=["512x512"])
    assert resized == pytest.approx((1 + COPIES) * 6 * 3 * 512**2, rel=0.01)


def test_a_volume_counts_only_as_far_as_it_is_read(data):
    patch, crop = (1 + COPIES) * 4 * 16**3, sp.Patch((16, 16, 16))
    assert expected(data, fields=ARRAY, crop=crop) == patch
    assert expected(data.windows(length=crop.size), fields=ARRAY) == patch
    whole = {"image": sp.Array("npy", decode=np.frombuffer)}
    assert expected(data, fields=whole, crop=crop) == pytest.approx(patch + VOLUME, rel=0.01)
    assert expected(data, fields=ARRAY) == pytest.approx((1 + COPIES) * VOLUME, rel=0.01)
