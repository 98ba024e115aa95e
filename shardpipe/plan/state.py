"""A position in the training order, as the JSON that goes into checkpoints.

A state has it as two texts, the progress and the history.

The progress lists segments: "17@256 5/2@32x8" is 17 steps of 256 rows, then two and a half of eight
lanes of 32. The history has the rest. "2+800 @256 900:Xk3_a +1210" says that epoch 2 began at step
800, that steps of 256 rows led to a change at step 900, and that the present epoch began at 1,210.
Only the first two releases wrote that colon. A change by today's rules is "900=Xk3_a".

Many batch sizes that are in the same proportions as those before them are only a factor: "@*8".
"""

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.plan.draws import derive
from shardpipe.plan.position import Change, Position, Segments, StepSize

MAX_SEGMENTS = 10_000  # rescales in one epoch
MAX_SPELT_SIZES = 4  # more are written as a factor where they can be
DIGEST_LENGTH = 5  # characters, of an entry

_COUNT = "[1-9][0-9]{0,17}"
_NUMBER = f"(?:0|{_COUNT})"
_SIZES = rf"\*{_COUNT}|{_COUNT}(?:,{_COUNT})*"
_SEGMENT = re.compile(rf"({_NUMBER}(?:/{_COUNT})?)?@({_SIZES})(?:x({_COUNT}))?")
_EPOCH = re.compile(rf"({_NUMBER})?\+({_NUMBER})")
_CHANGE = re.compile(rf"({_COUNT})([:=])([\w-]{{{DIGEST_LENGTH}}})")


class _Sizes:
    """Writes or reads the step sizes of one text, in turn."""

    def __init__(self) -> None:
        self._proportions: tuple[int, ...] = ()  # of the last

    def spelt(self, step_size: StepSize) -> str:
        (sizes, lanes), before = step_size, self._proportions
        factor = self._note(sizes)
        is_factor = len(sizes) > MAX_SPELT_SIZES and before == self._proportions
        text = f"*{factor}" if is_factor else ",".join(map(str, sizes))
        return f"@{text}" + (f"x{lanes}" if lanes > 1 else "")

    def segments(self, segments: Segments) -> str:
        return " ".join(f"{steps}{self.spelt(step_size)}" for steps, step_size in segments)

    def read(self, match: re.Match[str]) -> StepSize:
        if not match[2].startswith("*"):
            sizes = tuple(map(int, match[2].split(",")))
        elif not (sizes := tuple(int(match[2][1:]) * size for size in self._proportions)):
            raise _damaged("progress", match[0])
        self._note(sizes)
        return StepSize(sizes, int(match[3] or 1))

    def _note(self, sizes: tuple[int, ...]) -> int:
        factor = math.gcd(*sizes)
        self._proportions = tuple(size // factor for size in sizes)
        return factor


def progress_text(segments: Segments) -> str:
    return _Sizes().segments(segments)


def read_progress(text: object) -> Segments:
    if not isinstance(text, str) or text.count(" ") > MAX_SEGMENTS:
        raise ShardpipeError(f"The state is damaged: its progress is {text!r:.40}.")
    segments, sizes = [], _Sizes()
    for word in text.split():
        if not (match := _SEGMENT.fullmatch(word)) or not match[1]:
            raise _damaged("progress", word)
        segments.append((Fraction(match[1]), sizes.read(match)))
    return tuple(segments)


def history_text(position: Position) -> str:
    """Empty in epoch 0, until a timeline's first change."""

    def words() -> Iterator[str]:
        epoch, step_size, sizes = 0, None, _Sizes()
        for change in position.changes:
            if change.epoch != epoch:
                epoch = change.epoch
                yield f"{epoch}+{change.first_step}"
            if change.segments:  # the steps of the last follow from the change's own
                yield sizes.segments(change.segments[:-1])
                if step_size != change.segments[-1][1]:
                    step_size = change.segments[-1][1]
                    yield sizes.spelt(step_size)
            yield f"{change.step}{':' if change.first_rules else '='}{change.digest}"
        if position.epoch != epoch and position.first_step is not None:
            yield f"+{position.first_step}"

    return " ".join(filter(None, words()))


def read_history(text: str, present: int) -> tuple[int | None, tuple[Change, ...]]:
    """The first step of the `present` epoch, if it is known, and the changes."""
    epoch = first_step = step = 0
    step_size, segments, changes, sizes = None, [], [], _Sizes()
    for word in text.split():
        if match := _EPOCH.fullmatch(word):
            epoch, first_step = int(match[1] or present), int(match[2])
            step = first_step
        elif (match := _SEGMENT.fullmatch(word)) and match[1]:
            segments.append((Fraction(match[1]), sizes.read(match)))
            step += int(segments[-1][0])
        elif match:
            step_size = sizes.read(match)
        elif (match := _CHANGE.fullmatch(word)) and (step_size or int(match[1]) <= step):
            if step_size and int(match[1]) > step:
                segments.append((Fraction(int(match[1]) - step), step_size))
            run = epoch, first_step, tuple(segments)
            changes.append(Change(int(match[1]), match[3], *run, first_rules=match[2] == ":"))
            step, segments = max(step, int(match[1])), []
        else:
            raise _damaged("history", word)
    epochs = [*(change.epoch for change in changes), epoch, present]
    in_order = epochs == sorted(epochs) and all(a.step < b.step for a, b in pairwise(changes))
    if not in_order or (changes and epoch != present):
        raise _damaged("history", text)
    return first_step if epoch == present else None, tuple(changes)


def _damaged(what: str, word: str) -> ShardpipeError:
    return ShardpipeError(f"The state is damaged: its {what} has {word!r:.80}.")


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


def differing_keys(saved: Identity, ours: Identity) -> list[str]:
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


def explain_mismatch(saved: Identity, ours: Identity) -> str:
    """A sentence on what differs."""
    differences = "; ".join(
        f"another {_MEANINGS.get(name, name)} ({saved.get(name)!r}, here {ours[name]!r})"
        for name in differing_keys(saved, ours)
    )
    return f"The state was saved with {differences}."
