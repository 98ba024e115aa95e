"""Python imports this in every process that the tests start.

It makes a rare abort a sure failure: a thread of Gloo that asks for the GIL while Python exits
aborts the process, so none may be left. It also spares the garbage collector the objects of torch
and other large imports, which would take a third of most processes' time.
"""

import atexit
import gc
import os
import sys
from contextlib import suppress


def freeze_what_imports_make(phase, _):
    frame = sys._getframe()
    while phase == "stop" and (frame := frame.f_back):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return gc.freeze()
    return None


gc.set_threshold(20_000)
gc.callbacks.append(freeze_what_imports_make)


@atexit.register
def refuse_threads_of_gloo():
    with suppress(OSError):  # only Linux lists them
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
                if name.read().startswith("pt_gloo"):
                    os.write(2, b"A process group has outlived destroy_process_group().\n")
                    os._exit(1)
