"""One set of agents, from their start to their clean-up. Every command launches through this."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Sequence
from functools import partial

from ...hostlists import expand_hostlist
from ...system import log
from ...system.clock import countdown
from ...system.processes import DEFAULT_GRACE
from ...system.signals import ECHO_SECONDS, signal_name
from ..diagnosis import losses
from ..diagnosis.evidence import NodeLoss
from ..diagnosis.folding import sorted_hostlist
from ..protocol import messages
from . import cancel
from .agent_watch import AgentWatch
from .channel import Channel
from .node_states import NodeStates
from .transport_lines import TransportLines

SAME_FAULT_SECONDS = 2  # For other nodes to fail to start in the same way as the first.
_RESTART_SECONDS = 1  # Between two tries to reach a scheduler that is away.
_CONNECT_SECONDS = 30  # For an agent to get through, at most.
_LAST_WORDS_SECONDS = 0.2  # For what an agent printed to follow the news of its exit.
_CLEAN_UP_SECONDS = 30  # For an agent to finish, beyond the grace.
_EXIT_SECONDS = 5  # For the transport's processes to end after their agents.
_KILL_SECONDS = 2  # For a cancel by SIGKILL to reach the last node.
_SWEEP_SECONDS = 20
_REDIAL_SECONDS = 2  # A peer that has lost only its agent dials again at once.
_LEAST_START_SECONDS = 5  # With less time than this, starting anew would blame healthy nodes.


class AgentGroup(AgentWatch):
    """The agents of one attempt.

    Use it in a ``with`` block, whose end stops every process on every node, whatever has happened.
    """

    def __enter__(self) -> AgentGroup:
        self._ctrl_z.begin()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            # If even that has failed, the agents end their processes when we hang up.
            self._channel.close(self._spec.grace + _CLEAN_UP_SECONDS if self.are_at_work else 0)
            self._ctrl_z.end()
        self._sweep()

    def start(self, seconds: Callable[[], float], *, need_all: bool = True) -> bool:
        """Start the agents and send them the spec. Say whether that has worked.

        Unless we ``need_all``, they are started anew without the nodes that fail. Each time, they
        get ``seconds()`` to connect. That is also how long we wait for a scheduler that is away.
        """
        hosts, patience, has_waited = self.hosts, countdown(seconds()), False
        while hosts and not self.interruption:
            if self._connect(hosts, patience() if has_waited else seconds(), need_all):
                self._states.is_starting = False
                self._send_spec()
                return True
            # A scheduler that has just come back refuses steps until the nodes have reported to it.
            is_away = self.lines.scheduler_is_away or (has_waited and not self._states.connected)
            if is_away and patience() > _LEAST_START_SECONDS:
                if not has_waited:
                    text = f"waiting up to {patience():.0f} s: {self.lines.scheduler_is_away}"
                    self._context.console.call(partial(log.report, text))
                has_waited = True
                self.wait_until(lambda: False, _RESTART_SECONDS)
            elif need_all or self.interruption:
                break
            else:  # A transport may give up on all nodes when it cannot reach one.
                self._left_out, has_waited = self.lost, False
                hosts = [host for host in hosts if host not in self._left_out]
            self._channel.close()
            self._channel = Channel(self._context)
        return False

    def stop(self, at_most: float = math.inf) -> None:
        """Have the agents end their processes and exit. A second call does nothing."""
        if self.is_stopping or self._states.is_starting:
            return
        states, order = self._states, self._stop_order()
        self.is_stopping = True
        for host in self.hosts:
            is_passed_over = (
                not self._context.scheduler.signals_all_nodes and host not in states.signalled
            )
            self.send(host, order.replace(is_on_its_way=False) if is_passed_over else order)
        self.after_poll()
        if order.grace == math.inf and not self._poll_until(
            lambda: not states.running, DEFAULT_GRACE
        ):
            text = (
                f"processes still run {DEFAULT_GRACE:g} s after {signal_name(order.signal)}; "
                "without --grace, killing them is left to the scheduler"
            )
            self._context.console.call(partial(log.report, text))
        allowed = min(order.grace + _CLEAN_UP_SECONDS, at_most)
        if not self._poll_until(lambda: not states.running, allowed):
            loss = NodeLoss(f"it did not stop within {allowed:g} s", is_unreachable=True)
            states.drop(states.running, loss)
        # Once we hang up, the agents exit, and a cancel that is on its way would leave no trace.
        self._poll_until(lambda: not states.are_only_some_killed, min(_KILL_SECONDS, at_most))
        states.check_explanations(math.inf)
        self.released_at = self.clock.now
        for host in self.hosts:
            self._channel.disconnect(host)
        if not any(loss.is_unreachable for loss in states.lost.values()):
            self._poll_until(lambda: not self._channel.processes, min(_EXIT_SECONDS, at_most))
        if self._context.transport.runs_epilogs and not states.lost:
            self._await_epilogs(min(self._context.node_timeout, at_most - _EXIT_SECONDS))

    def _await_epilogs(self, seconds: float) -> None:
        """Wait longer for the transport, since ending it would cancel its step and the epilogs."""

        def is_over() -> bool:
            # After a warning signal, the time that is left may be needed to requeue.
            return not self._channel.processes or self.last_warning_at > -math.inf

        if seconds > 0 and not self.wait_until(is_over, seconds):
            text = (
                f"ending {self._context.transport.program}, which still runs "
                f"{_EXIT_SECONDS + seconds:.0f} s after the launch; "
                "if an epilog needs longer, raise --node-timeout"
            )
            self._context.console.call(partial(log.warn, text))

    def _stop_order(self) -> messages.Stop:
        states, number = self._states, self.cancelled_by
        if number is None or not states.running:
            return messages.Stop(signal.SIGTERM, self._spec.grace)
        if cancel.may_be_the_schedulers(self._context):  # It may be signalling the nodes too.
            self._poll_until(lambda: states.has_been_signalled, ECHO_SECONDS / 2)
        return cancel.cancel_order(
            self._context, self._spec, number, has_reached_agents=states.has_been_signalled
        )

    def _connect(self, hosts: Sequence[str], seconds: float, need_all: bool) -> bool:
        """Start agents on these hosts, and say whether all have connected."""
        states = self._states = NodeStates(hosts, self._channel.disconnect)
        self._reports.clear()
        self.lines = TransportLines(self._context, states)
        # An agent must give up well before we do, or we would never learn why.
        self._channel.start_agents(hosts, self._spec.name, min(seconds / 2, _CONNECT_SECONDS))
        hellos = self.gather(messages.Hello, seconds, need_all=need_all)
        if door := self._context.door:  # A node may have been started anew, or have gone away.
            door.identities.update(
                {host: it.peer.identity for host, it in hellos.items() if it.peer}
            )
            for host in states.lost.keys() - hellos.keys():
                door.identities.pop(host, None)
        if not states.lost:
            return not self.interruption
        self.wait_until(lambda: not states.awaited, SAME_FAULT_SECONDS)
        self.wait_until(lambda: not self._channel.processes, _LAST_WORDS_SECONDS)
        own_node = self._context.job.node_name
        states.lost |= losses.unconnected_nodes(
            self.lines.cannot_connect, states.connected, own_node
        )
        return False

    def _send_spec(self) -> None:
        context, spec = self._context, self._spec
        services = expand_hostlist(spec.service.hosts) if spec.service else []
        specs = {host: spec.as_seen_by_service(rank) for rank, host in enumerate(services)}
        for node_rank, host in enumerate(expand_hostlist(spec.hosts)):
            specs[host] = spec.replace(node_rank=node_rank)
        for host, own in specs.items():
            has_them = not context.transport.sends_commands and host != context.job.node_name
            self.send(host, own.without_commands() if has_them else own)

    def _sweep(self) -> None:
        """End the processes of agents that were killed, by starting new agents there."""
        hosts = [host for host, loss in self.lost.items() if loss.needs_sweep]
        if hosts and not isinstance(self._spec.task, messages.Sweep):
            spec = self._spec.replace(task=messages.Sweep())
            with AgentGroup(self._context, spec, hosts) as sweepers:
                patience = _REDIAL_SECONDS if self._context.door else _SWEEP_SECONDS
                if sweepers.start(lambda: patience, need_all=False):
                    seconds = spec.grace + 2 * _SWEEP_SECONDS
                    sweepers.wait_until(lambda: not sweepers.are_at_work, seconds)
            if sweepers.has_lost_a_node and not self.cancelled_by:  # A cancel ends them anyway.
                where = sorted_hostlist(sweepers.lost)
                self._context.console.call(partial(log.warn, f"processes may be left on {where}"))
