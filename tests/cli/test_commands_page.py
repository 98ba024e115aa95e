"""The page's examples run, each command explains itself, and packed shards stay readable."""

import re
import shlex

import pytest
from support import ROOT, examples, sample, shardpipe
from support.commands import printed, write_folder

import shardpipe as sp

PAGE = "docs/commands.md"


def test_the_examples_run(tmp_path, monkeypatch):
    files = {name: data for number in range(40) for name, data in sample(number).items()}
    write_folder(tmp_path / "photos", files)
    monkeypatch.chdir(tmp_path)
    for line in "".join(examples(PAGE, "sh")).splitlines():
        _, *words = shlex.split(line)
        # `bench` forks, which a process full of other tests' threads must not.
        assert shardpipe(*words).stdout if words[0] == "bench" else printed(*words)
    (code,) = examples(PAGE)
    exec(code, {})
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("name", ["pack", "inspect", "bench"])
def test_help_has_an_example_and_the_page_has_every_flag(name):
    text = printed(name, "--help")
    assert f"\n  shardpipe {name} " in text
    documented = set(re.findall("--[a-z-]+", (ROOT / PAGE).read_text()))
    assert set(re.findall(r"\[(--[a-z-]+)", text)) <= documented


def test_shards_packed_by_the_first_release_still_open():
    """Made by `pack --resize 32x16` from a red 100 x 20 picture and a blue 30 x 60 one."""
    manifest = ROOT / "tests/fixtures/packed-v1/manifest.json"
    (batch,) = sp.ValStream(manifest, batch_size=2, buckets=["32x16"])
    assert batch["__key__"] == ["cool/blue", "warm/Cafe_rouge_v2-722d3418"]
    assert batch["name.txt"] == ["cool/blue.jpg", "warm/Café rouge.v2.png"]
    assert (batch["txt"], batch["cls"].tolist()) == (["blue", "red"], [0, 1])
    assert batch["original_size"].tolist() == [[60, 30], [20, 100]]
    assert batch["crop_top_left"].tolist() == [[24, 0], [0, 24]]
    assert batch["image"].shape == (2, 3, 16, 32)
    assert batch["image"].float().mean((2, 3)).argmax(1).tolist() == [2, 0]
