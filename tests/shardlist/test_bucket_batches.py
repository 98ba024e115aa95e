"""`bucket_batches` makes the streams' batches, reproducibly, in bounded memory."""

import io
import itertools
import threading
from itertools import islice

import numpy as np
import pytest
import torch
import webdataset as wds
from support import SHARED, needs_shared, picture, valid_keys, write_shards, write_tar
from support.shardlists import pipeline, same

import shardpipe as sp


def samples(count, sizes=((48, 48),), **members):
    pictures = [picture(*size) for size in sizes]
    return [
        {"__key__": str(n), "__url__": "a.tar", "jpg": pictures[n % len(sizes)], **members}
        for n in range(count)
    ]


def by_keys(batches):
    return {tuple(batch["__key__"]): batch for batch in batches}


def assert_as_the_stream(manifest, buckets, batch_size=4, **options):
    stream = by_keys(sp.ValStream(manifest, batch_size=batch_size, buckets=buckets, **options))
    stage = sp.bucket_batches(buckets, batch_size, **options)
    ours = by_keys(pipeline(manifest, stage, infinite=False))
    assert ours and ours.keys() == stream.keys()
    assert all(same(ours[keys], stream[keys]) for keys in stream)


def noisy(sample):
    return {**sample, "noise": torch.rand(())}


@pytest.mark.parametrize(
    ("buckets", "options"),
    [
        (32, {}),
        (["40x24", "32x32"], {"fields": {"pixels": "png;jpg", "label": "cls"}}),
        (sp.Buckets(["32x32"]), {"fields": {"caption": "txt"}}),
        (32, {"decode": False}),
        (sp.Buckets.for_resolution([24, 52]), {"batch_size": {24: 5, 52: 3}}),
        (32, {"fields": {"a": sp.Mask("jpg"), "b": "jpg"}}),
        ("stored", {}),
        (None, {"decode": False}),
        (None, {"fields": {"caption": "txt"}}),
    ],
)
def test_batches_are_those_of_the_streams(manifest, buckets, options):
    assert_as_the_stream(manifest, buckets, **options)


def test_pictures_past_the_buckets_limits_are_left_out_and_counted(manifest, caplog):
    with pytest.warns(UserWarning, match="28 of 101 samples are left out"):
        assert_as_the_stream(manifest, sp.Buckets(["32x32"], min_side=41))
    assert len(caplog.messages) == 5
    assert 'sample "00003": it is under min_side=41' in caplog.messages[0]
    assert "That makes 16" in caplog.messages[-1]


def test_an_endless_stream_that_is_all_left_out_stops():
    (sample,) = samples(1)
    stage = sp.bucket_batches(sp.Buckets(["64x64"], upscale=False), 4)
    with pytest.raises(sp.ShardpipeError, match=r"100,000 samples in a row.*upscale=False"):
        next(stage(iter(lambda: sample, None)))


def test_flips_mirror_some_rows():
    (plain,), (batch,) = (sp.bucket_batches(32, 16, flip=f)(samples(16)) for f in (False, True))
    flipped = batch["flipped"]
    assert 0 < flipped.sum() < 16
    assert torch.equal(batch["image"][flipped], plain["image"][flipped].flip(-1))
    assert torch.equal(batch["image"][~flipped], plain["image"][~flipped])


def test_arrays_are_grouped_by_stored_shape(tmp_path):
    def latent(number, prefix):
        np.save(file := io.BytesIO(), np.full((4, 2 + number % 3, 2), number, np.float16))
        return {f"{number}.npy": file.getvalue()}

    urls = write_shards(tmp_path, 15, 1, make=latent)
    assert_as_the_stream(sp.build_manifest(urls, tmp_path / "a.json"), "stored")


@needs_shared
def test_real_photos_are_turned_and_fitted_as_in_the_streams(tmp_path):
    files = sorted((SHARED / "exif").glob("*.jpg")) + sorted((SHARED / "photos").iterdir())[:20]
    url = write_tar(tmp_path / "a.tar", {f"{n}.jpg": f.read_bytes() for n, f in enumerate(files)})
    assert_as_the_stream(sp.build_manifest(url, tmp_path / "a.json"), 64)


