"""What the pixel cache keeps, believes and evicts."""

import errno
import io
import itertools
import os
import shutil
import signal
import zlib

import pytest
import torch
from PIL import Image
from support import picture, sample, write_shards, write_tar
from support.batches import from_stage, from_stream, tar_of
from support.clips import numbered_clip
from support.contents import contents
from support.disks import Disk

import shardpipe as sp
from shardpipe.pixelcache import entries

CACHED = sp.Decode(cache=True)
ENTRY = 12288  # the blocks that a picture of 64 x 48 takes


def dataset(folder, name, samples=40):
    def make(number, prefix):
        return sample(number, prefix) | {f"{prefix}{number:05}.jpg": picture(128, 96, number)}

    return sp.build_manifest(
        write_shards(folder, samples, 2, name, name, make), folder / f"{name}.json"
    )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return [dataset(tmp_path_factory.mktemp(name), name) for name in "ab"]


@pytest.fixture(scope="module")
def expected(sources):
    return contents(sp.ValStream(sources[0], batch_size=4, buckets=["64x48"]))


def loader_of(source, cache_dir, kind=sp.ValStream, **more):
    arguments = {"batch_size": 4, "buckets": ["64x48"], "decode": CACHED, "cache_dir": cache_dir}
    return sp.Loader(kind(source, **arguments | more), num_workers=0)


def hits_in(loader):
    """Of one epoch."""
    before = loader.stats()["cache_hits"]
    list(loader)
    return loader.stats()["cache_hits"] - before


def files_in(cache_dir):
    return sorted(cache_dir.glob("pixels/??/*"))


@pytest.mark.parametrize(("size", "warnings"), [(200, 1), (10 * ENTRY, 0)])
def test_a_cache_with_room_for_no_picture_says_so(sources, tmp_path, caplog, size, warnings):
    assert not hits_in(loader_of(sources[0], tmp_path, cache_size=size))
    assert caplog.text.count("bytes leave room for no picture") == warnings


def test_a_later_run_with_another_seed_and_crop_reads_no_picture(sources, tmp_path, monkeypatch):
    first = loader_of(sources[0], tmp_path)
    assert hits_in(first) == 0 and first.stats()["cache_misses"] == len(files_in(tmp_path)) == 40
    sizes, read = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: (sizes.append(call[1]), read(*call))[1])
    with loader_of(sources[0], tmp_path, sp.TrainStream, seed=5, crop="random", flip=True) as later:
        assert hits_in(later) == 40 and 0 < max(sizes) < 100


def test_an_entry_is_keyed_by_the_content_and_by_all_that_shapes_it(tmp_path, monkeypatch):
    def transparent(colour):
        Image.new("RGBA", (16, 16), (*colour, 128)).save(file := io.BytesIO(), "TIFF")
        return file.getvalue()

    red, blue, grey = transparent((255, 0, 0)), transparent((0, 0, 255)), (99, 99, 99)
    assert len(red) == len(blue)
    for data, side, settings in [
        (red, 8, {}),
        (blue, 8, {}),
        (blue, 9, {}),
        (blue, 9, {"background": grey}),
        (blue, 9, {"background": grey, "color_profile": True}),
    ]:
        cached, plain = (
            from_stream(
                tmp_path,
                [{"tif": data}],
                buckets=[f"{side}x{side}"],
                decode=sp.Decode(cache=cache, **settings),
                cache_dir=tmp_path / "cache",
            )
            for cache in (True, False)
        )
        assert torch.equal(cached["image"], plain["image"])
    assert len(files_in(tmp_path / "cache")) == 5


