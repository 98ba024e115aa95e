"""Refuses a plan that this machine cannot hold, before any work is done on it.

The estimates of its peak are on the low side, so that nothing is refused that would have fitted.
"""

from functools import cache

import psutil

from shardpipe.errors import ShardpipeError
from shardpipe.plan.grid import Grid
from shardpipe.plan.position import StepSize
from shardpipe.plan.sequence import Share

SHUFFLE_BYTES = 24  # for each block of the cycles that an epoch draws from one source
INTERLEAVE_BYTES = 48  # for each block that a mix puts in its epoch
SPAN_BYTES = 16  # for each visit in a span
PACKED_BYTES = 20  # for each visit that is packed
VAL_SAMPLE_BYTES, VAL_BATCH_BYTES = 9, 32  # for each that a rank has in a pass


def check_epoch(shares: tuple[Share, ...]) -> None:
    """Refuse an epoch of too many blocks."""
    if (needed := sequence_bytes(shares)) <= machine_memory():
        return
    share = max(shares, key=lambda share: max(share.quota, share.samples) // share.block)
    what = f"An epoch of {sum(share.quota for share in shares):,} samples"
    if share.quota > share.samples:
        way_out = (
            f'It takes {share.quota:,} from the {share.samples:,} of "{share.name}". Lower '
            "epoch_size, or that source's weight: the stream goes on from epoch to epoch."
        )
    elif share.block == 1:
        way_out = 'Its samples are shuffled one by one. Use shuffle="blocks", or fewer samples.'
    else:
        way_out = "Use fewer samples."
    raise _too_large(what, needed, way_out)


def check_step(shares: tuple[Share, ...], step_size: StepSize) -> None:
    """Refuse a global batch that makes spans too long."""
    if (needed := span_bytes(shares, step_size)) > machine_memory():
        what = f"A global batch of {max(step_size.sizes) * step_size.lanes:,} rows"
        raise _too_large(what, needed, "Use a smaller one.")


def check_packs(visits: int) -> None:
    """Refuse an epoch or a pass that is too long to be packed at once."""
    if (needed := PACKED_BYTES * visits) > machine_memory():
        way_out = "Use fewer samples or, in training, a Mix with a lower epoch_size."
        raise _too_large(f"An epoch of {visits:,} samples in packs", needed, way_out)


def check_validation(samples: int, batch_size: int) -> None:
    """Refuse a pass in which one rank has too many samples."""
    if (needed := validation_bytes(samples, batch_size)) > machine_memory():
        what = f"A validation pass of {samples:,} samples on one rank"
        raise _too_large(what, needed, "Use fewer samples, more ranks or a larger batch.")


@cache
def machine_memory() -> int:
    """In bytes."""
    return psutil.virtual_memory().total


def _too_large(what: str, needed: int, way_out: str) -> ShardpipeError:
    return ShardpipeError(
        f"{what} is too large to plan: each rank would need at least {needed / 1e9:,.1f} GB, and "
        f"this machine has {machine_memory() / 1e9:,.1f} GB. {way_out}"
    )


def sequence_bytes(shares: tuple[Share, ...]) -> int:
    """To put the blocks of an epoch in order."""
    shares = tuple(s._replace(block=1) if s.repeats else s for s in shares)  # as a rule
    shuffled = max(-(-s.quota // s.samples) * -(-s.samples // s.block) for s in shares)
    interleaved = sum(s.quota // min(s.block, s.samples) for s in shares) if len(shares) > 1 else 0
    return max(SHUFFLE_BYTES * shuffled, INTERLEAVE_BYTES * interleaved)


def span_bytes(shares: tuple[Share, ...], step_size: StepSize) -> int:
    """To deal the longest span of an epoch."""
    visits = sum(share.quota for share in shares)
    return SPAN_BYTES * min(visits, Grid(visits, shares, step_size).longest_span)


def validation_bytes(samples: int, batch_size: int) -> int:
    """To put one rank's samples in batches."""
    return VAL_SAMPLE_BYTES * samples + VAL_BATCH_BYTES * (samples // batch_size)
