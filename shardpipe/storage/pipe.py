"""The output of a `pipe:` command. It runs only if the caller, not a file, has allowed it."""

import os
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from io import RawIOBase
from typing import Any

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import Address
from shardpipe.storage.retry import Abandoned, Retrier


def command_of(address: Address) -> str:
    if not isinstance(address.secret, str):
        raise ShardpipeError(
            f"{address} is the output of a command, and a manifest keeps no command. Pass the "
            'commands again, as remote=Remote(urls=allow_pipe("pipe:...")).'
        )
    return address.secret


class Output(RawIOBase):
    """A command's output as a file, which ends only if the command has succeeded."""

    def __init__(self, address: Address, retrier: Retrier) -> None:
        self._address, self._retrier = address, retrier
        self._process: subprocess.Popen[bytes] | None = None
        self._selector = selectors.PollSelector()
        self._process = subprocess.Popen(
            command_of(address),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that a whole pipeline can be stopped
        )
        assert self._process.stdout
        self._descriptor = self._selector.register(self._process.stdout, selectors.EVENT_READ).fd

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        assert self._process
        view, filled = memoryview(buffer), 0
        while filled < len(view):
            self._await_output()
            if not (count := os.readv(self._descriptor, [view[filled:]])):
                if status := self._process.wait():
                    raise self._failed(f"its command exited with status {status}.")
                break
            filled += count
        return filled

    def close(self) -> None:
        if (process := self._process) and process.stdout:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.stdout.close()
            process.wait()
        super().close()

    def _await_output(self) -> None:
        patience = self._retrier.patience
        deadline = time.monotonic() + patience
        while not self._retrier.stopped.is_set():
            if self._selector.select(0.1):
                return
            if time.monotonic() > deadline:
                raise self._failed(f"its command was silent for SHARDPIPE_PATIENCE={patience:g} s.")
        raise Abandoned

    def _failed(self, cause: str) -> ShardpipeError:
        return ShardpipeError(describe(self._address, None, cause))
