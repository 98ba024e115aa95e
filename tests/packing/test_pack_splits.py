"""No held-out picture reaches training, however the source declares its splits."""

import json
import shlex

import pytest
from support.commands import by_name, printed, refusal, unpacked

import shardpipe as sp
from shardpipe.packing.splits import by_names


def pictures(folders):
    return [f"{folder}/1.jpg" for folder in folders.split()]


def are_splits(folders):
    return any(each.separating() for each in by_names(pictures(folders)))


def packed(out):
    return sorted(members["name.txt"].decode() for members in unpacked(out).values())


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
        "bus car train test",
        "all/cat all/dog all/val",
        "cat/train cat/test dog/train dog/test",
        "cat dog val/cat val/dog",
    ],
)
def test_folders_are_known_as_splits(folders):
    assert are_splits(folders)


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
def test_classes_are_no_splits(folders):
    assert not are_splits(folders)


ABC = dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/c.jpg"])


def table(column, *cells):
    rows = "".join(f"{name}.jpg,{cell}\n" for name, cell in zip("abc", cells, strict=True))
    return {"images/metadata.csv": f"file_name,{column}\n{rows}"}


@pytest.mark.parametrize(
    "files",
    [
        table("split", "train", "Train", "test"),
        table("Stage", "training", "training", "validation"),
        table("partition", 0, 0, 1),
        table("is_valid", "False", "False", "True"),
        table("split", "", "", "val"),
        table("Usage", "Training", "Training", "PublicTest"),
        {"images/a.json": '{"split": "train"}', "images/b.jpg.json": '{"split": "Train"}'}
        | {"images/c.json": '{"split": "val"}'},
        {"images/a.json": "[]", "images/c.json": '{"about": {"use": "PrivateTest"}}'},
        {"Set_8k.trainImages.txt": "a.jpg\nb.jpg", "Set_8k.testImages.txt": "c.jpg"},
        {"annotations/trainval.txt": "a 1 1\nb 1 1", "annotations/test.txt": "c 1 1"},
        {"images/lists/trainlist01.txt": "a.jpg\nb.jpg", "images/lists/testlist01.txt": "c.jpg"},
        {"data.yaml": "train: a.txt\nval: [b.txt]", "a.txt": "./images/a.jpg\r\nimages\\b.jpg"}
        | {"b.txt": "/content/set/images/c.jpg"},
        {"autosplit_train.txt": "./images/a.jpg\n./images/b.jpg", "autosplit_val.txt": "c.jpg 7"},
        {"ImageSets/Main/train.txt": "a\nb\n", "ImageSets/Main/val.txt": "\ufeffc\n"},
        {"train.txt": "a.jpg\nb.jpg\nc.jpg", "valid.txt": "c.jpg"},
    ],
)
def test_splits_are_refused_with_the_flag_that_packs_one(pack_files, out, files):
    message = pack_files(ABC | files, source="images", run=refusal)
    flag = shlex.split(message.partition(", with ")[2].partition(",")[0])
    report = pack_files({}, *flag, source="images")
    assert packed(out) == ["a.jpg", "b.jpg"]
    report["ignored"].pop("files that no sample uses", None)  # lists inside the source
    assert report["ignored"] == {"samples of other splits": {"count": 1, "first": "c.jpg"}}
    pack_files({}, "--allow-splits", source="images")
    assert len(packed(out)) == 3


@pytest.mark.parametrize(
    ("train", "val", "more"),
    [
        ("train/a.jpg", "valid/b.jpg", {}),
        ("cat/train/a.jpg", "cat/val/b.jpg", {}),
        ("train_1.jpg", "val_1.jpg", {}),
        ("day/a.jpg", "night/b.jpg", {"data.yaml": "path: /gone\ntrain: day\nval: ../night"}),
    ],
)
def test_each_split_can_be_packed(pack_files, out, train, val, more):
    assert "--split train" in pack_files({train: None, val: None} | more, run=refusal)
    for split, name in ("train", train), ("validation", val):
        pack_files({}, "--split", split)
        assert packed(out) == [name]
    assert "splits train, val" in pack_files({}, "--split", "tset", run=refusal)


def test_lists_that_differ_are_chosen_by_their_path(pack_files, out):
    lists = {"Main/train": "a\nb", "Main/val": "c", "Masks/train": "c", "Masks/val": "a"}
    files = ABC | {f"ImageSets/{name}.txt": text for name, text in lists.items()}
    assert "--split ImageSets/Main/train.txt" in pack_files(files, "--split", "train", run=refusal)
    pack_files({}, "--split", "ImageSets/Masks/train.txt")
    assert packed(out) == ["images/c.jpg"]


def test_the_lists_of_another_split_do_not_touch_a_folder_with_the_same_names(pack_files):
    files = dict.fromkeys(["train/images/a.jpg", "train/images/b.jpg", "val/images/a.jpg"])
    files |= {"data.yaml": "train: train/images\nval: v.txt", "v.txt": "/x/val/images/a.jpg"}
    assert not pack_files(files | {"val.txt": "a.jpg"}, source="train")["ignored"]


