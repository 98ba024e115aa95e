"""A position in the training order, as the JSON that goes into checkpoints."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.plan.draws import derive
from shardpipe.plan.position import Position
from shardpipe.plan.progress import history_text, progress_text, read_history, read_progress

FORMATS = 1, 2, 3  # 2 added the history; 3 moved a mix's weights, and added "=" to the history
PLAN_VERSION = 1
MAX_EPOCH = 10**15

Identity = Mapping[str, int | str]  # all that the order depends on, bar the step size
DATA = "dataset", "samples", "selection", "mix"  # the part of it that a timeline can change

_IN_A_MIX = " an epoch, "
_MEANINGS = {
    "stream": "kind of stream",
    "samples": "number of samples",
    "selection": "choice of samples, repeats or picture (see the view, and fields=)",
    "buckets": "bucket set",
    "mix": "set of weights or epoch_size",
}


def save(identity: Identity, position: Position) -> dict[str, Any]:
    """Every state has the same keys, or `torch.distributed.checkpoint` could not load one into
    another's stream. So a mix's weights and the history follow the selection's digest.

    The format is the lowest that holds it.
    """
    position = position.before_change()
    history, progress = history_text(position), progress_text(position.segments)
    selection, version = identity["selection"], 2 if history or "*" in progress else 1
    if mix := identity.get("mix"):
        selection = f"{selection}/{str(mix).replace(_IN_A_MIX, '/')}"
    return {
        "format": 3 if mix or "=" in history else version,
        "plan": PLAN_VERSION,
        **{name: value for name, value in identity.items() if name != "mix"},
        "selection": f"{selection} {history}".rstrip(),
        "phase": position.phase,
        "epoch": position.epoch,
        "progress": progress,
    }


def read(state: object) -> tuple[Identity, Position]:
    """The two halves of a saved state."""
    if not isinstance(state, Mapping) or not {"format", "plan"} <= state.keys():
        raise ShardpipeError("This is not a shardpipe state. Pass what state_dict() returned.")
    if state["format"] not in FORMATS or state["plan"] != PLAN_VERSION:
        raise ShardpipeError(
            f"The state has format {state['format']!r} and plan {state['plan']!r}; this release "
            f"knows formats up to {FORMATS[-1]} and plan {PLAN_VERSION}. Upgrade shardpipe."
        )
    phase = whole_number("The state's phase", state.get("phase"), least=0)
    epoch = whole_number("The state's epoch", state.get("epoch"), least=phase)
    if epoch > MAX_EPOCH:
        raise ShardpipeError(f"The state is damaged: its epoch is past {MAX_EPOCH:,}.")
    segments = read_progress(state.get("progress"))
    selection, _, history = str(state.get("selection")).partition(" ")
    first_step, changes = read_history(history, epoch)
    if any(change.epoch < phase for change in changes):
        raise ShardpipeError("The state is damaged: its history begins before its phase.")
    steps, step_size = segments[-1] if segments else (Fraction(0), None)
    position = Position(epoch, steps, step_size, segments[:-1], phase, first_step, changes)
    selection, _, weights = selection.partition("/")
    mix = {"mix": weights.replace("/", _IN_A_MIX)} if weights else {}
    return {**state, "selection": selection, **mix}, position


def mix_text(quotas: list[int]) -> str:
    """The weights and the epoch's size of a mix, for its identity."""
    return f"{sum(quotas)}{_IN_A_MIX}{derive(*quotas):016x}"


def differing(saved: Identity, ours: Identity) -> list[str]:
    """The parts of an identity that differ, without those that merely follow from others."""
    names = [name for name in ours if saved.get(name) != ours[name]]
    # Formats 1 and 2 had a key for the weights, which a distributed checkpoint now leaves behind.
    if "mix" in names and "mix" not in saved and saved["format"] != 3:
        names.remove("mix")
    if "stream" in names:
        return ["stream"]
    if "selection" in names and {"dataset", "buckets"} & set(names):
        names.remove("selection")
    return names


def mismatch(saved: Identity, ours: Identity) -> str:
    """A sentence on what differs."""
    differences = "; ".join(
        f"another {_MEANINGS.get(name, name)} ({saved.get(name)!r}, here {ours[name]!r})"
        for name in differing(saved, ours)
    )
    return f"The state was saved with {differences}."
