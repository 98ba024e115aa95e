"""A lock file admits one holder at a time, even if it is removed or cannot be locked."""

import errno
import fcntl

import pytest

from shardpipe.storage.files import lock_file


def test_a_second_holder_times_out_until_the_first_has_left(tmp_path):
    with lock_file(tmp_path / "lock"), pytest.raises(TimeoutError):
        lock_file(tmp_path / "lock", timeout=0).__enter__()
    with lock_file(tmp_path / "lock", timeout=0):
        pass


def test_a_file_that_its_last_holder_removed_is_made_and_locked_again(tmp_path, monkeypatch):
    path, flock = tmp_path / "lock", fcntl.flock

    def removed_while_waiting(descriptor, mode):
        monkeypatch.setattr(fcntl, "flock", flock)
        path.unlink()
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", removed_while_waiting)
    with lock_file(path), pytest.raises(TimeoutError):
        lock_file(path, timeout=0).__enter__()


def test_work_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with lock_file(tmp_path / "lock"):
        assert (tmp_path / "lock").exists()
