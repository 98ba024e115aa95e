"""A source that changes at given steps."""

import os
from collections.abc import Mapping

from shardpipe.arguments import frozen
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.manifest.location import is_manifest
from shardpipe.schedule.mix import Mix, Source, spelt
from shardpipe.views.view import HasView, refuse_pair


@frozen
class Timeline:
    """A training source that changes at global steps: `Timeline({0: first, 40_000: second})`.

    At a change, the rest of the epoch has the new source's visits, less those that the epoch has
    given. In a `Mix`, new weights hold from their step, and each source's cycle goes on where it
    was. `Loader.step` counts the steps.

    A plain source counts as `{0: source}`. A state loads if the entries that begin before its step
    are the same, so to change a run, append an entry and restart. The manifests of earlier entries
    must stay, and their shards need not.

    Args:
        entries: For each step, the manifest, `Dataset` or `Mix` that begins there. The first is 0.
    """

    entries: Mapping[int, Source | Mix]

    def __post_init__(self) -> None:
        if not isinstance(self.entries, Mapping):
            raise ShardpipeError(f"A Timeline takes {{step: source}}, not {spelt(self.entries)}.")
        steps = {whole_number("A Timeline's step", step, least=0): step for step in self.entries}
        if 0 not in steps:
            raise ShardpipeError("A Timeline needs an entry at step 0: the source that came first.")
        entries = {step: self.entries[steps[step]] for step in sorted(steps)}
        for step, entry in entries.items():
            parts = (
                [own for own, _ in entry.sources.values()] if isinstance(entry, Mix) else [entry]
            )
            for part in parts:
                refuse_pair(part)
                if not _is_indexed(part):
                    raise ShardpipeError(
                        f"The Timeline's entry at step {step:,} has {spelt(part):.200}. An entry "
                        "is a manifest, a Dataset, or a Mix of these, since a resume needs its "
                        "index after its shards are gone. `shardpipe index` writes a manifest."
                    )
        object.__setattr__(self, "entries", entries)

    def __repr__(self) -> str:
        return f"Timeline({spelt(self.entries)})"


def _is_indexed(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return is_manifest(source)
    return isinstance(source, HasView)
