"""What `stream.report()` returns, and `shardpipe inspect` prints."""

from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, printable, whole_number
from shardpipe.inspection import lookup, text
from shardpipe.inspection.dry_run import DryRun, PackedRun, TrainRun, ValRun
from shardpipe.inspection.page import ShownStep, render_page
from shardpipe.inspection.summary import summarize, summarize_timeline
from shardpipe.inspection.thumbnails import make_sheets, pick_step, pick_worst
from shardpipe.plan.position import Position
from shardpipe.schedule.schedule import Topology
from shardpipe.schedule.source import PlannedSource, TrainSource, ValSource
from shardpipe.storage.address import Location, as_path, redact
from shardpipe.storage.files import atomic_write
from shardpipe.storage.reader import Reader

NOTEBOOK_THUMBNAILS = 6


class Report:
    """What a stream does on all ranks, worked out from the index through the real plan.

    `stream.report()` returns one. Print it for the summary that `shardpipe inspect` gives. In a
    notebook it shows as the HTML page.

    ```python
    report = stream.report()
    keys = [batch["keys"] for batch in report.step(11)["batches"]]
    report.html("report.html", step=11)
    ```

    It describes the epoch that the stream's next batch is in. With a `Timeline`, it is of the entry
    in force, as if that lasted to the epoch's end.
    """

    def __init__(self, runs: "DryRuns", code: str, new_reader: Callable[[], Reader]) -> None:
        self._runs, self._code, self._new_reader = runs, code, new_reader

    def __repr__(self) -> str:
        return "\n".join(map(printable, text.summary_lines(self.summary)))

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles stay out of the notebook."""
        document = escape(self.html(thumbnails=NOTEBOOK_THUMBNAILS))
        return f'<iframe sandbox srcdoc="{document}" style="width:100%;height:720px"></iframe>'

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The JSON of `shardpipe inspect --json`: buckets, steps, what is left out, and advice."""
        timeline = summarize_timeline(self._runs.source)
        present = summarize(self._runs.present, self._runs.budget)
        return {"stream": self._code, **present, **timeline}

    def step(self, step: int) -> dict[str, Any]:
        """The keys of every rank's batches in a global step, as `Loader.step` counts them.

        Args:
            step: Its number, from 0 across all epochs. For a step before the stream's epoch, or
                before a rescale in it, the answer holds only if the run always had its present
                global batch size.

        Returns:
            A dict with `step`, `epoch`, `step_in_epoch` and `batches`. Each batch has `rank`,
                `bucket`, `keys`, `shards` and `valid`, in a `Mix` also `sources`, and under
                `Packs` each row's `packs` and `lengths`.
        """
        step = whole_number("step", step, least=0)
        return {"stream": self._code, **lookup.step_report(self._runs.at(step), step)}

    def html(
        self, path: Location | None = None, *, step: int | None = None, thumbnails: int = 12
    ) -> str:
        """A self-contained HTML page, with histograms, one step's images and the worst crops.

        Args:
            path: A local `.html` file to write the page to, as well as returning it.
            step: The step whose images are shown. Default: the stream's next.
            thumbnails: How many are shown for each bucket. With 0, no shard is read.
        """
        target = None if path is None else page_path(path)
        thumbnails = whole_number("thumbnails", thumbnails, least=0)
        step = self._runs.next_step if step is None else whole_number("step", step, least=0)
        report, run = self.summary, self._runs.present
        shown, worst, batches = self._runs.at(step), {}, {}
        if chosen := pick_worst(run, thumbnails):
            with closing(self._new_reader()) as reader:
                worst = make_sheets(run, chosen, reader)
                batches = make_sheets(shown, pick_step(shown, step, thumbnails), reader)
        document = render_page(run, report, worst, ShownStep(step, batches))
        if target:
            with atomic_write(target) as file:
                file.write(document)
        return document.decode()


class DryRuns:
    """The dry runs of one stream, from where it stands.

    `budget` is the one that the batch sizes of buckets by length came from, if that is known.
    """

    def __init__(
        self,
        source: PlannedSource,
        recipe: Recipe,
        world_size: int,
        position: Position,
        budget: int | None = None,
    ) -> None:
        self.budget = budget
        self.source, self._recipe, self._world_size = source, recipe, world_size
        self._position, self.next_step = position, int(position.steps)
        if isinstance(source, TrainSource):
            self._schedule = source.schedule(Topology(0, world_size))
            self._position = self._schedule.after(self._schedule.counted(position), 0)
            self.next_step = self._position.step

    @cached_property
    def present(self) -> DryRun:
        """The whole of the present epoch, or from a timeline's change on, at this batch size."""
        if isinstance(self.source, ValSource):
            return ValRun(self.source, self._world_size, self._recipe)
        return self._train_run(self._position._replace(earlier=()))

    def at(self, step: int) -> DryRun:
        """Steps before the present segment are those of a run that always had this batch size."""
        if isinstance(self.source, ValSource):
            if step not in self.present.steps:
                raise ShardpipeError(f"The pass has {len(self.present.steps):,} steps, from 0.")
            return self.present
        start = self._position._replace(steps=Position().steps, step_size=None)
        start = start if start.step <= step else Position(first_step=0)
        batches = (step - start.step) * self._schedule.batches_per_step
        return self._train_run(self._schedule.after(start, batches))

    def _train_run(self, position: Position) -> TrainRun:
        sizes = self.source.batch_sizes_of(self._schedule.at(position).selection)
        kind = PackedRun if self.source.selection.grouping.budget else TrainRun
        return kind(self._schedule, position, self._recipe, sizes)


def page_path(path: Location) -> Path:
    name = as_path("path", path)
    if "://" in name:
        raise ShardpipeError("The page is a local file, not a URL. Copy it there afterwards.")
    if not name.lower().endswith((".html", ".htm")):
        raise ShardpipeError(f"A page's name ends in .html, and {redact(name)} does not.")
    return Path(name).expanduser()
