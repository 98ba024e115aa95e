"""What batches in progress take, and so how many fit in a given memory."""

from shardpipe.job import Job

SENT_BYTES = "sent_bytes"  # in a result's `counts`: the size of a batch that a worker has sent

# Of a batch in a worker: as its samples, collated, in shared memory, and the one before it there.
COPIES = 4
UNMEASURED_JOBS = 8  # the most under way until a batch has shown what the transforms make of one


def job_bytes(job: Job, sent: int) -> int:
    """The most that a job takes in a worker, if the largest batch so far had `sent` bytes."""
    rows = job.rows
    sizes = [job.target] if job.target else [size for size in rows.sizes if size]
    pixels = sum(height * width for height, width in sizes) * (len(rows) if job.target else 1)
    decoded = 3 * pixels * (job.frames or 1) or rows.stored_bytes()
    return max(1, decoded + COPIES * (sent or decoded))


def jobs_within(memory: int, job: Job, sent: int) -> int:
    """How many such jobs may be under way."""
    fit = memory // job_bytes(job, sent)
    return fit if sent else min(fit, UNMEASURED_JOBS)
