"""One set of agents, from their start to their clean-up. Every command launches through this."""

from __future__ import annotations

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any, TypeVar

from ... import __version__
from ...diagnosis import losses
from ...diagnosis.evidence import NodeLoss, ProcessExit, Verdict
from ...diagnosis.folding import sorted_hostlist
from ...hostlists import expand_hostlist
from ...system import log
from ...system.clock import RunningClock, countdown
from ...system.processes import DEFAULT_GRACE
from ...system.signals import ECHO_SECONDS, STOP_SIGNALS, signal_name
from .. import protocol
from ..protocol import LaunchSpec, Message, Output
from . import cancel
from .channel import Channel, ConnectionClosed, Event, Received, TransportEnded, TransportLine
from .context import LAST_OUTPUT_SECONDS, LaunchContext
from .node_states import NodeStates
from .stdin import InputFeed
from .transport_lines import TransportLines

_M = TypeVar("_M", bound=Message)
OutputHandler = Callable[[str, Output], None]  # Takes a host and its output.

SAME_FAULT_SECONDS = 2  # For other nodes to fail to start in the same way as the first.
_POLL_SECONDS = 1
_CONNECT_SECONDS = 30  # For an agent to get through, at most.
_LAST_WORDS_SECONDS = 0.2  # For what an agent printed to follow the news of its exit.
_CLEAN_UP_SECONDS = 30  # For an agent to finish, beyond the grace.
_EXIT_SECONDS = 5  # For the transport's processes to end after their agents.
_SWEEP_SECONDS = 20
_REDIAL_SECONDS = 2  # A peer that has lost only its agent dials again at once.
_LEAST_START_SECONDS = 5  # With less time than this, starting anew would blame healthy nodes.
_JOB_CONTROL = (*STOP_SIGNALS, signal.SIGTSTP, signal.SIGCONT)  # Any other signal is a warning.


