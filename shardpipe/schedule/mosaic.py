"""Training jobs under `Mosaic`, which also hold the partners that are rows of other batches."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from shardpipe.crops import Crop
from shardpipe.crops.mosaic import Mosaic, group_of
from shardpipe.job import Job
from shardpipe.plan.position import Position
from shardpipe.schedule.schedule import TrainSchedule


class MosaicSchedule(TrainSchedule):
    """Partners are neighbours in the plan's batch, so every topology has the same."""

    def __init__(self, mosaic: Mosaic, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mosaic = mosaic

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        job = super().job(position, spares)
        if spares or not self._mosaic.is_open(position.epoch):
            return job
        count, (_, part, parts) = len(job.rows), self._locate(position)
        own = range(part * count, (part + 1) * count)
        groups = [group_of(slot, parts * count) for slot in own]
        pairs = zip(groups, job.rows.seeds, strict=True)
        used = {group for group, seed in pairs if self._mosaic.has_partners(seed)}
        slots = [*own, *sorted({slot for group in used for slot in group}.difference(own))]
        if len(slots) > count:
            batches, lane, _ = self._whole_step(position)
            visits = batches[lane].samples[slots]
            rows = self.rows(visits % len(self.selection), self.seeds(position, visits))
            job = job._replace(rows=rows)
        numbers = {slot: number for number, slot in enumerate(slots)}
        members = {group: tuple(numbers[slot] for slot in group) for group in used}
        return job._replace(groups=[members.get(group, ()) for group in groups])


def schedule_for(crop: Crop) -> Callable[..., TrainSchedule]:
    """What makes the training schedules of a stream with this crop."""
    return partial(MosaicSchedule, crop) if isinstance(crop, Mosaic) else TrainSchedule