def test_webdatasets_reader_gives_the_same_batches_as_ours(manifest):
    stage = sp.bucket_batches(32, batch_size=4, shuffle=20, crop="random")
    theirs = wds.DataPipeline(sp.ShardList(manifest), wds.tarfile_to_samples(), stage)
    pairs = list(islice(zip(theirs, pipeline(manifest, stage), strict=True), 40))
    assert all(same(a, b) and len(a["image"]) == 4 for a, b in pairs)


@pytest.mark.parametrize("shuffle", [0, 1, 10, 1000])
def test_a_finite_stream_is_flushed(manifest, shuffle):
    batches = list(pipeline(manifest, sp.bucket_batches(32, 8, shuffle=shuffle), infinite=False))
    assert sorted(valid_keys(batches)) == [f"{number:05}" for number in range(101)]
    short = [batch["image"].shape[2:] for batch in batches if len(batch["image"]) < 8]
    assert len(short) == len(set(short)) > 1


def test_by_default_all_but_a_single_pass_is_shuffled(tmp_path):
    urls, stage = write_shards(tmp_path, 40, 1), sp.bucket_batches(None, 20, decode=False)
    stored = [f"{number:05}" for number in range(40)]
    assert valid_keys(pipeline(urls, stage, infinite=False)) == stored
    for source in sp.ShardList(urls), wds.ResampledShards(urls):
        batch = next(iter(wds.DataPipeline(source, wds.tarfile_to_samples(), stage)))
        assert batch["__key__"] != sorted(batch["__key__"])
    unshuffled = sp.bucket_batches(None, 20, decode=False, shuffle=0)
    assert next(iter(pipeline(urls, unshuffled)))["__key__"] == stored[:20]


def test_the_default_buffer_holds_few_large_samples():
    large, drawn = bytes(100 << 20), itertools.count()
    endless = ({"__key__": str(number), "bin": large} for number in drawn)
    next(sp.bucket_batches(None, 1)(endless))
    assert 6 <= next(drawn) < 12


def test_the_shuffle_is_off_for_a_list_and_seeded_by_seed_and_rank(monkeypatch):
    def order(**options):
        return valid_keys(sp.bucket_batches(None, 5, decode=False, **options)(samples(50)))

    stored, first, reseeded = order(), order(shuffle=20), order(shuffle=20, seed=1)
    assert stored == list(map(str, range(50)))
    assert first == order(shuffle=20)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(set(map(tuple, [stored, first, reseeded, order(shuffle=20)]))) == 4


def test_the_shuffle_favours_no_place():
    rows = samples(4)
    stages = (sp.bucket_batches(None, 4, shuffle=4, seed=s, decode=False) for s in range(300))
    assert len({tuple(valid_keys(stage(rows))) for stage in stages}) == 24


def test_each_epoch_of_a_single_shard_is_fresh_and_a_rerun_repeats_it(tmp_path):
    urls = write_shards(tmp_path, 30, 1)

    def epochs(**options):
        stage = sp.bucket_batches(["32x32"], 8, shuffle=10, crop="random", transform=noisy)
        data = pipeline(urls, stage, **options)
        return [next(iter(data)) for _ in range(2)]

    state = torch.get_rng_state()
    first, second = epochs()
    assert torch.equal(state, torch.get_rng_state())
    assert first["__key__"] != second["__key__"]
    assert len({*first["noise"].tolist(), *second["noise"].tolist()}) == 16
    assert all(map(same, epochs(), [first, second]))
    assert same(*epochs(infinite=False))


