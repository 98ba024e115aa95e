"""A store's manifests and folders are guarded as a disk's are."""

import pytest
from support import write_tar

import shardpipe as sp
from shardpipe.manifest.overwrite import find_backups
from shardpipe.manifest.read import Manifest


def test_a_manifest_of_other_samples_is_kept_with_its_columns(server):
    url = f"{server.url}/train.json"
    sp.Dataset(url).with_column("n", range(120)).save(url)
    dataset = Manifest(url).dataset
    assert find_backups(Manifest(url), dataset) == []
    sp.build_manifest(f"{server.url}/train-001.tar", url)
    assert sp.Dataset(url).column("n").tolist() == list(range(40, 80))
    (kept,) = map(sp.Dataset, find_backups(Manifest(url), dataset))
    assert kept.where("n == 119")[0]["txt"] == "caption 119"


def test_other_json_is_not_replaced(server):
    (server.folder / "coco.json").write_text("{}")
    with pytest.raises(sp.ShardpipeError, match="would be lost"):
        sp.Dataset(f"{server.url}/train.json").save(f"{server.url}/coco.json")
    assert (server.folder / "coco.json").read_text() == "{}"


def test_a_store_that_hides_what_is_missing_is_still_written_to(server):
    server.allows = lambda seen: seen.method == "PUT" or (server.folder / seen.path[1:]).exists()
    url = sp.build_manifest(f"{server.url}/train-000.tar", f"{server.url}/new.json")
    assert len(sp.Dataset(url)) == 40


@pytest.mark.parametrize("tail", ["", "/*.tar"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("val-000.tar", "more than one split"), ("train-003.tar.part", "unfinished")],
)
def test_a_listing_is_refused_as_a_folder_is(hub, tail, name, cause):
    write_tar(hub.folder / name, {"x.txt": b"x"})
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.Dataset(f"hf://datasets/org/name{tail}")
