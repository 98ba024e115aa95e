"""Every way to name a sample by its key finds the same one."""

import pytest
from support import write_tar
from support.commands import printed, result

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore:Joining")


def indexed(folder, keys):
    shard = write_tar(folder / "a.tar", {f"{key}.txt": key.encode() for key in keys})
    return shard, sp.Dataset(sp.build_manifest(shard, folder / "m.json", workers=1))


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("./00003", "00003"),
        ("00003", "./00003"),
        ("./00003", "3"),
        ("./cafe\u0301/a", "caf\xe9/a"),
        ("7", "7"),
    ],
)
def test_one_rule(tmp_path, stored, typed):
    shard, data = indexed(tmp_path, ["007", stored] if typed == "7" else ["b", stored])
    assert data.keep([typed]).keys() == [stored] and stored not in data.exclude([typed])
    assert typed in data and data[typed]["txt"] == stored

    (table := tmp_path / "t.csv").write_text(f"key,n\n{typed},5\n")
    more = write_tar(tmp_path / "b.tar", {f"{typed}.cls": b"5"})
    options = {"table": table, "join": {"x": more}, "keep": [typed], "workers": 1}
    (sample,) = some = sp.Dataset(sp.build_manifest(shard, tmp_path / "n.json", **options))
    assert sample["txt"] == stored and sample["x.cls"] == some.column("n").item() == 5
    others = sp.build_manifest(shard, tmp_path / "o.json", exclude=[typed], workers=1)
    assert sp.Dataset(others).keys() == data.keys()[:1]
    assert result("inspect", tmp_path / "m.json", "--key", typed, "--batch-size", 1)["matches"] == 1


def test_zeros_come_back_only_where_that_is_plain(tmp_path):
    _, data = indexed(tmp_path, ["07", "007", "008", "9"])
    with pytest.raises(sp.ShardpipeError, match='"7" may be "007" or "07"'):
        data.exclude(["7"])
    assert data.keep(["8.0", "9"]).keys() == ["008", "9"] and "09" not in data
    assert "\ud83d" not in data


@pytest.mark.parametrize(
    "slip", ["cats/b.jpg", "b", "data/cats/b", "cats\\b", "Cats/B", '"cats/b"', "cats/b,spam"]
)
def test_a_sample_does_not_stay_by_a_slip_in_the_list(tmp_path, slip):
    _, data = indexed(tmp_path, ["cats/a", "cats/b"])
    with pytest.raises(sp.ShardpipeError, match=r'resembles the key "cats/b".*missing_ok'):
        data.exclude(["cats/a", slip])


def test_a_list_may_be_for_a_larger_dataset(tmp_path):
    shard, data = indexed(tmp_path, ["cats/a", "cats/b"])
    with pytest.warns(sp.ShardpipeWarning, match="1 listed key.*dogs/b"):
        assert data.exclude(["cats/a", "dogs/b"]).keys() == ["cats/b"]
    with pytest.raises(sp.ShardpipeError, match="No listed key matches"):
        data.exclude(["dogs/b"])
    assert len(data.exclude(["dogs/b"], missing_ok=True)) == len(data.exclude([])) == 2

    (tmp_path / "gone.txt").write_text("dogs/b")
    with pytest.raises(sp.ShardpipeError, match="--missing-ok"):
        sp.build_manifest(shard, tmp_path / "n.json", exclude=tmp_path / "gone.txt")
    words = "index", shard, "-o", tmp_path / "n.json", "--exclude", tmp_path / "gone.txt"
    assert "2 samples" in printed(*words, "--missing-ok")
