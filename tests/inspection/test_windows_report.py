"""The commands and the report take windows as the streams do."""

import base64
import io
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support.clips import numbers_in
from support.commands import printed, refusal, result
from support.films import all_scenes, index_films

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCENES = all_scenes(2)
FLAGS = "--buckets", "24x16", "--frames", "5,9", "--batch-size", 1


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    return index_films(tmp_path_factory.mktemp("films"), 2)


def test_inspect_counts_windows_by_their_own_lengths(films):
    def counts(*flags):
        report = result("inspect", films, *FLAGS, *flags)
        return {own["name"]: own["samples"] for own in report["buckets"] if own["samples"]}

    wanted = Counter(f"24x16x{9 if end - first > 8 else 5}" for first, end in SCENES.values())
    assert counts("--windows") == wanted
    assert counts("--windows", "0.5", "--where", "start < 1") == {"24x16x5": 4}
    text = printed("inspect", films, *FLAGS, "--windows", "--key", "00001@1")
    assert ".windows()" in text and "with 10 frames" in text


def test_the_report_shows_each_window_with_its_caption(films, tmp_path):
    fields = {"video": sp.Video("mp4"), "caption": sp.Field("window", path="caption")}
    buckets = sp.Buckets(["24x16"], frames=[5, 9])
    stream = sp.TrainStream(
        sp.Dataset(films).windows(), batch_size=1, buckets=buckets, fields=fields
    )
    stream.report().html(tmp_path / "a.html")
    shown = set()
    for figure in re.findall("<figure>.*?</figure>", (tmp_path / "a.html").read_text("utf-8")):
        shown.add(key := re.search('<code title="(.*?)"', figure)[1])
        jpegs = re.findall('base64,([^"]*)', figure)
        strip = np.stack([Image.open(io.BytesIO(base64.b64decode(jpeg))) for jpeg in jpegs])
        assert set(numbers_in(strip.transpose(3, 0, 1, 2))) <= set(range(*SCENES[key]))
        assert re.findall(r"\d+@\d", re.sub("<code.*?</code>", "", figure))[-1:] == [key]
    assert shown == set(SCENES)


def test_a_saved_view_is_verified_and_not_packed(films, tmp_path):
    saved = sp.Dataset(films).windows(length=1).save(tmp_path / "steps.json")
    printed("verify", saved, "--decode")
    assert "are windows" in refusal("pack", saved, "-o", tmp_path / "packed")
    with pytest.raises(sp.ShardpipeError, match="are windows"):
        sp.ShardList(saved)
