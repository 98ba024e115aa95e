"""Names that shardpipe has a meaning for, where a dataset or a program has its own."""

import numpy as np
import pytest
from support import picture, write_tar
from support.clips import numbered_clip
from support.reading import index, npy, samples
from support.sounds import recording

import shardpipe as sp


@pytest.mark.parametrize("transform", [None, dict], ids=["by column", "by row"])
@pytest.mark.parametrize("extension", ["window", "ct.window"])
def test_a_tars_own_member_window_stays_bytes(tmp_path, extension, transform):
    members = {f"a.{extension}": b"lung", f"b.{extension}": b"40"}
    source = index(tmp_path, write_tar(tmp_path / "a.tar", members))
    for fields in None, {extension: extension}:
        found = samples(source, fields=fields, transform=transform)
        assert [sample[extension] for sample in found] == [b"lung", b"40"]
    assert sp.Dataset(source)["a"][extension] == b"lung"
    assert sp.verify(source, decode=True, workers=1)["ok"]


def test_an_image_among_videos_has_no_rate(tmp_path):
    members = {"a.jpg": picture(32, 32), "b.mp4": numbered_clip(6)}
    data = sp.Dataset(index(tmp_path, write_tar(tmp_path / "a.tar", members)))
    assert data.column("fps").tolist() == [0, 24]
    assert data.where("fps > 0").keys() == ["b"]


@pytest.fixture
def recordings(tmp_path):
    members = {f"{n}.npy": npy(np.arange(3 + 4 * n)) for n in range(2)}
    members |= {f"{n}.wav": recording("wav", 0.1, 8000) for n in range(2)}
    return index(tmp_path, write_tar(tmp_path / "a.tar", members))


@pytest.mark.parametrize("name", ["checksum", "seconds"])
def test_buckets_go_by_a_field_before_a_column_of_the_index(recordings, name):
    fields = {name: sp.Field("npy", collate="pad")}
    found = samples(recordings, fields=fields, buckets=sp.Buckets.by(name, [4, 8]))
    assert [len(sample[name]) for sample in found] == [4, 8]


@pytest.mark.parametrize("name", ["checksum", "seconds"])
def test_a_precomputed_value_replaces_a_column_of_the_index(recordings, tmp_path, name):
    def measure(batch):
        return {name: [len(own) for own in batch["npy"]]}

    result = sp.precompute(sp.ValStream(recordings, batch_size=1), measure, tmp_path / "out")
    assert result.column(name).tolist() == [3, 7]
