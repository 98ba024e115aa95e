"""Estimates the memory that planning takes at its peak, before any is taken.

The estimates are on the low side, so that nothing is refused that would have fitted.
"""

from shardpipe.plan.grid import Grid
from shardpipe.plan.position import StepSize
from shardpipe.plan.sequence import Share

SHUFFLE_BYTES = 24  # for each block of the cycles that an epoch draws from one source
INTERLEAVE_BYTES = 48  # for each block that a mix puts in its epoch
WINDOW_BYTES = 16  # for each visit in a window
VAL_SAMPLE_BYTES, VAL_BATCH_BYTES = 9, 32  # for each that a rank has in a pass


def sequence_bytes(shares: tuple[Share, ...]) -> int:
    """To put the blocks of an epoch in order."""
    shares = tuple(s._replace(block=1) if s.repeats else s for s in shares)  # as a rule
    shuffled = max(-(-s.quota // s.samples) * -(-s.samples // s.block) for s in shares)
    interleaved = sum(s.quota // min(s.block, s.samples) for s in shares) if len(shares) > 1 else 0
    return max(SHUFFLE_BYTES * shuffled, INTERLEAVE_BYTES * interleaved)


def window_bytes(shares: tuple[Share, ...], step_size: StepSize) -> int:
    """To deal the longest window of an epoch."""
    visits = sum(share.quota for share in shares)
    return WINDOW_BYTES * min(visits, Grid(visits, shares, step_size).longest_window)


def validation_bytes(samples: int, batch_size: int) -> int:
    """To put one rank's samples in batches."""
    return VAL_SAMPLE_BYTES * samples + VAL_BATCH_BYTES * (samples // batch_size)
