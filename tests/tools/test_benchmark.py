"""The benchmarks run, and notice a contender that does less work. Nothing here is timed."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest
import torch
from PIL import Image
from support import ROOT, picture, run

import shardpipe as sp

sys.path.insert(0, str(ROOT))

from tools.benchmark.__main__ import BENCHMARKS, main
from tools.benchmark.cases.scale import synthetic
from tools.benchmark.comparison.check import check
from tools.benchmark.comparison.compare import COLUMNS, ratio_columns
from tools.benchmark.comparison.fitting import fit_with_pillow
from tools.benchmark.comparison.job import Job, photo_job
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.data import Dataset, find_jpegs
from tools.benchmark.internals import spooled_bytes
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.store import LOCAL, REMOTE, serving
from tools.benchmark.table import Row, Table, take_rounds, turns


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for number, size in enumerate([(300, 300), (400, 300), (300, 400), (200, 150)]):
        (folder / f"{number}.jpg").write_bytes(picture(*size, seed=number, quality=95))
    return folder


def benchmark(*arguments, **options):
    return run(sys.executable, "-m", "tools.benchmark", *arguments, **options)


def test_one_command_checks_and_measures_each_contender(photos, tmp_path):
    output = tmp_path / "figures.json"
    quick = "photos-256", "--only", "shardpipe", "webdataset", "--rounds=1", "--seconds=0.05"
    printed = benchmark(*quick, "--photos", photos, "--json", output).stdout

    (result,) = json.loads(output.read_text())["results"]
    ours, theirs = result["rows"]
    assert (ours["contender"], theirs["contender"]) == ("shardpipe", "webdataset")
    assert ours["psnr"]["median"] >= 45
    for row in ours, theirs:
        (figures,) = row["runs"]
        assert figures["samples_per_second"] > 0 and figures["cpu_per_sample"] > 0
        assert figures["peak_pss"] > 10e6
    ratio = ours["runs"][0]["samples_per_second"] / theirs["runs"][0]["samples_per_second"]
    (line,) = (line for line in printed.splitlines() if line.startswith("| shardpipe | default"))
    assert line.endswith(f"| {ratio:.2f} |")
    assert "| identical | 1.00 |" in printed


@pytest.mark.parametrize(
    ("name", "bucket", "rows", "fault"),
    [("1", (256, 256), 2, "PSNR"), ("0", (64, 64), 2, "bucket"), ("0", (256, 256), 1, "not 2")],
)
def test_a_contender_that_does_other_work_fails(photos, name, bucket, rows, fault):
    job = Job(Dataset(photos, tuple(find_jpegs(photos))), 256, batch_size=2, shuffle_buffer=1)
    image = torch.from_numpy(fit_with_pillow((photos / "0.jpg").read_bytes(), bucket))
    batch = {"txt": [name] * rows, "image": torch.stack([image.permute(2, 0, 1)] * rows)}
    with pytest.raises(Failure, match=fault):
        check(iter([batch]), job)


@pytest.mark.parametrize("name", ["shardpipe", "webdataset", "webdataset-draft"])
def test_random_crops_are_checked_against_the_boxes_that_a_contender_drew(photos, name):
    job = replace(photo_job(photos, photos, 32), random_crop=True, batch_size=4)
    sp.build_manifest(job.data.shards, job.data.manifest)
    with closing(CONTENDERS[name].batches(job, 0)) as batches:
        batches = list(islice(batches, 4))
    assert check(iter(batches), job)["median"] > 38
    with pytest.raises(Failure, match="not random"):
        check(iter(batches[:1] * 4), job)
    with pytest.raises(Failure, match="PSNR"):
        check(iter(batch | {"image": batch["image"].flip(-1)} for batch in batches), job)


def test_large_pictures_are_baseline_jpegs(photos):
    Image.new("RGB", (64, 64)).save(photos / "4.jpg", progressive=True)
    Image.new("RGB", (64, 64)).save(photos / "5.jpg", "PNG")
    assert [path.stem for path in find_jpegs(photos, baseline_only=True)] == list("0123")


def test_contenders_take_turns():
    assert "".join(turns("abc", 3)) == "abccbaabc"


def test_the_table_has_medians_spreads_ratios_and_absentees():
    rates = {"shardpipe": [900, 1200, 1000], "webdataset": [300, 200, 250], "spdl": [450, 600, 500]}

    def measure(row):
        rate = rates[row.name].pop(0)
        return {"samples_per_second": rate, "cpu_per_sample": 2 / rate, "peak_pss": 3e8}

    rows = [Row(contender=name) for name in (*rates, "dali")]
    rows[-1].skipped = "nvidia.dali not installed"
    for row in take_rounds(rows, measure, rounds=3):
        row.settings["workers"] = 2
    lines = Table("Photos.", rows, COLUMNS | ratio_columns(rows)).markdown().splitlines()
    assert lines[2].endswith("| x webdataset | x best peer (spdl) |")
    assert lines[4].startswith("| shardpipe | 2 | 1,000 (900 to 1,200) | 2.00 (1.67 to 2.22) |")
    assert lines[4].endswith("| 4.00 | 2.00 |")
    assert lines[-1] == "- dali: skipped: nvidia.dali not installed"


def test_a_child_that_fails_costs_only_its_own_row():
    rows = [Row(text="none"), Row(text="1.234")]
    take_rounds(rows, lambda row: {"Value": in_child(float, row["text"])})
    assert Table("Numbers.", rows).markdown().splitlines()[2:] == [
        "| Text | Value |",
        "| --- | --- |",
        "| 1.234 | 1.23 |",
        "",
        "- none: failed: ValueError: could not convert string to float: 'none'",
    ]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_has_options_and_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "default: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos", "invalid choice: 'photos'"),
        ("photos-256 --photos missing", "holds no JPEG"),
        ("small --only limit", "invalid choice: 'limit'"),
        ("small --seconds nan", "must be above 0"),
        ("small --json missing/figures.json", "No such file"),
        ("scale --millions 1 0", "must be above 0"),
        ("validation --samples 7", "must be a multiple"),
    ],
)
def test_wrong_options_are_refused(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_the_store_serves_the_local_samples_and_counts_them(photos, tmp_path):
    with serving(tmp_path, photos, delay=0) as store:
        batches = {}
        for place in LOCAL, REMOTE:
            stream = sp.ValStream(store.manifest(place, 1), batch_size=32, decode=False)
            with sp.Loader(stream, num_workers=0) as loader:
                batches[place] = next(running := iter(loader))["jpg"]
                assert bool(spooled_bytes(loader)) == bool(store.counts[0]) == (place == REMOTE)
                del running
        assert batches[LOCAL] == batches[REMOTE]
        assert store.counts[1] >= sum(map(len, batches[REMOTE]))


def test_a_synthetic_manifest_matches_its_shards(tmp_path):
    stream = sp.ValStream(synthetic(tmp_path, 2000), batch_size=4, decode=False)
    assert len(stream) == 500
    assert next(iter(stream))["jpg"] == [bytes(100_000)] * 4


def test_only_the_endless_loader_holds_batches_between_validation_passes(tmp_path):
    small = "--epochs=2", "--rounds=1", "--samples=8", "--batch-size=2", "--side=32", "--step-ms=0"
    assert main(["validation", *small, f"--json={tmp_path}/figures.json"]) == 0
    (result,) = json.loads((tmp_path / "figures.json").read_text())["results"]
    held = {row["way"]: row["runs"][0]["Batches held"] for row in result["rows"]}
    assert held["shardpipe"] == held["workers"] == held["rebuilt"] == 0 < held["endless"]
