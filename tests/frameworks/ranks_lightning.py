"""The Lightning recipe under other options. Lightning itself starts the second rank."""

import multiprocessing
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from support.frameworks import EPOCHS, STEPS, Script, crash_and_resume, refusal, report

import shardpipe as sp
from shardpipe.frameworks.lightning import DataModule

Trainer = L.Trainer
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
BY_STEPS = {"max_epochs": None, "max_steps": STEPS * EPOCHS}
ON_EPOCH_END = {"save_on_train_epoch_end": True}
ON_VALIDATION = {"save_on_train_epoch_end": False}


class Watch(L.Callback):
    def __init__(self):
        self.seen = {"places": [], "validations": [], "workers": [], "sanity": 0}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen["places"].append([trainer.current_epoch, batch_idx])
        self.note_workers()

    def on_validation_batch_end(self, trainer, *_):
        self.seen["sanity"] += trainer.sanity_checking
        self.note_workers()

    def on_train_end(self, trainer, module):
        total = trainer.lr_scheduler_configs[0].scheduler.total_steps
        self.seen["schedule"] = [total, trainer.global_step]

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            loss = trainer.callback_metrics["val_loss"].item()
            self.seen["validations"].append([trainer.global_step, loss])

    def note_workers(self):
        workers = {child.pid for child in multiprocessing.active_children()}
        self.seen["workers"] = sorted(workers | set(self.seen["workers"]))


def live(save_every, crash_after, saver=None, asks=True, val=True, **options):
    script, watch = Script(save_every, crash_after), Watch()
    script.names["val"] = sp.Loader(script.names["val"].stream, num_workers=1)

    def trainer(callbacks, **given):
        if saver is not None:
            callbacks = [ModelCheckpoint("checkpoints", save_last=True, **saver)]
        return Trainer(callbacks=[*callbacks, watch], **given | QUIET | options)

    unasked = patch.object(Trainer, "estimated_stepping_batches", STEPS * EPOCHS)
    with patch("lightning.Trainer", trainer), nullcontext() if asks else unasked:
        if not val:
            script.names["val"] = None
        return script.run("Lightning") | watch.seen


# By name: the batch after which the last checkpoint is saved, that of the crash, and the options.
SCENARIOS = {
    "mid-epoch": (STEPS + 2, STEPS + 4, {}),
    "mid-epoch, no step count asked": (STEPS + 2, STEPS + 4, {"asks": False}),
    "last batch": (STEPS, STEPS + 2, {}),
    "epoch's end": (STEPS, STEPS + 2, {"saver": ON_EPOCH_END}),
    "epoch's end, no step count asked": (STEPS, STEPS + 2, {"saver": ON_EPOCH_END, "asks": False}),
    "after validation": (STEPS, STEPS + 2, {"saver": ON_VALIDATION}),
    "max_steps, mid-epoch": (STEPS + 2, STEPS + 4, BY_STEPS),
    "max_steps, last batch": (STEPS, STEPS + 2, BY_STEPS),
    "max_steps, epoch's end": (STEPS, STEPS + 2, BY_STEPS | {"saver": ON_EPOCH_END}),
    "max_steps, no validation": (STEPS, STEPS + 2, BY_STEPS | {"saver": {}, "val": False}),
    "val_check_interval": (STEPS + 3, STEPS + 5, {"saver": ON_VALIDATION, "val_check_interval": 3}),
    "accumulation": (
        STEPS + 4,
        STEPS + 5,
        {"saver": {"every_n_train_steps": 6}, "accumulate_grad_batches": 2},
    ),
    "exception": (STEPS + 2, STEPS + 2, {"saver": {"save_on_exception": True}}),
    "limit_train_batches": (6, 8, {"limit_train_batches": 3, "max_epochs": STEPS, "saver": {}}),
}

if __name__ == "__main__":
    results = {
        name: crash_and_resume(partial(live, **options), saved, crashed)
        for name, (saved, crashed, options) in SCENARIOS.items()
    }
    train, val = map(Script().names.get, ("train", "val"))
    wrong = partial(DataModule, val), partial(DataModule, train, val.stream)
    report(results | {"refusals": list(map(refusal, wrong))})
