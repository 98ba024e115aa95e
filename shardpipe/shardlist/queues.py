"""Where encoded rows wait: in the shuffle, and for their bucket to fill."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from shardpipe.errors import warn
from shardpipe.plan.draws import derive
from shardpipe.schedule.grouping import Bucket
from shardpipe.schedule.rows import Row

ROW_BYTES = 1024  # about what Python spends on a row, apart from its members

Sorted = tuple[Bucket, Row]


def shuffled(rows: Iterable[Sorted], size: int, most_bytes: float) -> Iterator[Sorted]:
    """A buffer of up to `size` rows and `most_bytes`. Once it is full, rows leave at random."""
    buffer: list[Sorted] = []
    held = 0

    def pick() -> Sorted:
        i = derive("shuffle", buffer[-1][1].seed, len(buffer)) % len(buffer)
        buffer[i], buffer[-1] = buffer[-1], buffer[i]
        return buffer.pop()

    for row in rows:
        buffer.append(row)
        held += _bytes_of(row[1])
        while len(buffer) >= size or held > most_bytes:
            held -= _bytes_of((leaving := pick())[1])
            yield leaving
    while buffer:
        yield pick()


def batched(
    rows: Iterable[Sorted], batch_size: Callable[[Bucket], int], most_bytes: int
) -> Iterator[tuple[Bucket, list[Row], int]]:
    """A bucket, its rows, and the number of fillers that the batch needs.

    At most `most_bytes` wait beside the longest queue. Past that, the longest leaves early.
    """
    queues: dict[Bucket, list[Row]] = {}
    held: Counter[Bucket] = Counter()
    total, warned = 0, False
    for bucket, row in rows:
        size = _bytes_of(row)
        queues.setdefault(bucket, []).append(row)
        held[bucket] += size
        total += size
        if len(queues[bucket]) == batch_size(bucket):
            total -= held.pop(bucket)
            yield bucket, queues.pop(bucket), 0
        while total > most_bytes:
            longest = max(queues, key=lambda other: len(queues[other]))
            if total - held[longest] <= most_bytes:
                break
            if not warned:
                warned = True
                warn(
                    f"{len(queues)} buckets hold more than queue_bytes={most_bytes:,}, so batches "
                    f"leave early and are made up with fillers: the first has "
                    f"{len(queues[longest])} valid rows of {batch_size(longest)}. Raise "
                    "queue_bytes, or use fewer buckets."
                )
            total -= held.pop(longest)
            early = queues.pop(longest)
            yield longest, early, batch_size(longest) - len(early)
    while queues:
        bucket = next(iter(queues))
        yield bucket, queues.pop(bucket), 0


def _bytes_of(row: Row) -> int:
    members = (member[1] for member in row.members.values() if member)
    return ROW_BYTES + sum(len(data) for data in members if isinstance(data, bytes))