def test_a_damaged_entry_is_never_believed_and_is_mended(sources, expected, tmp_path):
    list(loader := loader_of(sources[0], tmp_path))
    cut, empty, flipped, longer, swapped, removed, other, *_ = files_in(tmp_path)
    cut.write_bytes(cut.read_bytes()[:5000])
    empty.write_bytes(b"")
    flipped.write_bytes((data := flipped.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    longer.write_bytes(longer.read_bytes() + b"\0")
    shutil.copy(other, swapped)
    removed.unlink()
    assert contents(loader) == expected and loader.stats()["cache_hits"] == 34
    assert hits_in(loader) == 40
    shutil.rmtree(tmp_path)
    assert contents(loader) == expected and hits_in(loader) == 40


def test_a_worker_killed_in_a_write_leaves_nothing_that_is_believed(
    sources, expected, tmp_path, monkeypatch
):
    def die(descriptor, parts):
        os.write(descriptor, b"".join(parts)[:5000])
        os.kill(os.getpid(), signal.SIGKILL)

    stream = loader_of(sources[0], tmp_path).stream
    with monkeypatch.context() as patch, pytest.raises(sp.ShardpipeError, match="SIGKILL"):
        patch.setattr(os, "writev", die)
        list(sp.Loader(stream, num_workers=1, threads=1))
    assert [file.stat().st_size for file in files_in(tmp_path)] == [5000]
    assert contents(loader := sp.Loader(stream)) == expected and hits_in(loader) == 40


def test_a_damaged_picture_is_reported_as_ever_and_counted_once(tmp_path):
    tar = tar_of(tmp_path, [{"jpg": picture(64, 48)}, {"jpg": picture(64, 48)[:-200]}])
    with pytest.raises(sp.ShardpipeError, match=r'sample "1": \.jpg: picture is cut short'):
        list(loader_of(tar, tmp_path / "cache"))
    [listed] = tmp_path.glob("cache/pixels/*.list")
    before = listed.read_bytes()
    [batch] = loader_of(tar, tmp_path / "cache", on_error="skip")
    assert batch["valid"].tolist() == [True, False]
    assert [own.read_bytes() for own in tmp_path.glob("cache/pixels/*.list")] == [before]


def test_a_full_disk_costs_only_time(sources, expected, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    loader, write = loader_of(sources[0], tmp_path), os.write
    with monkeypatch.context() as patch:
        patch.setattr(entries, "PAUSE", 0)
        patch.setattr(os, "writev", lambda descriptor, parts: write(descriptor, parts[0]))
        patch.setattr(os, "write", full)
        assert contents(loader) == expected and not files_in(tmp_path)
    assert caplog.text.count("No space left on device") == 1
    assert [hits_in(loader), hits_in(loader)] == [0, 40]


def test_the_hit_rate_is_the_share_that_fits_in_this_run_and_the_next(sources, tmp_path):
    def run(seed):
        with loader_of(
            sources[0], tmp_path, sp.TrainStream, cache_size=10 * ENTRY, seed=seed
        ) as it:
            return [hits_in(it) for _ in range(3)]

    assert run(0) == [0, 10, 10]
    kept = files_in(tmp_path)
    assert run(1) == [10, 10, 10] and files_in(tmp_path) == kept


def test_a_stream_evicts_what_it_needs_from_those_that_have_ended(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "PAUSE", 0)
    first, second = (loader_of(source, tmp_path, cache_size=70 * ENTRY) for source in sources)
    list(first)
    assert [hits_in(second), hits_in(second), hits_in(first)] == [0, 30, 40]
    first.close()
    del first
    assert [hits_in(second), hits_in(second)] == [30, 40]
    assert 60 < len(files_in(tmp_path)) <= 70


def test_a_smaller_size_shrinks_the_cache_and_a_size_of_0_leaves_it_alone(sources, tmp_path):
    list(loader_of(sources[0], tmp_path))
    assert hits_in(loader_of(sources[1], tmp_path, cache_size=0)) == 0
    assert len(files_in(tmp_path)) == 40
    assert 18 <= hits_in(loader_of(sources[0], tmp_path, cache_size=20 * ENTRY)) <= 20
    assert len(files_in(tmp_path)) == 20


def test_a_slow_disk_is_not_read_again(sources, expected, tmp_path, monkeypatch):
    disk, shards = Disk(monkeypatch), {tar.stat().st_ino for tar in sources[0].parent.glob("*.tar")}
    loader = loader_of(sources[0], tmp_path)
    for is_first in True, False:
        disk.reads.clear()
        assert contents(loader) == expected
        assert any(read.file in shards for read in disk.reads) == is_first
    for entry in files_in(tmp_path)[::7]:
        entry.write_bytes(b"damaged")
    assert contents(loader) == expected


def test_clips_are_decoded_every_time_and_a_picture_beside_them_once(tmp_path):
    tar = tar_of(tmp_path, [{"mp4": numbered_clip(9), "jpg": picture(48, 32, n)} for n in range(4)])
    arguments = {
        "fields": {"video": sp.Video("mp4"), "poster": "jpg"},
        "buckets": sp.Buckets(["48x32"], frames=[5]),
    }
    expected = contents(loader_of(tar, tmp_path / "cache", decode=True, **arguments))
    loader = loader_of(tar, tmp_path / "cache", **arguments)
    assert contents(loader) == contents(loader) == expected
    assert loader.stats()["cache_hits"] == len(files_in(tmp_path / "cache")) == 4


def test_spawned_workers_share_the_cache(sources, expected, tmp_path):
    stream = loader_of(sources[0], tmp_path).stream
    with sp.Loader(stream, num_workers=1, start_method="spawn") as loader:
        assert contents(loader) == expected
    assert hits_in(sp.Loader(stream)) == 40


def test_bucket_batches_uses_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / "cache"))
    samples = [{"jpg": picture(64, 48, seed)} for seed in range(3)]
    expected = contents([from_stage(tmp_path, samples, ["32x32"])])
    assert contents([from_stage(tmp_path, samples, ["32x32"], decode=CACHED)]) == expected
    monkeypatch.delattr("simplejpeg.decode_jpeg")
    assert contents([from_stage(tmp_path, samples, ["32x32"], decode=CACHED)]) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        {"crop": sp.RandomResizedCrop((0.5, 1))},
        {"crop": sp.CenterCrop(0.4)},
        {"fields": {"views": sp.Picture("jpg", size=64, crop=sp.RandomResizedCrop(), views=3)}},
        {"fields": {"middle": sp.Picture("jpg", size=8, crop=sp.CenterCrop(0.4))}},
    ],
)
def test_a_crop_that_scales_only_a_part_is_served_too(sources, tmp_path, monkeypatch, arguments):
    expected = contents(loader_of(sources[0], tmp_path, decode=True, **arguments))
    assert contents(loader := loader_of(sources[0], tmp_path, **arguments)) == expected
    monkeypatch.delattr("simplejpeg.decode_jpeg")
    assert contents(loader) == expected and loader.stats()["cache_hits"] == 40


