"""What batches in progress take, and so how many fit in a given memory."""

import math

from shardpipe.codecs.table import has_pixels
from shardpipe.crops import Crop, Patch
from shardpipe.job import Job

SENT_BYTES = "sent_bytes"  # in a result's `counts`: the size of a batch that a worker has sent

# Of a batch in a worker: as its samples, collated, in shared memory, and the one before it there.
COPIES = 4
UNMEASURED_JOBS = 8  # the most under way until a batch has shown what the transforms make of one


def job_bytes(job: Job, sent: int, crop: Crop | None = None) -> int:
    """The most that a job takes in a worker, if the largest batch so far had `sent` bytes."""
    rows = job.rows
    sizes = [job.target] if job.target else [size for size in rows.sizes if size]
    pixels = sum(height * width for height, width in sizes) * (len(rows) if job.target else 1)
    decoded = 3 * pixels * (job.frames or 1) or rows.stored_bytes()
    tiles = [window.tile.size for window in rows.windows or () if window and window.tile]
    if cuts := [crop.sides] * len(rows) if isinstance(crop, Patch) else tiles:
        # A float for each element, and one whole sample at a time unless it is read by range.
        has_image = any(has_pixels(own.extensions[0] or "") for own in rows.columns.values())
        whole = 0 if rows.stretches and not has_image else decoded // len(rows)
        decoded = 4 * sum(map(math.prod, cuts))
        return whole + decoded + COPIES * (sent or decoded)
    return max(1, decoded + COPIES * (sent or decoded))


def jobs_within(memory: int, job: Job, sent: int) -> int:
    """How many such jobs may be under way."""
    fit = memory // job_bytes(job, sent)
    return fit if sent else min(fit, UNMEASURED_JOBS)
