"""A position in the training order, as the JSON that goes into checkpoints."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from shardpipe.errors import ShardpipeError, whole_number

STATE_FORMAT = 1
PLAN_VERSION = 1
MAX_EPOCH = 10**15
MAX_SEGMENTS = 10_000  # rescales in one epoch

Identity = Mapping[str, int | str]  # all that the order depends on, bar the step size

_MEANINGS = {
    "stream": "kind of stream",
    "samples": "number of samples",
    "selection": "choice of samples and picture (see fields=)",
    "buckets": "bucket set",
    "mix": "set of weights or epoch_size",
}
_COUNT = "[1-9][0-9]{0,17}"
_SEGMENT = re.compile(rf"((?:0|{_COUNT})(?:/{_COUNT})?)@({_COUNT}(?:,{_COUNT})*)(?:x({_COUNT}))?")


class StepSize(NamedTuple):
    """What a step is made of: `lanes` batches, each with a bucket of its own."""

    sizes: tuple[int, ...]  # the rows of such a batch: one number, or one for each tier
    lanes: int = 1  # over 1 only with sync_buckets=False


class Position(NamedTuple):
    """How much all ranks together have handed over. It says nothing of any topology."""

    epoch: int = 0
    steps: Fraction = Fraction(0)  # of the present segment; a fraction between accumulated batches
    step_size: StepSize | None = None  # of the present segment; None at the start of an epoch
    earlier: tuple[tuple[Fraction, StepSize], ...] = ()  # this epoch's segments that were cut short
    phase: int = 0  # the epoch at which this data and these buckets came in

    def segment_start(self) -> "Position":
        return Position(self.epoch, earlier=self.earlier, phase=self.phase)


def save(identity: Identity, position: Position) -> dict[str, Any]:
    """`progress` lists the epoch's segments.

    "17@256 5/2@32x8" is 17 steps of 256 rows, then two and a half of eight lanes of 32.
    """
    segments = [
        *position.earlier,
        *([(position.steps, position.step_size)] if position.step_size else []),
    ]
    progress = " ".join(
        f"{steps}@{','.join(map(str, sizes))}" + (f"x{lanes}" if lanes > 1 else "")
        for steps, (sizes, lanes) in segments
    )
    where = {"phase": position.phase, "epoch": position.epoch, "progress": progress}
    return {"format": STATE_FORMAT, "plan": PLAN_VERSION, **identity, **where}


def load(state: object, identity: Identity, new_phase: bool = False) -> Position:
    """The position in a saved state, if it belongs to the same order or may begin a new phase."""
    if not isinstance(state, Mapping) or not {"format", "plan"} <= state.keys():
        raise ShardpipeError("This is not a shardpipe state. Pass what state_dict() returned.")
    if (state["format"], state["plan"]) != (STATE_FORMAT, PLAN_VERSION):
        raise ShardpipeError(
            f"The state has format {state['format']!r} and plan {state['plan']!r}; this release "
            f"knows format {STATE_FORMAT} and plan {PLAN_VERSION}. Upgrade shardpipe."
        )
    position = _position(state)
    names = [name for name in identity if state.get(name) != identity[name]]
    if not names:
        return position
    if "stream" in names:
        names = ["stream"]
    elif new_phase and not position.step_size:
        return Position(position.epoch, phase=position.epoch)
    elif "selection" in names and {"dataset", "buckets"} & set(names):
        names.remove("selection")  # follows from those, and would mislead
    differences = "; ".join(
        f"another {_MEANINGS.get(name, name)} ({state.get(name)!r}, here {identity[name]!r})"
        for name in names
    )
    if identity["stream"] != "train" or "stream" in names:
        raise ShardpipeError(f"The state was saved with {differences}.")
    way_out = "To go on with the change, load a state from the end of an epoch with new_phase=True"
    why_not = f"; this one is part-way through epoch {position.epoch}" if position.step_size else ""
    raise ShardpipeError(f"The state was saved with {differences}. {way_out}{why_not}.")


def _position(state: Mapping[str, Any]) -> Position:
    phase = whole_number("The state's phase", state.get("phase"), least=0)
    epoch = whole_number("The state's epoch", state.get("epoch"), least=phase)
    progress, segments = state.get("progress"), []
    if epoch > MAX_EPOCH:
        raise ShardpipeError(f"The state is damaged: its epoch is past {MAX_EPOCH:,}.")
    if not isinstance(progress, str) or progress.count(" ") > MAX_SEGMENTS:
        raise ShardpipeError(f"The state is damaged: its progress is {progress!r:.40}.")
    for text in progress.split():
        if not (segment := _SEGMENT.fullmatch(text)):
            raise ShardpipeError(f"The state is damaged: its progress has {text!r}.")
        segments.append(
            (
                Fraction(segment[1]),
                StepSize(tuple(map(int, segment[2].split(","))), int(segment[3] or 1)),
            )
        )
    steps, step_size = segments.pop() if segments else (Fraction(0), None)
    return Position(epoch, steps, step_size, tuple(segments), phase)
