"""The part of a node other than the head: it runs its own command whenever the head says so."""

from __future__ import annotations

import errno
import json
import os
import re
import select
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import Cancelled, DeadlineError, DistHelpersError
from ...hostlists import expand_hostlist
from ...system import log, network
from ...system.clock import countdown
from ...system.signals import STOP_SIGNALS, signal_name
from ..agent.link import CoordinatorLink, Dialer
from ..coordinator.agent_watch import OutputHandler
from ..coordinator.channel import Channel, ConnectionClosed, Received, TransportLine
from ..coordinator.context import LaunchContext
from ..coordinator.stdin import InputFeed, InputSource
from ..protocol import frames, messages
from ..protocol.messages import Finish, LaunchSpec, Message
from .join import Joining

_DIAL_SECONDS, _REDIAL_SECONDS = 3, 0.1
_REMINDER_SECONDS = 5
_LAST_CALL_SECONDS = 20  # After a cancel, for the head to hear of it and to tell us the result.
_CLEAN_UP_SECONDS = 30  # For the agent to finish, beyond the grace.
# Of what the head may say, only these reach the agent. None can make it run anything.
_ORDERS = (
    messages.Start,
    messages.StartService,
    messages.ServiceReady,
    messages.Stop,
    messages.SendSignal,
    messages.Inspect,
    messages.Probe,
    messages.Measure,
)


