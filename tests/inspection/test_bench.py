"""`bench` reports figures that agree with each other. Their size is up to the machine."""

import json
import re
from functools import partial

import pytest
from support import picture, shardpipe, write_tar
from support.commands import refusal
from support.scenes import scene, yolo

import shardpipe as sp
from shardpipe.inspection.bench import smallest_good, stage_times

LABELS = {
    "targets": sp.Boxes("txt", format="yolo"),
    "note": sp.Field("json", path="note", optional=True),
}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Every other sample has nothing but its picture."""
    extras = {"txt": yolo().encode(), "json": b"{}", "0.png": picture(300, 300, format="PNG")}
    members = {}
    for number in range(8):
        members[f"{number}.jpg"] = scene()
        members |= {f"{number}.{e}": data for e, data in extras.items() if number % 2}
    folder = tmp_path_factory.mktemp("labelled")
    return sp.build_manifest(write_tar(folder / "a.tar", members), folder / "a.json")


def test_every_setting_is_measured_per_batch_and_per_sample(manifest):
    flags = "--buckets", 64, "--batch-sizes", "8,2", "--workers", "0,2", "--seconds", 0.05
    flags += "--crop", "Letterbox()", "--flip", "--field", "image=jpg"
    report = json.loads(shardpipe("bench", manifest, *flags, "--json").stdout)
    settings = report["settings"]
    assert [(s["batch_size"], s["num_workers"]) for s in settings] == [
        (2, 0),
        (2, 2),
        (8, 0),
        (8, 2),
    ]
    for s in settings:
        assert s["seconds_per_batch"] == pytest.approx(s["seconds_per_sample"] * s["batch_size"])
        assert s["samples_per_second"] == pytest.approx(1 / s["seconds_per_sample"])
        assert s["batches"] * s["seconds_per_batch"] >= 0.05 and s["peak_memory_bytes"] > 0
    assert report["recommended"] == smallest_good(settings)
    stages = report["seconds_per_sample_on_one_thread"]
    assert list(stages) == ["reading", "decoding", "resizing"] and min(stages.values()) > 0


def test_the_table_labels_both_times_and_data_without_pictures_has_no_resizing(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{n}.json": b"[1]" for n in range(20)})
    manifest = sp.build_manifest(shard, tmp_path / "a.json")
    flags = "--batch-sizes", 4, "--workers", 0, "--seconds", 0.01
    text = shardpipe("bench", manifest, *flags).stdout
    assert re.search("per batch +per sample +samples/s +peak memory", text)
    assert re.search(r"resizing +0\.000 ms", text) and "batch_size=4, num_workers=0" in text


@pytest.mark.parametrize(
    ("arguments", "resizes"),
    [
        ({"buckets": ["240x120"], "fields": {"image": "jpg"}}, False),
        ({"buckets": ["240x120"], "fields": {"image": "jpg"}, "crop": sp.CenterCrop(0.5)}, True),
        ({"fields": {"views": sp.Picture("jpg", size=96, views=4, flip=True)}}, True),
        ({"buckets": ["240x120"], "fields": {"image": "jpg", "more": "*.png", **LABELS}}, True),
        (
            {
                "buckets": ["64x64"],
                "fields": {"raw": sp.Field("jpg", decode=False, as_stored=True), **LABELS},
            },
            False,
        ),
    ],
)
def test_resizing_is_timed_where_the_crop_or_a_field_does_any(
    labelled, arguments, resizes, monkeypatch
):
    monkeypatch.setattr("shardpipe.inspection.bench.SAMPLES", 8)  # all, however slow the machine
    stages = stage_times(partial(sp.TrainStream, labelled, batch_size=8, **arguments), 60)
    assert stages["decoding"] > 0 and (stages["resizing"] > 0) == resizes


def test_the_stages_use_the_codecs_of_the_fields(labelled):
    fields = {"image": "jpg", "targets": sp.Boxes("json", format="xyxy", path="objects")}
    with pytest.raises(sp.ShardpipeError, match=r'sample "\d+": \.json: path="objects"'):
        stage_times(partial(sp.TrainStream, labelled, batch_size=8, fields=fields), 60)


def test_the_smallest_setting_within_five_percent_is_recommended():
    speeds = {(16, 0): 94, (64, 2): 99, (32, 2): 95.5, (16, 4): 100}
    settings = [
        {"batch_size": batch, "num_workers": workers, "samples_per_second": speed}
        for (batch, workers), speed in speeds.items()
    ]
    assert smallest_good(settings) is settings[2]


def test_a_damaged_sample_gets_one_line(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"cut.jpg": picture(300, 300)[:-900]})
    done = shardpipe("bench", sp.build_manifest(shard, tmp_path / "a.json"), status=1)
    assert re.fullmatch(r'error: .*sample "cut": .*cut short.*\n', done.stderr)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--workers", "two"], "whole number"),
        (["--batch-sizes", "8,0"], "from 1 up"),
        (["--seconds", "nan"], "over 0"),
        (["--field", "txt"], "NAME=EXT"),
    ],
)
def test_a_bad_flag_gets_one_line(manifest, flags, cause):
    assert cause in refusal("bench", manifest, *flags)
