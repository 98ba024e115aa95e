"""A position as the two texts of a state. docs/order.md describes them.

The progress lists segments: "17@256 5/2@32x8" is 17 steps of 256 rows, then two and a half of eight
lanes of 32. The history has the rest. "2+800 @256 900:Xk3_a +1210" says that epoch 2 began at step
800, that steps of 256 rows led to a change at step 900, and that the present epoch began at 1,210.
"""

import re
from collections.abc import Iterator
from fractions import Fraction

from shardpipe.errors import ShardpipeError
from shardpipe.plan.position import Change, Position, Segments, StepSize

MAX_SEGMENTS = 10_000  # rescales in one epoch
DIGEST_LENGTH = 5  # characters, of an entry

_COUNT = "[1-9][0-9]{0,17}"
_NUMBER = f"(?:0|{_COUNT})"
_SEGMENT = re.compile(rf"({_NUMBER}(?:/{_COUNT})?)?@({_COUNT}(?:,{_COUNT})*)(?:x({_COUNT}))?")
_EPOCH = re.compile(rf"({_NUMBER})?\+({_NUMBER})")
_CHANGE = re.compile(rf"({_COUNT}):([\w-]{{{DIGEST_LENGTH}}})")


def progress_text(segments: Segments) -> str:
    return " ".join(f"{steps}{_spelt(step_size)}" for steps, step_size in segments)


def read_progress(text: object) -> Segments:
    segments = []
    for word in _words("progress", text):
        if not (match := _SEGMENT.fullmatch(word)) or not match[1]:
            raise _damaged("progress", word)
        segments.append((Fraction(match[1]), _step_size(match)))
    return tuple(segments)


def history_text(position: Position) -> str:
    """Empty in epoch 0, until a timeline's first change."""

    def words() -> Iterator[str]:
        epoch, step_size = 0, None
        for change in position.changes:
            if change.epoch != epoch:
                epoch = change.epoch
                yield f"{epoch}+{change.first_step}"
            if change.segments:  # the steps of the last follow from the change's own
                yield progress_text(change.segments[:-1])
                if step_size != change.segments[-1][1]:
                    step_size = change.segments[-1][1]
                    yield _spelt(step_size)
            yield f"{change.step}:{change.digest}"
        if position.epoch != epoch and position.first_step is not None:
            yield f"+{position.first_step}"

    return " ".join(filter(None, words()))


def read_history(text: str, present: int) -> tuple[int | None, tuple[Change, ...]]:
    """The first step of the `present` epoch, if it is known, and the changes."""
    epoch = first_step = step = 0
    step_size, segments, changes = None, [], []
    for word in _words("history", text):
        if match := _EPOCH.fullmatch(word):
            epoch, first_step = int(match[1] or present), int(match[2])
            step = first_step
        elif (match := _SEGMENT.fullmatch(word)) and match[1]:
            segments.append((Fraction(match[1]), _step_size(match)))
            step += int(segments[-1][0])
        elif match:
            step_size = _step_size(match)
        elif (match := _CHANGE.fullmatch(word)) and (step_size or int(match[1]) <= step):
            if step_size and int(match[1]) > step:
                segments.append((Fraction(int(match[1]) - step), step_size))
            changes.append(Change(int(match[1]), match[2], epoch, first_step, tuple(segments)))
            step, segments = max(step, int(match[1])), []
        else:
            raise _damaged("history", word)
    epochs = [*(change.epoch for change in changes), epoch, present]
    if epochs != sorted(epochs) or (changes and epoch != present):
        raise _damaged("history", text)
    return first_step if epoch == present else None, tuple(changes)


def _spelt(step_size: StepSize) -> str:
    sizes, lanes = step_size
    return f"@{','.join(map(str, sizes))}" + (f"x{lanes}" if lanes > 1 else "")


def _step_size(match: re.Match[str]) -> StepSize:
    return StepSize(tuple(map(int, match[2].split(","))), int(match[3] or 1))


def _words(what: str, text: object) -> list[str]:
    if not isinstance(text, str) or text.count(" ") > MAX_SEGMENTS:
        raise ShardpipeError(f"The state is damaged: its {what} is {text!r:.40}.")
    return text.split()


def _damaged(what: str, word: str) -> ShardpipeError:
    return ShardpipeError(f"The state is damaged: its {what} has {word!r:.80}.")
