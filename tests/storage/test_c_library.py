"""What some Pythons are built without, and the C library has."""

import os
import sys

import pytest

from shardpipe.storage.memory import is_in_page_cache, memory_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are calls of Linux")


def test_a_nameless_file_is_in_memory_and_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memory_file(), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:shardpipe")
        assert not os.get_inheritable(file.fileno())


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="nothing to compare with")
def test_the_page_cache_is_asked_as_python_would(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"abc")
    with open(tmp_path / "a", "rb") as file:
        try:
            expected = os.preadv(file.fileno(), [bytearray(1)], 2, os.RWF_NOWAIT) == 1
        except OSError:  # this file system cannot say
            expected = False
        monkeypatch.delattr(os, "RWF_NOWAIT")
        assert [is_in_page_cache(file.fileno(), offset) for offset in (2, 3)] == [expected, False]
