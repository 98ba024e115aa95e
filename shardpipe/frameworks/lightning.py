"""Loaders in Lightning, with a resume that goes on at the very next batch."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from torch.torch_version import TorchVersion

from shardpipe.errors import ShardpipeError
from shardpipe.frameworks.batches import TrainerEpochs, check_loader, epoch_lengths
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

# Lightning comes as two packages, which refuse each other's classes. `trainer` checks the choice.
if (
    TYPE_CHECKING
    or "lightning" in sys.modules
    or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
):
    import lightning
else:
    import pytorch_lightning as lightning

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):
    """A `LightningDataModule` that keeps the training loader's position in every checkpoint.

    ```python
    data = DataModule(Loader(TrainStream(...)), Loader(ValStream(...)))
    trainer.fit(module, datamodule=data, ckpt_path="last")
    ```

    A resumed run continues with the very next batch. Lightning saves the state of a bare loader
    too, but does not restore it from the end of an epoch, nor after a scheduler has asked for
    `estimated_stepping_batches`. The streams take the trainer's data-parallel rank. The trainer's
    epochs end with the stream's, also where their lengths vary: under `Packs`, along a `Timeline`
    and after a resume on other ranks.

    Args:
        train: A `Loader` of a `TrainStream`.
        val: A `Loader` of a `ValStream`, or None for no validation. Use `Means` for its metrics.

    It needs the `lightning` extra. For the standalone `pytorch_lightning`, import that package, and
    not `lightning`, before this module.

    - `max_steps`, sanity validation, `val_check_interval`, `accumulate_grad_batches` and
      `overfit_batches` work as usual.
    - Your module masks padding rows and rejected rows with `valid`. If a `batch_transform` drops
      `valid`, they are left out before it runs, and a training batch with no other row is replaced
      by another. Such a function must not reject rows itself: do that in `transform`.
    - Validation on several ranks needs `valid`.
    - A checkpoint that is saved on an exception resumes with the interrupted batch.
    - With `limit_train_batches`, each Lightning epoch continues where the last one stopped, so all
      samples are still used.
    - When you `log` an epoch's value from a step, pass `batch_size=len(batch["valid"])`.
    """

    def __init__(self, train: Loader, val: Loader | None = None) -> None:
        super().__init__()
        self._train = check_loader("train", train, TrainStream)
        self._val = None if val is None else check_loader("val", val, ValStream)
        self._start: dict[str, Any] | None = None  # of every epoch, under `overfit_batches`
        self._stateful: Loader | _TrainEpochs = self._train
        if val is not None:  # Lightning validates if, and only if, this hook is overridden
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]

    def __iter__(self) -> NoReturn:
        """A Trainer takes the other package's DataModule for a loader."""
        raise _wrong_package_error()

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
        if packages & {"lightning", "pytorch_lightning"} - {lightning.__name__}:
            raise _wrong_package_error()
        self._trainer = trainer

    def train_dataloader(self) -> TrainerEpochs:
        self._follow_trainer()
        callbacks = self.trainer.callbacks
        if not any(isinstance(callback, _EpochLengths) for callback in callbacks):
            callbacks.insert(0, _EpochLengths())  # before a progress bar reads the length
        self._stateful = epochs = _TrainEpochs(self._train, self.trainer, self._start)
        return epochs

    def state_dict(self) -> dict[str, Any]:
        return self._stateful.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if TorchVersion(lightning.__version__) < "2.5":
            raise ShardpipeError(
                f"Lightning {lightning.__version__} can take one step too many after a resume. "
                "Install shardpipe's lightning extra, which asks for a release that does not."
            )
        self._follow_trainer()
        self._stateful.load_state_dict(state_dict)

    def teardown(self, stage: str) -> None:
        self._train.close()
        if self._val is not None:
            self._val.close()

    def _follow_trainer(self) -> None:
        """As late as this, since a strategy makes its mesh inside `fit`."""
        if (trainer := self.trainer) is None:
            return
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        for loader in self._train, self._val:
            if loader is not None:
                cursor_of(loader.stream).ranks.follow_trainer(place["rank"], place["num_replicas"])
        if not trainer.overfit_batches:
            self._start = None
        elif self._start is None:
            self._start = self._train.state_dict()

    def _val_dataloader(self) -> TrainerEpochs:
        self._follow_trainer()
        assert self._val is not None
        return TrainerEpochs(self._val, self._val_batches)

    def _val_batches(self) -> int:
        trainer = self.trainer
        if trainer.sanity_checking:
            return int(trainer.num_sanity_val_batches[0])
        return int(trainer.num_val_batches[0])


class _TrainEpochs(TrainerEpochs):
    """The training epochs, with a state, or Lightning would warn that they cannot be resumed."""

    def __init__(
        self, loader: Loader, trainer: lightning.Trainer, start: dict[str, Any] | None
    ) -> None:
        super().__init__(loader, self._left)
        self._trainer, self._start = trainer, start
        self._progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._before: dict[int, dict[str, Any]] = {}  # the last batch, by the steps done until then

    def __iter__(self) -> Iterator[Any]:
        if self._start:
            self.loader.load_state_dict(self._start)
            self.loader.skip(self._progress.current.ready)
        self._mark()
        for batch in super().__iter__():
            yield batch
            self._mark()

    def state_dict(self) -> dict[str, Any]:
        """If an exception cut a step short, Lightning will run it again, and needs its batch."""
        return self._before.get(self._progress.total.processed) or self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before = {}
        self.loader.load_state_dict(state_dict)

    def end_with_stream(self) -> None:
        """Make Lightning's count of this epoch's batches, and of those done, fit the stream's."""
        trainer, done = self._trainer, self._progress.current
        limit = trainer.limit_train_batches
        if self._start or not (isinstance(limit, float) and limit == 1):
            return
        length = left = next(epoch_lengths(self.loader))
        if trainer.fit_loop.restarting and done.processed:
            length = max(left, len(self.loader))
            has_ended = not self.loader.state_dict()["progress"]
            shift = (length if has_ended else length - left) - done.processed
            for name in "ready", "started", "processed", "completed":
                setattr(done, name, max(0, getattr(done, name) + shift))
        if length != self.length:
            loop: Any = trainer.fit_loop
            self.length = loop.max_batches = loop._data_fetcher.length = length
            loop._combined_loader.limits = length
            if isinstance(interval := trainer.val_check_interval, float):
                trainer.val_check_batch = max(1, int(length * interval))

    def _mark(self) -> None:
        self._before = {self._progress.total.processed: self.loader.state_dict()}

    def _left(self) -> int:
        # 0 where `max_steps` makes Lightning enter a finished epoch once more after a resume.
        return int(self._trainer.num_training_batches - self._progress.current.ready)


class _EpochLengths(lightning.Callback):
    """Lightning asks for an epoch's length once, and resumes by its count of batches."""

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if isinstance(epochs := trainer.train_dataloader, _TrainEpochs):
            epochs.end_with_stream()

    on_train_epoch_start = on_train_start  # which is not called for a resumed epoch


def _wrong_package_error() -> ShardpipeError:
    return ShardpipeError(
        f"This DataModule is for a Trainer of {lightning.__name__}, and Lightning's two packages "
        "do not mix. Import only one of lightning and pytorch_lightning, and do so before "
        "shardpipe.frameworks.lightning."
    )
