"""Hydra's `instantiate` builds every public class, from the lists and dicts of a config."""

import inspect

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support.contents import contents

import shardpipe as sp


def calls(manifest):
    """Each class, with its positional and named arguments. They hold every list that it takes."""
    source = str(manifest)
    stream = {"batch_size": 4, "buckets": ["32x32", "48x24"], "fields": {"image": "jpg"}}
    return {
        "Array": (["npy"], {"channels": None}),
        "Audio": (["wav"], {"rate": 16000}),
        "Boxes": (["json"], {"format": "xywh", "extras": ["keypoints"], "mirror": [1, 0]}),
        "Buckets": ([["32x32", "48x24"]], {"frames": [1, 5]}),
        "CenterCrop": ([0.9], {}),
        "Dataset": ([source], {}),
        "Decode": ([], {"background": [1, 2, 3]}),
        "Field": ([], {"extensions": "jpg", "decode": False}),
        "Letterbox": ([], {"fill": [1, 2, 3]}),
        "Mosaic": ([], {"scale": [0.5, 2], "fill": [1, 2, 3], "until": 90}),
        "Loader": ([{"_target_": "shardpipe.ValStream", "_args_": [source], **stream}], {}),
        "Mask": ([], {"extensions": "png", "fill": 255}),
        "Means": ([], {}),
        "Mix": ([{"a": [source, 3], "b": [source, 1]}], {}),
        "NativeSize": ([28], {"max_pixels": 10_000}),
        "Packs": (["npy", 64], {}),
        "Patch": ([[8, 16, 16]], {}),
        "Picture": ([], {"extensions": "jpg", "size": "32x32"}),
        "RandomResizedCrop": ([], {"scale": [0.5, 1.0], "ratio": [1, 2]}),
        "Remote": ([], {}),
        "ShardList": ([{"1:1": [str(manifest.with_name("train-000.tar"))]}], {}),
        "Skip": ([], {"limit": 0.5}),
        "Timeline": ([{0: source, 5: source}], {}),
        "TrainStream": ([source], stream),
        "ValStream": ([source], stream),
        "Video": ([], {"extensions": "mp4", "fps": 8}),
        "Writer": ([str(manifest.parent.with_name("written-by-hydra"))], {}),
    }


CLASSES = [
    name
    for name in sp.__all__
    if inspect.isclass(getattr(sp, name)) and not issubclass(getattr(sp, name), Exception)
]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_is_built(manifest, name):
    positional, named = calls(manifest)[name]
    config = OmegaConf.create({"_target_": f"shardpipe.{name}", "_args_": positional, **named})
    built = instantiate(config)
    assert type(built) is getattr(sp, name)
    if name == "Writer":
        with built:
            built.write({"__key__": "a", "txt": "a"})


def test_a_configured_stream_gives_the_batches_of_one_that_is_written_out(manifest):
    config = f"""
    _target_: shardpipe.TrainStream
    _args_:
      - _target_: shardpipe.Mix
        _args_: [{{a: [{manifest}, 3], b: [{manifest}, 1]}}]
    batch_size: {{24: 6, 40: 4}}
    buckets: {{_target_: shardpipe.Buckets.for_resolution, _args_: [[24, 40]], step: 8}}
    crop: {{_target_: shardpipe.RandomResizedCrop, scale: [0.5, 1.0]}}
    decode: {{_target_: shardpipe.Decode, background: [0, 0, 0]}}
    fields:
      image: jpg
      file: {{_target_: shardpipe.Field, extensions: jpg, decode: false}}
    """
    written = sp.TrainStream(
        sp.Mix({"a": (manifest, 3), "b": (manifest, 1)}),
        batch_size={24: 6, 40: 4},
        buckets=sp.Buckets.for_resolution([24, 40], step=8),
        crop=sp.RandomResizedCrop(scale=(0.5, 1.0)),
        decode=sp.Decode(background=(0, 0, 0)),
        fields={"image": "jpg", "file": sp.Field("jpg", decode=False)},
    )
    streams = instantiate(OmegaConf.create(config)), written
    configured, expected = (contents(sp.Loader(s, num_workers=0).batches(5)) for s in streams)
    assert configured == expected
