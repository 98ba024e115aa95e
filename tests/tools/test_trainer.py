"""The reference trainer learns, and a restart changes nothing."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import psutil
import pytest
import torch
from support import ROOT, examples, run, torchrun
from support.frameworks import Launch

TRAINER = ROOT / "tools/train.py"
STEPS, EPOCHS = 5, 8  # of 24 pictures
COMMON = TRAINER, "--val=val.json", "--resolution=32", "--batch-size=2", "--device=cpu"
TRAINING = *COMMON, "train.json", f"--epochs={EPOCHS}", "--equivalent-batch-size=24", "--verbose"
RANKS = 3  # two would hide a change in the order of a sum


def lines(text, having):
    return [line for line in map(json.loads, text.splitlines()) if having in line]


def weights(path):
    saved = torch.load(path)
    return {part: saved[part] for part in ("model", "ema")} | saved["optimizer"]["state"]


def kill_after_saving(step, *arguments, cwd, env):
    """SIGKILL for the launcher, the ranks and their workers, with no moment to tidy up."""
    launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command = *launcher, *meeting, *arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=cwd, env=env) as process:
        next(line for line in process.stdout if json.loads(line).get("saved") == step)
        for victim in process, *psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                victim.kill()


def test_a_run_and_its_restarts(tmp_path, subtests):
    options = Launch(tmp_path).options
    whole = torchrun(RANKS, *TRAINING, "--checkpoint=whole.pt", "--workers=0", **options).stdout
    expected, epochs = weights(tmp_path / "whole.pt"), lines(whole, "epoch")

    with subtests.test("it learns"):
        assert [line["epoch"] for line in epochs] == list(range(EPOCHS))
        assert epochs[-1]["loss"] < 0.5 * epochs[0]["loss"]
        assert all(b["val_loss"] < a["val_loss"] for a, b in pairwise(epochs))

    with subtests.test("accumulation, learning rate and momentum warm up over the first epoch"):
        steps = lines(whole, "accumulate")
        warm = [step for step in steps if step["batch"] <= 4 * STEPS]
        assert [step["accumulate"] for step in warm] == [1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 2, 4]
        assert {step["accumulate"] for step in steps[len(warm) :]} == {4}
        for name, first, last in ("lr", 0.01, 0.0962), ("momentum", 0.8, 0.9):
            values = [step[name] for step in warm]
            assert all(a < b for a, b in pairwise(values))
            assert [values[0], values[-1]] == pytest.approx([first, last], rel=1e-3)

    kill_after_saving(STEPS + 2, *TRAINING, "--save-every=2", "--workers=1", **options)
    shutil.copy(tmp_path / "checkpoint.pt", tmp_path / "alone.pt")

    with subtests.test("killed and restarted, it ends with the same bits"):
        restarted = torchrun(RANKS, *TRAINING, "--workers=1", "--val-workers=1", **options).stdout
        assert STEPS < lines(restarted, "resumed")[0]["resumed"] < STEPS * EPOCHS
        torch.testing.assert_close(weights(tmp_path / "checkpoint.pt"), expected, rtol=0, atol=0)

    with subtests.test("restarted on another world size, it agrees to rounding"):
        other = "--checkpoint=alone.pt", "--batch-size=9"
        alone = run(sys.executable, *TRAINING, *other, **options).stdout
        assert {step["accumulate"] for step in lines(alone, "accumulate")} == {3}
        torch.testing.assert_close(weights(tmp_path / "alone.pt"), expected, rtol=0, atol=1e-5)
        last = lines(alone, "epoch")[-1]
        assert last["val_loss"] == pytest.approx(epochs[-1]["val_loss"], rel=1e-5)


def test_the_documented_commands_and_a_resume_that_is_refused(tmp_path):
    options = Launch(tmp_path).options
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    (commands,) = examples("docs/guides/trainer.md", "sh")
    trained, validated = lines(run("sh", "-ec", commands, **options).stdout, "val_loss")[1:]
    assert validated == {name: trained[name] for name in ("val_loss", "val_psnr")}

    before = (tmp_path / "checkpoint.pt").read_bytes()
    refused = run(sys.executable, *TRAINING, status=1, **options).stderr
    assert "was trained with --equivalent-batch-size 64" in refused
    other_rate = *COMMON, "train.json", "--lr=0.2"
    assert (
        "was trained with --lr 0.1" in run(sys.executable, *other_rate, status=1, **options).stderr
    )
    assert (tmp_path / "checkpoint.pt").read_bytes() == before
