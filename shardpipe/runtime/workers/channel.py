"""Messages between a worker and its parent."""

import os
import socket
from contextlib import suppress

HEADER_BYTES = 8


class Channel:
    """One end of a socket pair. One thread may send while another receives.

    Unlike a `multiprocessing` connection it can be shut, which wakes both of them even if some
    other process has inherited the far end.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._socket = end

    def send(self, data: bytes | memoryview, descriptor: int | None = None) -> None:
        header = len(data).to_bytes(HEADER_BYTES, "little")
        sent = 0 if descriptor is None else socket.send_fds(self._socket, [header], [descriptor])
        for part in header[sent:], data:
            if part:
                self._socket.sendall(part)

    def receive(self) -> tuple[bytes, int | None]:
        """A message and its file descriptor. Raises `EOFError` or `ConnectionError` at the end."""
        start, descriptors, _, _ = socket.recv_fds(self._socket, HEADER_BYTES, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        size = int.from_bytes(start + self._read(HEADER_BYTES - len(start)), "little")
        return self._read(size), descriptors[0] if descriptors else None

    def shut(self) -> None:
        with suppress(OSError):  # macOS refuses once the far end has closed
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._socket.recv(min(size, 1 << 30), socket.MSG_WAITALL)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