def test_a_picture_with_a_held_out_caption_is_not_trained_on(pack_files, out):
    rows = "file_name,text,split\na.jpg,x,train\nb.jpg,y,train\nb.jpg,z,val"
    pack_files({"a.jpg": None, "b.jpg": None, "metadata.csv": rows}, "--split", "train")
    assert packed(out) == ["a.jpg"]


def test_a_manifests_split_column_counts_too(pack_files, out):
    pack_files(ABC | table("split", "train", "train", "test"), "--allow-splits", source="images")
    words = "pack", out / "manifest.json", "-o", out / "again"
    assert 'its column "split"' in refusal(*words)
    printed(*words, "--split", "test")
    assert packed(out / "again") == ["c.jpg"]


@pytest.mark.parametrize("later", [False, True], ids=["at once", "from the manifest"])
def test_copies_of_a_picture_are_on_one_side_of_val(pack_files, out, tmp_path, later):
    pack_files({f"{n}.jpg": None for n in range(8)})
    copies = {f"{n}_copy.jpg": (tmp_path / f"in/{n}.jpg").read_bytes() for n in range(8)}
    pack_files(copies, *(() if later else ("--val", "50%")))
    if later:
        printed("pack", out / "manifest.json", "-o", out := out / "again", "--val", "50%")
    train, val = ({m["jpg"] for m in unpacked(out, side).values()} for side in ("train", "val"))
    assert len(train) == len(val) == 4 and not train & val


def test_splits_can_be_classes(pack_files):
    assert pack_files(dict.fromkeys(pictures("test train")), "--allow-splits")["classes"] == [
        "test",
        "train",
    ]


def test_only_the_splits_that_metadata_lists_count(pack_files, out):
    rows = "file_name\n1.jpg"
    pack_files({**dict.fromkeys(pictures("test train")), "train/metadata.csv": rows})
    assert packed(out) == ["train/1.jpg"]
    assert "splits train, test" in pack_files({"test/metadata.csv": rows}, run=refusal)


@pytest.mark.parametrize("words", [["val"], [".", "--split", "val"]])
@pytest.mark.parametrize("val", ["ant dog", "dog"])
def test_a_class_that_a_split_lacks_keeps_its_number(pack_files, out, val, words):
    folders = "train/ant train/cat train/dog test/images " + " ".join(
        f"val/{c}" for c in val.split()
    )
    report = pack_files(dict.fromkeys(pictures(folders)), *words[1:], source=words[0])
    assert report["classes"] == ["ant", "cat", "dog"] and "cat" in report["empty_classes"]
    assert list(by_name(out, "cls").values())[-1] == "2"


def test_a_label_that_a_splits_table_lacks_keeps_its_number(pack_files, out):
    def rows(*labels):
        return "\n".join(json.dumps({"file_name": "1.jpg", "label": label}) for label in labels)

    files = {"train/metadata.jsonl": rows("cat", "dog"), "val/metadata.jsonl": rows("dog")}
    pack_files(files | dict.fromkeys(pictures("train val")), source="val")
    assert by_name(out, "cls") == {"1.jpg": "1"}


def test_a_packed_side_of_a_split_remembers_it(pack_files, out):
    pack_files({f"{n}.jpg": None for n in range(12)})
    sp.Dataset(out / "manifest.json").split(0.3)[0].save(out / "side.json")
    printed("pack", out / "side.json", "-o", out / "again", "--val", "2")
    for name in "manifest.json", "val.json":
        with pytest.raises(sp.ShardpipeError, match="one side of an earlier split"):
            sp.Dataset(out / "again" / name).split(0.3)
    assert sum(map(len, sp.Dataset(out / "again/manifest.json").split(0.3, seed=1))) > 0


def test_splits_in_the_json_of_a_manifests_samples_count_too(pack_files, out):
    files = {"images/a.json": '{"split": "train"}', "images/c.json": '{"split": "val"}'}
    pack_files(ABC | files, "--allow-splits", source="images")
    words = "pack", out / "manifest.json", "-o", out / "again"
    assert 'the key "split" in the JSON' in refusal(*words)
    printed(*words, "--split", "train")
    assert packed(out / "again") == ["a.jpg"]


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.json": '{"label": "train"}', "images/b.json": '{"label": "bus"}'},
        {"images/test_tube.jpg": None, "images/test_tube.txt": "a glass tube"},
        {"other/c.jpg": None, "other/train.txt": "a.jpg", "other/val.txt": "c.jpg"},
    ],
    ids=["labels", "a caption", "another dataset"],
)
def test_what_only_looks_like_a_split_is_packed(pack_files, out, files):
    pack_files(ABC | files, source="images")
    assert packed(out)[:3] == ["a.jpg", "b.jpg", "c.jpg"]
