"""The large members that a stream reads whole, though its fields would do with a part of each."""

from collections.abc import Iterator

import numpy as np

from shardpipe.arrays import CHUNK, Ints
from shardpipe.errors import printable
from shardpipe.selection.samples import Selection
from shardpipe.storage.stretches import LARGE_BYTES

LOOKED_AT = 1024  # samples, as a stream starts

_LARGE = f"over {LARGE_BYTES >> 20} MiB"


def explain_old_index(part: Selection) -> str | None:
    """For a manifest from before stretches. It looks at only some samples, so as to be quick."""
    numbers = np.arange(0, len(part), -(-len(part) // LOOKED_AT))
    for extension in _ranged_extensions(part):
        if not part.manifest.stretches.has(_large_members(part, extension, numbers)[1]).all():
            return printable(
                f'Each "{extension}" of {_LARGE} is read whole, since {part.manifest} is from '
                "before members could be read by range. Run `shardpipe index` again, and only the "
                "bytes that a row needs are read."
            )
    return None


def explain_whole_reads(part: Selection) -> Iterator[str]:
    """That, and a line for each kind of member with layouts that allow no ranges."""
    yield from filter(None, [explain_old_index(part)])
    table = part.manifest.stretches
    for extension in _ranged_extensions(part):
        count, first = 0, list[int]()
        for start in range(0, len(part), CHUNK):
            numbers = np.arange(start, min(start + CHUNK, len(part)))
            samples, digests = _large_members(part, extension, numbers)
            whole = samples[table.has(digests) & ~table.has_outline(digests)]
            count, first = count + len(whole), first or whole[:1].tolist()
        if count:
            yield printable(
                f'{count:,} sample(s) have a "{extension}" of {_LARGE} that is read whole, since '
                f"its layout allows no ranges, such as {part.manifest.name_of(first[0])}. Encode "
                "such files anew, as MP4, FLAC or plain npy, or cut them up."
            )


def _ranged_extensions(part: Selection) -> list[str]:
    fields = part.decoded_as if part.decode else {}
    pairs = ((name, extension) for name in fields for extension in part.members.get(name, ()))
    ranged = (e for name, e in pairs if fields[name].codec(e, name, fields).reads_ranges)
    return list(dict.fromkeys(ranged))


def _large_members(part: Selection, extension: str, numbers: Ints) -> tuple[Ints, Ints]:
    """Those of some samples that have one, and its digest."""
    field, samples = part.manifest.fields[extension], part.view.numbers(numbers)
    rows = field.rows(samples)
    samples, rows = samples[rows >= 0], rows[rows >= 0]
    is_large = field.size[rows].astype(np.int64) > LARGE_BYTES
    samples, rows = samples[is_large], rows[is_large]
    return samples, np.zeros_like(rows) if field.digest is None else field.digest[rows]
