"""The keys of a packed batch, and samples whose length is not the one that they were packed by."""

import io
import json
import math

import numpy as np
import pytest
import torch
from support import picture, valid_keys
from support.batches import tar_of
from support.films import all_scenes, index_films

import shardpipe as sp

CROP = sp.NativeSize(8)
TOKENS = sp.Field("npy", collate="concat")
LENGTHS = [3, 9, 1, 6, 6, 2, 12, 4, 5, 7, 2, 8]


def sample(number, length, claimed=None):
    np.save(file := io.BytesIO(), np.full(length, number, np.int16))
    images = {f"{n}.jpg": picture(17 + 8 * n, 15, number) for n in range(number % 3)}
    return {"npy": file.getvalue(), "json": json.dumps({"n": claimed or length}), **images}


def manifest_of(folder, lies=None, lengths=LENGTHS):
    samples = [sample(n, length, (lies or {}).get(n)) for n, length in enumerate(lengths)]
    return sp.build_manifest(tar_of(folder, samples), folder / "m.json", columns=["json.n"])


def packed(source, by="tokens", budget=24, **arguments):
    usual = {"batch_size": 2, "crop": CROP, "fields": {"tokens": TOKENS, "images": "*.jpg"}}
    return sp.ValStream(source, buckets=sp.Packs(by, budget), **usual | arguments)


def check_keys(batch, budget=24):
    images = batch.get("images") or [[]] * len(batch["valid"])
    seen = [sum(image[0].numel() // 64 for image in own) for own in images]
    lengths = batch["tokens_length"] + torch.tensor(seen)
    assert batch["length"].equal(lengths) and batch["pack"].dtype == torch.int64
    assert batch["cu_seqlens"].dtype == torch.int32
    assert batch["cu_seqlens"].tolist() == [0, *lengths.cumsum(0).tolist()]
    assert batch["position_ids"].equal(torch.cat([torch.arange(n) for n in lengths]))
    numbers = torch.tensor(list(map(int, batch["__key__"])))
    assert batch["tokens"].long().equal(numbers.repeat_interleave(batch["tokens_length"]))
    totals = batch["pack"].bincount(lengths)
    assert (batch["pack"].diff() >= 0).all() and 0 < totals.min() <= totals.max() <= budget


@pytest.mark.parametrize("by", ["tokens", "n"])
@pytest.mark.parametrize("text_alone", [False, True])
def test_the_keys_say_where_each_sample_lies(tmp_path, by, text_alone):
    alone = {"crop": "center", "fields": {"tokens": TOKENS}} if text_alone else {}
    batches = list(packed(manifest_of(tmp_path), by, **alone))
    assert sorted(map(int, valid_keys(batches))) == list(range(12))
    for batch in batches:
        check_keys(batch)


@pytest.mark.parametrize("claimed", [2, 8])
def test_a_length_that_is_not_the_columns_is_that_samples_fault(tmp_path, claimed):
    manifest = manifest_of(tmp_path, {3: claimed})
    cause = f'sample "3": the index gives it the length {claimed}, and it has 6 in "tokens"'
    with pytest.raises(sp.ShardpipeError, match=f'{cause}.*on_error="skip"'):
        list(packed(manifest, "n"))
    with sp.Loader(packed(manifest, "n", on_error="skip"), num_workers=0) as loader:
        batches = list(loader)
        assert loader.stats()["skipped"] == 1
    assert sorted(map(int, valid_keys(batches))) == [n for n in range(12) if n != 3]
    for batch in batches:
        check_keys(batch)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s | {"tokens": s["tokens"][1:]},
        lambda s: s | {"images": s["images"][1:]},
        lambda s: s | {"images": [image[:, 8:] for image in s["images"]]},
        lambda s: {"valid": False},
    ],
)
def test_a_transform_must_keep_the_length(tmp_path, change):
    stream = packed(
        manifest_of(tmp_path), transform=lambda s: change(s) if s["__key__"] == "5" else s
    )
    with pytest.raises(sp.ShardpipeError, match=r'sample "5".*length 12.*must keep'):
        list(stream)


def test_a_transform_may_put_in_the_placeholders_and_rename_the_images(tmp_path):
    def expand(sample):
        count = sum(image[0].numel() // 64 for image in sample.pop("images"))
        return sample | {"tokens": torch.cat([sample["tokens"], torch.full([count], -1).short()])}

    for batch in packed(manifest_of(tmp_path), transform=expand):
        assert batch["tokens_length"].equal(batch["length"])


@pytest.mark.parametrize(("long", "budget", "rows"), [(5, 11, [2]), (9, 9, [1, 1, 1])])
def test_with_no_spare_that_fits_an_entry_goes_unless_it_is_its_packs_last(
    tmp_path, long, budget, rows
):
    def fail_the_shortest(sample):
        assert sample["__key__"] != "0"
        return sample

    text = {"crop": "center", "fields": {"tokens": TOKENS}, "transform": fail_the_shortest}
    source = manifest_of(tmp_path, lengths=[1, long, long])
    batches = list(packed(source, budget=budget, batch_size=1, on_error="skip", **text))
    assert sorted(valid_keys(batches)) == ["1", "2"]
    assert [len(batch["valid"]) for batch in batches] == rows
    for batch in batches:
        check_keys(batch, budget)


def test_a_field_named_like_a_key_is_refused_only_under_packs(tmp_path):
    manifest, fields = manifest_of(tmp_path), {"tokens": TOKENS, "length": "json"}
    assert next(iter(sp.ValStream(manifest, batch_size=1, fields=fields)))["length"] == [{"n": 3}]
    with pytest.raises(sp.ShardpipeError, match='"length" is a key of every batch under Packs'):
        list(packed(manifest, fields=fields))


@pytest.mark.parametrize("channels", ["first", "last"])
def test_a_main_array_is_packed_like_an_image(tmp_path, channels):
    samples = []
    for height in 15, 33:
        np.save(
            file := io.BytesIO(),
            np.ones((5, height, 23) if channels == "first" else (height, 23, 5)),
        )
        samples.append({"npy": file.getvalue()})
    (batch,) = packed(
        tar_of(tmp_path, samples), None, fields={"x": sp.Array("npy", channels=channels)}
    )
    shapes = {tuple(x.shape): n for x, n in zip(batch["x"], batch["length"].tolist(), strict=True)}
    assert shapes == {(5, 16, 24): 6, (5, 32, 24): 12}


@pytest.mark.parametrize("fps", [None, 4, 25])
def test_the_windows_of_videos_have_the_lengths_that_they_are_packed_by(tmp_path, fps):
    scenes = sp.Dataset(index_films(tmp_path, 3)).windows()
    batches = list(packed(scenes, None, 1024, fields={"video": sp.Video("mp4", fps=fps)}))
    assert sorted(valid_keys(batches)) == sorted(all_scenes(3))
    assert len(batches) < len(scenes) / 2
    for batch in batches:
        frames = [video.shape[1] for video in batch["video"]]
        assert batch["length"].tolist() == [24 * math.ceil(count / 2) for count in frames]
        assert fps or frames == [len(range(*all_scenes(3)[key])) for key in batch["__key__"]]
