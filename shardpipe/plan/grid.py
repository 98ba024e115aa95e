"""Lays a sequence over the slots of the global batch.

The sequence is cut into pieces a block long. A layer has one piece for each slot, and a window is a
few layers. Ranks own neighbouring slots, so each reads its own stretches of shards, and the rows of
one batch come from different blocks.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints, derive, draws, golden_stride, narrowest
from shardpipe.plan.position import StepSize
from shardpipe.plan.sequence import Share

LAYERS = 4  # in a window
MIN_WINDOW_PIECES = 128  # over all slots, so that a small global batch mixes as well as a large one
ONE_WINDOW_VISITS = 1 << 14  # so few, with repeats, are one window, in which those are kept apart
MAX_WINDOW_VISITS = 1 << 22  # pieces of small samples shrink, down to 32, to stay under this


class Grid:
    """The window, layer and home slot of each index into a sequence of some length."""

    def __init__(
        self, length: int, shares: tuple[Share, ...], step_size: StepSize, key: int = 0
    ) -> None:
        self.length, self._key = length, derive(key, "slots")
        self.slots = slots = max(step_size.sizes) * step_size.lanes
        block = max(shares, key=lambda share: share.quota).block
        longest = max(32, MAX_WINDOW_VISITS // (LAYERS * slots))
        self.piece = max(1, min(block, longest, length // slots // LAYERS))  # visits
        self.layer = self.piece * slots  # visits
        self.dtype = narrowest(length + 2 * self.layer)

        window_layers = max(LAYERS, MIN_WINDOW_PIECES // slots)
        if self.piece == 1:  # no neighbours are kept, and a longer window is cheaper to plan
            window_layers *= 32
        self._layers = -(-length // self.layer)
        self.windows = -(-self._layers // window_layers)
        if length <= ONE_WINDOW_VISITS and any(share.repeats for share in shares):
            self.windows = 1

    @cached_property
    def edges(self) -> Ints:
        """[window + 1]: the index at which each window starts."""
        layers = np.arange(self.windows + 1) * self._layers // self.windows
        return np.minimum(layers * self.layer, self.length)

    @property
    def longest_window(self) -> int:
        """In visits, with the last layer counted as full."""
        return -(-self._layers // self.windows) * self.layer

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut a stretch of whole layers into about a chunk at a time."""
        stride = max(1, CHUNK // self.layer) * self.layer
        return ((begin, min(begin + stride, stop)) for begin in range(start, stop, stride))

    def homes(self, indexes: Ints) -> Ints:
        """The slot that each index is laid on."""
        return self._coordinates(indexes)[1]

    def across(self, indexes: Ints) -> tuple[Ints, Ints]:
        """Indexes and their homes, in order of layer, then of depth in a piece, then of slot."""
        levels, homes = self._coordinates(indexes)
        order = np.argsort(levels * self.slots + homes)
        return indexes[order], homes[order]

    def _coordinates(self, indexes: Ints) -> tuple[Ints, Ints]:
        """How many visits lie under each index on its slot, and that slot."""
        layer, offset = np.divmod(indexes, self.layer)
        full_layers, rest = divmod(self.length, self.layer)
        short_piece = -(-rest // self.slots)  # the last layer has these, to cover all slots
        lengths = np.where(layer < full_layers, self.piece, short_piece).astype(indexes.dtype)
        piece, depth = np.divmod(offset, lengths)
        homes = (self._spread[piece] + self._rotations(layer)) % self.slots
        return layer * self.piece + depth, homes

    @cached_property
    def _spread(self) -> Ints:
        """[piece]: neighbours may be of one block or one source, so they go to distant slots."""
        return (np.arange(self.slots) * golden_stride(self.slots) % self.slots).astype(self.dtype)

    def _rotations(self, layers: Ints) -> Ints:
        """The random number of slots by which each of these layers is turned."""

        def drawn(layers: Ints) -> Ints:
            return (draws(self._key, layers) % np.uint64(self.slots)).astype(self.dtype)

        first, last = layers.min(), layers.max()
        if last - first >= len(layers):
            return drawn(layers)
        # Most layers occur many times, and each is drawn once.
        rotations: Ints = drawn(np.arange(first, last + 1))[layers - first]
        return rotations
