"""Many small reads at scattered places, in one system call.

`os.pread` gives up the GIL and takes it back for every member, so a thread that reads thousands
cannot run beside another. Linux's `io_submit` takes a whole list. Python has no binding for it,
and the C library no function, so it is called by number. Elsewhere each member is read by itself.

It saves little CPU time. Its gain is that the reads run beside the trainer's thread.
"""

import ctypes
import errno
import io
import os
import platform
import sys
from typing import NamedTuple

import numpy as np

MIN_READS = 64  # fewer are sooner made one by one than listed
MAX_READS = 256  # in one call. Each queue takes so many of the slots that all programs share.
MAX_BYTES = 8 << 20  # of one call, all of which are copied once more


class _Calls(NamedTuple):
    """The numbers of the system calls."""

    setup: int
    submit: int
    get_events: int


_BY_MACHINE = {"x86_64": _Calls(206, 209, 208), "aarch64": _Calls(0, 2, 4)}
_IS_LINUX_64 = sys.platform == "linux" and sys.maxsize > 1 << 32
_calls = _BY_MACHINE.get(platform.machine()) if _IS_LINUX_64 else None

# The kernel's `struct iocb` and `struct io_event`. A request whose other fields are 0 is a read.
_REQUEST = np.dtype(
    {
        "names": ["expected", "descriptor", "address", "size", "offset"],
        "formats": ["i8", "i4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([(name, "i8") for name in ("expected", "request", "result", "unused")])

_libc = ctypes.CDLL(None, use_errno=True)

# The kernel's queues that no thread is using. They last as long as the process, since ending one
# takes tens of milliseconds. A forked child cannot use its parent's.
_idle: list[int] = []
os.register_at_fork(after_in_child=_idle.clear)


def read_scattered(descriptors: list[int], sizes: list[int], offsets: list[int]) -> list[bytes]:
    """What `os.pread` gives for each, or the error that it raises."""
    found: list[bytes] = []
    for start in range(0, len(sizes), MAX_READS):
        some = [column[start : start + MAX_READS] for column in (descriptors, sizes, offsets)]
        is_worth_it = len(some[1]) >= MIN_READS and sum(some[1]) <= MAX_BYTES
        found += (is_worth_it and _in_one_call(*some)) or map(os.pread, *some)
    return found


def _in_one_call(
    descriptors: list[int], sizes: list[int], offsets: list[int]
) -> list[bytes] | None:
    """None if the system does not offer this, or if any read fails or is short."""
    global _calls
    if not (calls := _calls) or not (queue := _take_queue(calls)):
        return None
    count = len(sizes)
    requests, events = np.zeros(count, _REQUEST), np.empty(count, _EVENT)
    requests["descriptor"], requests["size"], requests["offset"] = descriptors, sizes, offsets
    requests["expected"] = lengths = requests["size"]
    ends = lengths.cumsum()
    buffer = io.BytesIO(bytes(int(ends[-1])))
    requests["address"] = np.frombuffer(buffer.getbuffer(), np.uint8).ctypes.data + ends - lengths
    pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(count)

    pending = started = _call(calls.submit, queue, count, pointers.ctypes.data)
    while pending > 0:  # the kernel may write to the buffer until it has reported every read
        done = _call(calls.get_events, queue, pending, pending, events[-pending:].ctypes.data, 0)
        if done < 0 and ctypes.get_errno() != errno.EINTR:
            _calls = None
            return None
        pending -= max(done, 0)
    _idle.append(queue)
    if started != count or (events["result"] != events["expected"]).any():
        return None
    return list(map(buffer.read, sizes))


def _take_queue(calls: _Calls) -> int:
    """0 if the kernel refuses one, as a sandbox may. It is then not asked again."""
    global _calls
    try:
        return _idle.pop()
    except IndexError:
        queue = ctypes.c_ulong(0)
        if _call(calls.setup, MAX_READS, ctypes.addressof(queue)):
            _calls = None
        return queue.value


def _call(*words: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, words))
    return result
