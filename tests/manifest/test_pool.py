"""The processes that scan and verify: what they answer, and how they end."""

import os
import subprocess
import sys
from functools import partial

import pytest

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.manifest.pool import ProcessPool, WorkerDied, ask_parent


def test_a_task_gives_its_result_or_its_error_and_the_worker_goes_on():
    with ProcessPool(partial(whole_number, "size"), 1) as pool:
        with pytest.raises(ShardpipeError, match="size must be a whole number, not 'a'"):
            pool.submit("a").result()
        assert pool.submit(3).result() == 3


def test_a_question_is_answered_in_the_parent():
    with ProcessPool(ask_parent, 1, threads=3) as pool:
        futures = [pool.submit(n, lambda n: (n, os.getpid())) for n in range(9)]
        assert [future.result() for future in futures] == [(n, os.getpid()) for n in range(9)]


def test_a_death_is_reported():
    with ProcessPool(os._exit, 1) as pool, pytest.raises(WorkerDied):
        pool.submit(1).result()


def test_the_workers_of_a_killed_parent_end_amid_a_task_and_remove_their_scratch(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    script = (
        "import sys; from shardpipe.manifest.pool import ProcessPool\n"
        "pool = ProcessPool(exec, 1, scratch=sys.argv[1])\n"
        "pool.submit('import time; print(1, flush=True); time.sleep(600)').result()"
    )
    with subprocess.Popen([sys.executable, "-c", script, scratch], stdout=subprocess.PIPE) as main:
        assert main.stdout.readline() == b"1\n"
        main.kill()
        assert main.stdout.read() == b""  # which ends when the last process that shares it does
    assert not scratch.exists()
