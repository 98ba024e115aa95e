"""Python imports this in every process that the tests start. It makes a rare abort a sure failure.

A thread of Gloo that asks for the GIL while Python exits aborts the process, so none may be left.
"""

import atexit
import os
from contextlib import suppress


@atexit.register
def refuse_threads_of_gloo():
    with suppress(OSError):  # only Linux lists them
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
                if name.read().startswith("pt_gloo"):
                    os.write(2, b"A process group has outlived destroy_process_group().\n")
                    os._exit(1)
