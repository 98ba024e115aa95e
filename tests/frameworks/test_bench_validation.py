"""The life-cycle benchmark runs, and finds no batch of ours held between passes."""

import sys

from support import ROOT, run


def test_only_the_endless_loader_holds_batches_between_passes():
    small = "--epochs=2", "--rounds=1", "--samples=8", "--batch-size=2", "--side=32", "--step-ms=0"
    table = run(sys.executable, ROOT / "tools/bench_validation.py", *small).stdout
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    held = {row[0]: int(row[4]) for row in rows}
    assert held["shardpipe"] == held["workers"] == held["rebuilt"] == 0 < held["endless"]
