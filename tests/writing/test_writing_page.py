"""The examples of docs/guides/writing.md run."""

import numpy as np
from PIL import Image
from support import examples, picture

import shardpipe as sp


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.1.jpg").write_bytes(picture(8, 8))
    (tmp_path / "b.jpg").write_bytes(b"<html>")
    rows = [(f"n{n}", Image.new("RGB", (8, 8)), "black", np.arange(n), n) for n in range(8)]
    names = {"rows": rows, "folder": tmp_path}
    for code in examples("docs/guides/writing.md"):
        exec(code, names)
    assert names["best"].keys() == ["n6", "n7"]
    assert sp.Dataset("photos-as-shards/manifest.json").keys() == ["a_1"]
    assert 'sample "b": .jpg' in capsys.readouterr().out
    assert sp.Dataset("squares/manifest.json")["9"]["cls"] == 81