def random_crops(source, cache_dir, scale, **more):
    """On one thread, so that each visit finds what the one before it has written."""
    crop = sp.RandomResizedCrop(scale)
    stream = loader_of(source, cache_dir, sp.TrainStream, batch_size=1, crop=crop, **more).stream
    return sp.Loader(stream, num_workers=0, threads=1)


@pytest.mark.parametrize(("format", "shrinks"), [("JPEG", [8, 4, 2, 1]), ("PNG", [1])])
def test_an_image_has_an_entry_for_each_shrink_that_visits_ask_for(tmp_path, format, shrinks):
    tar, cache_dir = tar_of(tmp_path, [{"jpg": picture(640, 480, 0, format)}]), tmp_path / "cache"
    for share in 0.9, 0.3, 0.07, 0.01:
        with random_crops(tar, cache_dir, (share, share)) as loader:
            assert sum(hits_in(loader) for _ in range(3)) >= 2
    sizes = sorted(file.stat().st_size for file in files_in(cache_dir))
    assert sizes == [pytest.approx(3 * 640 * 480 / shrink**2, abs=200) for shrink in shrinks]


def test_a_visit_reads_only_its_rows_and_finds_damage_in_those(tmp_path):
    tar, cache_dir = tar_of(tmp_path, [{"png": picture(400, 400, 0, "PNG")}]), tmp_path / "cache"

    def visit(seed, decode):
        with random_crops(tar, cache_dir, (0.1, 0.1), seed=seed, decode=decode) as loader:
            return contents(loader), loader.stats().get("cache_hits")

    visit(0, CACHED)
    [entry], hits = files_in(cache_dir), []
    damaged = bytearray(entry.read_bytes())
    damaged[-240_000:-236_000] = bytes(4000)  # a few rows in the middle
    for seed in range(10):
        entry.write_bytes(damaged)
        batches, is_hit = visit(seed, CACHED)
        assert batches == visit(seed, True)[0]
        hits.append(is_hit)
    assert set(hits) == {0, 1}