class Follower:
    def __init__(
        self,
        context: LaunchContext,
        joining: Joining,
        make_spec: Callable[[LaunchSpec], LaunchSpec],
        on_output: OutputHandler | None = None,
        stdin: InputSource | None = None,
    ) -> None:
        """``make_spec`` returns this node's own spec for the kind of task that the head's has."""
        self._context, self._own = context, joining.own
        self._make_spec, self._on_output, self._stdin = make_spec, on_output, stdin
        self._address, self._port = joining.head.address, joining.head.port
        self._has_met_the_head = False
        self._early: list[Message] = []  # What came along with the spec.

    def follow(self, longest_pause: float = 0) -> Any:
        """Take part until the launch is over, and return the head's result as JSON has it."""
        while True:
            link = self._dial(longest_pause)
            try:
                order = self._await_order(link)
                if isinstance(order, LaunchSpec):
                    order = self._serve(link, order)
            finally:
                link.close()
            if isinstance(order, Finish) and order.result is None:
                error = DistHelpersError(f"on the head: {order.error}")
                error.exit_status = order.status
                raise error
            if isinstance(order, Finish):
                return json.loads(str(order.result))
            self._context.inbox.wait(_REDIAL_SECONDS if order is None else 0)

    def _dial(self, longest_pause: float) -> CoordinatorLink:
        """Connect to the head. It may not have started yet, or be pausing before a retry."""
        context, where = self._context, f"the head at {self._address}, port {self._port}"
        seconds, reason = context.start_timeout + longest_pause, "its name does not resolve"
        seconds_left, reminder = countdown(seconds), countdown(_REMINDER_SECONDS)
        last_call = _LAST_CALL_SECONDS if self._has_met_the_head else 0
        after_cancel = countdown(last_call)
        while not context.inbox.stop_signal or after_cancel() > 0:
            if not context.inbox.stop_signal:
                after_cancel = countdown(last_call)
            for address in network.resolve(self._address):
                dialer = Dialer(address, self._port, context.secret)
                try:
                    end = dialer.dial(_DIAL_SECONDS)
                except OSError as error:
                    reason = error.strerror or "it does not answer"
                    if not error.errno and isinstance(error, PermissionError):
                        problem = "DISTHELPERS_SECRET is not the same there"
                        raise DistHelpersError(f"cannot join {where}: {problem}") from None
                else:
                    return CoordinatorLink(str(context.job.node_rank), dialer, end, self._own)
            if self._has_met_the_head and (
                reason == os.strerror(errno.ECONNREFUSED) or seconds_left() <= 0
            ):
                break
            if seconds_left() <= 0:
                raise DeadlineError(f"waited {seconds:g} s for {where}: {reason}")
            if reminder() <= 0 and not self._has_met_the_head:
                log.inform(f"waiting up to {seconds_left():.0f} s for {where}: {reason}")
                reminder = countdown(float("inf"))
            context.inbox.wait(_REDIAL_SECONDS)
        if number := context.inbox.stop_signal:
            raise Cancelled(signal_name(number), number)
        raise DistHelpersError(f"lost contact with {where}: {reason}")

    def _await_order(self, link: CoordinatorLink) -> Message | None:
        """Return the head's spec or its last word, or None if it hangs up without either."""
        inbox, was_cancelled = self._context.inbox, self._context.inbox.stop_signal
        link.start_heartbeats(self._context.node_timeout, inbox.wake)
        if was_cancelled:
            link.send(messages.Cancel(was_cancelled))
        poller = select.poll()
        for descriptor in (inbox.fileno(), link.connection.reader):
            poller.register(descriptor, select.POLLIN)
        while not link.is_lost:
            if inbox.stop_signal and not was_cancelled:
                was_cancelled = inbox.stop_signal
                if not self._has_met_the_head:
                    return None
                link.send(messages.Cancel(was_cancelled))
            poller.poll(1000)
            inbox.wait(0)
            self._early = link.receive()
            while self._early:
                if isinstance(order := self._early.pop(0), (LaunchSpec, Finish)):
                    self._has_met_the_head = True
                    return order
        return None

    def _serve(self, link: CoordinatorLink, theirs: LaunchSpec) -> Message:
        """Run one agent, and pass messages between it and the head until that hangs up."""
        spec = self._own_spec(theirs)
        host = expand_hostlist(spec.hosts)[spec.node_rank]
        context = self._context.replace(job=self._context.job.replace(node_name=host))
        channel = Channel(context, clock=link.now)
        orders: list[Message] = [spec, *(it for it in self._early if isinstance(it, _ORDERS))]
        is_connected = is_over = False
        has_ranks = isinstance(spec.task, messages.RunRanks)
        feed = InputFeed(self._stdin, [host]) if self._stdin and has_ranks else None
        try:
            channel.start_agents([host], spec.name, 0)
            while not is_over and not link.is_lost:
                awaited = feed.pump({host}, channel.send) if feed and is_connected else ()
                for event in channel.poll(1, [link.connection.reader, *awaited]):
                    if isinstance(event, Received):
                        is_connected = True
                        self._pass_up(link, event, feed)
                    elif isinstance(event, TransportLine):
                        context.console.write(log.STDERR, event.line)
                    is_over |= isinstance(event, ConnectionClosed) or not channel.processes
                link.connection.flush()
                orders += (order for order in link.receive() if isinstance(order, _ORDERS))
                for number in context.inbox.wait(0) if is_connected else ():
                    self._on_signal(number, link, channel)
                while is_connected and orders:
                    channel.send(host, orders.pop(0))
        finally:
            channel.close(spec.grace + _CLEAN_UP_SECONDS)
            context.flush()
        return spec

    def _own_spec(self, theirs: LaunchSpec) -> LaunchSpec:
        """Return our own spec, with no more of the head's than who takes part."""
        if not re.fullmatch("[0-9a-f]{16}", theirs.id):
            raise frames.ProtocolError("the head has sent a malformed id")
        own = self._make_spec(theirs)
        names = ("id", "node_rank", *messages.NODE_FIELDS)
        output = own.output.replace(
            activity_interval=theirs.output.activity_interval, progress=theirs.output.progress
        )
        if theirs.output.log_prefix and "/" not in theirs.output.log_prefix:
            output = output.replace(log_prefix=theirs.output.log_prefix)
        own = own.replace(output=output, **{name: getattr(theirs, name) for name in names})
        if own.service and theirs.service:
            settled = (*messages.NODE_FIELDS, "peers", "ports", "secret")
            values = {name: getattr(theirs.service, name) for name in settled}
            own = own.replace(service=own.service.replace(**values))
        is_a_part = isinstance(theirs.task, (messages.Sweep, messages.RunService))
        return own.replace(task=theirs.task) if is_a_part else own

    def _pass_up(self, link: CoordinatorLink, event: Received, feed: InputFeed | None) -> None:
        message, console = event.message, self._context.console
        if isinstance(message, messages.Output) and self._on_output:
            self._on_output(event.host, message)
        elif isinstance(message, messages.Output):
            console.write(message.stream, message.data)
        elif feed and isinstance(message, (messages.InputTaken, messages.InputRead)):
            feed.on_answer(event.host, message)
        elif isinstance(message, messages.Notice):
            console.call(partial(log.emit, message.kind, message.text))
        elif not isinstance(message, (messages.Hello, messages.Heartbeat)):
            link.send(message)

    def _on_signal(self, number: int, link: CoordinatorLink, channel: Channel) -> None:
        if number not in STOP_SIGNALS:  # The agent takes it for a copy, if the head has it too.
            for process in channel.processes:
                process.send_signal(number)
        else:
            link.send(messages.Cancel(number))
            if self._context.inbox.has_second_ctrl_c:
                channel.broadcast(messages.Stop(signal.SIGTERM, grace=0))
