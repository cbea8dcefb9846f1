"""Connections that delay messages, and lose them when they are reset or black-holed."""

from collections import deque

from simulation.world import Violation

from disthelpers.launch.protocol.messages import Heartbeat, Refused
from disthelpers.launch.protocol.session import Session

CLOSED, RESET = "closed", "reset"


class Connection:
    """Its ends are processes. Each gets `receive(connection, message)`, and last how it ended."""

    def __init__(self, node, agent, coordinator):
        self.node, self.agent, self.coordinator = node, agent, coordinator
        self.is_black_hole = self.is_broken = False
        self._queues = {agent: deque(), coordinator: deque()}

    def send(self, to, message):
        if not self.is_black_hole and not self.is_broken:
            self._queues[to].append(message)
            if len(self._queues[to]) == 1:
                to.world.after(self.node.delay(), self._deliver, to)

    def reset(self):
        """Lose what is under way, and tell both ends."""
        if not self.is_broken:
            self.is_broken = True
            for end in self._queues:
                end.after(0.001, end.receive, self, RESET)

    def _deliver(self, to):
        world, queue = to.world, self._queues[to]
        if self.node.is_cut:  # TCP tries again, after as long as it has waited so far.
            world.after(max(0.2, world.now - self.node.cut_since), self._deliver, to)
            return
        messages, self._queues[to] = queue, deque()
        for message in () if self.is_black_hole or self.is_broken else messages:
            to.do(to.receive, self, message)


class Conversation:
    """One side's real `Session`, and the check that it gets just what the other has sent."""

    def __init__(self):
        self.session, self.sent, self.received, self.other = Session(), [], 0, None

    def keep(self, message):
        self.sent.append(message)
        return self.session.keep(message)

    def accept(self, message):
        if not self.session.accept(message):
            return False
        if not isinstance(message, (Heartbeat, Refused)):
            if self.other.sent[self.received : self.received + 1] != [message]:
                raise Violation(f"8: a message was lost or doubled before {message}")
            self.received += 1
        return True
