"""What a user who comes from webdataset leaves in, or leaves out."""

import os
import shutil

import pytest
import webdataset as wds
from support import write_shards
from torch.utils.data import DataLoader

import shardpipe as sp


@pytest.mark.parametrize("stage", [wds.split_by_worker, wds.split_by_node])
def test_a_second_split_is_refused(manifest, stage):
    with pytest.raises(sp.ShardpipeError, match=stage.__name__):
        next(iter(wds.DataPipeline(sp.ShardList(manifest), stage, sp.read_shards())))


def test_a_dataloader_that_batches_again_is_refused(manifest):
    data = wds.DataPipeline(sp.ShardList(manifest), sp.read_shards(), sp.bucket_batches(32, 2))
    with pytest.raises(sp.ShardpipeError, match="batch_size=None"):
        next(iter(DataLoader(data)))


def test_excluded_samples_do_not_come_back_with_whole_shards(tmp_path):
    subset = sp.build_manifest(write_shards(tmp_path, 4, 1), tmp_path / "m.json", exclude=["00001"])
    with pytest.raises(sp.ShardpipeError, match="leaves out 1 sample"):
        sp.ShardList(subset)


@pytest.mark.parametrize("repeat", [shutil.copy, os.link, os.symlink])
def test_a_shard_under_two_names_is_refused(tmp_path, repeat):
    first, _ = write_shards(tmp_path, 4, 2)
    repeat(first, tmp_path / "train-000 (1).tar")
    with pytest.raises(sp.ShardpipeError, match="Name each shard once"):
        sp.ShardList(tmp_path)


def test_a_flip_with_no_picture_to_mirror_is_refused():
    stage = sp.bucket_batches(None, 1, flip=True)
    with pytest.raises(sp.ShardpipeError, match="flip=True mirrors a sample's main picture"):
        next(stage([{"__key__": "a", "txt": b"words"}]))
