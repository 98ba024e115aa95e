"""A field that names one format, of members that come in several."""

import re
import warnings

import pytest
from PIL import Image
from support import write_tar
from support.reading import encoded, refusal, samples
from support.sounds import recording

import shardpipe as sp

IMAGE = encoded(Image.new("RGB", (8, 8)), "PNG")


def tar_of(path, *extensions):
    """Each argument has those of one sample."""
    names = (f"{n}.{own}" for n, some in enumerate(extensions) for own in some.split())
    return write_tar(path, {name: b"a" if name.endswith("txt") else IMAGE for name in names})


def advised(message):
    return re.search(r'name every format: "(.*?)"', message)[1]


@pytest.mark.parametrize(
    ("pattern", "extensions"),
    [
        ("*.jpg", ["txt", "0.jpg 1.png", "0.webp"]),
        ("page.*.jpg", ["txt", "page.0.jpg page.1.png", "page.0.jpg 0.gif"]),
    ],
)
def test_a_list_of_images_is_refused_if_it_would_miss_some(tmp_path, pattern, extensions):
    source = tar_of(tmp_path / "a.tar", *extensions)
    wider = advised(refusal(samples, source, fields={"images": pattern}))
    assert "gif" not in wider
    assert [len(own["images"]) for own in samples(source, fields={"images": wider})] == [0, 2, 1]


def test_so_is_a_source_of_a_mix_with_only_another_format(tmp_path):
    mix = sp.Mix({e: (tar_of(tmp_path / f"{e}.tar", f"0.{e}"), 1) for e in ("jpg", "png")})
    assert advised(refusal(samples, mix, fields={"images": "*.jpg"})) == "*.jpg;*.png"


def test_so_is_an_optional_image(tmp_path):
    source = tar_of(tmp_path / "a.tar", "txt", "ref.jpg", "ref.png")
    fields = {"ref": sp.Field("ref.jpg", optional=True)}
    assert advised(refusal(samples, source, fields=fields)) == "ref.jpg;ref.png"


@pytest.mark.parametrize(
    ("extensions", "more"),
    [("0.jpg 0.png", {}), ("0.jpg depth.png mask.1.png", {}), ("0.jpg 1.png", {"own": "1.png"})],
)
def test_other_images_may_stay_unread(tmp_path, extensions, more):
    (sample,) = samples(tar_of(tmp_path / "a.tar", extensions), fields={"images": "*.jpg"} | more)
    assert len(sample["images"]) == 1


def test_the_warning_of_samples_that_are_left_out_names_their_format(tmp_path):
    members = {f"{n}.{e}": recording(e, 0.1) for n, e in enumerate(["flac", "flac", "wav"])}
    with pytest.warns(sp.ShardpipeWarning, match='name every format: "flac;wav"'):
        samples(write_tar(tmp_path / "a.tar", members), fields={"a": sp.Audio("flac", rate=8000)})


def test_so_does_the_refusal_which_no_warning_repeats(tmp_path):
    source = tar_of(tmp_path / "a.tar", "jpg", "jpeg", "jpeg ref.png")
    with warnings.catch_warnings():
        warnings.simplefilter("error", sp.ShardpipeWarning)
        assert advised(refusal(samples, source, fields={"image": "jpg"})) == "jpg;jpeg"
