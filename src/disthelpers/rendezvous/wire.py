"""Lines of JSON over TCP, from peers that may be silent or send junk."""

from __future__ import annotations

import json
import selectors
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_CONNECTIONS = 256  # Twice this stays well below the usual limit of 1,024 descriptors.
_MAX_MESSAGE = 4096
_SEND_SECONDS = 10

Message = dict[str, Any]


class Connections:
    """Connections that have yet to send their first line. The oldest make way for new ones."""

    def __init__(self, longest: int = _MAX_MESSAGE) -> None:
        self._longest = longest
        self.selector = selectors.DefaultSelector()
        self._pending: dict[tuple[str, int], tuple[socket.socket, bytearray]] = {}

    def dial(self, address: str, port: int) -> None:
        if (address, port) not in self._pending:
            with suppress(OSError):  # No IPv6 on this host.
                connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
                self.add(connection, (address, port))
                connection.connect_ex((address, port))

    def add(self, connection: socket.socket, endpoint: tuple[str, int]) -> None:
        if endpoint in self._pending or len(self._pending) >= MAX_CONNECTIONS:
            self._take(endpoint if endpoint in self._pending else next(iter(self._pending))).close()
        connection.setblocking(False)
        self._pending[endpoint] = connection, bytearray()
        self.selector.register(connection, selectors.EVENT_READ, endpoint)

    def messages(self, wait: float) -> Iterator[tuple[socket.socket, tuple[str, int], Message]]:
        """Hand over each connection whose first line has come."""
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


def listen(port: int, *, local_only: bool) -> socket.socket:
    both = not local_only and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        ("127.0.0.1" if local_only else "", port),
        family=socket.AF_INET6 if both else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=both,
    )
    listener.setblocking(False)
    return listener


def send(connection: socket.socket, message: Message) -> bool:
    try:
        connection.settimeout(_SEND_SECONDS)  # A long answer does not fit the buffer.
        connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def decode(line: bytes) -> Message:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}
