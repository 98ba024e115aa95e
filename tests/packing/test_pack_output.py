"""`pack` writes shards of the size asked for, and never leaves or destroys anything by surprise."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from support import ROOT, picture, run, sample, valid_keys, write_tar
from support.commands import by_name, command, printed, refusal, result, unpacked, write_folder

import shardpipe as sp
from shardpipe.manifest.read import Manifest
from shardpipe.storage.files import lock_file


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {name: data for number in range(60) for name, data in sample(number).items()}
    return write_folder(tmp_path_factory.mktemp("photos"), files)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_shards_fill_up_to_the_limit_and_no_further(photos, tmp_path):
    report = result("pack", photos, "-o", tmp_path, "--shard-size", "60KiB")["splits"]["train"]
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("*.tar"))]
    assert len(sizes) > 3 and set(sizes[:-1]) == {60 * 1024} and sizes[-1] <= 60 * 1024
    assert (report["samples"], report["shards"], report["bytes"]) == (60, len(sizes), sum(sizes))
    assert sorted(unpacked(tmp_path)) == [f"{number:05}" for number in range(60)]


def test_a_sample_over_the_limit_gets_a_shard_to_itself(photos, tmp_path):
    report = result("pack", photos, "-o", tmp_path, "--shard-size", "1kB", "--val", 57)
    assert report["splits"]["train"]["shards"] == 3


def test_the_manifest_is_the_one_that_indexing_gives(photos, tmp_path):
    printed("pack", photos, "-o", tmp_path, "--shard-size", "100kB")
    indexed = sp.build_manifest(tmp_path / "*.tar", tmp_path / "again.json")
    ours, theirs = (Manifest(path) for path in (tmp_path / "manifest.json", indexed))
    assert (ours.dataset, ours.block, ours.shards) == (theirs.dataset, theirs.block, theirs.shards)
    for name in ours.fields | theirs.fields:  # ours has columns as well
        np.testing.assert_equal(vars(ours.fields[name]), vars(theirs.fields[name]))
    assert ours.shape_table().tolist() == theirs.shape_table().tolist()


def test_the_seed_decides_the_order_and_the_split_and_so_every_byte(photos, tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        printed("pack", photos, "-o", tmp_path / name, "--val", "20%", "--seed", seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    train, val = (
        valid_keys(sp.ValStream(tmp_path / "a" / name, batch_size=8, decode=False))
        for name in ("manifest.json", "val.json")
    )
    assert len(val) == 12 and sorted(train + val) == [f"{number:05}" for number in range(60)]
    assert train != sorted(train) and val != list(unpacked(tmp_path / "c", "val"))


def test_classes_are_mixed_unless_the_order_is_to_stay(tmp_path):
    folder = write_folder(tmp_path / "in", {f"c{n // 10}/{n}.jpg": None for n in range(40)})
    for name, flags in ("mixed", ()), ("kept", ("--no-shuffle",)):
        printed("pack", folder, "-o", tmp_path / name, *flags)
        first = sp.Dataset(tmp_path / name / "manifest.json").column("cls")[:10]
        assert (len(set(first)) > 2) == (name == "mixed")


def test_a_picture_with_several_captions_is_on_one_side_of_the_split(tmp_path):
    names = [f"{number}.jpg" for number in range(8)]
    table = "file_name,text\n" + "".join(f"{name},{n}\n" for name in names for n in range(3))
    folder = write_folder(tmp_path / "in", {**dict.fromkeys(names), "metadata.csv": table})
    printed("pack", folder, "-o", tmp_path, "--val", "0.5")
    val = [members["name.txt"].decode() for members in unpacked(tmp_path, "val").values()]
    assert len(val) == 12 and not set(val) & set(by_name(tmp_path, "txt"))


def test_nothing_is_overwritten_unasked_and_then_only_an_earlier_run(photos, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    printed("pack", photos, "-o", tmp_path, "--shard-size", "60kB", "--val", 5)
    before = contents(tmp_path)
    assert "--overwrite" in refusal("pack", photos, "-o", tmp_path)
    own = "pack", tmp_path / "manifest.json", "-o", tmp_path, "--overwrite"
    assert "the source's own shards" in refusal(*own)
    assert contents(tmp_path) == before

    printed("pack", photos, "-o", tmp_path, "--overwrite")
    names = [name for name in sorted(contents(tmp_path)) if not name.endswith(".tables")]
    assert names == ["manifest.json", "notes.txt", "train-000000.tar"]
    assert len(list(tmp_path.glob("*.tables"))) == 1


def test_a_run_that_fails_late_leaves_the_earlier_one_as_it_was(photos, tmp_path):
    out = tmp_path / "out"
    printed("pack", photos, "-o", out)
    before = contents(out)
    folder = write_folder(tmp_path / "in", {**{f"{n}.jpg": None for n in range(30)}, "z.jpg": b""})
    assert "z.jpg" in refusal("pack", folder, "-o", out, "--overwrite", "--shard-size", "20kB")
    assert contents(out) == before


def test_a_killed_run_leaves_nothing_that_looks_whole_and_the_next_cleans_up(photos, tmp_path):
    table = "file_name\n" + "a.jpg\n" * 20_000
    folder = write_folder(tmp_path / "in", {"a.jpg": None, "metadata.csv": table})
    out = tmp_path / "out"
    arguments = "pack", folder, "-o", out, "--shard-size", "30kB"
    with subprocess.Popen([sys.executable, "-m", "shardpipe", *arguments], cwd=ROOT) as run:
        while run.poll() is None and not list(out.glob(".packing/*/part-000002")):
            time.sleep(0.01)
        run.kill()
    assert run.returncode == -9
    assert not list(out.rglob("*.tar")) and not list(out.glob("*.json"))

    with pytest.warns(sp.ShardpipeWarning, match="begins anew"):
        printed("pack", photos, "-o", out)
    assert len(unpacked(out)) == 60 and len(list(out.rglob("*"))) == 3


def test_two_runs_cannot_share_an_output(photos, tmp_path):
    (job := tmp_path / ".packing" / "job").mkdir(parents=True)
    with lock_file(job / "lock", shared=True):
        assert "Another run" in refusal("pack", photos, "-o", tmp_path)


def test_an_output_inside_the_source_is_not_packed_again(tmp_path):
    write_folder(tmp_path, {"a.jpg": None})
    for _ in range(2):
        assert not result("pack", tmp_path, "-o", tmp_path / "out", "--overwrite")["ignored"]


def test_repacking_keeps_apart_samples_that_had_one_key_in_two_shards(tmp_path):
    first, second = picture(48, 48, 1), picture(48, 48, 2)
    shards = [
        write_tar(tmp_path / "a.tar", {"0.jpg": first, "v1.2.jpg": first}),
        write_tar(tmp_path / "b.tar", {"0.jpg": second}),
    ]
    printed("pack", sp.build_manifest(shards, tmp_path / "m.json", split="last"), "-o", tmp_path)
    assert unpacked(tmp_path) == {
        "0": {"jpg": first, "name.txt": b"0"},
        "v1_2": {"jpg": first, "name.txt": b"v1.2"},
        "0-2": {"jpg": second, "name.txt": b"0"},
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shard-size", "500"], "such as 500MB"),
        (["--val", "1.5"], "a count, or a share"),
        (["--val", "60"], "60 of 60"),
        (["--resize", "big"], "WIDTHxHEIGHT"),
        (["-o", "s3://bucket/shards"], "not a URL"),
        (["--quality", "80"], "needs --resize"),
        (["--caption-column", "text"], "metadata.csv"),
        (["-o", ROOT / "pyproject.toml"], "is a file"),
        (["-o", ROOT / "pyproject.toml" / "out"], "Not a directory"),
    ],
)
def test_a_bad_flag_gets_one_line(photos, tmp_path, flags, cause):
    assert cause in refusal("pack", photos, "-o", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_a_bad_source_gets_one_line(tmp_path):
    assert "holds no picture" in refusal("pack", tmp_path, "-o", tmp_path / "out")
    assert "is none of these" in refusal("pack", tmp_path / "gone", "-o", tmp_path / "out")
    (tmp_path / "other.json").write_text(json.dumps([1]))
    assert "not a shardpipe manifest" in refusal("pack", tmp_path / "other.json", "-o", tmp_path)


def test_overwriting_keeps_added_columns_and_no_manifest_of_replaced_shards(pack_files, out):
    pack_files({"a.jpg": None, "c.jpg": None})
    manifest = out / "manifest.json"
    sp.Dataset(manifest).with_column("score", [7, 2**60 + 1]).save(manifest)
    _, _, said = pack_files({"b.jpg": None}, run=command)
    (table,) = out.glob("*.jsonl")
    assert str(table) in said and "checkpoint" not in said
    assert not list(out.glob("manifest.*.json"))
    printed("index", out / "train-000000.tar", "-o", manifest, "--table", table, "--workers", 1)
    scored = sp.Dataset(manifest).where("score is not None")
    assert list(scored.keys()) == ["a", "c"] and scored.column("score").tolist() == [7, 2**60 + 1]


def test_overwriting_keeps_a_manifest_whose_shards_stay(pack_files, out, tmp_path):
    pack_files({"a.jpg": None})
    (out / "train-000000.tar").rename(tar := tmp_path / "elsewhere.tar")
    for path in out.glob("manifest.*"):
        path.unlink()
    sp.build_manifest(tar, out / "manifest.json")
    pack_files({"b.jpg": None})
    (kept,) = out.glob("manifest.*.json")
    assert [batch["__key__"] for batch in sp.ValStream(kept, batch_size=1)] == [["a"]]


def test_packing_without_resizing_needs_no_torch(photos, tmp_path):
    code = "import sys, shardpipe.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    run(sys.executable, "-c", code, "pack", photos, "-o", tmp_path)
    assert len(unpacked(tmp_path)) == 60
