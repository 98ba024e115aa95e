"""Refuses a plan that this machine cannot hold, before any work is done on it."""

from functools import cache

import psutil

from shardpipe.errors import ShardpipeError
from shardpipe.plan import footprint
from shardpipe.plan.position import StepSize
from shardpipe.plan.sequence import Share


def check_epoch(shares: tuple[Share, ...]) -> None:
    """Refuse an epoch of too many blocks."""
    if (needed := footprint.sequence_bytes(shares)) <= machine_memory():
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
    """Refuse a global batch that makes windows too long."""
    if (needed := footprint.window_bytes(shares, step_size)) > machine_memory():
        what = f"A global batch of {max(step_size.sizes) * step_size.lanes:,} rows"
        raise _too_large(what, needed, "Use a smaller one.")


def check_validation(samples: int, batch_size: int) -> None:
    """Refuse a pass in which one rank has too many samples."""
    if (needed := footprint.validation_bytes(samples, batch_size)) > machine_memory():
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
