"""Parquet files with embedded images, clips and sound."""

import datetime
import io
import json
import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import picture
from support.clips import numbered_clip
from support.commands import refusal, unpacked
from support.sounds import recording
from support.tables import cell, class_label, image, write_table

import shardpipe as sp
from shardpipe.packing.parquet import table

TRAIN, TEST = "data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"


@pytest.fixture
def pack_table(pack_files):
    def pack_table(columns, *flags, features=None, **options):
        write_table("a.parquet", columns, features)
        return pack_files({}, *flags, source="a.parquet", **options)

    return pack_table


def images(count):
    return [image(seed) for seed in range(count)]


def member(out, extension):
    return [members.get(extension) for members in unpacked(out).values()]


def first_batch(out, summary, **options):
    """With the fields that `pack` printed."""
    fields = eval(summary["read_with"].removeprefix("fields="), {"sp": sp})
    options = {"batch_size": 2, "fields": fields, **options}
    return next(iter(sp.ValStream(out / "manifest.json", **options)))


def test_a_dataset_of_the_hub(pack_files, out):
    cells = [image(0, path="x.png"), image(1, "PNG"), image(2, "WEBP")]
    columns = {
        "image": cells,
        "label": [1, 0, -1],
        "text": ["a cat", None, "é"],
        "score": [0.5, None, 2.0],
        "width": [1, 2, 3],
        "notes": ["short", "long" * 99, ""],
        "when": [datetime.date(2020, 1, 2)] * 3,
        "objects": [{"area": [1, 2]}, None, {"area": []}],
    }
    features = {"image": {"_type": "Image"}, "label": class_label("zebra", "ant")}
    write_table(TRAIN, columns, features, row_group_size=2)
    summary = pack_files({"README.md": "# Zoo", "teaser.png": None})

    samples = unpacked(out)
    assert list(samples) == [f"train-00000-of-00001_00000{row}" for row in range(3)]
    for members, extension, stored in zip(
        samples.values(), ["jpg", "png", "webp"], cells, strict=True
    ):
        assert members[extension] == stored["bytes"]
    assert member(out, "cls") == [b"1", b"0", None]
    assert member(out, "txt") == [b"a cat", None, "é".encode()]
    assert summary["classes"] == json.loads((out / "classes.json").read_text()) == ["zebra", "ant"]
    first = {name: values[0] for name, values in columns.items()}
    assert json.loads(member(out, "json")[0]) == first | {"image": "x.png", "when": "2020-01-02"}
    data = sp.Dataset(out / "manifest.json")
    assert {"cls", "score", "json_width", "when"} <= set(data.columns)
    assert {"text", "notes", "objects"}.isdisjoint(data.columns)
    assert len(data.where("score > 1")) == 1
    batch = first_batch(out, summary, buckets=32)
    assert batch["image"].shape[:2] == (2, 3) and batch["caption"] == ["a cat", None]


def test_the_same_members_as_from_a_metadata_file(pack_files, pack_table, out):
    columns = {"caption": [" a ", "b", None], "label": ["dog", "cat", None], "n": [1, 2, 3]}
    write_table("loose/metadata.parquet", {"file_name": ["0.jpg", "1.jpg", "2.jpg"], **columns})
    loose = pack_files({f"loose/{n}.jpg": None for n in range(3)}, source="loose")
    expected = member(out, "txt"), member(out, "cls")
    embedded = pack_table({"image": images(3), **columns})
    assert (member(out, "txt"), member(out, "cls")) == expected
    assert expected == ([b"a", b"b", None], [b"1", b"0", None])
    assert embedded["classes"] == loose["classes"] and embedded["read_with"] == loose["read_with"]


