"""Real connections between nodes, with enough data each way to fill the largest packets."""

from __future__ import annotations

import selectors
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ...rendezvous.head import Endpoint
from ...rendezvous.wire import Connections, decode, send
from ...system.listening import listen
from ...system.signals import start_thread

_PADDING = "x" * 20_000
_LIMIT = 2 * len(_PADDING)


def serve(secret: str, answer: Callable[[socket.socket], object]) -> int:
    """Answer each caller who knows the secret, as long as this process lives. Return the port."""
    listener, callers = listen(0), Connections(_LIMIT)
    callers.selector.register(listener, selectors.EVENT_READ)

    def accept() -> None:
        while True:
            for connection, _, message in callers.messages(3600):
                with connection:
                    if message.get("secret") == secret:
                        answer(connection)
            with suppress(OSError):
                connection, endpoint = listener.accept()
                callers.add(connection, endpoint[:2])

    start_thread(accept)
    return int(listener.getsockname()[1])


def answer_calls(secret: str, node: str) -> int:
    """Answer `call_all`, and return the port."""
    return serve(secret, lambda connection: send(connection, {"node": node, "padding": _PADDING}))


def whom_to_call(nodes: Sequence[str]) -> dict[str, list[str]]:
    """Return whom each node calls: the head, and both its neighbours in a ring.

    That is enough to tell which end of a link is at fault.
    """
    callees = {}
    for index, node in enumerate(nodes):
        chosen = nodes[0], nodes[index - 1], nodes[(index + 1) % len(nodes)]
        callees[node] = [other for other in dict.fromkeys(chosen) if other != node]
    return callees


def call_all(
    secret: str, source: str, endpoints: Mapping[str, Endpoint], seconds: float
) -> dict[str, str]:
    """Call these nodes at once, from the ``source`` address. Return each one's error, or ""."""
    deadline = time.monotonic() + seconds
    errors = dict.fromkeys(endpoints, "timed out")

    def call(node: str) -> None:
        while (left := deadline - time.monotonic()) > 0:
            try:
                answerer = _exchange(secret, source, endpoints[node], left)
            except (ConnectionResetError, BrokenPipeError, EOFError):
                errors[node] = "the connection was dropped"  # A crowded listener does that.
                time.sleep(0.05)
            except OSError as error:
                errors[node] = (error.strerror or "timed out").lower()
                return
            else:
                errors[node] = "" if answerer == node else "another host has its address"
                return

    for thread in [start_thread(partial(call, node)) for node in endpoints]:
        thread.join(max(0, deadline - time.monotonic()) + 0.1)
    return dict(errors)


def _exchange(secret: str, source: str, endpoint: Endpoint, seconds: float) -> object:
    """Make one call, and return the name of the node that answered."""
    with socket.create_connection(
        (endpoint.address, endpoint.port), seconds, (source, 0)
    ) as connection:
        send(connection, {"secret": secret, "padding": _PADDING})
        connection.settimeout(seconds)
        with connection.makefile("rb") as stream:
            if not (line := stream.readline(_LIMIT)):
                raise EOFError
    return decode(line).get("node")
