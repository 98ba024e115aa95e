"""Lightning's options and resumes, in one process."""

import sys
from unittest.mock import patch

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import run, write_tar

import shardpipe as sp
from shardpipe.frameworks.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
ALL = list(range(23))


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.validated, self.validations = [], [], []

    def training_step(self, batch):
        self.seen += rows_of(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += rows_of(batch)

    def on_validation_end(self):
        self.validations.append(len(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def rows_of(batch):
    return (batch["cls"][batch["valid"]] if isinstance(batch, dict) else batch[0]).tolist()


def write(name, count):
    return write_tar(name, {f"{number:02}.cls": b"%d" % number for number in range(count)})


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ids.tar", 23)


def fit(size, source="ids.tar", streams=None, checkpoint=None, **options):
    train = sp.TrainStream(source, batch_size=size, **streams or {})
    val = sp.ValStream("ids.tar", batch_size=size, **streams or {})
    options |= {"enable_checkpointing": "callbacks" in options, "num_sanity_val_steps": 0}
    data = DataModule(sp.Loader(train, num_workers=0), sp.Loader(val))
    L.Trainer(accelerator="cpu", **QUIET, **options).fit(
        module := Module(), data, ckpt_path=checkpoint
    )
    return module


@pytest.mark.parametrize(
    ("before", "after", "saver", "step", "done"),
    [
        (2, 8, {"every_n_train_steps": 4}, 4, 8),
        (8, 2, {"every_n_train_steps": 1}, 1, 8),
        (8, 2, {"every_n_train_steps": 3}, 3, 23),  # at the epoch's last batch
        (2, 8, {"every_n_train_steps": 12}, 12, 23),
        (8, 2, {"save_on_train_epoch_end": True}, 3, 23),
        (8, 2, {"save_on_train_epoch_end": False}, 3, 23),
        (4, 3, {"every_n_train_steps": 8}, 8, 31),
    ],
)
def test_epochs_are_whole_after_a_rescale(before, after, saver, step, done):
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, **saver)
    first = fit(before, max_epochs=2, callbacks=[saver])
    second = fit(after, max_epochs=2, checkpoint=f"step={step}.ckpt")
    seen = first.seen[:done] + second.seen
    assert sorted(seen[:23]) == sorted(seen[23:]) == ALL
    assert {done + count for count in second.validations} - {23} == {46}


def test_epochs_follow_a_timeline():
    timeline = sp.Timeline({0: sp.Dataset("ids.tar"), 6: sp.Dataset(write("more.tar", 40))})
    module = fit(4, timeline, max_epochs=2)
    assert sorted(module.seen[23:]) == list(range(40)) and module.validations == [23, 63]


def test_overfit_batches_gives_the_same_batches_in_every_epoch():
    seen = fit(2, overfit_batches=2, max_epochs=3).seen
    assert len(set(seen)) == 4 and seen == seen[:4] * 3


@pytest.mark.parametrize("size", [1, 5])
def test_a_module_that_is_not_given_valid_gets_only_valid_rows(size):
    streams = {
        "transform": lambda sample: sample | {"valid": sample["cls"] % 4 > 0},
        "batch_transform": lambda batch: (batch["cls"], batch["__key__"]),
    }
    module, kept = fit(size, streams=streams, max_epochs=1), [n for n in ALL if n % 4]
    assert set(module.seen) == set(kept) and module.validated == kept
    assert len(module.seen) == (23 if size == 1 else len(kept))  # a batch with none is replaced


def test_a_batch_transform_may_reject_rows_only_if_it_keeps_valid():
    def odd_only(batch):
        batch["valid"] &= batch["cls"] % 2 == 1
        return batch

    module = fit(4, streams={"batch_transform": odd_only}, max_epochs=1)
    assert sorted(module.seen) == module.validated == ALL[1::2]
    with pytest.raises(sp.ShardpipeError, match="Reject the sample in transform="):
        fit(4, streams={"batch_transform": lambda batch: [odd_only(batch)["cls"]]}, max_epochs=1)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_streams_take_the_data_parallel_rank_of_the_trainer(rank):
    expected = fit(4, streams={"rank": rank, "world_size": 2}, max_epochs=1)
    with patch.object(L.Trainer, "distributed_sampler_kwargs", {"rank": rank, "num_replicas": 2}):
        module = fit(4, max_epochs=1)
        with pytest.raises(sp.ShardpipeError, match=r'several ranks needs batch\["valid"\]'):
            fit(4, streams={"batch_transform": lambda batch: [batch["cls"]]}, max_epochs=1)
    assert (module.seen, module.validated) == (expected.seen, expected.validated)


def test_the_other_package_is_refused_unless_it_alone_is_imported():
    data = DataModule(sp.Loader(sp.TrainStream("ids.tar", batch_size=4)))
    for mix in lambda: setattr(data, "trainer", pytorch_lightning.Trainer(**QUIET)), data.__iter__:
        with pytest.raises(sp.ShardpipeError, match="only one of lightning and pytorch_lightning"):
            mix()
    script = (
        "import pytorch_lightning as pl; from shardpipe.frameworks.lightning import DataModule\n"
        "assert issubclass(DataModule, pl.LightningDataModule)"
    )
    run(sys.executable, "-c", script)
