"""A position as the two texts of a state. docs/order.md describes them.

The progress lists segments: "17@256 5/2@32x8" is 17 steps of 256 rows, then two and a half of eight
lanes of 32. The history has the rest. "2+800 @256 900:Xk3_a +1210" says that epoch 2 began at step
800, that steps of 256 rows led to a change at step 900, and that the present epoch began at 1,210.
Only the first two releases wrote that colon. A change by today's rules is "900=Xk3_a".

Many batch sizes that are in the same proportions as those before them are only a factor: "@*8".
"""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

from shardpipe.errors import ShardpipeError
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
