"""The memory gauge counts a process's descendants, and tells mapped files from private memory."""

import os
import subprocess
import sys

import psutil
import pytest

from shardpipe.inspection.memory import private, pss, rss, tree_total

SIZE = 64 << 20
HOLDER = f"""
import mmap, sys
own = b"x" * {SIZE}
with open(sys.argv[1], "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(mapped.find(b"x"), flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells the kinds of memory apart")
def test_the_gauges_see_what_a_child_holds(tmp_path):
    (tmp_path / "file").write_bytes(bytes(SIZE))
    command = sys.executable, "-c", HOLDER, tmp_path / "file"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        own, shared, whole = (tree_total(child.pid, gauge) for gauge in (private, pss, rss))
        assert SIZE < own < 2 * SIZE < shared < whole
        assert tree_total(child.pid, with_root=False) == 0
        assert tree_total(os.getpid(), with_root=False) > 2 * SIZE
    assert tree_total(child.pid) == 0