class AgentGroup:
    """The agents of one attempt.

    Use it in a ``with`` block, whose end stops every process on every node, whatever has happened.
    Events are handled only in `poll` and in the methods that wait.
    """

    def __init__(
        self,
        context: LaunchContext,
        spec: LaunchSpec,
        hosts: Sequence[str],
        on_output: OutputHandler | None = None,
    ) -> None:
        """Without ``on_output``, the output goes to the console."""
        self.hosts = hosts
        self.clock = RunningClock(longest_step=min(2 * _POLL_SECONDS, context.node_timeout / 2))
        self.exits: list[ProcessExit] = []
        self.inspected: list[tuple[str, protocol.Inspected]] = []  # With their hosts, in order.
        self._warning_signals: set[int] = set()
        self.last_warning_at = -math.inf  # Whether an agent got it or we did.
        self.last_output_at = 0.0
        self.input: InputFeed | None = None
        self.after_poll: Callable[[], None] = lambda: None
        self._context, self._spec, self._on_output = context, spec, on_output
        self._channel = Channel(context)
        self._states = NodeStates([], self._channel.disconnect)
        self._left_out: dict[str, NodeLoss] = {}  # Lost before the agents were started anew.
        self.lines = TransportLines(context, self._states)
        self._reports: dict[type[Message], dict[str, Any]] = defaultdict(dict)
        self._awaited_kind: type[Message] | None = None
        self._next_silence_check = 0.0
        self.is_stopping = False

    def __enter__(self) -> AgentGroup:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            # If even that has failed, the agents end their processes when we hang up.
            self._channel.close(self._spec.grace + _CLEAN_UP_SECONDS if self.are_at_work else 0)
        self._sweep()

    @property
    def lost(self) -> dict[str, NodeLoss]:
        return self._left_out | self._states.lost

    @property
    def has_lost_a_node(self) -> bool:
        return bool(self._left_out or self._states.lost)

    @property
    def running(self) -> Set[str]:
        return self._states.running

    @property
    def are_at_work(self) -> bool:
        return bool(self._states.running) and not self._states.is_starting

    @property
    def cancelled_by(self) -> int | None:
        """The signal with which we or the agents were told to stop."""
        return self._context.inbox.stop_signal or self._states.cancelled_by

    @property
    def signals(self) -> set[int]:
        """The warning signals that some agent has got, and the stop signals that all have."""
        states = self._states
        return self._warning_signals | (states.stop_signals if states.cancelled_by else set())

    @property
    def interruption(self) -> Verdict | None:
        """Why there is no point in going on, on any node. A sweep always goes on."""
        if isinstance(self._spec.task, protocol.Sweep):
            return None
        return losses.interruption(self.cancelled_by, self._context.console.errors)

    @property
    def lost_output(self) -> Verdict | None:
        """The verdict for a launch that has worked, but whose output did not fit on its disk."""
        return losses.interruption(None, self._context.console.overflows)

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
                self.wait_until(lambda: False, _POLL_SECONDS)
            elif need_all or self.interruption:
                break
            else:  # A transport may give up on all nodes when it cannot reach one.
                self._left_out, has_waited = self.lost, False
                hosts = [host for host in hosts if host not in self._left_out]
            self._channel.close()
            self._channel = Channel(self._context)
        return False

    def send(self, host: str, message: Message) -> None:
        self._channel.send(host, message)

    def broadcast(self, message: Message) -> None:
        self._channel.broadcast(message)

    def reports(self, kind: type[_M]) -> dict[str, _M]:
        """Return the messages of this kind that have arrived, by host."""
        return self._reports[kind]

    def gather(
        self, kind: type[_M], seconds: float, *, need_all: bool = True, hosts: Sequence[str] = ()
    ) -> dict[str, _M]:
        """Wait for this message from each agent, or from those on some ``hosts``.

        If we ``need_all``, a lost node ends the wait.
        """
        states, reports, transport = self._states, self.reports(kind), self._context.transport
        self._awaited_kind = kind
        states.awaited = states.running - reports.keys() - states.lost.keys()
        states.awaited.intersection_update(hosts or self.hosts)
        if not self.wait_until(lambda: not states.awaited or (need_all and states.lost), seconds):
            is_one_step = not transport.has_pipes and transport.sends_commands
            starter = transport.program if states.is_starting and is_one_step else None
            states.record_losses(losses.late_nodes(states.awaited, seconds, bool(reports), starter))
        # The agents are idle now, so this sets their clocks more exactly than any earlier reply.
        self.broadcast(protocol.HeartbeatReply(time.monotonic()))
        return reports

    def wait_until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait for the condition or an interruption. Return False if the time runs out first."""
        return self._poll_until(lambda: condition() or self.interruption, seconds)

    def stop(self, at_most: float = math.inf) -> None:
        """Have the agents end their processes and exit. A second call does nothing."""
        if self.is_stopping or self._states.is_starting:
            return
        states, order = self._states, self._stop_order()
        self.is_stopping, self.input = True, None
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
        states.check_explanations(math.inf)
        for host in self.hosts:
            self._channel.disconnect(host)
        if not any(loss.is_unreachable for loss in states.lost.values()):
            self._poll_until(lambda: not self._channel.processes, min(_EXIT_SECONDS, at_most))

    def poll(self, seconds: float) -> None:
        """Wait at most that long for something to happen, and deal with it."""
        context, states = self._context, self._states
        interval = min(context.node_timeout / protocol.HEARTBEATS, _POLL_SECONDS)
        input_to_await = self.input.pump(states.running, self.send) if self.input else None
        events = self._channel.poll(max(0, min(seconds, interval)), input_to_await)
        self.clock.tick(is_paused=states.is_suspended and not self.cancelled_by)
        now = self.clock.now
        for event in events:
            self._on_event(event)
        for number in context.inbox.wait(0):
            self._on_own_signal(number)
        states.check_explanations(now)
        if now >= self._next_silence_check:
            self._next_silence_check = now + interval
            states.check_silence(now, context.node_timeout, context.job.node_name)
        if context.console.is_full:
            self.last_output_at = now  # The ranks are quiet because we hold them back.
            if self.cancelled_by and context.console.seconds_blocked > LAST_OUTPUT_SECONDS:
                context.console.close()  # Or ranks that print could not finish saving their work.
        self.after_poll()

    def _stop_order(self) -> protocol.Stop:
        states, number = self._states, self.cancelled_by
        if number is None or not states.running:
            return protocol.Stop(signal.SIGTERM, self._spec.grace)
        if cancel.may_be_the_schedulers(self._context):  # It may be signalling the nodes too.
            self._poll_until(lambda: states.has_been_signalled, ECHO_SECONDS / 2)
        return cancel.cancel_order(
            self._context, self._spec, number, has_reached_agents=states.has_been_signalled
        )

    def _poll_until(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = self.clock.now + seconds
        while not condition():
            if self.clock.now >= deadline:
                return False
            self.poll(deadline - self.clock.now)
        return True

    def _connect(self, hosts: Sequence[str], seconds: float, need_all: bool) -> bool:
        """Start agents on these hosts, and say whether all have connected."""
        states = self._states = NodeStates(hosts, self._channel.disconnect)
        self._reports.clear()
        self.lines = TransportLines(self._context, states)
        # An agent must give up well before we do, or we would never learn why.
        self._channel.start_agents(hosts, self._spec.name, min(seconds / 2, _CONNECT_SECONDS))
        hellos = self.gather(protocol.Hello, seconds, need_all=need_all)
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
        if hosts and not isinstance(self._spec.task, protocol.Sweep):
            spec = self._spec.replace(task=protocol.Sweep())
            with AgentGroup(self._context, spec, hosts) as sweepers:
                patience = _REDIAL_SECONDS if self._context.door else _SWEEP_SECONDS
                if sweepers.start(lambda: patience, need_all=False):
                    seconds = spec.grace + 2 * _SWEEP_SECONDS
                    sweepers.wait_until(lambda: not sweepers.are_at_work, seconds)
            if sweepers.has_lost_a_node and not self.cancelled_by:  # A cancel ends them anyway.
                where = sorted_hostlist(sweepers.lost)
                self._context.console.call(partial(log.warn, f"processes may be left on {where}"))

    def _on_event(self, event: Event) -> None:
        states = self._states
        if isinstance(event, Received):
            states.on_message(event.host, self.clock.now, time.monotonic())
            self._on_message(event.host, event.message)
        elif isinstance(event, ConnectionClosed) and event.problem:
            states.drop([event.host], NodeLoss(f"we {event.problem}", is_unreachable=True))
        elif isinstance(event, ConnectionClosed):
            states.on_connection_closed(event.host, self.clock.now)
        elif isinstance(event, TransportLine):
            self.lines.on_line(event, self.clock.now, is_shown=not self._is_shutdown_noise())
        elif isinstance(event, TransportEnded):
            said = f": {event.process.last_line}" if event.process.last_line else ""
            reason = f"{self._context.transport.program} ended{said}"
            states.on_transport_ended(event.process.hosts, reason)

    def _on_message(self, host: str, message: Message) -> None:
        is_all_progress = self._spec.output.progress is None and self._spec.service is None
        if isinstance(
            message, (protocol.Activity, Output) if is_all_progress else protocol.Activity
        ):
            self.last_output_at = self.clock.now
        if isinstance(message, Output) and self._on_output:
            self._on_output(host, message)
        elif isinstance(message, Output):
            self._context.console.write(message.stream, message.data)
        elif isinstance(message, protocol.Exited):
            self.exits.append(message.exit)
        elif isinstance(message, protocol.Inspected):
            self.inspected.append((host, message))
        elif isinstance(message, protocol.Notice):
            if not isinstance(self._spec.task, protocol.Examine):  # Its findings say it all.
                self._context.console.call(partial(log.emit, message.kind, message.text))
        elif isinstance(message, protocol.Signalled) and message.signal not in _JOB_CONTROL:
            self._warning_signals.add(message.signal)
            self.last_warning_at = self.clock.now
        elif isinstance(message, protocol.Signalled):
            self._states.on_signal(host, message.signal, self.clock.now, time.monotonic())
        elif isinstance(message, protocol.InputTaken):
            if self.input:
                self.input.on_taken(host, message)
        elif isinstance(message, protocol.Hello) and message.version != __version__:
            reason = f"it has disthelpers {message.version}, and this host has {__version__}"
            self._states.drop([host], NodeLoss(reason))
        elif isinstance(message, protocol.Cancel):
            self._context.inbox.post(message.signal)
        elif isinstance(message, (protocol.StartDaemon, protocol.DaemonEnded)):
            self.send(message.host, message)
        elif isinstance(message, protocol.StartFailed):
            loss = NodeLoss(message.reason, message.status, message.implicates_host)
            self._states.record_losses({host: loss.replace(is_at_start=True)})
        elif isinstance(message, protocol.GaveUp) and host in self._states.running:
            self._states.record_losses({host: losses.GAVE_UP})
        elif isinstance(message, protocol.Done):
            self._states.on_done(host)
        else:
            self._reports[type(message)][host] = message
            if type(message) is self._awaited_kind:
                self._states.awaited.discard(host)

    def _on_own_signal(self, number: int) -> None:
        if number not in STOP_SIGNALS:
            self.broadcast(protocol.SendSignal(number))
            self.last_warning_at = self.clock.now
        elif number == signal.SIGINT and self.is_stopping:  # A second Ctrl-C.
            self.broadcast(protocol.Stop(signal.SIGTERM, grace=0))

    def _is_shutdown_noise(self) -> bool:
        """Say whether the transport's lines now only repeat what we will report in other words."""
        is_quiet_task = isinstance(
            self._spec.task, (protocol.Sweep, protocol.Examine, protocol.Survey, protocol.CountGpus)
        )
        return is_quiet_task or (self.has_lost_a_node and self.is_stopping)
