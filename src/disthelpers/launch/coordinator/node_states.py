"""Which agents are still at work, and which nodes are lost. There is no I/O and no clock here."""

from __future__ import annotations

import signal
from collections.abc import Callable, Collection, Mapping, Sequence

from ...job.transports import HostsFailed
from ..diagnosis import losses
from ..diagnosis.evidence import NodeLoss

# Some evidence needs a moment to be understood: a cancel must reach a second agent, and the
# transport must say why a connection has closed. Without that, it counts after this long.
EXPLANATION_SECONDS = 1
# Schedulers send SIGSTOP within this time of SIGTSTP. An agent that speaks later was not stopped.
_SUSPENSION_SECONDS = 5


class NodeStates:
    """The states of the agents that were started together.

    A node can be lost while its agent still runs, and then that agent is stopped like the others.
    ``now`` is on the job's `RunningClock`, and ``real_time`` on a clock that never pauses.
    """

    def __init__(self, hosts: Sequence[str], disconnect: Callable[[str], None]) -> None:
        self.running = set(hosts)  # Neither done nor dropped.
        self.done: set[str] = set()  # They have said so themselves.
        self.awaited: set[str] = set()  # Whoever is lost, done or dropped is taken out.
        self.connected: set[str] = set()  # Now or earlier.
        self.lost: dict[str, NodeLoss] = {}
        self.cancelled_by: int | None = None  # The signal with which the agents were cancelled.
        self.stop_signals: set[int] = set()  # Those that have really reached an agent.
        self.is_starting = True  # The agents have not been told what to do yet.
        self._node_count = len(hosts)
        self._disconnect = disconnect
        self._last_heard: dict[str, float] = {}
        self._suspended_at: dict[str, float] = {}
        self.signalled: set[str] = set()  # A stop signal has reached them directly.
        self._killed = 0
        # The evidence that awaits an explanation: when it will count, and as what.
        self._lone_signals: dict[str, tuple[float, NodeLoss]] = {}
        self._ended_agents: dict[str, tuple[float, NodeLoss]] = {}

    @property
    def is_suspended(self) -> bool:
        return losses.is_suspended(self._suspended_at, self.running)

    @property
    def has_been_signalled(self) -> bool:
        """Whether a stop signal has reached some agent directly."""
        return bool(self.signalled or self.cancelled_by)

    @property
    def are_only_some_killed(self) -> bool:
        """Whether SIGKILL has ended some agents but not all, which is also how a cancel begins."""
        return 0 < self._killed < self._node_count and not self.cancelled_by

    def on_message(self, host: str, now: float, real_time: float) -> None:
        self.connected.add(host)
        if host in self.running:
            self._last_heard[host] = now
        if real_time - self._suspended_at.get(host, real_time) > _SUSPENSION_SECONDS:
            del self._suspended_at[host]

    def on_done(self, host: str) -> None:
        """Expect nothing more from this agent. It stays, so that a cancel still reaches several."""
        self.done.add(host)
        self._forget(host)

    def on_signal(self, host: str, number: int, now: float, real_time: float) -> None:
        """Note that an agent has got a stop signal, or one that suspends or resumes the job."""
        if number == signal.SIGCONT:
            self._suspended_at.pop(host, None)
        elif number == signal.SIGTSTP:
            if host in self.running:
                self._suspended_at[host] = real_time
        else:
            self.signalled.add(host)
            self.stop_signals.add(number)
            if losses.is_cancel(self.signalled, self._node_count):
                self.cancelled_by = number
            elif host in self.running:
                self._lone_signals[host] = now + EXPLANATION_SECONDS, losses.signalled_node(number)

    def on_connection_closed(self, host: str, now: float) -> None:
        self._last_heard.pop(host, None)
        loss = NodeLoss("its agent ended", needs_sweep=True)
        self._ended_agents[host] = now + EXPLANATION_SECONDS, loss

    def on_hosts_failed(self, failed: HostsFailed, now: float) -> None:
        loss = NodeLoss(failed.reason, needs_sweep=failed.has_agent_ended)
        if failed.was_killed and self.is_starting:
            # When a transport cannot start on one node, it kills the agents on the others.
            self._ended_agents |= dict.fromkeys(failed.hosts, (now + EXPLANATION_SECONDS, loss))
            return
        if failed.was_killed:
            self._killed += len(failed.hosts)
            if self._killed >= max(2, self._node_count):  # A cancel spares no node.
                self.cancelled_by = self.cancelled_by or signal.SIGKILL
        self.drop(failed.hosts, loss)

    def on_step_cancelled(self) -> None:
        # A scheduler also cancels a step because it has lost one of its nodes.
        if not any(loss.implicates_host for loss in self.lost.values()):
            self.cancelled_by = signal.SIGTERM

    def on_transport_ended(self, hosts: Collection[str], reason: str) -> None:
        is_one_of_several = len(hosts) == 1 < self._node_count  # Its end takes no other with it.
        loss = NodeLoss(reason, implicates_host=is_one_of_several, needs_sweep=True)
        self.drop(hosts, None if self._has_failed_to_start and not is_one_of_several else loss)

    def check_silence(self, now: float, timeout: float, own_node: str | None) -> None:
        silence = {host: now - heard for host, heard in self._last_heard.items()}
        own_node = own_node if own_node in self.connected else None
        self.record_losses(losses.silent_nodes(silence, timeout, own_node))

    def check_explanations(self, now: float) -> None:
        """Lose the nodes for whose evidence no other explanation has come in time."""
        for host, loss in _pop_due(self._lone_signals, now).items():
            self.signalled.discard(host)
            if not self.cancelled_by:
                self.record_losses({host: loss})
        is_another_nodes_fault = self._has_failed_to_start
        for host, loss in _pop_due(self._ended_agents, now).items():
            self.drop([host], None if is_another_nodes_fault else loss)

    def record_losses(self, new: Mapping[str, NodeLoss]) -> None:
        """Record why nodes are lost. Each keeps its first reason."""
        for host, loss in new.items():
            if self.is_starting:
                loss = loss.replace(is_at_start=True, needs_sweep=False)
            self.lost.setdefault(host, loss)
            self.awaited.discard(host)
            if loss.is_unreachable:
                self.drop([host], None)

    def drop(self, hosts: Collection[str], loss: NodeLoss | None) -> None:
        """Hang up on those of the agents that are still running, and record the loss, if any."""
        for host in [host for host in hosts if host in self.running]:
            self._forget(host)
            self._disconnect(host)
            if loss:
                self.record_losses({host: loss})

    def _forget(self, host: str) -> None:
        self.running.discard(host)
        self.awaited.discard(host)
        self._suspended_at.pop(host, None)
        self._last_heard.pop(host, None)

    @property
    def _has_failed_to_start(self) -> bool:
        """Whether a node was lost at the start, which takes the other agents with it."""
        return self.is_starting and bool(self.lost)


def _pop_due(pending: dict[str, tuple[float, NodeLoss]], now: float) -> dict[str, NodeLoss]:
    due = [host for host, (counts_at, _) in pending.items() if counts_at <= now]
    return {host: pending.pop(host)[1] for host in due}
