"""Turns a stream's `source` into the samples that it uses."""

import os
from collections.abc import Callable, Hashable, Mapping

from shardpipe.errors import ShardpipeError
from shardpipe.plan.population import Population
from shardpipe.schedule.mix import Mix, MixedSelection, Source
from shardpipe.schedule.selection import Selection
from shardpipe.schedule.timeline import Timeline
from shardpipe.views.view import refuse_pair


def selections(
    source: Source | Mix | Timeline, select: Callable[[Source], Selection]
) -> dict[int, Selection | MixedSelection]:
    """By the step at which each begins. What several entries have in common is opened once."""
    opened: dict[Hashable, Selection] = {}
    populations: dict[tuple[Selection, ...], Population] = {}

    def part(source: Source) -> Selection:
        if isinstance(source, Mix | Timeline):
            raise ShardpipeError(
                f"A Mix cannot hold a {type(source).__name__}. Put all sources in one Mix, and "
                "mixes in a Timeline: Timeline({0: Mix(...), 1000: Mix(...)})."
            )
        refuse_pair(source)
        if isinstance(source, Mapping):
            raise ShardpipeError(
                'A dict is no source. For weights, use Mix({"name": (source, weight), ...}), and '
                "for a source that changes, Timeline({0: source, 1000: other})."
            )
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in opened:
            opened[key] = select(source)
        return opened[key]

    def entry(source: Source | Mix) -> Selection | MixedSelection:
        if not isinstance(source, Mix):
            return part(source)
        parts = {name: part(own) for name, (own, _) in source.sources.items()}
        mixed = MixedSelection(source, parts, populations.get(tuple(parts.values())))
        populations[tuple(parts.values())] = mixed.population
        return mixed

    entries = source.entries if isinstance(source, Timeline) else {0: source}
    return {step: entry(own) for step, own in entries.items()}