def test_lists_nested_files_bytes_and_arrays(pack_table, out):
    jpeg, png = image(1), image(2, "PNG")
    summary = pack_table(
        {
            "Photo": [jpeg["bytes"], png["bytes"]],
            "views": [[jpeg, png, None], []],
            "turns": [[{"say": "hi", "img": png}], None],
            "hash": [b"\1\2", b"BM" + bytes(30)],
            "a.b": pa.array([[[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.float16(), 2), 1)),
            "tokens": pa.array([[7, 8, 9], [5]], pa.list_(pa.int16())),
        },
        "--pair=tokens",
    )
    first, second = unpacked(out).values()
    both = {"hash.bin", "a_b.npy", "tokens.npy", "json"}
    assert first.keys() == {"jpg", "views.0.jpg", "views.1.png", "turns.0.img.png", *both}
    assert second.keys() == {"png", *both}
    assert json.loads(first["json"]) == {
        "views": ["views.0.jpg", "views.1.png", None],
        "turns": [{"say": "hi", "img": "turns.0.img.png"}],
    }
    array = np.load(io.BytesIO(second["a_b.npy"]))
    assert array.tolist() == [[3, 4]] and array.dtype == np.float16
    batch = first_batch(out, summary, buckets=32)
    assert list(map(len, batch["views"])) == [2, 0] and list(map(len, batch["turns_img"])) == [1, 0]
    assert batch["tokens.npy"][0].tolist() == [7, 8, 9]


def test_clips_and_recordings(pack_table, out):
    sounds = [cell(recording(e, 0.2, rate=8000), "a.wav") for e in ("flac", "wav", "mp3", "m4a")]
    summary = pack_table({"audio": sounds}, features={"audio": {"_type": "Audio"}})
    assert summary["splits"]["train"]["fields"] == {
        "json": 4,
        "flac": 1,
        "wav": 1,
        "mp3": 1,
        "m4a": 1,
    }
    assert first_batch(out, summary)["audio_length"].tolist() == [1600, 1600]
    cut = cell(sounds[0]["bytes"][:30])
    assert "a.parquet, row 1" in pack_table({"audio": [sounds[1], cut]}, run=refusal)

    summary = pack_table({"video": [cell(numbered_clip(5))] * 2, "text": ["a", "b"]})
    batch = first_batch(out, summary, buckets=sp.Buckets(["48x32"], frames=[5]))
    assert batch["video"].numel() == 2 * 3 * 5 * 32 * 48


def test_masks_and_pairs_follow_a_resize(pack_table, out):
    Image.fromarray(np.tile(np.uint8([0, 200]), (32, 24))).save(file := io.BytesIO(), "PNG")
    columns = {
        "before": [image(0), image(1, "PNG")],
        "after": [image(2), None],
        "annotation": [cell(file.getvalue())] * 2,
    }
    assert "before or after" in pack_table(columns, run=refusal)
    assert "--mask annotation" in pack_table(columns, "--picture-column=before", run=refusal)
    summary = pack_table(columns, "--pair=after", "--mask=annotation", "--resize=16x16")
    assert member(out, "after.jpg")[1] is None
    for data in member(out, "jpg") + member(out, "after.jpg")[:1]:
        assert Image.open(io.BytesIO(data)).size == (16, 16)
    mask = np.array(Image.open(io.BytesIO(member(out, "annotation.png")[0])))
    assert mask.shape == (16, 16) and set(mask.flat) <= {0, 200}
    assert 'sp.Mask("annotation.png")' in summary["read_with"]
    roles = json.loads((out / "manifest.json").read_text())["roles"]
    assert roles.keys() == {"after.jpg", "annotation.png"}

    columns["before"] = [image(size=(20, 40))] * 2
    assert "its mask" in pack_table(columns, "--without=after", "--mask=annotation", run=refusal)


def test_empty_masks_and_times_in_nanoseconds(pack_table, out):
    masks, times = pa.array([None], pa.binary()), pa.array([1], pa.timestamp("ns"))
    pack_table({"image": images(1), "mask": masks, "time": times}, "--mask=mask")
    assert json.loads(member(out, "json")[0]) == {"time": "1970-01-01 00:00:00.000000001"}


def test_bad_rows_stop_the_run_or_are_left_out(pack_table, out):
    cells = [
        image(),
        None,
        cell(),
        cell(b"<html>Not found</html>"),
        cell(picture(9, 9)[:40]),
        image(1),
    ]
    features = {"image": {"_type": "Image"}}
    error = pack_table({"image": cells}, features=features, run=refusal)
    assert 'a.parquet, row 1: its "image": it is empty' in error and "--skip-bad" in error
    summary = pack_table({"image": cells}, "--skip-bad", features=features)
    assert list(unpacked(out)) == ["a_000000", "a_000005"]
    assert len(summary["left_out"]) == 4 and "HTML" in summary["left_out"][2]


def test_paths_are_followed_only_into_the_source_and_images(pack_table, out, tmp_path):
    (tmp_path / "in/near.jpg").write_bytes(near := picture(20, 20))
    (tmp_path / "far.jpg").write_bytes(far := picture(20, 20, format="PNG"))
    paths = ["near.jpg", str(tmp_path / "far.jpg"), "../far.jpg"]
    columns = {"image": [cell(path=path) for path in paths]}
    left_out = pack_table(columns, "--skip-bad")["left_out"]
    assert len(left_out) == 2 and all("--images" in fault for fault in left_out)
    pack_table(columns, "--images", tmp_path)
    assert member(out, "jpg") == [near, None, None] and member(out, "png") == [None, far, far]


def test_damaged_files(pack_files, out):
    write_table("a.parquet", {"image": images(2)})
    path = write_table("b.parquet", {"image": images(4)}, row_group_size=2, use_dictionary=False)
    whole, start = path.read_bytes(), pq.read_metadata(path).row_group(1).column(0).data_page_offset
    files = {
        "b.parquet": whole[:start] + b"\xff" * 40 + whole[start + 40 :],
        "c.parquet": whole[:-9],
    }
    assert "c.parquet: it is not Parquet, or is cut short" in pack_files(files, run=refusal)
    summary = pack_files(files, "--skip-bad")
    assert {"a_000000", "a_000001"} <= unpacked(out).keys() and "b_000002" not in unpacked(out)
    assert len(unpacked(out)) + len(summary["left_out"]) == 6 + 1


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        (TRAIN, TEST, "test"),
        ("train-00000-of-00001-ab12.parquet", "extra-00000-of-00001-cd34.parquet", "extra"),
        ("default/train/0000.parquet", "default/validation/0000.parquet", "val"),
        ("train.parquet", "valid.parquet", "validation"),
    ],
)
def test_splits_of_files(pack_files, out, train, other, split):
    write_table(train, {"image": images(3), "label": ["b", "c", "b"]})
    write_table(other, {"image": images(2), "label": ["a", "c"]})
    assert "--split train" in pack_files({}, run=refusal)
    for source, flags in (".", ["--split=train"]), (train, []):
        assert pack_files({}, *flags, source=source)["classes"] == ["a", "b", "c"]
        assert member(out, "cls") == [b"1", b"2", b"1"]
    pack_files({}, "--split", split)
    assert member(out, "cls") == [b"0", b"2"]
    assert pack_files({}, "--allow-splits")["splits"]["train"]["samples"] == 5


