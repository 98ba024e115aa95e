"""What a stream prints. It plans nothing, and shows no secret of a URL."""

from typing import Any

from shardpipe.errors import abridge, printable
from shardpipe.schedule.mix import Mix, MixedSelection, spelt
from shardpipe.schedule.timeline import Timeline
from shardpipe.stream.cursor import Cursor

MAX_VALUE = 200  # characters

_SHOWN = "batch_size", "buckets", "crop", "flip", "fields", "seed", "shuffle", "global_batch_size"


def text(stream: Any, cursor: Cursor) -> str:
    selections = cursor.source.selections
    first = selections[0]
    where = (
        f"a Mix of {abridge(first.names)}" if isinstance(first, MixedSelection) else first.manifest
    )
    line = f"{type(stream).__name__} of {len(first):,} samples in {where}"
    if changes := [f"{step:_}" for step in selections if step]:
        line += f", changing at step {abridge(changes)}"
    return printable(f"<{line}; {', '.join(_arguments(stream))}>")


def code(stream: Any, world_size: int) -> str:
    """Nearly as it is written, for the head of a report."""
    source = stream.source
    if isinstance(source, Timeline):  # a table follows
        spelling = f"Timeline({{{abridge([f'{step:_}: ...' for step in source.entries])}}})"
    else:
        spelling = "Mix(...)" if isinstance(source, Mix) else _short(source)
    arguments = ", ".join([spelling, *_arguments(stream)])
    return f"{type(stream).__name__}({arguments}) on {world_size:,} rank{'s' * (world_size > 1)}"


def _arguments(stream: Any) -> list[str]:
    """Those that shape the batches, where they are not the default."""
    values = ((name, getattr(stream, name, None)) for name in _SHOWN)
    return [f"{name}={_short(v)}" for name, v in values if v != getattr(type(stream), name, None)]


def _short(value: object) -> str:
    text = spelt(value)
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}..."
