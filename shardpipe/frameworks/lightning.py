"""Loaders in Lightning, with a resume that goes on at the very next batch."""

from collections.abc import Iterator
from typing import Any

import lightning
from torch.torch_version import TorchVersion

from shardpipe.errors import warn
from shardpipe.frameworks.epochs import Epochs, checked_loader
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):
    """A LightningDataModule that keeps the training loader's position in every checkpoint.

        data = DataModule(Loader(TrainStream(...)), Loader(ValStream(...)))
        trainer.fit(module, datamodule=data, ckpt_path="last")

    A resume goes on at the very next batch. Lightning saves the state of a bare loader too, but
    does not restore it from the end of an epoch, nor after a scheduler has asked for
    `estimated_stepping_batches`.

    Args:
        train: A `Loader` of a `TrainStream`.
        val: A `Loader` of a `ValStream`, or None for no validation. `Means` leaves out its fillers.
    """

    trainer: lightning.Trainer

    def __init__(self, train: Loader, val: Loader | None = None) -> None:
        super().__init__()
        self._train = checked_loader("train", train, TrainStream)
        self._val = None if val is None else checked_loader("val", val, ValStream)
        self._stateful: Loader | _TrainEpochs = self._train
        if val is not None:  # Lightning validates if, and only if, this hook is overridden
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]

    def train_dataloader(self) -> Epochs:
        self._stateful = epochs = _TrainEpochs(self._train, self.trainer)
        return epochs

    def state_dict(self) -> dict[str, Any]:
        return self._stateful.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if TorchVersion(lightning.__version__) < "2.5":
            warn(
                f"Lightning {lightning.__version__} can take one step too many after a resume. "
                "Install shardpipe's lightning extra, which asks for a release that does not."
            )
        self._stateful.load_state_dict(state_dict)

    def teardown(self, stage: str) -> None:
        self._train.close()
        if self._val is not None:
            self._val.close()

    def _val_dataloader(self) -> Epochs:
        assert self._val is not None
        return Epochs(self._val, self._val_batches)

    def _val_batches(self) -> int:
        trainer = self.trainer
        if trainer.sanity_checking:
            return int(trainer.num_sanity_val_batches[0])
        return int(trainer.num_val_batches[0])


class _TrainEpochs(Epochs):
    """The training epochs, with a state, or Lightning would warn that they cannot be resumed."""

    def __init__(self, loader: Loader, trainer: lightning.Trainer) -> None:
        super().__init__(loader, self._left)
        self._trainer = trainer
        self._progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._before: dict[int, dict[str, Any]] = {}  # the last batch, by the steps done until then

    def __iter__(self) -> Iterator[Any]:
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

    def _mark(self) -> None:
        self._before = {self._progress.total.processed: self.loader.state_dict()}

    def _left(self) -> int:
        # 0 where `max_steps` makes Lightning enter a finished epoch once more after a resume.
        return int(self._trainer.num_training_batches - self._progress.current.ready)
