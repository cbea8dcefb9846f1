"""Lines of JSON over TCP, from peers that may be silent or send junk."""

from __future__ import annotations

import json
import selectors
import socket
from collections.abc import Iterator
from contextlib import suppress

from ..system import timing
from ..system.network import family_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_CONNECTIONS = 256  # Twice this stays well below the usual limit of 1,024 descriptors.
_MAX_MESSAGE = 4096

Message = dict[str, "Any"]


class Connections:
    """Connections that have yet to send their first line. When they are many, the oldest go."""

    def __init__(self, longest: int = _MAX_MESSAGE) -> None:
        self._longest = longest
        self.selector = selectors.DefaultSelector()
        self._pending: dict[tuple[str, int], tuple[socket.socket, bytearray]] = {}

    def dial(self, address: str, port: int) -> None:
        """Begin to connect, unless a connection to that port is already waiting."""
        if (address, port) not in self._pending:
            with suppress(OSError):  # No IPv6 on this host.
                connection = socket.socket(family_of(address))
                self.add(connection, (address, port))
                connection.connect_ex((address, port))

    def add(self, connection: socket.socket, endpoint: tuple[str, int]) -> None:
        """Wait for this connection's first line. ``endpoint`` is its other end."""
        if endpoint in self._pending:
            self._take(endpoint).close()
        elif len(self._pending) >= MAX_CONNECTIONS:
            oldest = next(iter(self._pending))
            self._take(oldest).close()
        connection.setblocking(False)
        self._pending[endpoint] = connection, bytearray()
        self.selector.register(connection, selectors.EVENT_READ, endpoint)

    def messages(self, wait: float) -> Iterator[tuple[socket.socket, tuple[str, int], Message]]:
        """Wait at most that long, and hand over each connection whose first line has come."""
        for event, _ in self.selector.select(wait):
            if event.data not in self._pending:
                continue
            connection, received = self._pending[event.data]
            try:
                chunk = connection.recv(self._longest)
            except BlockingIOError:
                continue
            except OSError:
                chunk = b""
            received += chunk
            if received.endswith(b"\n"):
                yield self._take(event.data), event.data, decode(bytes(received))
            elif not chunk or len(received) > self._longest:
                self._take(event.data).close()

    def close(self) -> None:
        for endpoint in list(self._pending):
            self._take(endpoint).close()
        self.selector.close()

    def _take(self, endpoint: tuple[str, int]) -> socket.socket:
        connection, _ = self._pending.pop(endpoint)
        self.selector.unregister(connection)
        return connection


def send(connection: socket.socket, message: Message) -> bool:
    """Send one line, and say whether that worked."""
    try:
        connection.settimeout(timing.SPREAD)  # A long answer does not fit the buffer.
        connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def decode(line: bytes) -> Message:
    """Return the line's JSON object, or an empty one for anything else."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}
