"""Beside a process group's threads, a fork now and then hangs in the child. Here it always does."""

import sys

from support import run

SCRIPT = """
import os, sys, time
import psutil
import shardpipe as sp
from shardpipe.runtime.workers import pool

stream = sp.ValStream(sys.argv[1], batch_size=8, buckets=32)
pool.FORK_PATIENCE = 0.2, 0.2, 60
forks, stuck = [], {1, 2}
os.register_at_fork(
    before=lambda: forks.append(None),
    after_in_child=lambda: len(forks) in stuck and time.sleep(100),
)
with sp.Loader(stream, num_workers=2, start_method="fork") as loader:
    print(sum(int(batch["valid"].sum()) for batch in loader), len(psutil.Process().children()))

pool.FORK_PATIENCE = 0.01, 0.01
stuck = range(100)
try:
    next(iter(loader))
except sp.ShardpipeError as error:
    print(error)
print(len(psutil.Process().children()))
"""


def test_a_worker_that_hangs_in_its_fork_is_replaced_and_one_that_always_does_is_named(manifest):
    replaced, message, left = run(sys.executable, "-c", SCRIPT, manifest).stdout.splitlines()
    assert replaced == "101 2"
    assert 'start_method="spawn"' in message
    assert left == "0"
