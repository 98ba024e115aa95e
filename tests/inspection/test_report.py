"""The HTML report is one safe file, and draws the crops that training makes."""

import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from support import picture, write_tar
from support.commands import printed, result, write_folder

import shardpipe as sp


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8").partition("<section")[0])  # without the step's pictures

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name):
        return [found for tag, found in self.tags if name in (tag, *found.get("class", "").split())]


def report(tmp_path, members, *flags):
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    printed("inspect", manifest, "--batch-size", 1, *flags, "--html", tmp_path / "a.html")
    return Page(tmp_path / "a.html"), manifest


def test_keys_captions_and_fields_stay_text_and_nothing_is_fetched(tmp_path):
    key, caption = '"><img src=x onerror=alert(1)>', "</style><script>alert('&amp;')</script> 猫"
    members = {f"{key}.jpg": picture(64, 48), f"{key}.txt": caption.encode(), f"{key}.<b>": b""}
    page, _ = report(tmp_path, members)
    assert {key, caption, "<b>"} <= set(page.texts)
    assert not page.all("script") and not page.all("b") and len(page.all("img")) == 1
    links = [found[name] for _, found in page.tags for name in ("src", "href") if name in found]
    assert all(link.startswith(("data:image/jpeg;", "#")) for link in links)
    assert {a["href"][1:] for a in page.all("a") if "href" in a} == {
        heading["id"] for heading in page.all("h2") if "id" in heading
    }


def test_a_sheet_has_the_worst_crops_first(tmp_path):
    members = {f"w{width}.jpg": picture(width, 64) for width in (70, 128, 64, 96, 80)}
    page, _ = report(tmp_path, members, "--buckets", "64x64", "--thumbnails", 3)
    assert [code["title"] for code in page.all("code")[1:]] == ["w128", "w96", "w80"]
    assert "128x64, 50% lost" in page.texts


def test_the_frame_on_a_thumbnail_holds_what_the_stream_gives(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    page, manifest = report(
        tmp_path, {"a.jpg": picture(300, 120, exif=turned)}, "--buckets", "32x32"
    )
    image = Image.open(io.BytesIO(base64.b64decode(page.all("img")[0]["src"].partition(",")[2])))
    shares = re.findall(r"(\w+):([\d.]+)%", page.all("crop")[0]["style"])
    box = {name: float(share) / 100 for name, share in shares}
    corners = box["left"], box["top"], box["left"] + box["width"], box["top"] + box["height"]
    framed = image.resize((32, 32), box=tuple(np.multiply(corners, image.size * 2)))
    (batch,) = sp.ValStream(manifest, batch_size=1, buckets=["32x32"])
    assert np.abs(np.asarray(framed, float) - batch["image"][0].permute(1, 2, 0).numpy()).mean() < 4


def test_the_histogram_counts_every_picture_and_marks_every_bucket(manifest, tmp_path):
    buckets = result("inspect", manifest, "--buckets", 32, "--html", tmp_path / "a.html")["buckets"]
    page = Page(tmp_path / "a.html")
    bars = re.findall(r"(\d+) with a ratio of ([\d.]+) to ([\d.]+)", "\n".join(page.texts))
    assert sum(int(count) for count, _, _ in bars) == 101
    assert [int(count) for count, low, high in bars if float(low) < 1 < float(high)] == [15]
    assert len(page.all("bucket")) == len(buckets)


@pytest.mark.parametrize("buckets", ["64", "stored", "none"])
def test_a_damaged_sample_is_shown_as_such(tmp_path, buckets):
    members = {"a.jpg": picture(300, 300)[:-900], "b.jpg": picture(2000, 1), "b.txt": b"\xe9"}
    page, _ = report(tmp_path, members, "--buckets", buckets)
    assert "picture is cut short" in page.texts and len(page.all("img")) == 1
    assert any("not UTF-8" in text for text in page.texts)


def test_the_tile_counts_what_the_index_and_the_stream_leave_out(tmp_path):
    members = {"ok.jpg": picture(64, 64), "lone.txt": b"x", "bad.jpg": b"?", "bad.png": b"?"}
    shard = write_tar(tmp_path / "a.tar", {**members, "unwanted.jpg": picture(64, 64)})
    with pytest.warns(UserWarning, match="Left out"):
        manifest = sp.build_manifest(
            shard, tmp_path / "a.json", skip_bad=True, exclude=["unwanted"]
        )
    printed("inspect", manifest, "--html", tmp_path / "a.html")
    texts = Page(tmp_path / "a.html").texts
    assert texts[texts.index("left out") + 1] == "3"


def test_a_packed_name_is_no_caption_and_what_pack_skipped_is_counted(tmp_path):
    files = {"a.jpg": None, "a.txt": "a cat", "my dog.jpg": None, "bad.jpg": b"?"}
    printed("pack", write_folder(tmp_path / "in", files), "-o", tmp_path / "out", "--skip-bad")
    printed("inspect", tmp_path / "out/manifest.json", "--html", tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert [caption["title"] for caption in page.all("caption")] == ["a cat"]
    assert {"title": "my dog.jpg"} in page.all("code")
    assert page.texts[page.texts.index("left out") + 1] == "1"
