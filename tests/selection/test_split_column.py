"""A column `split` that holds samples out keeps them out of training."""

import json
import re

import pytest
from support import valid_keys, write_tar

import shardpipe as sp


def dataset(folder, splits):
    members = {f"{n}.json": json.dumps({"split": s}).encode() for n, s in enumerate(splits)}
    shard = write_tar(folder / "a.tar", members)
    return sp.Dataset(shard).with_column("split", splits)


def epoch(source):
    return sorted(valid_keys(sp.Loader(sp.TrainStream(source, batch_size=2), num_workers=0)))


@pytest.mark.parametrize("splits", [["train", "val"], ["Training", "PublicTest"]])
def test_training_on_held_out_samples_is_refused_and_the_way_on_works(tmp_path, splits):
    data = dataset(tmp_path, splits * 2)
    for source in data, sp.Mix({"one": (data, 1)}):
        with pytest.raises(sp.ShardpipeError, match="held-out") as error:
            epoch(source)
    assert epoch(data.where(re.search(r'where\("(.*)"\)', str(error.value))[1])) == ["0", "2"]
    assert len(valid_keys(sp.ValStream(data, batch_size=2))) == 4


@pytest.mark.parametrize("splits", [["train", "trainval"], ["val", "test"], ["train", "b"], [0, 1]])
def test_a_column_that_does_not_mix_the_two_is_no_matter(tmp_path, splits):
    assert epoch(dataset(tmp_path, splits)) == ["0", "1"]


def test_a_condition_on_the_column_is_taken_at_its_word_and_a_run_goes_on(tmp_path):
    data = dataset(tmp_path, ["train", "val"] * 2)
    both = data.where("split == 'train' or split == 'val'")
    both.save(tmp_path / "both.json")
    assert epoch(both) == epoch(tmp_path / "both.json") == list("0123")

    # Its state is the one that a release without this refusal saved for the whole dataset.
    began, resumed = (sp.TrainStream(source, batch_size=2) for source in (both, data))
    batches = iter(began)
    next(batches)
    resumed.load_state_dict(began.state_dict())
    assert next(iter(resumed))["__key__"] == next(batches)["__key__"]
