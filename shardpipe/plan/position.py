"""How much of the training order all ranks together have handed over."""

from fractions import Fraction
from typing import NamedTuple


class StepSize(NamedTuple):
    """What a step is made of: `lanes` batches, each with a bucket of its own."""

    sizes: tuple[int, ...]  # the rows of such a batch: one number, or one for each tier
    lanes: int = 1  # over 1 only with sync_buckets=False


Segments = tuple[tuple[Fraction, StepSize], ...]  # each with the steps that were taken of it


class Change(NamedTuple):
    """How a run came to an entry of its timeline. The entry's order follows from these alone."""

    step: int
    digest: str  # of the entry's data
    epoch: int
    first_step: int  # of that epoch
    segments: Segments  # that the entry before ran in that epoch
    first_rules: bool = False  # whether one of the first two releases made it: see ledger.py


class Position(NamedTuple):
    """A place in the order. It says nothing of any topology."""

    epoch: int = 0
    steps: Fraction = Fraction(0)  # of the present segment; a fraction between accumulated batches
    step_size: StepSize | None = None  # of the present segment; None at the start of an epoch
    earlier: Segments = ()  # of this epoch and entry, which a rescale cut short
    phase: int = 0  # the epoch at which this data and these buckets came in
    first_step: int | None = None  # of this epoch, counted over the run; None if that is not known
    changes: tuple[Change, ...] = ()

    @property
    def step(self) -> int:
        """The steps that the run has completed. One that a rescale cut short does not count."""
        assert self.first_step is not None
        begun = max([self.first_step, *(change.step for change in self.changes[-1:])])
        return begun + sum(int(steps) for steps, _ in self.segments)

    @property
    def steps_begun(self) -> int:
        """The same, and one more if a part of the next has been handed over."""
        fractions = [steps % 1 for steps, _ in self.segments if steps]
        return self.step + any(fractions[-1:])

    @property
    def segments(self) -> Segments:
        """Those of this epoch and entry, the present one included."""
        return (*self.earlier, (self.steps, self.step_size)) if self.step_size else self.earlier

    def segment_start(self) -> "Position":
        """With only what one entry's plan depends on."""
        return Position(self.epoch, earlier=self.earlier, phase=self.phase)

    def at_start(self, epoch: int, first_step: int | None) -> "Position":
        """The start of an epoch, or of an entry's part of it, in the same run."""
        return Position(epoch, phase=self.phase, first_step=first_step, changes=self.changes)

    def before_change(self) -> "Position":
        """If an entry begins just here, the same place as the end of the entry before it.

        That is what a state holds, so that this entry may still be replaced.
        """
        if not self.changes or self.segments or self.changes[-1].step != self.step:
            return self
        _, _, epoch, first_step, segments, _ = self.changes[-1]
        start = self._replace(changes=self.changes[:-1]).at_start(epoch, first_step)
        if not segments:
            return start
        steps, step_size = segments[-1]
        return start._replace(steps=steps, step_size=step_size, earlier=segments[:-1])
