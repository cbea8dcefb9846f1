"""Listens to one set of agents, and keeps track of what they and their transport have said."""

from __future__ import annotations

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any, TypeVar

from ... import __version__
from ...system import log
from ...system.clock import RunningClock
from ...system.signals import STOP_SIGNALS
from ...system.terminal import DeferredCtrlZ
from ..diagnosis import losses
from ..diagnosis.evidence import NodeLoss, ProcessExit, Verdict
from ..protocol import messages
from ..protocol.messages import LaunchSpec, Message, Output
from .channel import Channel, ConnectionClosed, Event, Received, TransportEnded, TransportLine
from .context import LAST_OUTPUT_SECONDS, LaunchContext
from .node_states import NodeStates
from .stdin import InputFeed
from .transport_lines import TransportLines

_M = TypeVar("_M", bound=Message)
OutputHandler = Callable[[str, Output], None]  # Takes a host and its output.

_POLL_SECONDS = 1
_COPY_SECONDS = 10  # For one signal to reach all peers.
_JOB_CONTROL = (*STOP_SIGNALS, signal.SIGTSTP, signal.SIGCONT)  # Any other signal is a warning.


class AgentWatch:
    """What is known of the agents. Only `poll` and the methods that wait handle events."""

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
        self.inspected: list[tuple[str, messages.Inspected]] = []  # With their hosts, in order.
        self._warning_signals: set[int] = set()
        self.last_warning: int | None = None
        self.last_warning_at = -math.inf  # Whether an agent got it or we did.
        self._warned_at: dict[int, float] = {}  # When we last passed each of those on.
        self.last_output_at = 0.0
        self.input: InputFeed | None = None
        self.after_poll: Callable[[], None] = lambda: None
        self._context, self._spec, self._on_output = context, spec, on_output
        self._channel = Channel(context)
        self._ctrl_z = DeferredCtrlZ(context.inbox.wake)
        self._states = NodeStates([], self._channel.disconnect)
        self._left_out: dict[str, NodeLoss] = {}  # Lost before the agents were started anew.
        self.lines = TransportLines(context, self._states)
        self._reports: dict[type[Message], dict[str, Any]] = defaultdict(dict)
        self._awaited_kind: type[Message] | None = None
        self._next_silence_check = 0.0
        self.is_stopping = False
        self.released_at = math.inf  # When we hung up on the agents, which had stopped.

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
        if isinstance(self._spec.task, messages.Sweep):
            return None
        return losses.interruption(self.cancelled_by, self._context.console.errors)

    @property
    def lost_output(self) -> Verdict | None:
        """The verdict for a launch that has worked, but whose output did not fit on its disk."""
        return losses.interruption(None, self._context.console.overflows)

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
        self.broadcast(messages.HeartbeatReply(time.monotonic()))
        return reports

    def wait_until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait for the condition or an interruption. Return False if the time runs out first."""
        return self._poll_until(lambda: condition() or self.interruption, seconds)

    def poll(self, seconds: float) -> None:
        """Wait at most that long for something to happen, and deal with it."""
        context, states = self._context, self._states
        interval = min(context.node_timeout / messages.HEARTBEATS, _POLL_SECONDS)
        feed = None if self.is_stopping else self.input
        input_to_await = feed.pump(states.running, self.send) if feed else ()
        events = self._channel.poll(max(0, min(seconds, interval)), input_to_await)
        if self._ctrl_z.is_pending:
            self.broadcast(messages.Paused())
            self._ctrl_z.stop()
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

    def _poll_until(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = self.clock.now + seconds
        while not condition():
            if self.clock.now >= deadline:
                return False
            self.poll(deadline - self.clock.now)
        return True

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
            self.lines.on_end(event.process, self.clock.now)

    def _on_message(self, host: str, message: Message) -> None:
        is_all_progress = self._spec.output.progress is None and self._spec.service is None
        if isinstance(
            message, (messages.Activity, Output) if is_all_progress else messages.Activity
        ):
            self.last_output_at = self.clock.now
        if isinstance(message, Output) and self._on_output:
            self._on_output(host, message)
        elif isinstance(message, Output):
            self._context.console.write(message.stream, message.data)
        elif isinstance(message, messages.Exited):
            self.exits.append(message.exit)
        elif isinstance(message, messages.Inspected):
            self.inspected.append((host, message))
        elif isinstance(message, messages.Notice):
            if not isinstance(self._spec.task, messages.Examine):  # Its findings say it all.
                self._context.console.call(partial(log.emit, message.kind, message.text))
        elif isinstance(message, messages.Signalled) and message.signal not in _JOB_CONTROL:
            self._warning_signals.add(message.signal)
            self.last_warning, self.last_warning_at = message.signal, self.clock.now
            if self._context.door:  # Nobody else would tell the other nodes.
                self._warn_all(message.signal)
        elif isinstance(message, messages.Signalled):
            self._states.on_signal(host, message.signal, self.clock.now, time.monotonic())
        elif isinstance(message, (messages.InputTaken, messages.InputRead)):
            if self.input:
                self.input.on_answer(host, message)
        elif isinstance(message, messages.Hello) and message.version != __version__:
            reason = f"it has disthelpers {message.version}, and this host has {__version__}"
            self._states.drop([host], NodeLoss(reason))
        elif isinstance(message, messages.Cancel):
            self._context.inbox.post(message.signal)
        elif isinstance(message, (messages.StartDaemon, messages.DaemonEnded)):
            self.send(message.host, message)
        elif isinstance(message, messages.StartFailed):
            loss = NodeLoss(message.reason, message.status, message.implicates_host)
            self._states.record_losses({host: loss.replace(is_at_start=True)})
        elif isinstance(message, messages.GaveUp) and host in self._states.running:
            self._states.record_losses({host: losses.GAVE_UP})
        elif isinstance(message, messages.Done):
            self._states.on_done(host)
        else:
            self._reports[type(message)][host] = message
            if type(message) is self._awaited_kind:
                self._states.awaited.discard(host)

    def _on_own_signal(self, number: int) -> None:
        if number not in STOP_SIGNALS:
            self._warn_all(number)
        elif self._context.inbox.has_second_ctrl_c and self.interruption:
            self.broadcast(messages.Stop(signal.SIGTERM, grace=0))

    def _warn_all(self, number: int) -> None:
        """Pass a warning signal on. Among peers, one signal may be reported by every node."""
        self.last_warning = number
        now = self.last_warning_at = self.clock.now
        if not self._context.door or now > self._warned_at.get(number, -math.inf) + _COPY_SECONDS:
            self._warned_at[number] = now
            self.broadcast(messages.SendSignal(number))

    def _is_shutdown_noise(self) -> bool:
        """Say whether the transport's lines now only repeat what we will report in other words."""
        is_quiet_task = isinstance(
            self._spec.task, (messages.Sweep, messages.Examine, messages.Survey, messages.CountGpus)
        )
        return is_quiet_task or (self.has_lost_a_node and self.is_stopping)
