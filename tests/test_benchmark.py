"""The benchmark runs, and notices a contender that does less work. Nothing here is timed."""

import json
import sys

import pytest
import torch
from PIL import Image
from support import ROOT, picture, run

sys.path.insert(0, str(ROOT))

from tools.benchmark.check import check
from tools.benchmark.data import find_jpegs
from tools.benchmark.fitting import fit_with_pillow
from tools.benchmark.job import Dataset, Failure, Job
from tools.benchmark.report import markdown
from tools.benchmark.results import Result, Row, turns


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


def test_large_pictures_are_baseline_jpegs(photos):
    Image.new("RGB", (64, 64)).save(photos / "4.jpg", progressive=True)
    Image.new("RGB", (64, 64)).save(photos / "5.jpg", "PNG")
    assert [path.stem for path in find_jpegs(photos, baseline_only=True)] == list("0123")


def test_contenders_take_turns():
    assert "".join(turns("abc", 3)) == "abccbaabc"


def test_the_table_has_medians_spreads_ratios_and_absentees():
    def row(name, *rates):
        runs = [{"samples_per_second": r, "cpu_per_sample": 2 / r, "peak_pss": 3e8} for r in rates]
        return Row(name, 2, runs=runs)

    rows = [row("shardpipe", 900, 1200, 1000), row("webdataset", 300, 200, 250)]
    rows += [row("spdl", 450, 600, 500), Row("dali", skipped="nvidia.dali not installed")]
    lines = markdown(Result("photos-256", "Photos.", rows)).splitlines()
    assert lines[4].endswith("| x webdataset | x best peer (spdl) |")
    assert lines[6].startswith("| shardpipe | 2 | 1,000 (900 to 1,200) | 2.00 (1.67 to 2.22) |")
    assert lines[6].endswith("| 4.00 | 2.00 |")
    assert lines[-1] == "- dali: skipped: nvidia.dali not installed"


def test_a_folder_without_pictures_is_refused(tmp_path):
    assert "holds no JPEG" in benchmark("--photos", tmp_path, status=2).stderr