def test_random_crops_with_a_cache_that_is_too_small(sources, tmp_path):
    plain = random_crops(sources[0], tmp_path, (0.1, 0.5), decode=True)
    cached = random_crops(sources[0], tmp_path, (0.1, 0.5), cache_size=10 * 40960)
    assert [contents(cached) for _ in range(3)] == [contents(plain) for _ in range(3)]
    assert cached.stats()["cache_hits"] == 20 and len(files_in(tmp_path)) == 10


def test_a_wrong_setting_is_refused():
    with pytest.raises(sp.ShardpipeError, match="cache must be True or False"):
        sp.Decode(cache="/scratch")


def first_image(source, cache_dir, cache=True, **more):
    arguments = {"batch_size": 1, "buckets": ["64x64"], "decode": sp.Decode(cache=cache)} | more
    return next(iter(sp.ValStream(source, cache_dir=cache_dir, **arguments)))["image"]


def pngs_with_one_crc():
    """A PNG holds its chunks' CRCs, so those of one length often share the CRC of the file."""
    seen = {}
    for left, width, value in itertools.product(range(40), range(5, 24), range(1, 20)):
        image = Image.new("L", (64, 64))
        image.paste(value, (left, 3, left + width, 20))
        image.save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
        if (other := seen.setdefault((len(data), zlib.crc32(data)), data)) != data:
            return other, data
    raise AssertionError("no two have the same CRC")


def test_pictures_with_the_same_key_size_and_crc_are_told_apart(tmp_path):
    images = []
    for data in pngs_with_one_crc():
        shard = write_tar(tmp_path / "a.tar", {"0.png": data})
        source = sp.build_manifest(shard, tmp_path / f"{len(images)}.json")
        images.append(first_image(source, tmp_path))
        assert images[-1].equal(first_image(source, tmp_path, cache=False))
    assert not images[0].equal(images[1])


def test_a_picture_that_was_cached_as_a_partner_is_right_as_the_main_one(tmp_path):
    members = {"0.lr.jpg": picture(32, 32), "0.jpg": picture(256, 256)}
    source, crop = write_tar(tmp_path / "a.tar", members), sp.CenterCrop()
    first_image(source, tmp_path, crop=crop, fields={"image": "lr.jpg", "hr": "jpg"})
    main = {"crop": crop, "fields": {"image": "jpg"}}
    assert first_image(source, tmp_path, **main).equal(first_image(source, tmp_path, False, **main))


def test_a_cut_picture_that_a_lenient_run_cached_is_still_a_fault(tmp_path, monkeypatch):
    whole = picture(256, 256)
    shard = write_tar(tmp_path / "a.tar", {"0.jpg": whole[: len(whole) // 2]})
    source = sp.build_manifest(shard, tmp_path / "a.json")
    with monkeypatch.context() as patch:
        patch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
        first_image(source, tmp_path)
    with pytest.raises(sp.ShardpipeError, match="cut short"):
        first_image(source, tmp_path)
