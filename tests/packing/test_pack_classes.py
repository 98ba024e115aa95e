"""A class keeps its number, whatever else is missing, and an ambiguous label is refused."""

import pytest
from support.commands import by_name, printed, refusal, result, write_folder


def words(tmp_path, files, *flags):
    return "pack", write_folder(tmp_path / "in", files), "-o", tmp_path / "out", *flags


def labelled(cells):
    rows = "".join(f"{number}.jpg,{cell}\n" for number, cell in enumerate(cells))
    pictures = {f"{number}.jpg": None for number in range(len(cells))}
    return {**pictures, "metadata.csv": "file_name,label\n" + rows}


@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        ("0 1 2 10 ?", 'line 6: the label "?"'),
        ("cat 7 dog", 'line 3: the label "7"'),
        ("0 inf 1", 'line 3: the label "inf"'),
        ("1_0 2 3", 'line 2: the label "1_0"'),
    ],
)
def test_numbers_mixed_with_text_are_refused_by_the_odd_cell(tmp_path, cells, odd):
    assert odd in refusal(*words(tmp_path, labelled(cells.split())))


def test_an_empty_or_na_cell_among_numbers_gives_no_label(tmp_path):
    printed(*words(tmp_path, labelled(["2", "", "NA", "10"])))
    assert list(by_name(tmp_path / "out", "cls").values()) == ["2", None, None, "10"]


@pytest.mark.parametrize("other", [{}, {"ant/1.jpg": None}])
@pytest.mark.parametrize("cat", [{}, {"cat/1.heic": b"x"}, {"cat/1.jpg": b"x"}])
def test_a_folder_with_no_sample_keeps_its_number_and_is_named(tmp_path, cat, other):
    for folder in "ant", "cat", ".git", "__MACOSX":
        (tmp_path / "in" / folder).mkdir(parents=True)
    command = words(tmp_path, {**other, **cat, "dog/1.jpg": None}, "--skip-bad", "--overwrite")
    empty = ["cat"] if other else ["ant", "cat"]
    assert result(*command)["empty_classes"] == empty
    assert by_name(tmp_path / "out", "cls")["dog/1.jpg"] == "2"
    assert f"no sample: {', '.join(empty)}\n" in printed(*command)


def test_outputs_in_the_source_are_no_classes(tmp_path):
    folder = write_folder(tmp_path, dict.fromkeys(["cat/1.jpg", "dog/1.jpg"]))
    for name in "a", "b", "b":
        assert result("pack", folder, "-o", folder / name, "--overwrite")["classes"] == [
            "cat",
            "dog",
        ]


def test_images_beside_labels_are_no_classes(tmp_path):
    assert not result(*words(tmp_path, {"images/a.jpg": None, "labels/a.txt": "0"}))["classes"]


def test_a_row_without_its_picture_keeps_its_class(tmp_path):
    files = labelled(["ant", "cat", "dog"])
    del files["1.jpg"]
    assert result(*words(tmp_path, files, "--skip-bad"))["empty_classes"] == ["cat"]
    assert by_name(tmp_path / "out", "cls") == {"0.jpg": "0", "2.jpg": "2"}
