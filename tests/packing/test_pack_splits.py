"""Splits are refused by any usual name, and classes that sound like them are not."""

import pytest
from support.commands import by_name, refusal, result, write_folder

from shardpipe.errors import ShardpipeError
from shardpipe.packing.splits import check_splits


def pictures(folders):
    return [f"{folder}/1.jpg" for folder in folders.split()]


@pytest.mark.parametrize(
    "folders",
    [
        "train2017 val2017",
        "train2014 test2015 notes figures",
        "Train Test",
        "TRAIN VALID",
        "train_images test_images",
        "seg_train/seg_train/sea seg_test/seg_test/sea seg_pred",
        "training_set/cats test_set/cats",
        "trainset testset",
        "trainval test",
        "train_val test-dev",
        "train held_out",
        "ILSVRC2012_img_train/n01 ILSVRC2012_img_val",
        "train imagenet_val",
        "cars_train cars_test",
        "trainA trainB testA testB",
        "Training PublicTest PrivateTest",
        "VOCtrainval_06-Nov-2007 VOCtest_06-Nov-2007",
        "bounding_box_train bounding_box_test query gt_bbox",
        "images/train images/val masks/train masks/val",
        "train val annotations",
        "train test unlabeled",
        "train unlabeled",
        "train test extra",
        "train val one two three",
        "images test",
        "cat/train cat/test dog/train dog/test",
        "cat dog val/cat val/dog",
    ],
)
def test_splits_are_refused(folders):
    with pytest.raises(ShardpipeError, match="would all end up in training"):
        check_splits(pictures(folders))


@pytest.mark.parametrize(
    "folders",
    [
        "train bus car",
        "train bus",
        "train test_tube valley bullet_train",
        "bullet_train test_tube",
        "train_station train_interior contest interval",
        "val_kilmer dev_patel",
        "valid invalid",
        "vehicles/train vehicles/bus school/book",
        "train/train train/bus",
        "val/cat val/dog",
        "val_images val_masks",
        "trainA trainB",
    ],
)
def test_classes_draw_no_word(folders):
    assert check_splits(pictures(folders)) == []


@pytest.mark.parametrize(
    ("folders", "doubtful"),
    [("bus car train test", "test"), ("all/cat all/dog all/val", "all/val")],
)
def test_a_split_among_classes_is_packed_and_named(tmp_path, folders, doubtful):
    folder = write_folder(tmp_path / "in", dict.fromkeys(pictures(folders)))
    (line,) = result("pack", folder, "-o", tmp_path / "out")["advice"]
    assert f"like a split, and were packed with the rest: 1, such as {doubtful}." in line


def test_the_way_out_fits_the_layout():
    with pytest.raises(ShardpipeError, match=r"splits images/train, images/val.*Pack each"):
        check_splits(pictures("images/train images/val masks/train"))
    with pytest.raises(ShardpipeError, match=r"splits cat/test, cat/train.*Move or link"):
        check_splits(pictures("cat/train cat/test dog/train"))


def test_splits_can_be_allowed(tmp_path):
    folder = write_folder(tmp_path / "in", dict.fromkeys(pictures("test train")))
    words = "pack", folder, "-o", tmp_path / "out"
    assert "--allow-splits" in refusal(*words) and not (tmp_path / "out").exists()
    assert result(*words, "--allow-splits")["classes"] == ["test", "train"]


def test_only_the_splits_that_metadata_lists_count(tmp_path):
    table = "file_name\n1.jpg"
    files = {**dict.fromkeys(pictures("test train")), "train/metadata.csv": table}
    words = "pack", write_folder(tmp_path / "in", files), "-o", tmp_path / "out", "--overwrite"
    assert not result(*words)["advice"]
    assert list(by_name(tmp_path / "out", "jpeg")) == ["train/1.jpg"]
    write_folder(tmp_path / "in", {"test/metadata.csv": table})
    assert "splits test, train" in refusal(*words)
