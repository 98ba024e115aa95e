"""A sample's members named, and its bucket found: what the index does for the streams."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, describe, log
from shardpipe.formats.names import kind_of
from shardpipe.formats.probe import shape_of
from shardpipe.plan.buckets import Buckets, nearest, refusals
from shardpipe.schedule.fields import Choices, Layout, lay_out
from shardpipe.schedule.job import Member, Recipe, Row, Sample
from shardpipe.shardlist.url import DealtURL
from shardpipe.storage.address import redact

MAX_LEFT_OUT = 100_000  # in a row, so that an endless source cannot spin

Grouping = Buckets | Literal["stored"] | None
Shape = tuple[int, ...]


class Sorter:
    """Reads headers only, so that a sample can wait for its batch as encoded bytes."""

    def __init__(
        self, buckets: Grouping, fields: dict[str, Choices] | None, recipe: Recipe
    ) -> None:
        self._buckets, self._fields = buckets, fields
        self._decode, self._masks = bool(recipe.decode), recipe.masks
        self._left_out: Counter[str] = Counter()  # by reason
        self._in_a_row = 0
        self._layout = lru_cache(256)(self._lay_out)
        self._bucket = lru_cache(4096)(self._bucket_of)

    def sort(self, sample: Sample, seed: int) -> tuple[Shape, Row] | None:
        """The shape that names a sample's bucket, and its row. A fault is a `ValueError`.

        A picture that the buckets' limits leave out is no fault, and gives None.
        """
        layout = self._layout(tuple(name for name in sample if not name.startswith("__")))
        members = {name: _first(sample, choices) for name, choices in layout.members.items()}
        for name, member in members.items():
            if member is None:
                raise _lacking(sample, f'"{name}" ({abridge(layout.members[name])})')

        shape: Shape = ()
        size = None
        if shaped := _first(sample, layout.picture):
            extension, data = shaped
            try:
                shape = shape_of(extension, data)
            except ValueError as error:
                raise ValueError(f".{extension}: {error}") from None
            size = (shape[0], shape[1]) if kind_of(extension) == "picture" else None
        elif self._buckets:
            raise _lacking(sample, "a picture")
        named: dict[str, Member | None] = dict(members)
        key, url = name_of(sample)
        bucket, refusal = self._bucket(shape)
        if refusal:
            self._leave_out(describe(url, key, f"{refusal}."), refusal)
            return None
        self._in_a_row = 0
        return bucket, Row(key=key, url=url, seed=seed, size=size, members=named)

    def _leave_out(self, line: str, reason: str) -> None:
        self._left_out[reason] += 1
        self._in_a_row += 1
        if self._in_a_row >= MAX_LEFT_OUT:
            raise ShardpipeError(
                f"{MAX_LEFT_OUT:,} pictures in a row are left out. The last is {line} Loosen the "
                "limits of the buckets."
            )
        if (count := self._left_out[reason]).bit_count() == 1:  # the 1st, 2nd, 4th, 8th ...
            log.warning(f"shardpipe left out {line} That makes {count:,} for this reason.")

    def _lay_out(self, extensions: tuple[str, ...]) -> Layout:
        """The members to read, and as `picture` the one whose shape is needed, if any is."""
        layout = lay_out(self._fields, extensions, self._decode, lambda *_: True, self._masks)
        read = layout.picture in layout.members.values()
        if self._buckets == "stored" and not (read or (self._fields is None and layout.picture)):
            arrays = (c for c in layout.members.values() if all(kind_of(e) == "array" for e in c))
            return layout._replace(picture=next(arrays, layout.picture))
        return layout if self._buckets or (self._decode and read) else layout._replace(picture=())

    def _bucket_of(self, shape: Shape) -> tuple[Shape, str | None]:
        """The bucket, and the first of its limits that a picture of this shape breaks."""
        if not isinstance(self._buckets, Buckets):
            return shape if self._buckets else (), None
        sizes = np.array([shape])
        chosen = nearest(self._buckets, sizes)
        broken = refusals(self._buckets, sizes, chosen)
        return self._buckets.sizes[int(chosen[0])], next((r for r in broken if broken[r][0]), None)


def name_of(sample: Sample) -> tuple[str, str]:
    """Its key and URL."""
    if not isinstance(sample, Mapping) or "__key__" not in sample:
        raise ShardpipeError(
            'bucket_batches takes samples, which are dicts with a "__key__", not '
            f"{redact(repr(sample)):.80}. "
            "Put it after read_shards() or wds.tarfile_to_samples()."
        )
    url = sample.get("__url__", "")
    return str(sample["__key__"]), str(url.place if isinstance(url, DealtURL) else url)


def _first(sample: Sample, choices: Choices) -> tuple[str, bytes] | None:
    extension = next((extension for extension in choices if extension in sample), None)
    if extension is None:
        return None
    if not isinstance(sample[extension], bytes):
        key, url = name_of(sample)
        cause = (
            f'bucket_batches takes undecoded bytes, and "{extension}" is of type '
            f"{type(sample[extension]).__name__}. Drop wds.decode(), and do any other work in "
            "transform=."
        )
        raise ShardpipeError(describe(url, key, cause))
    return extension, sample[extension]


def _lacking(sample: Sample, what: str) -> ValueError:
    has = abridge([name for name in sample if not name.startswith("__")])
    return ValueError(f"it lacks {what}, and has {has or 'no member'}")
