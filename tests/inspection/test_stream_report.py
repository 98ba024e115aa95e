"""`stream.report()` agrees with the batches of any stream."""

import re
from collections import Counter

import pytest
from support import picture, write_tar
from support.commands import printed, result
from support.views import Run, dataset, visits

import shardpipe as sp


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    first, second = dataset(folder, range(40), "first"), dataset(folder, range(30, 50), "second")
    mix = sp.Mix({"<a>": (first.where("n < 30"), 1), "b": (second.repeat(0.6), 2)}, 37)
    timeline = sp.Timeline({0: first, 3: mix, 11: second.repeat(2)})
    return {"view": first.repeat(1.3), "mix": mix, "timeline": timeline, "plain": first}


@pytest.mark.parametrize("name", ["view", "mix", "timeline"])
def test_steps_and_counts_are_those_of_the_run(sources, name):
    arguments = {"batch_size": 3, "world_size": 2, "buckets": "stored", "sync_buckets": False}
    run = Run(sources[name], **arguments)
    report = run.loader.stream.report()
    for number, (rows, epoch) in enumerate(run.steps(22)):
        found = report.step(number)
        keys = [key for batch in found["batches"] for key in batch["keys"]]
        assert keys == [key for key, *_ in rows] and found["epoch"] == epoch
    run.rest_of_epoch()
    first, summary = run.loader.step, run.loader.stream.report().summary
    steps = run.rest_of_epoch()
    assert (summary["first_step"], summary["steps_per_epoch"]) == (first, len(steps))
    assert summary["visits"] == visits(steps).total() == 6 * len(steps) - summary["fillers"]
    for source in summary.get("sources", ()):
        assert source["visits"] == visits(steps, source["name"]).total()
    assert ("sources" in summary, "timeline" in summary) == (name == "mix", name == "timeline")


def test_steps_after_a_rescale_are_those_to_come(sources):
    before = Run(sources["timeline"], batch_size=7)
    before.steps(2)
    run = Run(sources["timeline"], before.state(), batch_size=2)
    report = run.loader.stream.report()
    for number, (rows, _) in enumerate(run.steps(12), 2):
        assert report.step(number)["batches"][0]["keys"] == [key for key, *_ in rows]
    run = Run(sources["timeline"])
    assert "takes over at step 3" in str(run.loader.stream.report())
    run.steps(4)
    assert "from step 3 to the end of epoch 0" in str(run.loader.stream.report())


def test_advice_on_a_sample_that_is_twice_in_a_batch(sources):
    few = sources["plain"].where("n < 6")
    for source, buckets, expected in [
        (sp.Mix({"few": (few, 1)}, 60), None, "with Dataset.repeat"),
        (few.repeat(10), "stored", "use fewer buckets"),
        (few.repeat(10), None, None),
    ]:
        advice = Run(source, buckets=buckets).loader.stream.report().summary["advice"]
        assert [expected in line for line in advice if "twice" in line] == [True] * bool(expected)


def test_a_validation_pass(sources):
    options = {"batch_size": 4, "buckets": 16, "world_size": 3}
    streams = [sp.ValStream(sources["mix"], rank=rank, **options) for rank in range(3)]
    report, fillers = streams[1].report(), Counter()
    for number, batches in enumerate(zip(*streams, strict=True)):
        assert [b["keys"] for b in report.step(number)["batches"]] == [
            b["__key__"] for b in batches
        ]
        fillers.update(valid for batch in batches for valid in batch["valid"].tolist())
    assert (report.summary["visits"], report.summary["fillers"]) == (50, fillers[False])
    assert "Step 0" in report.html()
    with pytest.raises(sp.ShardpipeError, match="The pass has"):
        report.step(number + 1)


def test_the_summary_is_that_of_inspect(sources):
    stream = sp.TrainStream(sources["plain"].where("width > 12"), batch_size=4, buckets=16)
    manifest = stream.report().summary["shards"][0].replace("-0.tar", ".json")
    theirs = result(
        "inspect", manifest, "--where", "width > 12", "--buckets", 16, "--batch-size", 4
    )
    differing = {name for name, value in stream.report().summary.items() if theirs[name] != value}
    assert differing == {"stream", "columns"} and theirs["left_out"]["by_the_view"] == 18


def test_the_page_of_a_mix_has_columns_and_a_step(sources, tmp_path):
    kinds = sources["plain"].with_column("<kind>", ["<i>"] * 10 + ["x"] * 20 + [None] * 10)
    mix = sp.Mix({"<a>": (kinds, 1), "b": (sources["plain"], 1)})
    report = sp.TrainStream(mix, batch_size=4, buckets=16).report()
    page = report.html(tmp_path / "mix.html", step=5, thumbnails=1)
    assert (tmp_path / "mix.html").read_text("utf-8") == page
    assert not re.search("<(a|i|kind)>", page) and "&lt;a&gt;" in page
    assert re.findall("<h3>(.*?)<", page) == ["&lt;kind&gt;", "bytes", "height", "n", "width"]
    assert "62.5% missing" in page and "</span>25.0%" in page
    shown = re.findall('<code title="(.*?)"', page.partition('<section id="step">')[2])
    assert shown == report.step(5)["batches"][0]["keys"]
    assert report._repr_html_().startswith("<iframe sandbox")


def test_a_page_where_some_samples_have_no_picture(tmp_path):
    members = {"a.jpg": picture(8, 8), "a.txt": b"a", "b.txt": b"b"}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    printed("inspect", manifest, "--buckets", "none", "--html", tmp_path / "a.html", "--step", 1)
    assert "it has no picture" in (tmp_path / "a.html").read_text("utf-8")
