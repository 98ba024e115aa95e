"""A new kind of member is a codec and a line in the table, and indexing needs no torch for any."""

import shutil
import sys

from support import ROOT, examples, picture, run
from support.batches import from_stream

from shardpipe import crops

SCRIPT = """
import json, shardpipe as sp, webdataset as wds
from shardpipe.cli import main
assert main(["pack", "in", "-o", "out", "--no-shuffle"]) == 0
assert main(["verify", "out/manifest.json", "--decode"]) == 0
options = {"buckets": "stored", "batch_size": 2, "fields": {"x": "nums"}}
shards = sp.ShardList("out", infinite=False)
stage = wds.DataPipeline(shards, sp.read_shards(), sp.bucket_batches(**options))
for batches in sp.ValStream("out/manifest.json", **options), stage:
    print(json.dumps([batch["x"].tolist() for batch in batches]))
open("in/0.nums", "w").write("one")
assert main(["pack", "in", "-o", "bad"]) == 0
assert main(["verify", "bad/manifest.json", "--decode"]) == 1
"""


def test_the_codec_of_the_architecture_page_works_everywhere(tmp_path):
    package = shutil.copytree(ROOT / "shardpipe", tmp_path / "shardpipe")
    (package / "codecs/numbers.py").write_text(examples("docs/internals/architecture.md")[0])
    table = package / "codecs/table.py"
    line = 'from shardpipe.codecs.numbers import Numbers\nCODECS: dict = {\n    Numbers(): "nums",'
    table.write_text(table.read_text().replace("CODECS: dict[Codec, str] = {", line))
    (tmp_path / "in").mkdir()
    for n in range(4):
        (tmp_path / f"in/{n}.jpg").write_bytes(picture(8, 8))
        (tmp_path / f"in/{n}.nums").write_text(f"{n} " * (1 + n % 2))
    printed = run(sys.executable, "-c", SCRIPT, cwd=tmp_path).stdout
    assert printed.count("[[[0.0], [2.0]], [[1.0, 1.0], [3.0, 3.0]]]") == 2
    assert "Not decoded" not in printed and ".nums: could not convert" in printed


def test_the_field_of_the_architecture_page_decodes(tmp_path):
    exec("\n".join(examples("docs/internals/architecture.md")), names := {})
    batch = from_stream(tmp_path, [{"nums": "1 2"}], fields={"v": names["NumbersField"]("nums")})
    assert batch["v"].tolist() == [[1, 2]]


def test_the_crop_of_the_architecture_page_keeps_the_corner(tmp_path, monkeypatch):
    exec(examples("docs/internals/architecture.md")[-1], names := {})
    monkeypatch.setattr(crops, "CROP_CLASSES", (*crops.CROP_CLASSES, names["CornerCrop"]))
    samples = [{"png": picture(48, 16, format="PNG")}]
    whole = from_stream(tmp_path, samples)["image"]
    batch = from_stream(tmp_path, samples, buckets=["16x16"], crop=names["CornerCrop"]())
    assert batch["image"].equal(whole[..., :16])


def test_the_table_imports_no_torch():
    run(
        sys.executable,
        "-c",
        "import sys, shardpipe.codecs.table; assert 'torch' not in sys.modules",
    )
