"""Crops and fields are written as in Python, and nothing in them is run."""

import pytest
from support.commands import refusal

import shardpipe as sp
from shardpipe.cli.stream_flags import parse_crop, parse_field


@pytest.mark.parametrize(
    ("text", "crop"),
    [
        ("random", "random"),
        ('"center"', "center"),
        ("letterbox", sp.Letterbox()),
        ("sp.Letterbox", sp.Letterbox()),
        ("center_crop", sp.CenterCrop()),
        (" Letterbox(fill=[1, 2, 3], enlarge=False)", sp.Letterbox((1, 2, 3), False)),
        ("sp.CenterCrop(224/232)", sp.CenterCrop(224 / 232)),
        ("RandomResizedCrop((.2, 1), ratio=(1/2, 2))", sp.RandomResizedCrop((0.2, 1), (0.5, 2))),
    ],
)
def test_a_crop_is_read(text, crop):
    assert parse_crop(text) == crop


@pytest.mark.parametrize(
    "code",
    [
        '"jpg;png"',
        'sp.Boxes("json", format="xywh", path="a.bbox", labels="a.id")',
        "sp.Mask('seg.png', fill=-100)",
        'sp.Field("*.jpg", decode=False, collate=None)',
        'sp.Picture("jpg", size="64x32", crop=sp.RandomResizedCrop(), flip=True, views=2)',
    ],
)
def test_a_field_is_what_python_makes_of_it(code):
    for text in code, code.replace("sp.", ""):
        assert parse_field(f"x = {text}") == ("x", eval(code))


def test_plain_extensions_need_no_quotes():
    assert parse_field("image=0.jpg;*.png") == ("image", "0.jpg;*.png")


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--crop", "middle", "must be center, random, RandomResizedCrop(...)"),
        ("--crop", "Letterbox(", "not written as in Python"),
        ("--crop", "Letterbox(colour=0)", "'colour'. The form is Letterbox(fill, enlarge)"),
        ("--crop", "Letterbox(**{})", "written out"),
        ("--crop", "CenterCrop(224)", "The size goes in buckets"),
        ("--crop", "CenterCrop(1/0)", "division by zero"),
        ("--crop", "Mask('png')", "Mask is not RandomResizedCrop"),
        ("--field", 'Boxes("txt", format="yolo")', "NAME=EXT"),
        ("--field", 't=Boxes("txt")', "'format'"),
        ("--field", "t=Boxes(txt, format=yolo)", "removing quotes"),
        ("--field", 't=Boxes("txt", format="xyxy")', 'needs format="yolo"'),
        ("--field", 't=Field("txt", decode=bytes.decode)', "No code is run"),
        ("--field", "t=Field(5)", "not of the form"),
    ],
)
def test_a_mistake_gets_one_line(manifest, flag, text, cause):
    assert cause in refusal("inspect", manifest, flag, text)


def test_nothing_is_run(manifest, tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    for text in code, f"Letterbox({code})", f"{code}.close()":
        refusal("inspect", manifest, "--crop", text)
    refusal("inspect", manifest, "--field", f"a=Picture('jpg', size=8, crop={code})")
    assert not (tmp_path / "made").exists()


def test_a_crop_with_no_size_is_refused_as_a_stream_refuses_it(manifest):
    assert "needs a size" in refusal(
        "inspect", manifest, "--buckets", "none", "--crop", "letterbox"
    )
