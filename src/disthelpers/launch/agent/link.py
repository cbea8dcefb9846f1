"""The agent's side of its connection: dialling, heartbeats, credit and the coordinator's clock."""

from __future__ import annotations

import _socket as socket  # All that we need of `socket`, which is ten times slower to import.
import select
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

from ...errors import DistHelpersError
from ...system.clock import FOREVER, countdown
from ...system.network import family_of
from ...system.signals import start_thread
from ..protocol import handshake
from ..protocol.connection import Connection, new_scratch
from ..protocol.frames import encode
from ..protocol.messages import (
    CANNOT_CONNECT,
    HEARTBEATS,
    Credit,
    GaveUp,
    Heartbeat,
    HeartbeatReply,
    Hello,
    LaunchSpec,
    Message,
    Output,
    Paused,
    PeerFacts,
)

_READ_SIZE = 2**14
_REDIAL_SECONDS = 0.1
_LONGEST_INTERVAL = 3600
_UNANSWERED_BEFORE_CHECK_IN = 2


class Dialer:
    """Opens TCP connections to the coordinator, on which both sides have proved themselves."""

    def __init__(self, address: str, port: int, secret: str) -> None:
        self._address, self._port, self._secret = address, port, secret

    def connect(self, seconds: float) -> socket.socket:
        """Dial until it works, or raise `DistHelpersError` with the reason why it does not."""
        seconds_left = countdown(seconds)
        while True:
            try:
                return self.dial(max(seconds_left(), _REDIAL_SECONDS))
            except OSError as error:
                # A crowded coordinator drops callers, and a route can come back. These will not.
                is_final = isinstance(error, (ConnectionRefusedError, PermissionError))
                if is_final or seconds_left() < _REDIAL_SECONDS:
                    reason = error.strerror or f"no answer within {seconds:g} s"
                    raise DistHelpersError(
                        f"{CANNOT_CONNECT} at {self._address}, TCP port {self._port}: {reason}"
                    ) from None
            time.sleep(_REDIAL_SECONDS)

    def dial(self, timeout: float) -> socket.socket:
        """Try once, and raise `OSError` if that fails."""
        end = socket.socket(family_of(self._address))
        try:
            end.settimeout(timeout)
            end.connect((self._address, self._port))
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            end.sendall(ours := handshake.new_challenge())
            theirs, proof = _receive(end, handshake.SIZE), _receive(end, handshake.SIZE)
            if proof != handshake.proof(self._secret, handshake.COORDINATOR, ours + theirs):
                raise PermissionError(0, "whoever answers there does not know the launch's secret")
            end.sendall(handshake.proof(self._secret, handshake.AGENT, ours + theirs))
            _receive(end, len(handshake.WELCOME))
        except OSError:
            end.close()
            raise
        return end

    def unseal(self, spec: LaunchSpec) -> LaunchSpec:
        """Decrypt a spec that has come over one of these connections."""
        from ..protocol.sealing import unseal  # Slow to import.

        return unseal(spec, self._secret)


def _receive(end: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (data := end.recv(size - len(received))):
            raise ConnectionResetError(0, "it hung up")
        received += data
    return received


class CoordinatorLink:
    """The connection, with the messages that concern only the connection taken care of."""

    def __init__(
        self,
        host: str,
        dialer: Dialer | None,
        end: socket.socket | None,
        peer: PeerFacts | None = None,
    ) -> None:
        """``end`` is what the ``dialer`` has opened. Without one, it is our stdin and stdout."""
        self.host = host
        self.credit = 0  # How many more bytes of output may be sent. It can go below 0.
        self._dialer = dialer
        self._has_given_up = self._is_paused = False
        self._unanswered = 0  # Heartbeats since the last reply. Time would also count a suspension.
        self._clock_offsets: deque[float] = deque([-FOREVER], maxlen=4)
        if end:
            descriptor = end.detach()
            self.connection = Connection(descriptor, descriptor, new_scratch(_READ_SIZE))
        else:
            self.connection = Connection(0, 1, new_scratch(_READ_SIZE))
            self.connection.flush(handshake.GREETING)
        self.send(Hello(host, peer=peer))

    def close(self) -> None:
        """Hang up, in a process that lives on."""
        self._has_given_up = True
        self.connection.close()

    @property
    def is_lost(self) -> bool:
        """Whether the coordinator has hung up, or has not answered for the node time-out."""
        return self.connection.has_ended or self._has_given_up

    def now(self) -> float:
        """Return the time on the coordinator's clock."""
        # A delay can only lower an offset, so the largest is the most exact.
        return time.monotonic() + max(self._clock_offsets)

    def send(self, message: Message) -> None:
        if isinstance(message, Output):
            self.credit -= len(message.data)
        if not self.is_lost:
            self.connection.send(message)

    def receive(self) -> list[Message]:
        """Return the messages that have arrived for the agent."""
        orders: list[Message] = []
        for message in self.connection.receive():
            if isinstance(message, Credit):
                self.credit += message.size
            elif isinstance(message, HeartbeatReply):
                self._unanswered, self._is_paused = 0, False
                self._clock_offsets.append(message.time - time.monotonic())
            elif isinstance(message, Paused):
                self._is_paused = True
            elif isinstance(message, LaunchSpec) and self._dialer:
                orders.append(self._dialer.unseal(message))
            else:
                orders.append(message)
        return orders

    def start_heartbeats(self, node_timeout: float, wake: Callable[[], None]) -> None:
        """Beat in a thread, so that a slow file system does not make this node look dead."""
        interval = min(node_timeout / HEARTBEATS, _LONGEST_INTERVAL)

        def beat() -> None:
            seconds_left = countdown(interval)
            while not self.is_lost:
                time.sleep(max(0, seconds_left()))
                seconds_left = countdown(interval)
                if self.is_lost:
                    break
                # The main thread may be too busy to read the replies.
                if not self._has_unread() and not self._is_paused:
                    self._unanswered += 1
                self.send(Heartbeat())
                if self._unanswered > _UNANSWERED_BEFORE_CHECK_IN:
                    self._check_in(interval)
                if self._unanswered > HEARTBEATS:
                    self.send(GaveUp())  # It arrives if the coordinator was merely stopped.
                    self._has_given_up = True
            wake()

        start_thread(beat)

    def _has_unread(self) -> bool:
        poller = select.poll()
        poller.register(self.connection.reader, select.POLLIN)
        return bool(poller.poll(0))

    def _check_in(self, timeout: float) -> None:
        """Exchange a heartbeat on a new connection.

        While a link is down, TCP doubles its pause before each retransmission. The old connection
        can therefore stay silent for as long again after the link is back.
        """
        if self._dialer:
            with suppress(OSError), closing(self._dialer.dial(timeout)) as end:
                end.sendall(encode(Hello(self.host, is_check_in=True)))
                if end.recv(1):
                    self._unanswered = 0
