"""Exact, fast, resumable PyTorch batches from WebDataset tar shards, bucketed by aspect ratio.

The stream is a pure function: (manifest, seed, global batch size, step) gives a global batch. Every
process works out the same plan and reads only its own part, so ranks never need to talk.

Names are imported on first use, so that `import shardpipe` and indexing do not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardpipe.crops import CenterCrop as CenterCrop
    from shardpipe.crops import Letterbox as Letterbox
    from shardpipe.crops import Mosaic as Mosaic
    from shardpipe.crops import NativeSize as NativeSize
    from shardpipe.crops import Patch as Patch
    from shardpipe.crops import RandomResizedCrop as RandomResizedCrop
    from shardpipe.dataset.dataset import Dataset as Dataset
    from shardpipe.decode.predictions import to_original as to_original
    from shardpipe.decode.recipe import Decode as Decode
    from shardpipe.decode.recipe import Skip as Skip
    from shardpipe.errors import ShardpipeError as ShardpipeError
    from shardpipe.errors import ShardpipeWarning as ShardpipeWarning
    from shardpipe.fields import Array as Array
    from shardpipe.fields import Audio as Audio
    from shardpipe.fields import Boxes as Boxes
    from shardpipe.fields import Field as Field
    from shardpipe.fields import Mask as Mask
    from shardpipe.fields import Picture as Picture
    from shardpipe.fields import Video as Video
    from shardpipe.inspection.damage import verify as verify
    from shardpipe.manifest.indexing.build import build_manifest as build_manifest
    from shardpipe.packing.pack import pack as pack
    from shardpipe.plan.buckets import Buckets as Buckets
    from shardpipe.plan.packs import Packs as Packs
    from shardpipe.precomputing.run import precompute as precompute
    from shardpipe.selection.sources import Mix as Mix
    from shardpipe.selection.sources import Timeline as Timeline
    from shardpipe.shardlist.batches import bucket_batches as bucket_batches
    from shardpipe.shardlist.reading import read_shards as read_shards
    from shardpipe.shardlist.source import ShardList as ShardList
    from shardpipe.storage.locations.expand import allow_pipe as allow_pipe
    from shardpipe.storage.options import Remote as Remote
    from shardpipe.stream.loader import Loader as Loader
    from shardpipe.stream.means import Means as Means
    from shardpipe.stream.train import TrainStream as TrainStream
    from shardpipe.stream.val import ValStream as ValStream
    from shardpipe.writing.writer import Writer as Writer

_HOMES = {
    "Array": "fields",
    "Audio": "fields",
    "Boxes": "fields",
    "Buckets": "plan.buckets",
    "CenterCrop": "crops",
    "Dataset": "dataset.dataset",
    "Decode": "decode.recipe",
    "Field": "fields",
    "Letterbox": "crops",
    "Loader": "stream.loader",
    "Mask": "fields",
    "Means": "stream.means",
    "Mix": "selection.sources",
    "Mosaic": "crops",
    "NativeSize": "crops",
    "Packs": "plan.packs",
    "Patch": "crops",
    "Picture": "fields",
    "RandomResizedCrop": "crops",
    "Remote": "storage.options",
    "ShardList": "shardlist.source",
    "ShardpipeError": "errors",
    "ShardpipeWarning": "errors",
    "Skip": "decode.recipe",
    "Timeline": "selection.sources",
    "TrainStream": "stream.train",
    "ValStream": "stream.val",
    "Video": "fields",
    "Writer": "writing.writer",
    "allow_pipe": "storage.locations.expand",
    "bucket_batches": "shardlist.batches",
    "build_manifest": "manifest.indexing.build",
    "pack": "packing.pack",
    "precompute": "precomputing.run",
    "read_shards": "shardlist.reading",
    "to_original": "decode.predictions",
    "verify": "inspection.damage",
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
