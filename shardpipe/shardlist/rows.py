"""A sample's members named, and its bucket found: what the index does for the streams."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.base import Shape
from shardpipe.codecs.picture.common import Unsupported
from shardpipe.codecs.table import indexed_shape, shape_of
from shardpipe.errors import ShardpipeError, abridge, describe, log, warn
from shardpipe.fields import Choices, Fields, parse_fields
from shardpipe.job import ColumnSpec, Member, Row, Sample
from shardpipe.selection.checks import check_flip, reads_main_picture
from shardpipe.selection.grouping import Bucket, Grouping
from shardpipe.selection.layout import Columns, Layout, has_boxes, lay_out
from shardpipe.shardlist.reading import DealtURL
from shardpipe.storage.address import redact

MAX_LEFT_OUT = 100_000  # in a row, so that an endless source cannot spin


class _Members(NamedTuple):
    """What is done with the members of samples that have the same extensions."""

    read: Columns
    picture: Choices  # the main one, if its size is needed
    sorted_by: list[Choices]
    layout: Layout


class Sorter:
    """Finds a sample's bucket from its headers, so that it can wait there as encoded bytes."""

    def __init__(self, grouping: Grouping, fields: Fields | None, decode: bool, flip: bool) -> None:
        self._grouping, self._decode = grouping, decode
        self._fields = None if fields is None else parse_fields(fields)
        self._needs_picture = grouping.splits or (decode and has_boxes(self._fields))
        self._flip_unchecked = decode and flip
        self._left_out: Counter[str] = Counter()  # by reason
        self._in_a_row = 0
        self._layout = lru_cache(256)(self._lay_out)
        self._bucket = lru_cache(4096)(self._bucket_of)

    def sort(self, sample: Sample, seed: int) -> tuple[Bucket, Row] | None:
        """A sample's bucket, and its row. Bad data raises `ValueError`.

        A sample that the buckets' limits leave out is no error, and gives None.
        """
        extensions = tuple(name for name in sample if not name.startswith("__"))
        layout, picture, sorted_by, whole = self._layout(extensions)
        members = {column: _find_member(sample, choices) for column, choices in layout.items()}
        for name, field in (self._fields or {}).items():
            if field.required and members[ColumnSpec(name)] is None:
                raise _missing_error(sample, f'"{name}" ({abridge(field.choices)})')

        if not sorted_by and (measured := self._grouping.measured) and not self._fields:
            raise _missing_error(sample, f'an array "{measured}" to be grouped by')
        if self._needs_picture and not (picture or (self._grouping.splits and sorted_by)):
            raise _missing_error(sample, "a picture")
        if self._flip_unchecked:
            check_flip(reads_main_picture(self._fields or {}, layout, picture))
            self._flip_unchecked = False
        shapes = {choices: self._shape(sample, choices) for choices in {picture, *sorted_by}}
        size = whole.size_of(shapes[picture]) if picture else None
        named: dict[ColumnSpec, Member | None] = dict(members)
        key, url = key_and_url(sample)
        bucket, refusal = self._bucket(tuple(shapes[own] for own in sorted_by))
        if refusal:
            self._leave_out(describe(url, key, f"{refusal}."), refusal)
            return None
        self._in_a_row = 0
        return bucket, Row(key=key, url=url, seed=seed, size=size, members=named)

    def _shape(self, sample: Sample, choices: Choices) -> Shape:
        if not (member := _find_member(sample, choices)):
            return ()
        try:
            return (
                indexed_shape(*member, strict=True) if self._grouping.videos else shape_of(*member)
            )
        except ValueError as error:
            if isinstance(error, Unsupported) and error.shape:  # a user's decoder may read it
                return error.shape
            raise ValueError(f".{member[0]}: {error}") from None

    def _leave_out(self, line: str, reason: str) -> None:
        self._left_out[reason] += 1
        self._in_a_row += 1
        if self._in_a_row >= MAX_LEFT_OUT:
            raise ShardpipeError(
                f"{MAX_LEFT_OUT:,} samples in a row are left out. The last is {line} Loosen the "
                "limits of the buckets."
            )
        if (count := self._left_out[reason]) == 1:
            warn(f"Samples are left out, and counted in the log. The first is {line}")
        if count.bit_count() == 1:  # the 1st, 2nd, 4th, 8th ...
            log.warning(f"shardpipe left out {line} That makes {count:,} for this reason.")

    def _lay_out(self, extensions: tuple[str, ...]) -> _Members:
        layout = lay_out(self._fields, extensions, self._decode)
        is_needed = self._grouping.member(layout, self._decode) == layout.picture
        sorted_by = self._grouping.sorted_by(layout, self._decode)
        return _Members(layout.columns, layout.picture if is_needed else (), sorted_by, layout)

    def _bucket_of(self, stored: tuple[Shape, ...]) -> tuple[Bucket, str | None]:
        """The bucket, and the first of its limits that a sample with these shapes breaks."""
        tables = [np.array([[len(shape), *shape, 0, 0]]) for shape in stored or [()]]
        shapes = self._grouping.combined(tables)
        broken = self._grouping.refusals(shapes)
        bucket = self._grouping.bucket_of(tuple(shapes[0, 1:].tolist()))
        return bucket, next((r for r in broken if broken[r][0]), None)


def key_and_url(sample: Sample) -> tuple[str, str]:
    if not isinstance(sample, Mapping) or "__key__" not in sample:
        raise ShardpipeError(
            'bucket_batches takes samples, which are dicts with a "__key__", not '
            f"{redact(repr(sample)):.80}. "
            "Put it after read_shards() or wds.tarfile_to_samples()."
        )
    url = sample.get("__url__", "")
    return str(sample["__key__"]), str(url.place if isinstance(url, DealtURL) else url)


def _find_member(sample: Sample, choices: Choices) -> tuple[str, bytes] | None:
    extension = next((extension for extension in choices if extension in sample), None)
    if extension is None:
        return None
    if not isinstance(sample[extension], bytes):
        key, url = key_and_url(sample)
        cause = (
            f'bucket_batches takes undecoded bytes, and "{extension}" is of type '
            f"{type(sample[extension]).__name__}. Drop wds.decode(), and do any other work in "
            "transform=."
        )
        raise ShardpipeError(describe(url, key, cause))
    return extension, sample[extension]


def _missing_error(sample: Sample, what: str) -> ValueError:
    has = abridge([name for name in sample if not name.startswith("__")])
    return ValueError(f"it lacks {what}, and has {has or 'no member'}")
