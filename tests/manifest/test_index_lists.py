"""The lists of shards that timm, Cosmos and wids write are taken as sources."""

import json
from itertools import islice
from pathlib import Path

import pytest
from support import picture, valid_keys, write_tar

import shardpipe as sp


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_tar(f"d/{name}.tar", {f"{name}.txt": b"x"})


def saved(path, content):
    Path(path).write_text(json.dumps(content))
    return path


def keys(source):
    """The same from a manifest as from a stream that is given the list itself."""
    found = valid_keys(sp.ValStream(sp.build_manifest(source, "m.json"), batch_size=1))
    assert valid_keys(sp.ValStream(source, batch_size=1)) == found
    return "".join(found)


def test_the_splits_of_timm_are_never_mixed():
    splits = {"train": {"filenames": ["b.tar", "a.tar"]}, "validation": {"filenames": ["c.tar"]}}
    info = saved("d/_info.json", {"name": "pets", "splits": splits})
    assert (keys(f"{info}#train"), keys(f"{info}#validation")) == ("ba", "c")
    for source in info, f"{info}#val":
        with pytest.raises(sp.ShardpipeError, match=r"train, validation.*_info\.json#train"):
            keys(source)
    assert keys(saved(info, {"splits": {"train": splits["train"]}})) == "ba"
    assert {Path(shard["url"]).stem for shard in islice(sp.ShardList(info), 4)} == {"a", "b"}


def test_a_folder_is_refused_for_splits_that_only_its_list_names():
    splits = {"query": {"filenames": ["a.tar"]}, "gallery": {"filenames": ["b.tar", "c.tar"]}}
    saved("d/_info.json", {"splits": splits})
    with pytest.raises(sp.ShardpipeError, match=r"query, gallery.*d/_info\.json#query"):
        sp.build_manifest("d", "m.json")


def test_a_list_is_not_overwritten_by_its_manifest_nor_read_through_a_wide_glob():
    info = saved("d/_info.json", {"splits": {"train": {"filenames": ["a.tar"]}}})
    with pytest.raises(sp.ShardpipeError, match="Choose another output"):
        sp.build_manifest(info, info)
    with pytest.warns(UserWarning, match="_info.json: not a tar but JSON"):
        sp.build_manifest("d/*", "m.json", skip_bad=True)


def test_wids_with_a_base_and_further_datasets():
    saved("d/more.json", {"wids_version": 1, "shardlist": [{"url": "a.tar", "nsamples": 1}]})
    datasets = [{"source_url": "d/more.json"}, {"shardlist": [{"url": "b.tar", "nsamples": 1}]}]
    index = {"wids_version": 1, "base": "d", "shardlist": [{"url": "c.tar", "nsamples": 1}]}
    assert keys(saved("all.json", index | {"datasets": datasets})) == "cab"


@pytest.mark.parametrize("stated", [{"data_keys": ["captions", "images"]}, {}])
def test_the_keys_of_cosmos_are_joined(stated):
    write_tar("c/images/part_0/0.tar", {"k.jpg": picture(8, 8)})
    write_tar("c/captions/part_0/0.tar", {"k.txt": b"a cat"})
    info = {"data_list": ["part_0/0.tar"], "total_key_count": 1, "chunk_size": 1, **stated}
    (batch,) = sp.ValStream(saved("wdinfo.json", info | {"root": "c"}), batch_size=1)
    assert batch["captions.txt"] == ["a cat"] and "image" in batch
    assert keys(saved("c/wdinfo.json", info | {"root": "/where/it/was/written"})) == "k"
    with pytest.raises(sp.ShardpipeError, match=r"parallel tars \(captions\)"):
        sp.ShardList("wdinfo.json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"splits": {"train": {"filenames": "a.tar"}}}, "damaged list"),
        ({"shardlist": [{"nsamples": 1}]}, "'url' is missing"),
        ({"shardlist": 7}, "damaged list"),
        ({"data_list": [1], "root": "."}, "damaged list"),
        ({"shardlist": [{"url": "pipe:touch ran"}]}, "would run a shell command"),
        ({"wids_version": 1, "datasets": [{"source_url": "list.json"}]}, "in a circle"),
    ],
)
def test_a_wrong_list_is_refused(content, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        keys(saved("list.json", content))
