"""The finite, unshuffled stream."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError, one_of
from shardpipe.plan import state
from shardpipe.plan.state import Identity, Position, StepSize
from shardpipe.schedule.schedule import ValSchedule
from shardpipe.stream.base import Stream
from shardpipe.stream.guard import refuse_batching
from shardpipe.stream.topology import Topology


@dataclass(eq=False, repr=False, kw_only=True)
class ValStream(Stream):
    """One pass over this rank's stretch of the data, in stored order.

    Over all ranks, the valid rows hold every sample once, in its nearest bucket. All ranks get the
    same number of batches. docs/streams.md describes the arguments and the batches.
    """

    resume: bool = False

    def __post_init__(self, group: Any) -> None:
        one_of("resume", self.resume, True, False)
        super().__post_init__(group)
        self._loop: object = None  # with `resume`, the latest loop, which alone moves the position

    @property
    def steps_per_epoch(self) -> int:
        return len(self)

    @property
    def batches_per_step(self) -> int:
        return 1

    def __len__(self) -> int:
        return self._schedule().length(Position())

    def state_dict(self) -> dict[str, Any]:
        """The data's identity and, with `resume=True`, how far the present pass has come."""
        return state.save(self._identity(), self._position)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        """Check that a state is of this data and, with `resume=True`, go on with its pass."""
        position = state.load(state_dict, self._identity(), new_phase)
        if self.resume:
            self._check_position(position)
            self._position, self._loop = Position(0, position.steps, position.step_size), None

    def __iter__(self) -> Iterator[Any]:
        refuse_batching()
        worker = get_worker_info()
        return self._batches(*((worker.id, worker.num_workers) if worker else (0, 1)))

    def _batches(self, first: int, stride: int) -> Iterator[Any]:
        if self.resume and get_worker_info():
            raise ShardpipeError(
                "A DataLoader's workers cannot tell their parent how far they got, so resume=True "
                "cannot work in them. Use shardpipe.Loader(stream, num_workers=...)."
            )
        loop, position = self._begin()
        position = Position(0, position.steps + first)
        while position.epoch == 0 and position.steps < len(self):  # again for a new transform
            schedule, revision = self._schedule(), self._revision
            with closing(self._make(schedule.positions(position, stride))) as batches:
                while position.epoch == 0 and revision == self._revision:
                    self._check_loop(loop)
                    batch = next(batches)
                    position = schedule.after(position, stride)
                    self._record(position)
                    yield batch

    def _begin(self) -> tuple[object, Position]:
        """A token for a new loop, and where that starts."""
        self._check_position(self._position)  # again: the process group may be new
        self._loop = object() if self.resume else None
        return self._loop, Position(0, self._position.steps)

    def _check_position(self, position: Position) -> None:
        _, steps, step_size, earlier, _ = position
        if steps and step_size and step_size != self._step_size():
            raise ShardpipeError(
                f"The state is part-way through a pass with {_spelt(step_size)}, and this run has "
                f"{_spelt(self._step_size())}. Each rank reads a stretch of its own, so a pass resumes "
                "only as it began. To start it over, load no state."
            )
        if earlier or steps.denominator > 1 or steps >= len(self):
            raise ShardpipeError(f"The state is damaged: its pass has no step {steps}.")

    def _check_loop(self, loop: object) -> None:
        if loop is not self._loop:
            raise ShardpipeError(
                "Another loop, or a loaded state, has moved this validation pass while a loop over "
                "it was under way. With resume=True, give a nested loop a stream of its own."
            )

    def _record(self, position: Position, ended: bool = False) -> None:
        """Called with the position after each batch that is handed over."""
        if self.resume:
            over = ended or position.epoch > 0
            self._position = Position() if over else position._replace(step_size=self._step_size())

    def _step_size(self) -> StepSize:
        return StepSize(self._batch_sizes, self._placement.topology().world_size)

    def _identity(self) -> Identity:
        return {"stream": "validation", **super()._identity()}

    def _new_schedule(self, topology: Topology) -> ValSchedule:
        return ValSchedule(self._selection, topology, self._batch_sizes)


def _spelt(step_size: StepSize) -> str:
    return f"batch_size={','.join(map(str, step_size.sizes))} and world_size={step_size.lanes}"