def test_ranks_that_are_given_one_rank_get_the_same_batches(manifest, monkeypatch):
    def first(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        stage = sp.bucket_batches(32, 4, shuffle=20, transform=noisy)
        return next(iter(pipeline(manifest, stage, rank=0, world_size=1)))

    assert same(first(0), first(1))


@pytest.mark.parametrize("count", [8, 64])
def test_what_waits_does_not_grow_with_the_number_of_buckets(count):
    sizes = [(8 + n, 8) for n in range(count)]
    source = samples(count * 20, sizes, bin=bytes(100_000))
    stage = sp.bucket_batches([f"{w}x{h}" for w, h in sizes], 8, shuffle=0, queue_bytes=2_000_000)
    left, keys, waiting = iter(source), [], []
    with pytest.warns(UserWarning, match="queue_bytes=2,000,000") as caught:
        for batch in stage(left):
            waiting.append(len(source) - left.__length_hint__() - len(keys))
            keys += valid_keys([batch])
            assert len(batch["image"]) == 8 or not left.__length_hint__()
    assert len(caught) == 1
    assert max(waiting) <= 20 + 2 * 8  # the bound, the batch in hand and the one being decoded
    assert sorted(keys, key=int) == [sample["__key__"] for sample in source]


def test_one_bucket_fills_however_large_its_samples():
    batches = list(sp.bucket_batches(32, 4, queue_bytes=0)(samples(8)))
    assert [batch["valid"].tolist() for batch in batches] == [[True] * 4] * 2


FAULTS = {
    "unreadable picture header": {"jpg": b"<html>"},
    "picture is cut short": {"jpg": picture(48, 48, format="PNG")[:-200]},
    "not a whole number": {"cls": b"cat"},
    "it lacks a picture, and has cls": {"jpg": None},
}


@pytest.mark.parametrize("place", [0, 3, 8])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_sample_raises_or_is_skipped_by_name(cause, place, caplog):
    source = samples(9, cls=b"1")
    source[place] = {k: v for k, v in (source[place] | FAULTS[cause]).items() if v}
    with pytest.raises(sp.ShardpipeError, match=f'a.tar: sample "{place}": .*{cause}.*on_error'):
        list(sp.bucket_batches(32, 4)(source))
    batches = list(sp.bucket_batches(32, 4, on_error="skip")(source))
    assert valid_keys(batches) == [str(n) for n in range(9) if n != place]
    assert [len(batch["image"]) for batch in batches[:2]] == [4, 4]
    (message,) = caplog.messages
    assert f'sample "{place}"' in message and cause in message


@pytest.mark.parametrize("fields", [{"caption": "text"}, {"label": "txt.cls"}])
def test_an_endless_stream_of_failures_stops(fields):
    (sample,) = samples(1, **{"txt.cls": b"cat"})
    stage = sp.bucket_batches(32, 4, fields=fields, on_error="skip")
    with pytest.raises(sp.ShardpipeError, match=r"past the limit of 10%.*(lacks|whole number)"):
        next(stage(iter(lambda: sample, None)))


def test_samples_in_the_shuffle_count_towards_the_share_that_may_fail():
    source = samples(3000)
    for sample in source[::20]:
        sample["jpg"] = b""
    stage = sp.bucket_batches(32, 500, shuffle=3000, decode=False, on_error="skip")
    assert len(valid_keys(stage(source))) == 2850


def test_transforms_run_after_fitting_and_after_collation():
    stage = sp.bucket_batches(
        ["16x8"],
        3,
        transform=lambda sample: {**sample, "image": sample["image"][:1]},
        batch_transform=lambda batch: batch["image"].shape,
    )
    assert list(stage(samples(4))) == [(3, 1, 8, 16), (1, 1, 8, 16)]


def test_a_dropped_iterator_leaves_no_thread():
    before = set(threading.enumerate())
    batches = sp.bucket_batches(32, 2)(samples(20))
    next(batches)
    assert set(threading.enumerate()) - before
    del batches
    assert not set(threading.enumerate()) - before


def test_a_stage_in_the_wrong_place_is_explained(manifest):
    stage = sp.bucket_batches(32, 4, on_error="skip")
    with pytest.raises(sp.ShardpipeError, match=r"takes undecoded bytes.*Drop wds\.decode"):
        next(iter(pipeline(manifest, wds.decode("pil"), stage)))
    with pytest.raises(sp.ShardpipeError, match="Put it after read_shards"):
        next(stage(sp.ShardList(manifest)))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"shuffle": True}, {"buckets": "big"}, {"crop": "top"}, {"on_error": "x"}],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(sp.ShardpipeError, match=next(iter(options))):
        sp.bucket_batches(**{"buckets": 32, "batch_size": 4, **options})
