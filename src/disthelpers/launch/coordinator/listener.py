"""The TCP port that agents dial. Only a caller who knows the launch's secret gets any further."""

from __future__ import annotations

import os
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...errors import DistHelpersError
from ...ports import shuffled_ports
from ...system.listening import listen
from ..protocol import handshake


class Listener:
    """Accepts callers and leads them through the handshake, without ever blocking.

    It registers its sockets with the selector, each with a function to call when it is ready.
    At most ``capacity`` callers can be in their handshake. Beyond that the oldest is dropped,
    which costs an agent no more than dialling again.
    """

    def __init__(
        self,
        selector: selectors.BaseSelector,
        listening: socket.socket,
        secret: str,
        capacity: int,
        on_agent: Callable[[socket.socket], object],
    ) -> None:
        self.secret = secret
        self._selector = selector
        self._capacity = capacity
        self._on_agent = on_agent
        # For each caller: its challenge, then ours, then its proof, as far as they have come.
        self._handshakes: dict[socket.socket, bytes] = {}
        self._socket = listening
        self.port = int(self._socket.getsockname()[1])
        selector.register(self._socket, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        for caller in list(self._handshakes):
            self._forget(caller).close()
        self._selector.unregister(self._socket)
        self._socket.close()

    def _accept(self) -> None:
        # One call must not take in so many that it drops the first before they could speak.
        for _ in range(max(1, self._capacity // 4)):
            try:
                caller, _address = self._socket.accept()
            except OSError:
                return
            if len(self._handshakes) >= self._capacity:
                oldest = next(iter(self._handshakes))
                self._forget(oldest).close()
            caller.setblocking(False)
            self._handshakes[caller] = b""
            self._selector.register(caller, selectors.EVENT_READ, partial(self._continue, caller))

    def _continue(self, caller: socket.socket) -> None:
        if caller not in self._handshakes:  # It was dropped after the selector had listed it.
            return
        try:
            is_finished = self._exchange(caller)
        except BlockingIOError:
            return
        except OSError:
            self._forget(caller).close()
            return
        if is_finished:
            self._on_agent(self._forget(caller))

    def _exchange(self, caller: socket.socket) -> bool:
        """Take the next step of a handshake, and say whether the caller has proved itself."""
        size, so_far = handshake.SIZE, self._handshakes[caller]
        data = caller.recv(size - len(so_far) % size)
        if not data:
            raise ConnectionResetError
        so_far = self._handshakes[caller] = so_far + data
        if len(so_far) == size:
            challenge = handshake.new_challenge()
            challenges = self._handshakes[caller] = so_far + challenge
            proof = handshake.proof(self.secret, handshake.COORDINATOR, challenges)
            caller.send(challenge + proof, socket.MSG_NOSIGNAL)
        if len(so_far) < 3 * size:
            return False
        challenges, proof = so_far[: 2 * size], so_far[2 * size :]
        if proof != handshake.proof(self.secret, handshake.AGENT, challenges):
            raise PermissionError
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.send(handshake.WELCOME, socket.MSG_NOSIGNAL)
        return True

    def _forget(self, caller: socket.socket) -> socket.socket:
        del self._handshakes[caller]
        self._selector.unregister(caller)
        return caller


def listen_on_any(ports: range | None) -> socket.socket:
    """Listen on any one of these ports, or with None on one that the kernel chooses."""
    for port in shuffled_ports(ports[0], ports[-1]) if ports else [0]:
        with suppress(OSError):
            return listen(port)
    among = f" in {ports[0]}-{ports[-1]}" if ports else ""
    raise DistHelpersError(f"{os.uname().nodename} has no free TCP port{among} for the agents")
