"""A large npy as an array of which only the part that is indexed is read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.arrays import npy_header
from shardpipe.codecs.base import Shape
from shardpipe.storage.stretches import ON_DISK, LargeMember

MAX_GAP = 24 << 10  # between two rows of a block. Reading over less costs less than another read.


class _Spans(NamedTuple):
    """The stretches of a member that hold a block, whose axes are in their stored order."""

    starts: Ints
    stops: Ints
    axis: int  # each span has one place on the axes before this, and `step` places on this one
    step: int


class RangedArray(NamedTuple):
    """It has as much of an array's interface as fitting one needs."""

    member: LargeMember
    offset: int  # of the first value
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape

    @classmethod
    def open(cls, member: LargeMember) -> "RangedArray":
        """From the header that the index has, so nothing is read."""
        shape, fortran, dtype, offset = npy_header(member.outline)
        sides = shape if fortran else shape[::-1]
        strides = tuple(np.cumprod([dtype.itemsize, *sides])[:-1].tolist())
        return cls(member, offset, dtype, shape, strides if fortran else strides[::-1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def with_first(self, axis: int | None) -> "RangedArray":
        """With an axis moved to the front, or with a new one there."""
        if axis is None:
            return self._replace(shape=(1, *self.shape), strides=(len(self.member), *self.strides))
        shape, strides = ((a[axis], *a[:axis], *a[axis + 1 :]) for a in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def cut(self, slices: Sequence[slice]) -> "RangedArray":
        """A block of the last axes, which is not read yet."""
        kept = self.ndim - len(slices)
        skipped = sum(c.start * step for c, step in zip(slices, self.strides[kept:], strict=True))
        shape = *self.shape[:kept], *(c.stop - c.start for c in slices)
        return self._replace(offset=self.offset + skipped, shape=shape)

    def announce(self) -> None:
        """Tell read-ahead what `read_into` will ask for."""
        self.member.announce(*self._spans(self._stored_order())[:2])

    def read_into(self, out: NDArray[Any]) -> None:
        """Copy each span as soon as it is read, while it is still in the processor's cache."""
        order = self._stored_order()
        starts, stops, axis, step = self._spans(order)
        out, strides = out.transpose(order), [self.strides[number] for number in order[axis:]]
        pieces = (
            line[first : first + step]
            for line in map(out.__getitem__, np.ndindex(out.shape[:axis]))
            for first in range(0, len(line), step)
        )
        for piece, data in zip(pieces, self.member.read(starts, stops), strict=True):
            piece[...] = np.ndarray(piece.shape, self.dtype, data, 0, strides)

    def _stored_order(self) -> list[int]:
        return sorted(range(self.ndim), key=lambda axis: (-self.strides[axis], -self.shape[axis]))

    def _spans(self, order: list[int]) -> _Spans:
        """From the innermost axis, each is joined into one span until that would waste too much."""
        shape, strides = [self.shape[n] for n in order], [self.strides[n] for n in order]
        extent = self.dtype.itemsize  # the bytes from first to last, of one place on `axis`
        for axis in reversed(range(self.ndim)):
            is_near = strides[axis] - extent <= MAX_GAP
            step = max(1, ON_DISK.most // strides[axis]) if is_near else 1
            if step < shape[axis] or not axis:
                break
            extent += (shape[axis] - 1) * strides[axis]
        firsts = np.arange(0, shape[axis], step)
        lines = np.array(self.offset)
        for count, stride in zip(shape[:axis], strides[:axis], strict=True):
            lines = lines[..., None] + np.arange(count) * stride
        starts = lines[..., None] + firsts * strides[axis]
        lengths = (np.minimum(step, shape[axis] - firsts) - 1) * strides[axis] + extent
        return _Spans(starts.ravel(), (starts + lengths).ravel(), axis, step)


Values = NDArray[Any] | RangedArray


def cut(values: Values, slices: Sequence[slice]) -> Values:
    """A block of the last axes."""
    if isinstance(values, RangedArray):
        return values.cut(slices)
    return values[(slice(None),) * (values.ndim - len(slices)) + tuple(slices)]


def copy(values: Values, out: NDArray[Any]) -> None:
    if isinstance(values, RangedArray):
        values.read_into(out)
    else:
        out[...] = values


def load(values: Values) -> NDArray[Any]:
    if not isinstance(values, RangedArray):
        return values
    values.read_into(out := np.empty(values.shape, values.dtype))
    return out