def test_splits_of_a_column(pack_files, out):
    write_table(
        TEST, {"image": images(4), "split": ["train", "val", "train", "test"]}, row_group_size=1
    )
    assert 'its column "split"' in pack_files({}, run=refusal)
    summary = pack_files({}, "--split=train", "--without=split")
    assert [key[-1] for key in unpacked(out)] == ["0", "2"]
    assert "Rows of other splits: 2" in summary["advice"][0]


def test_keys_of_equal_stems_and_stems_with_dots(pack_files, out):
    for name in "en/0.parquet", "fr/0.parquet", "fr/v1.2.snappy.parquet", "fr/v1_2_snappy.parquet":
        write_table(name, {"image": images(1)})
    pack_files({})
    keys = list(unpacked(out))
    assert keys[:2] == ["en/0_000000", "fr/0_000000"] and len(keys) == 4
    assert len(sp.Dataset(out / "manifest.json").where("folder == 'fr'")) == 3


def test_sorted_classes_are_mixed_and_copies_stay_on_one_side(pack_files, out, monkeypatch):
    monkeypatch.setattr(table, "PART_BYTES", 10_000)
    cells = [image(n // 2, size=(8, 8)) for n in range(120)]
    write_table(
        "a.parquet", {"image": cells, "label": [n // 30 for n in range(120)]}, row_group_size=10
    )
    pack_files({}, "--shuffle", "--val=20%", "--shard-size=100kB")
    labels = member(out, "cls")
    assert sum(a != b for a, b in pairwise(labels)) > len(labels) / 2
    held = [members["jpg"] for members in unpacked(out, "val").values()]
    assert len(held) == 24 and len(labels) == 96 and set(held).isdisjoint(member(out, "jpg"))


def test_a_huge_row_group_is_read_a_little_at_a_time(tmp_path, monkeypatch):
    for name in "READ_BYTES", "BATCH_BYTES":
        monkeypatch.setattr(table, name, 100_000)
    cells = [random.Random(n).randbytes(20_000) for n in range(600)]
    options = {"use_dictionary": False, "write_batch_size": 8, "data_page_size": 100_000}
    file = table.Table(str(write_table(tmp_path / "a.parquet", {"data": cells}, **options)))
    (rows,) = file.parts
    before, most, count = pa.total_allocated_bytes(), 0, 0
    tracemalloc.start()
    try:
        for batch in file.read(rows, ["data"]):
            held = pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0]
            most, count = max(most, held), count + len(batch)
    finally:
        tracemalloc.stop()
    assert count == 600 and most < rows.size / 5


@pytest.mark.parametrize(
    ("columns", "flag", "cause"),
    [
        ({"url": ["x.jpg"]}, "--seed=0", "--metadata"),
        ({"image": [image()], "caption": [["a", "b"]]}, "--seed=0", "a caption is one text"),
        ({"image": [image()] * 2, "label": ["cat", "7"]}, "--seed=0", "Labels are all numbers"),
        ({"images": [[image()]]}, "--resize=16", "images.*."),
        ({"image": [image()], "bbox": [[1, 2, 3, 4]]}, "--resize=16", "--copy json"),
        ({"image": [image()]}, "--mask=seg", "none of the columns"),
        ({"image": [image()]}, "--picture-column=photo", "none of the columns"),
        ({"image": [image()]}, "--without=photo", "nothing that the samples have"),
        ({"image": [image()]}, "--yolo", "not for Parquet"),
    ],
)
def test_refusals(pack_table, columns, flag, cause):
    assert cause in pack_table(columns, flag, run=refusal)


def test_files_must_agree(pack_files):
    write_table("a.parquet", {"image": images(1), "label": [0]}, {"label": class_label("x", "y")})
    write_table("b.parquet", {"image": images(1), "label": [0]}, {"label": class_label("y", "x")})
    assert "other classes" in pack_files({}, run=refusal)
    write_table("b.parquet", {"image": images(1)})
    assert "the column(s) label" in pack_files({}, run=refusal)


def test_a_set_of_files_with_one_missing_is_refused(tmp_path, out):
    for number in 0, 2:
        write_table(
            tmp_path / f"in/train-0000{number}-of-00003.parquet", {"image": [cell(picture(8, 8))]}
        )
    for source in "in", "in/*.parquet":
        said = refusal("pack", tmp_path / source, "-o", out)
        assert "lacks train-00001-of-00003" in said
    summary = sp.pack(tmp_path / "in" / said.split("'")[1], out)
    assert summary["splits"]["train"]["samples"] == 2
