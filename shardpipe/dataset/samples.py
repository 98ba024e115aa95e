"""One sample of a manifest, found by its index or key, and decoded at its own size."""

import operator
from contextlib import suppress
from typing import Any

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.raster.files import has_bands
from shardpipe.codecs.table import window_member
from shardpipe.codecs.window import Tile, Window
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed, load_sample
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.fields import Array, Choices, Mask
from shardpipe.job import Sample
from shardpipe.manifest.keys import KeyIndex
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import View
from shardpipe.selection.samples import Selection
from shardpipe.storage.address import safe_repr
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent
from shardpipe.stream.parts import StreamParts


class SampleReader:
    """All views of a manifest share one. It sets up what it needs on first use, with no lock.

    A lock could be inherited by a forked worker, and two threads at worst do the same work twice.
    """

    def __init__(self, manifest: Manifest, cache: Cache) -> None:
        self._manifest, self.cache = manifest, cache
        self._keys: KeyIndex | None = None
        self._reader: Reader | None = None
        self._tools: tuple[Selection, Recipe] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleReader, (self._manifest, self.cache)

    def for_manifest(self, manifest: Manifest) -> "SampleReader":
        return SampleReader(manifest, self.cache)

    def key_index(self) -> KeyIndex:
        self._keys = self._keys or KeyIndex(self._manifest)
        return self._keys

    def with_key(self, view: View, key: str) -> Ints:
        """The manifest's numbers of a view's samples with a key."""
        return view.numbers(view.indexes(self.key_index().find([key])[1]))

    def number(self, view: View, index: Any) -> int:
        """The manifest's number for what is in the brackets of `data[...]`."""
        if isinstance(index, str):
            return self._find_one(view, index)
        try:
            index = operator.index(index)
        except TypeError:
            raise ShardpipeError(
                f"A Dataset's index is a whole number or a key, not {safe_repr(index)}. For "
                "several samples, use where() or keep()."
            ) from None
        if not -len(view) <= index < len(view):
            raise NoSuchIndex(f"There is no sample {index:,} among {len(view):,}.")
        return int(view.numbers(np.array([index % len(view)]))[0])

    def read(self, extent: Extent) -> bytes:
        return self._open_reader().read(extent)

    def sample(self, number: int) -> Sample:
        selection, recipe = self._tools = self._tools or self._new_tools()
        row = selection.row(number, seed=0)
        tile = row.window and row.window.tile
        if row.window and tile:  # it is read whole, since no field says which members follow it
            row = row._replace(window=Window(item=window_member(row.window, bytes)))
        sample = load_sample(row, None, {}, recipe, self._open_reader())
        if isinstance(sample, Failed):
            raise ShardpipeError(describe(row.url, row.key, f"{sample}.")) from sample.__cause__
        if tile:
            sample |= {name: _cut_out(tile, value) for name, value in sample.items()}
        return sample

    def _find_one(self, view: View, key: str) -> int:
        numbers = self.with_key(view, key)
        if len(numbers) > 1:
            indexes = abridge([f"{index:,}" for index in view.indexes(numbers).tolist()])
            raise ShardpipeError(
                f'{len(numbers):,} samples have the key "{printable(key)}". Ask for one by its '
                f"index: {indexes}."
            )
        if not len(numbers):
            hint = " For the column, use column()." * (key in view.columns)
            raise NoSuchKey(printable(f'No sample has the key "{key}".{hint}'))
        return int(numbers[0])

    def _new_tools(self) -> tuple[Selection, Recipe]:
        selection = StreamParts(training=False).select(View(self._manifest))
        # Nothing is cropped, so boxes stay as they are stored, with their outlines and keypoints.
        masks = {name: f for name, f in selection.decoded_as.items() if isinstance(f, Mask)}
        arrays = {
            name: Array(own[0]) for name, own in selection.members.items() if self._has_bands(own)
        }
        return selection, StreamParts(fields=masks | arrays or None, training=False).recipe

    def _has_bands(self, choices: Choices) -> bool:
        """Whether a member is a TIFF that is no colours, going by the first that has it."""
        if len(choices) != 1 or not choices[0].endswith(("tif", "tiff")):
            return False
        samples = self._manifest.fields[choices[0]].sample
        (extent,) = self._manifest.extents(
            choices[0], np.array([0 if samples is None else samples[0]])
        )
        with suppress(ValueError):  # damage is reported in that sample's own turn
            return bool(extent and has_bands(self.read(extent)))
        return False

    def _open_reader(self) -> Reader:
        if self._reader is None:
            self._reader = Reader.for_shards(self._manifest.shards, self.cache)
        return self._reader


def _cut_out(tile: Tile, value: Any) -> Any:
    """Of an array with the sides that were tiled, and perhaps channels. All else stays whole."""
    shape, axes = tuple(getattr(value, "shape", ())), len(tile.whole)
    slices = tuple(map(slice, tile.start, tile.end))
    if len(shape) <= axes + 1 and shape[-axes:] == tile.whole:
        return value[(..., *slices)].clone()
    return value[slices].clone() if shape[:-1] == tile.whole else value


class NoSuchIndex(ShardpipeError, IndexError):
    """Python's own error too, so that a loop over a dataset comes to an end."""


class NoSuchKey(ShardpipeError, KeyError):
    """Python's own error too, but with its message not put in quotes."""

    __str__ = ShardpipeError.__str__
