"""Lets a conversation go on over a new connection, with no message lost or doubled.

Each side counts the messages that it sends and receives, and keeps those that it has sent until a
`Heartbeat` says that they have arrived. A new connection starts with all that are still kept.
"""

from __future__ import annotations

from collections import deque

from ...system import timing
from .messages import Heartbeat, Message, Refused


class Session:
    """One side's counts. It does no I/O."""

    def __init__(self) -> None:
        self.echo = -float("inf")  # The other side's time in its last heartbeat.
        self._kept: deque[Message] = deque()
        self._confirmed = 0  # How many of ours have arrived.
        self._received = 0
        self._position = 0  # The number of the next message on this connection.

    @property
    def is_delivered(self) -> bool:
        return not self._kept

    def keep(self, message: Message) -> Message:
        """Count a message that is about to be sent, and return it."""
        self._kept.append(message)
        return message

    def heartbeat(self, time: float) -> Heartbeat:
        return Heartbeat(self._confirmed + len(self._kept), self._received, time, self.echo)

    def resumption(self, time: float) -> list[Message]:
        """Return what a new connection starts with."""
        return [Heartbeat(self._confirmed, self._received, time, self.echo), *self._kept]

    def accept(self, message: Message) -> bool:
        """Count a message that has arrived, and say whether it is new."""
        if isinstance(message, Heartbeat):
            self._position, self.echo = message.sent, max(self.echo, message.time)
            while self._kept and self._confirmed < message.received:
                self._kept.popleft()
                self._confirmed += 1
        elif not isinstance(message, Refused):  # That one belongs to no session.
            self._position += 1
            if self._position <= self._received:
                return False
            self._received += 1
        return True


def should_redial(has_ended: bool, silence: float, lease: float) -> bool:
    """Say whether an agent is to try a new connection, after so long without an answer.

    TCP would notice a black hole only after a quarter of an hour. And after a cut, it can stay
    silent for as long again.
    """
    return has_ended or silence > 2.5 * lease / timing.HEARTBEATS
