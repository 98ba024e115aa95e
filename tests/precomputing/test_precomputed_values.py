"""What `precompute` stores, and how streams, datasets, commands and webdataset get it back."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import webdataset as wds
from support import ROOT, picture, sample, valid_keys, write_shards, write_tar
from support.clips import numbered_clip, numbers_in
from support.commands import printed, refusal
from support.precomputing import OPTIONS, Counting, by_a_loop, by_key, encode, keys_in_tars, stored

import shardpipe as sp
from shardpipe.job import RAW_KEY


@pytest.fixture(scope="module")
def latents(manifest, tmp_path_factory):
    output = tmp_path_factory.mktemp("latents")
    return sp.precompute(sp.ValStream(manifest, **OPTIONS), encode, output), output


@pytest.fixture
def small(tmp_path):
    return sp.build_manifest(write_shards(tmp_path / "source", 10, 2), tmp_path / "source/a.json")


def run(source, function, output, **arguments):
    return sp.precompute(sp.ValStream(source, **OPTIONS | arguments), function, output)


def test_a_stream_gives_values_captions_and_sizes_in_the_sources_order(manifest, latents, tmp_path):
    data, output = latents
    expected = by_key(by_a_loop(sp.ValStream(manifest, **OPTIONS)))
    assert {"original_size", "crop_top_left", "flipped", "txt", "cls"} < expected[0].keys()
    assert stored(data) == stored(output / "manifest.json") == expected
    assert data[3]["latent"].dtype == torch.bfloat16 and "image" not in data[3]

    limit = np.median(data.column("score"))
    saved = data.where(f"score > {limit}").save(tmp_path / "good.json")
    assert stored(saved) == [row for row in expected if row["score"][1] > limit]
    assert json.loads(saved.read_text())["version"] == 3


def test_webdataset_reads_the_tars(latents):
    data, output = latents
    tars = list(map(str, output.glob("*.tar")))
    samples = list(wds.WebDataset(tars, shardshuffle=False).decode())
    assert [found["__key__"] for found in samples] == data.keys()
    assert safetensors.torch.load(samples[7]["latent.safetensors"])["latent"].equal(
        data[7]["latent"]
    )
    assert (samples[7]["txt"], samples[7]["cls"]) == ("caption 7", 7)


def test_pictures_come_only_when_asked_for_and_with_their_own_sizes(manifest, latents):
    arguments = {"fields": {"image": "jpg"}, "buckets": 16}
    assert stored(latents[0], **arguments) == stored(manifest, **arguments)
    with pytest.raises(sp.ShardpipeError, match=r'Buckets.by\("latent"\)'):
        sp.TrainStream(latents[0], batch_size=2, buckets=32)


def test_the_tars_alone_are_a_source_too_and_a_path_reaches_the_tensor(latents):
    tars = sorted(latents[1].glob("*.tar"))
    for field in "latent.safetensors", sp.Field("latent.safetensors", path="latent"):
        found = stored(tars, fields={"latent": field}, buckets=sp.Buckets.by("latent"))
        assert [row["latent"] for row in by_key(found)] == [r["latent"] for r in stored(latents[0])]


def test_the_commands_take_the_manifest(latents):
    printed("verify", latents[1] / "manifest.json", "--decode", "--workers", "1")
    assert "101" in printed("inspect", latents[1] / "manifest.json")


def test_what_needs_a_picture_is_refused_without_one(latents):
    for name, value in ("flip", True), ("crop", "random"):
        with pytest.raises(sp.ShardpipeError, match=f"{name}={value!r} needs a picture"):
            sp.TrainStream(latents[0], batch_size=2, **{name: value})
    assert "--by latent" in refusal("inspect", latents[1] / "manifest.json", "--buckets", "64")


def test_the_folder_is_no_source_but_one_with_only_the_tars_is(latents, tmp_path):
    for source in latents[1], f"{latents[1]}/", [latents[1]]:
        for opening in sp.Dataset, stored:
            with pytest.raises(sp.ShardpipeError, match=f'Pass "{latents[1]}/manifest.json"'):
                opening(source)
    for tar in latents[1].glob("*.tar"):
        shutil.copy(tar, tmp_path)
    assert len(sp.Dataset(tmp_path)) == len(sp.Dataset(f"{latents[1]}/*.tar")) == len(latents[0])


def test_pack_keeps_names_columns_and_size_keys(small, tmp_path):
    data, packed = run(small, encode, tmp_path / "out"), tmp_path / "packed"
    printed("pack", tmp_path / "out/manifest.json", "-o", packed)
    found = stored(packed / "manifest.json", buckets=sp.Buckets.by("latent"))
    assert by_key(found) == stored(data) and "score" in sp.Dataset(packed / "manifest.json").columns
    with pytest.raises(sp.ShardpipeError, match="not one that precompute wrote"):
        run(small, encode, packed)


def test_pack_takes_the_values_when_the_source_is_gone(small, tmp_path):
    data = run(small, encode, tmp_path / "out")
    shutil.rmtree(small.parent)
    assert "jpg" in printed("pack", tmp_path / "out/manifest.json", "-o", tmp_path / "packed")
    found = stored(tmp_path / "packed/manifest.json", buckets=sp.Buckets.by("latent"))
    assert by_key(found) == stored(data)


def test_a_score_with_an_axis_is_a_column_too(small, tmp_path):
    data = run(small, lambda b: {"n": torch.as_tensor(b["cls"])[:, None]}, tmp_path / "out")
    assert data.column("n").tolist() == [data[n]["cls"] for n in range(10)]
    assert data[3]["n"].shape == (1,)


def test_training_needs_none_of_the_sources_shards(small, tmp_path):
    data = run(small, encode, tmp_path / "out")
    shutil.rmtree(small.parent)
    stream = sp.TrainStream(data, batch_size=2, buckets=sp.Buckets.by("latent"))
    with sp.Loader(stream, num_workers=1) as loader:
        batches = list(loader)
    assert sorted(valid_keys(batches)) == data.keys()
    for batch in batches:
        assert [[8 * side for side in batch["latent"].shape[2:]]] * 2 == batch[
            "target_size"
        ].tolist()
        assert batch["txt"] == [f"caption {int(key)}" for key in batch["__key__"]]


def test_every_kind_of_value_comes_back_and_scalars_are_columns(small, tmp_path):
    def values_of(n):
        return {
            "ragged": torch.arange(2 * n, dtype=torch.bfloat16).reshape(2, n).T,
            "Array": np.full((2, 2), n, np.uint16),
            "half": torch.tensor(n / 4, dtype=torch.float16),
            "tokens": n,
            "exact": n / 3,
            "odd": n % 2 == 1,
            "language": f"\ufeffl{n % 2}\r\n",
            "story": "x" * 30 * n,
            "boxes": {"at": [[n, 1.5]]},
            "blob": bytes([n, 255]),
            "sometimes": n if n % 3 else None,
        }

    def function(batch):
        each = [values_of(int(key)) for key in batch["__key__"]]
        return {name: [own[name] for own in each] for name in each[0]}

    data = run(small, function, tmp_path / "out")
    for n in range(10):
        found = data[n]
        for name, value in values_of(n).items():
            if isinstance(value, str | bytes | dict | None):
                assert found[name] == value
            else:
                wanted = value if torch.is_tensor(value) else torch.from_numpy(np.asarray(value))
                assert found[name].dtype == wanted.dtype and found[name].equal(wanted)
    scalars = {"half", "tokens", "exact", "odd", "language", "sometimes"}
    assert set(data.columns) == scalars | {"width", "height", "bytes", "checksum"}
    assert data.column("exact").tolist() == [n / 3 for n in range(10)]
    assert data.where("odd and sometimes is None").keys() == ["00003", "00009"]

    fields = {"text": sp.Field("ragged", collate="pad"), "a": "Array", "tokens": "tokens"}
    by_tokens = sp.Buckets.by("tokens", edges=[3, 12])
    short, long = sp.ValStream(data, batch_size=10, fields=fields, buckets=by_tokens)
    assert (short["text"].shape, long["text"].shape) == ((4, 3, 2), (6, 12, 2))
    assert long["text_length"].equal(long["tokens"]) and long["a"].shape == (6, 2, 2)


def test_a_view_keeps_its_columns_and_repeats(small, tmp_path):
    view = sp.Dataset(small).with_column("n", range(10)).where("n > 5").repeat("n")
    data = run(view, encode, tmp_path / "out")
    assert data.column("n").tolist() == [6, 7, 8, 9]
    keys = valid_keys(sp.Loader(sp.TrainStream(data, batch_size=1), num_workers=0))
    assert [keys.count(key) for key in data.keys()] == [6, 7, 8, 9]  # noqa: SIM118


def test_keys_may_repeat_and_have_dots(tmp_path):
    shards = [
        write_tar(
            tmp_path / f"{n}.tar",
            {"a.1.jpg": picture(40, 40, n % 2), "a_1.jpg": picture(40, 40, n)},
        )
        for n in range(3)  # the first sample of the last is that of the first, to the byte
    ]
    source = sp.build_manifest(shards, tmp_path / "a.json", split="last")
    data = run(source, encode, tmp_path / "out")
    assert stored(data) == by_a_loop(sp.ValStream(source, **OPTIONS))
    assert keys_in_tars(tmp_path / "out") == ["a_1"] * 6


@pytest.mark.filterwarnings("ignore:.*a list in others")
def test_a_mix_becomes_one_dataset_with_a_column_for_the_source(small, tmp_path):
    def uncaptioned(number, prefix):
        return {f"{number:05}.png": picture(40, 60, number, "PNG")}

    other = write_shards(tmp_path / "other", 3, 1, make=uncaptioned)
    mix = sp.Mix({"b": (sp.Dataset(small).with_column("n", range(10)), 1), "a": (other, 5)})
    data = run(mix, encode, tmp_path / "out")
    assert data.column("source").tolist() == ["a"] * 3 + ["b"] * 10
    assert data.where("n >= 8").keys() == ["00008", "00009"]
    looped = by_a_loop(sp.ValStream(mix, **OPTIONS))
    looped.sort(key=lambda row: (row["source"], row["__key__"]))
    for name in "latent", "txt", "crop_top_left":
        assert [row[name] for row in stored(data)] == [row.get(name) for row in looped]


def test_clips_are_encoded_and_then_not_read(tmp_path):
    clips = {f"{n}.mp4": numbered_clip(frames) for n, frames in enumerate([5, 9, 5])}
    source = write_tar(tmp_path / "clips.tar", clips)
    buckets = sp.Buckets.for_resolution(32, frames=[5, 9])

    def function(batch):
        return {"latent": [torch.tensor(numbers_in(clip)) for clip in batch["video"]]}

    fields = {"video": sp.Video("mp4")}
    data = run(source, function, tmp_path / "out", buckets=buckets, fields=fields)
    batches = list(sp.ValStream(data, batch_size=2, buckets=sp.Buckets.by("latent")))
    assert [b["latent"].tolist() for b in batches] == [[list(range(5))] * 2, [list(range(9))]]
    assert "mp4" not in batches[0] and data.column("frames").tolist() == [5, 9, 5]


def test_a_result_can_be_the_next_source(latents, tmp_path):
    first = latents[0].keep(["00001", "00002"])
    stream = sp.ValStream(first, batch_size=1)
    second = sp.precompute(stream, lambda b: {"top": b["latent"].flatten(1).amax(1)}, tmp_path)
    assert stored(second) == by_a_loop(stream, lambda b: {"top": b["latent"].flatten(1).amax(1)})
    assert {"score", "top"} < set(second.columns)


def test_members_that_are_not_decoded(small, tmp_path):
    stream = sp.ValStream(small, batch_size=4, decode=False, fields={"file": "jpg"})
    data = sp.precompute(stream, lambda b: {"size": list(map(len, b["file"]))}, tmp_path / "out")
    assert data.column("size").tolist() == [len(sample(n)[f"{n:05}.jpg"]) for n in range(10)]
    assert data[4]["txt"] == "caption 4" and "original_size" not in data[4]


def test_failed_and_refused_samples_are_left_out_and_transforms_see_only_their_own(small, tmp_path):
    def transform(sample):
        assert RAW_KEY not in sample and all(name.isprintable() for name in sample)
        number = int(sample["__key__"])
        1 / (number - 3)
        return sample | {"valid": number != 5, "__key__": "renamed"}

    def as_a_tuple(batch):
        return batch["image"], torch.rand(len(batch["image"]), 2)

    def function(batch):
        return {"noise": batch[1]}

    arguments = {"transform": transform, "batch_transform": as_a_tuple, "on_error": "skip"}
    for _ in range(2):  # the second call tries them again, and stores nothing twice
        with pytest.warns(UserWarning, match="2 of 10 samples failed or were refused"):
            data = run(small, function, tmp_path / "out", **arguments)
    assert (
        data.keys()
        == keys_in_tars(tmp_path / "out")
        == [f"{n:05}" for n in (0, 1, 2, 4, 6, 7, 8, 9)]
    )
    assert data[3]["original_size"] == (80, 40) and data[3]["txt"] == "caption 4"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: b["image"], "must return a dict"),
        (lambda b: {"loss": torch.tensor(1.0)}, '"loss" needs a value for each'),
        (lambda b: {"x": [1] * 9}, "returned 9 of them"),
        (lambda b: {"a/b": b["cls"]}, "name has 1 to 100 letters"),
        (lambda b: {"txt": b["txt"]}, 'has "txt" already'),
        (lambda b: {"width": b["cls"]}, 'has "width" already'),
        (lambda b: {"x": b["cls"], "X": b["cls"]}, 'returns "X" and "x", which would both'),
        (lambda b: {"target_size": b["target_size"]}, "returns only target_size"),
        (lambda b: {"x": [{"y": c} for c in b["cls"]]}, r'sample "\d+": "x" cannot be stored'),
        (lambda b: {f"x{b['__key__'][0]}": b["cls"]}, "same names for every batch"),
    ],
)
def test_wrong_values_are_refused(small, tmp_path, function, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        run(small, function, tmp_path / "out")


def test_wrong_arguments_are_refused(small, latents, tmp_path):
    stream, taken = sp.ValStream(small, **OPTIONS), tmp_path / "taken"
    sp.Dataset(small).save(taken / "manifest.json")
    for arguments, message in [
        ((sp.TrainStream(small, batch_size=1), encode, tmp_path), "takes a ValStream"),
        ((stream, "encode", tmp_path), "must be a function"),
        ((stream, encode, tmp_path / "out.json"), "output is a folder"),
        ((stream, encode, "http://127.0.0.1:1/out"), "s3://, gs:// or az://"),
        ((stream, encode, taken), "not one that precompute wrote"),
        ((stream, encode, small.parent / "train-000.tar"), "Not a directory"),
        ((sp.ValStream(latents[0], batch_size=1), encode, latents[1]), "own source"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            sp.precompute(*arguments)


@pytest.mark.parametrize("version", [1, 2])
def test_what_each_version_stored_opens_and_is_gone_on_with(tmp_path, version):
    """Never update the fixtures. Each has the samples 00 to 03 of the manifest's."""
    fixtures = shutil.copytree(ROOT / "tests/fixtures", tmp_path / "fixtures")
    source = sp.Dataset(fixtures / "manifest-v1/manifest.json")
    output = fixtures / f"precomputed-v{version}"
    options = {"buckets": ["16x16"], "crop": sp.CenterCrop(0.9), "fields": {"image": "png"}}
    before = stored(output / "manifest.json")
    assert [row["__key__"] for row in before] == ["00", "01", "02", "03"]
    assert before[0]["latent"][0] == torch.bfloat16 and "crop_top_left" in before[0]

    function = Counting()
    stream = sp.ValStream(source.keep(source.keys()[:5]), **OPTIONS | options)
    data = sp.precompute(stream, function, output, same_function=version > 1)
    assert function.keys == ["04"]
    names = "latent", "score", "original_size"
    assert [[r[n] for n in names] for r in stored(data)[:4]] == [
        [r[n] for n in names] for r in before
    ]


def test_recorded_boxes_come_only_with_the_crop_and_flip_that_were_encoded(tmp_path):
    box = b"0 .4 .5 .1 .1"
    for n in range(4):
        for name, data in (f"images/{n}.jpg", picture(64, 32, n)), (f"labels/{n}.txt", box):
            (path := tmp_path / "yolo" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    printed("pack", tmp_path / "yolo", "-o", tmp_path / "packed", "--yolo")
    source = tmp_path / "packed/manifest.json"
    stream = sp.ValStream(source, batch_size=4, buckets=["32x32"], flip=True)
    data = sp.precompute(stream, lambda b: {"latent": b["image"]}, tmp_path / "out")
    assert "boxes.txt" not in next(iter(sp.ValStream(data, batch_size=4)))

    fields = {"image": "jpg", "latent": "latent", "boxes.txt": sp.Boxes("boxes.txt", format="yolo")}
    again = sp.ValStream(data, batch_size=4, buckets=["32x32"], fields=fields)
    ours, theirs = (next(iter(own))["boxes.txt"] for own in (again, stream))
    assert [row["boxes"].tolist() for row in ours] == [row["boxes"].tolist() for row in theirs]
