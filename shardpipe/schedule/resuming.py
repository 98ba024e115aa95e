"""Whether a saved state fits a training stream and, if not, what would make it fit."""

import json
from collections.abc import Sequence
from itertools import zip_longest

from shardpipe.errors import ShardpipeError
from shardpipe.plan import state
from shardpipe.plan.position import Position
from shardpipe.plan.progress import DIGEST_LENGTH, progress_text
from shardpipe.plan.state import Identity
from shardpipe.schedule.batch_sizes import MAX_STEP_ROWS
from shardpipe.schedule.changing import Entry
from shardpipe.schedule.schedule import EndlessSchedule

EPOCH_DIGITS = 4  # that are kept free for an epoch's number, in an entry that is yet to begin


def resumed(
    saved: object,
    new_phase: bool,
    identity: Identity,
    entries: Sequence[Entry],
    schedule: EndlessSchedule,
    source: str,
) -> Position:
    """The position to go on from. `source` is the stream's, as it is written in code."""
    theirs, position = state.read(saved)
    if names := state.differing(theirs, identity):
        fault = state.mismatch(theirs, identity)
        if names == ["stream"]:
            raise ShardpipeError(fault)
        if set(names) <= set(state.DATA):
            fault += _for_first_entry(position, entries, source)
    else:
        _check_sizes(position, len(schedule.selection.grouping.tiers))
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
    position = schedule.entered(position)
    check_room(identity, entries, schedule, position)
    return position


def check_room(
    identity: Identity, entries: Sequence[Entry], schedule: EndlessSchedule, position: Position
) -> None:
    """Refuse a timeline whose history would outgrow the state, now rather than hours from now."""
    if len(entries) == 1:
        return
    plan = schedule.at(position).plan
    present = progress_text(((position.steps, plan.step_size),))
    coming = entries[len(position.changes) + 1 :]
    size = len(json.dumps(state.save(identity, position)))
    size += len(present) * (1 + bool(coming)) + 2 * len(f" +{entries[-1].step}0")
    # An entry that begins in the same epoch as the one before it needs no words for that epoch.
    epoch_steps = sum(share.quota for share in plan.shares) // max(plan.step_size.sizes)
    epoch_steps = max(1, epoch_steps // plan.step_size.lanes // 2)
    epochs = min(len(coming), 1 + (entries[-1].step - position.step) // epoch_steps)
    size += sum(len(f" {entry.step}:") + DIGEST_LENGTH for entry in coming)
    size += sum(len(f" +{entry.step}") + EPOCH_DIGITS for entry in coming[::-1][:epochs])
    if size > state.MAX_BYTES:
        raise ShardpipeError(
            f"This Timeline's history would make a state of about {size:,} bytes, and a state has "
            f"at most {state.MAX_BYTES:,}. Each of its {len(entries):,} entries takes room, as "
            "does each change of the global batch size before one. Use fewer entries, or keep the "
            "global batch size. A new phase clears the history: at the end of an epoch, load the "
            "state into a stream of the latest source alone, with new_phase=True."
        )


def _for_first_entry(position: Position, entries: Sequence[Entry], source: str) -> str:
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


def _other_entry(position: Position, entries: Sequence[Entry]) -> str:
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
    return f"Timeline({{{', '.join(kept)}, {step}: {source}}})"


def _check_sizes(position: Position, tiers: int) -> None:
    """Refuse steps that no run can have taken."""
    earlier = (segment for change in position.changes for segment in change.segments)
    for _, (sizes, lanes) in (*earlier, *position.segments):
        if max(sizes) * lanes > MAX_STEP_ROWS or len(sizes) not in (1, tiers):
            raise ShardpipeError(
                f"The state is damaged: no run of this stream has steps of {lanes:,} "
                f"batch(es) of {list(sizes)} rows."
            )
