"""A disk that counts its reads, and whose seeks take time on the gauge's clock alone."""

import os
import threading
import time
from types import SimpleNamespace
from typing import NamedTuple

from shardpipe.readahead import gauge


class Read(NamedTuple):
    file: int  # its inode
    offset: int
    size: int


class Disk:
    """Watches this process's `os.pread`. Tests change `seek` while it runs."""

    def __init__(self, monkeypatch, seek=0.02):
        self.seek = seek  # seconds, or a function of the read that gives them
        self.noise = 0.0  # seconds that any call takes, as on a busy machine
        self.reads, self.probes = [], []
        self._clock, self._pread = 0.0, os.pread
        monkeypatch.setattr(os, "pread", self._watched)
        monkeypatch.setattr(gauge, "is_in_page_cache", lambda *_: False)
        clocks = SimpleNamespace(perf_counter=lambda: self._clock, monotonic=time.monotonic)
        monkeypatch.setattr(gauge, "time", clocks)

    def seeks(self):
        """The reads that did not go on from the end of another."""
        ends = {(read.file, read.offset + read.size) for read in self.reads}
        return sum((read.file, read.offset) not in ends for read in self.reads)

    def bytes_read(self):
        return sum(read.size for read in self.reads)

    def _watched(self, descriptor, size, offset):
        status = os.fstat(descriptor)
        read = Read(status.st_ino, offset, size)
        if threading.current_thread().name == "shardpipe-gauge":
            self._clock += self.noise
            if size:
                self.probes.append(read)
                self._clock += self.seek(read) if callable(self.seek) else self.seek
        elif status.st_nlink:  # the spool has no name
            self.reads.append(read)
        return self._pread(descriptor, size, offset)


def overwrite(path):
    """With zeros, and in place: a thread that reads meanwhile never finds it shorter."""
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path)))


def vanish(path):
    """As on a network's disk, where a file that is removed is gone for its open handles too."""
    with open(path, "r+b") as file:
        os.remove(path)
        file.truncate(0)
