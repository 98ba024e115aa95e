"""How many workers a `Loader` starts when it is not told, and the memory that they may take."""

import math
import resource
from dataclasses import replace

from shardpipe import machine
from shardpipe.crops import Crop
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, log
from shardpipe.plan.position import Position
from shardpipe.runtime.executors import RunSettings
from shardpipe.runtime.jobs import Counters
from shardpipe.runtime.memory import job_bytes
from shardpipe.stream.cursor import Cursor

MEMORY_SHARE = 4  # workers and their batches take this fraction of the rank's memory at most
FORKED_BYTES, SPAWNED_BYTES = 32 << 20, 256 << 20  # a worker's own, before it has a batch
FILES_FOR_A_WORKER = 32  # of the trainer's limit: its pipes and slabs, with room left for shards

FEW_WORKERS = 4  # that training gets however small its data
SAMPLES_FOR_A_WORKER = 32  # of the data, for each beyond those

FEW_CORES = 2  # that threads keep busy as well as workers do, unless there is a transform
SAMPLE_SECONDS = 0.004  # the work that a sample is taken for until some have been timed
MIN_PASS_SECONDS = 1.0  # of work; less is done on threads
FORK_SECONDS = 0.015  # to start and end one worker


class RunPolicy:
    """Gives the settings of a loader's next pipeline. This one keeps to those that it was given."""

    def __init__(self, asked: RunSettings) -> None:
        self.asked = asked
        self.why_no_workers: str | None = None  # if they would have helped

    def settings(
        self, cursor: Cursor, position: Position, most: int | None, counters: Counters
    ) -> RunSettings:
        """For the batches from a position, which are `most` at most."""
        return self.asked

    def give_up_workers(self, reason: str) -> None:
        """Workers that had a `snapshot` have failed, where threads have not."""
        self.why_no_workers = reason
        log.info(f"shardpipe validates without workers. {reason}")


class DefaultWorkers(RunPolicy):
    """One worker for each of the rank's cores, as far as there is work and memory for them."""

    def settings(
        self, cursor: Cursor, position: Position, most: int | None, counters: Counters
    ) -> RunSettings:
        recipe, asked = cursor.recipe, self.asked
        if not has_work(recipe):
            return asked
        if not (method := machine.safe_start_method(asked.start_method)):
            return asked
        if not cursor.endless:
            return self._for_pass(cursor, position, most, counters) if method == "fork" else asked
        schedule = cursor.schedule()
        wanted = max(FEW_WORKERS, len(schedule.selection) // SAMPLES_FOR_A_WORKER)
        first = schedule.job(schedule.after(position, 0))  # a loaded one may be of another size
        return self._fitted(wanted, job_bytes(first, cursor.recipe, counters.largest_sent), method)

    def _for_pass(
        self, cursor: Cursor, position: Position, most: int | None, counters: Counters
    ) -> RunSettings:
        """Workers for one validation pass, if they earn their start and change no result."""
        cores, functions = machine.rank_cores(), _user_functions(cursor.recipe)
        if self.why_no_workers or cores <= (1 if functions else FEW_CORES):
            return self.asked
        schedule = cursor.schedule()
        batches = min(cursor.epoch_length() - int(position.steps), most or math.inf)
        share = batches / cursor.epoch_length() / schedule.topology.world_size
        each = counters.work_seconds / counters.rows if counters.rows else SAMPLE_SECONDS
        seconds = each * share * len(schedule.selection)
        if seconds < MIN_PASS_SECONDS or batches < 2:
            return self.asked
        from shardpipe.runtime.workers.snapshot import Snapshot

        try:
            snapshot = Snapshot(functions)
        except ShardpipeError as error:
            self.give_up_workers(str(error))
            return self.asked
        # They start one after another, so with n the pass takes seconds / n + n * FORK_SECONDS.
        wanted = int(min(batches, math.sqrt(seconds / FORK_SECONDS)))
        batch_bytes = job_bytes(
            cursor.schedule().job(position), cursor.recipe, counters.largest_sent
        )
        return replace(self._fitted(wanted, batch_bytes, "fork"), snapshot=snapshot)

    def _fitted(self, wanted: int, batch: int, method: str) -> RunSettings:
        """As many of the wanted workers as the machine has room for, each with one batch."""
        memory = machine.rank_memory() // MEMORY_SHARE
        own = FORKED_BYTES if method == "fork" else SPAWNED_BYTES
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        by_files = wanted if files < 0 else max(FEW_WORKERS, files // FILES_FOR_A_WORKER)
        workers = max(1, min(wanted, machine.rank_cores(), by_files, memory // (own + batch)))
        return replace(self.asked, workers=workers, memory=max(0, memory - workers * own))


def has_work(recipe: Recipe) -> bool:
    """Whether a worker would do more than read. Bare bytes are sooner read than sent."""
    return bool(recipe.decode or recipe.transform or recipe.batch_transform)


def _user_functions(recipe: Recipe) -> list[object]:
    """The transforms, and those that fields were given."""
    arguments = (value for field in recipe.fields.values() for value in vars(field).values())
    functions = recipe.transform, recipe.batch_transform, *arguments
    return [f for f in functions if callable(f) and not isinstance(f, Crop)]
