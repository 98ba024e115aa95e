"""Nothing is lost when a manifest is written where a file is, or when tars are indexed again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, picture, valid_keys, write_shards, write_tar

import shardpipe as sp
from shardpipe.manifest.overwrite import find_backups
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.write import rewrite

ROLES = {"mask.png": {"kind": "mask"}, "boxes.txt": {"kind": "boxes", "format": "yolo"}}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(path, keys):
    return write_tar(path, {f"{key}.txt": str(key).encode() for key in keys})


def manifests():
    return sorted(path.name for path in Path().glob("*.json"))


WRITERS = {
    "index": lambda output: sp.build_manifest("a.tar", output),
    "save": lambda output: sp.Dataset("a.tar").save(output),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    "text",
    ['{"images": []}', '{"a": 1}\n{"a": 2}\n', '{"format": "shardpipe-manifest", "version": 99}'],
)
def test_another_file_is_not_replaced(write, text):
    texts("a.tar", "ab")
    Path("m.json").write_text(text)
    with pytest.raises(sp.ShardpipeError, match="Choose another name"):
        write("m.json")
    assert Path("m.json").read_text() == text and sorted(os.listdir()) == ["a.tar", "m.json"]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("length", [0, 100, None])
def test_an_empty_file_or_a_damaged_or_equal_manifest_is_simply_replaced(write, length):
    texts("a.tar", "ab")
    text = write("m.json").read_bytes()
    Path("m.json").write_bytes(text[:length])
    assert write("m.json").read_bytes() == text and manifests() == ["m.json"]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_checkpoint_resumes_from_the_manifest_that_was_kept(write):
    sp.build_manifest(write_shards("d", 12, 2), "m.json")
    with sp.Loader(sp.TrainStream("m.json", batch_size=2, decode=False), num_workers=0) as loader:
        list(loader.batches(2))
        state, rest = loader.state_dict(), valid_keys(loader)
    texts("a.tar", "ab")
    write("m.json")
    (kept,) = find_backups(Manifest("m.json"), state["dataset"])
    assert sp.Dataset("m.json").keys() == ["a", "b"]
    with sp.Loader(sp.TrainStream(kept, batch_size=2, decode=False), num_workers=0) as loader:
        loader.load_state_dict(state)
        assert valid_keys(loader) == rest


def test_going_back_and_forth_keeps_each_manifest_once():
    tars = texts("a.tar", "ab"), texts("b.tar", "cd")
    for tar in tars * 3:
        sp.build_manifest(tar, "m.json")
    found = sorted(sp.Dataset(name).keys() for name in manifests())
    assert found == [["a", "b"], ["c", "d"], ["c", "d"]]


def test_views_of_one_dataset_and_replaced_values_are_all_kept():
    data = sp.Dataset(texts("a.tar", "abc"))
    for view in data.keep(["a"]), data.keep(["b"]), data.repeat([1, 2, 3]):
        view.save("m.json")
    for values in [1, 2, 3], [4, 5, 6]:
        data.with_column("n", values).save("m.json")
    kept = list(map(sp.Dataset, find_backups(Manifest("m.json"), Manifest("m.json").dataset)))
    assert [view.keys() for view in kept[:2]] == [["a"], ["b"]] and "6 visits" in repr(kept[2])
    assert kept[3].column("n").tolist() == [1, 2, 3] and len(kept) == 4


def test_indexing_again_keeps_columns():
    data = sp.Dataset(texts("d/1.tar", "ab")).with_column("n", [5, 1])
    data.with_column("kind", ["x", None]).save("m.json")
    again = sp.Dataset(sp.build_manifest("d", "m.json"))
    assert again.column("n").tolist() == [5, 1] and manifests() == ["m.json"]
    texts("d/0.tar", "z")
    with pytest.warns(sp.ShardpipeWarning, match="1 new or changed sample.* in kind, n"):
        grown = sp.Dataset(sp.build_manifest("d", "m.json"))
    assert grown.where("n == 5").keys() == ["a"]
    assert grown.column("kind").tolist() == [None, "x", None]


@pytest.mark.parametrize("output", ["disk/m.json", "data/m.json", "disk/../disk/m.json"])
def test_a_view_is_not_saved_over_its_source_by_any_name(output):
    os.mkdir("disk")
    os.symlink("disk", "data")
    data = sp.Dataset(sp.build_manifest(texts("a.tar", "abc"), "data/m.json"))
    with pytest.raises(sp.ShardpipeError, match="another name"):
        data.keep(["a"]).save(output)
    assert len(sp.Dataset("disk/m.json")) == 3


def test_a_dataset_is_saved_as_it_was_opened():
    path = sp.build_manifest(texts("a.tar", "ab"), "m.json")
    data, before = sp.Dataset(path), Manifest(path).dataset
    sp.build_manifest(texts("b.tar", "cd"), path)
    copy = data.save("elsewhere/copy.json")
    assert Manifest(copy).dataset == before and sp.Dataset(copy)[1]["txt"] == "b"


@pytest.fixture
def packed():
    """As `pack` leaves a folder."""
    members = {"a.jpg": picture(8, 8), "a.mask.png": picture(8, 8, format="PNG")}
    members |= {"a.boxes.txt": b"0 0.5 0.5 1 1", "b.jpg": picture(8, 8, 1)}
    path = sp.build_manifest(write_tar("p/train-000000.tar", members), "p/manifest.json")
    rewrite(manifest := Manifest(path), None, manifest.extras, path, roles=ROLES)
    return path


def test_roles_last_through_saving_joining_and_indexing_again(packed):
    assert Manifest(sp.Dataset(packed).keep(["a"]).save("a.json")).roles == ROLES
    assert Manifest(sp.Dataset(packed).keep(["b"]).save("b.json")).roles == {}
    assert Manifest(sp.Dataset("p").save("bare.json")).roles == ROLES
    for output in "other.json", packed:
        assert Manifest(sp.build_manifest("p", output)).roles == ROLES
    joined = Manifest(sp.build_manifest(texts("t.tar", "ab"), "j.json", join={"x": "p"}))
    assert joined.roles == {f"x.{extension}": role for extension, role in ROLES.items()}


def test_shards_whose_roles_disagree_are_refused(packed):
    members = {"c.jpg": picture(8, 8), "c.mask.png": picture(8, 8, format="PNG")}
    path = sp.build_manifest(write_tar("q/train-000000.tar", members), "q/manifest.json")
    rewrite(
        other := Manifest(path), None, other.extras, path, roles={"mask.png": {"kind": "depth"}}
    )
    with pytest.raises(sp.ShardpipeError, match=r'different meanings for "mask\.png"'):
        sp.build_manifest(["p", "q"], "m.json")


def test_the_masks_of_an_earlier_release_have_their_role():
    folder = shutil.copytree(ROOT / "tests/fixtures/packed-v1", Path("p"))
    (folder / "boxes-and-masks.json").write_text(json.dumps({"box_classes": {}, "masks": ["jpg"]}))
    for path in folder / "manifest.json", sp.build_manifest(folder, "again.json"):
        assert Manifest(path).roles == {"jpg": {"kind": "mask"}}


def test_a_refused_state_names_the_manifest_that_was_kept():
    def loader(tar):
        return sp.Loader(sp.TrainStream(sp.build_manifest(tar, "m.json"), batch_size=1))

    state = loader(texts("a.tar", "ab")).state_dict() | {"progress": "0@1"}
    with pytest.raises(sp.ShardpipeError, match=rf"kept as .*/m\.{state['dataset'][:8]}\.json"):
        loader(texts("b.tar", "cd")).load_state_dict(state)
