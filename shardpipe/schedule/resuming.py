"""Whether a saved state fits a stream and, if not, what would make it fit."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, TypeVar

from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.overwrite import find_backups
from shardpipe.plan import state
from shardpipe.plan.position import Position
from shardpipe.schedule.batch_sizes import MAX_STEP_ROWS, count_tiers
from shardpipe.schedule.schedule import EndlessSchedule
from shardpipe.schedule.source import PlannedSource, TrainSource
from shardpipe.schedule.timeline import TimelineEntry

Source = TypeVar("Source", bound=PlannedSource)


def source_for(saved: object, present: Source) -> Source:
    """The source by today's rules, unless the state is of a run that began under the first."""
    theirs, position = state.read(saved)

    def fits(source: PlannedSource) -> bool:
        entries = source.entries[1:] if isinstance(source, TrainSource) else []
        pairs = zip(position.changes, entries, strict=False)
        same_entries = all(change.digest == entry.digest for change, entry in pairs)
        return same_entries and not state.differing_keys(theirs, source.identity())

    latest: Source = present.latest or present
    if fits(latest) or theirs.get("dataset") != latest.selection.dataset:
        return latest
    first = present
    with suppress(ShardpipeError):  # no such run can have begun
        first = present if present.latest else present.by_first_rules()
    if not fits(first):
        return latest
    for line in (line for part in first.parts for line in part.left_out):
        warn(f"This run goes on with the samples that it began with, in an earlier release. {line}")
    return first


def resume_position(
    saved: object,
    new_phase: bool,
    identity: state.Identity,
    entries: Sequence[TimelineEntry],
    schedule: EndlessSchedule,
    source: str,
) -> Position:
    """The position to go on from. `source` is the stream's, as it is written in code."""
    theirs, position = state.read(saved)
    if names := state.differing_keys(theirs, identity):
        fault = state.explain_mismatch(theirs, identity)
        if names == ["stream"]:
            raise ShardpipeError(fault)
        parts = entries[0].selection.parts
        manifest = parts[0].manifest
        if names == ["selection"] and any(part.has_revised_videos() for part in parts):
            fault += (
                " If it is from before release 0.3.0, the cause may be videos whose size or frames "
                "were misread then. Resume from the manifest that it was saved with, or from one "
                "that its release writes with `shardpipe index --video`."
            )
        if "dataset" in names and (kept := find_backups(manifest, str(theirs.get("dataset")))):
            fault += printable(f" Its manifest was replaced, and is kept as {' or '.join(kept)}.")
        if set(names) <= set(state.DATA):
            fault += _for_first_entry(position, entries, source)
    else:
        _check_sizes(position, entries)
        position = schedule.counted(position) if len(entries) > 1 else position
        if (fault := _other_entry(position, entries)) and "worker" in theirs:
            fault += (
                " The state of a DataLoader's worker is that of its own next batch, so begin a new "
                "entry num_workers steps after the checkpoint."
            )
    if fault and new_phase and not position.step_size:
        position = Position(position.epoch, phase=position.epoch, first_step=position.first_step)
    elif fault:
        why_not = f"; this one is part-way through epoch {position.epoch}" * bool(
            position.step_size
        )
        raise ShardpipeError(
            f"{fault} To go on with any change, load a state from the end of an epoch with "
            f"new_phase=True{why_not}."
        )
    elif "worker" in theirs:
        position = _as_other_workers(position, theirs["worker"], schedule)
    return schedule.entered(position)


def _as_other_workers(position: Position, worker: Any, schedule: EndlessSchedule) -> Position:
    """The states of a DataLoader's workers lie some batches past their checkpoint, each another.

    If that is at a change's own step, only some have passed it. All must take the same rule there.
    """
    count = worker[-1] if isinstance(worker, list | tuple) and worker else None
    if not (position.changes and isinstance(count, int)):
        return position
    change, batches = position.changes[-1], position.steps * schedule.batches_per_step
    if change.epoch != position.epoch or position.earlier or batches >= count:
        return position
    return position._replace(changes=(*position.changes[:-1], change._replace(first_rules=False)))


def _for_first_entry(position: Position, entries: Sequence[TimelineEntry], source: str) -> str:
    if position.first_step == 0 == position.steps_begun:
        return " It is from before the first step, so there is no need to load it."
    if len(entries) > 1 or position.changes:
        return (
            " So the entry at step 0 differs. Keep the entries that have begun as they were, and "
            f"append the new source: {_line(position, 'new_source')}."
        )
    return (
        " To change the data from here on, keep the source that the state was saved with, and use "
        f"{_line(position, source)}."
    )


def _other_entry(position: Position, entries: Sequence[TimelineEntry]) -> str:
    """A message on the first entry that is not as the state had it, if there is one."""
    if len(entries) == 1 and not position.changes:
        return ""
    begun = [entry for entry in entries[1:] if entry.step < position.steps_begun]
    for change, entry in zip_longest(position.changes, begun):
        if entry and (not change or entry.step < change.step):
            fault = f"has an entry at step {entry.step:,}, which that run did not have"
            fault += " when it began that step" * (entry.step == position.step)
        elif not entry or change.step < entry.step:
            fault = f"lacks the entry at step {change.step:,} that that run had"
        elif change.digest != entry.digest:
            fault = f"has other samples, repeats or weights in the entry at step {entry.step:,}"
        else:
            continue
        return (
            f"The state was saved at step {position.step:,}, and this source {fault}. Keep the "
            "entries that have begun as they were, and append any change: "
            f"{_line(position, 'new_source')}."
        )
    return ""


def _line(position: Position, source: str) -> str:
    """Only the old source can tell the step of a state of the first release, after epoch 0."""
    step = "loader.step" if position.first_step is None else f"{position.steps_begun}"
    kept = ["0: old_source", *(f"{change.step}: ..." for change in position.changes)]
    return f"Timeline({{{abridge(kept)}, {step}: {source}}})"


def _check_sizes(position: Position, entries: Sequence[TimelineEntry]) -> None:
    """Refuse steps that no run can have taken. An entry that is not known is refused elsewhere."""
    tiers = {entry.digest: count_tiers(entry.selection) for entry in entries}
    digests = entries[0].digest, *(change.digest for change in position.changes)
    runs = *(change.segments for change in position.changes), position.segments
    for digest, segments in zip(digests, runs, strict=True):
        for _, (sizes, lanes) in segments:
            has_tiers = len(sizes) in (1, tiers.get(digest, len(sizes)))
            if max(sizes) * lanes > MAX_STEP_ROWS or not has_tiers:
                raise ShardpipeError(
                    f"The state is damaged: no run of this stream has steps of {lanes:,} "
                    f"batch(es) of {list(sizes)} rows."
                )
