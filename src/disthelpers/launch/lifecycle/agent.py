"""The agent's state machine: which signal its ranks get and when, and how long they may run.

A signal can reach a node in three ways: from the coordinator, from the scheduler to the agent, and
from the scheduler to the ranks themselves. The ranks get it once.

Ranks may run only while their agent holds a lease, which the answer to each heartbeat renews. When
it runs out, a successor may be at work elsewhere. So they are held with SIGSTOP until the
coordinator either renews the lease, or turns out to have given them up.
"""

from __future__ import annotations

import signal
from enum import Enum, auto

from ...system import timing
from ...system.clock import FOREVER
from ...system.record import Record
from ...system.signals import STOP_SIGNALS
from ...system.timing import Time
from ..protocol import messages
from ..protocol.messages import Grace, Message, Stop


class Phase(Enum):
    WORKING = auto()  # The task runs, from the wait for the spec to the last rank's exit.
    STOPPING = auto()  # The ranks have their stop signal and their grace.
    KILLING = auto()  # Whatever is left is ended, and has until `kill_at`.
    DONE = auto()  # Nothing is left, and the agent waits to be released.
    RELEASED = auto()


class Event(Enum):
    """What an agent is told, beside the coordinator's messages and its own `Signalled`."""

    WOKEN = auto()
    TICK = auto()  # All that has arrived has been told.
    RANKS_STARTED = auto()
    TASK_ENDED = auto()  # From now on, the ranks may get their stop signal.
    SAVERS_ENDED = auto()  # No command runs, and no process that handles the stop signal.
    ALL_ENDED = auto()
    LINK_LOST = auto()  # The coordinator is gone for good.


class SignalRanks(Record):
    number: int
    is_sent: bool = False  # The scheduler has sent it to the agent's descendants.


class HoldRanks(Record):
    is_held: bool


class AgentLifecycle:
    """An action is a message to send, a `SignalRanks` or a `HoldRanks`. Times are monotonic."""

    def __init__(self, node_timeout: float, now: Time) -> None:
        self.phase = Phase.WORKING
        self.deadline = now.monotonic  # When it needs a `TICK`.
        self.kill_at = FOREVER
        self.was_signalled = False  # The agent itself has got a stop signal.
        self.is_link_lost = False
        self.scheduler_signals_ranks = False  # Its signals go to all the agent's descendants.
        self._node_timeout = node_timeout
        self._now = now
        self._actions: list[Record] = []
        self._grace, self._may_be_replaced = Grace(0, 0), False  # Until the spec has come.
        self._stop_signal: int = signal.SIGTERM
        self._signal_at = FOREVER
        self._has_asked_to_stop = False  # The ranks have had a stop signal, from anybody.
        # When each signal came of which no copy has followed, by its number and whether it came
        # from the scheduler.
        self._unmatched: dict[tuple[int, bool], float] = {}
        self._due: list[tuple[float, messages.SendSignal]] = []  # Each with its time.
        self._deferred: list[Record] = []  # Until the ranks are no longer held.
        self._leased_at, self._renewed_at = now.monotonic, now.running
        self._paused_at = -FOREVER
        self._is_held = self._has_task_ended = self._has_ranks = False

    def on(self, event: Event | Message, now: Time) -> list[Record]:
        """Take in an event, and return what is to be done."""
        self._now, self._actions, self.deadline = now, [], FOREVER
        if isinstance(event, messages.Heartbeat) and event.echo > self._leased_at:
            self._leased_at, self._renewed_at = event.echo, now.running
        elif isinstance(event, messages.Paused):
            self._paused_at = now.monotonic
        self._follow_lease(may_give_up=event is Event.TICK)
        if isinstance(event, Event):
            self._on_event(event)
        else:
            self._on_message(event)
        self._follow_lease(may_give_up=False)
        self._pass_on_due_signals()
        if self.phase is Phase.STOPPING and self._has_task_ended:
            self._while_stopping()
        if self.phase is Phase.DONE and self.is_link_lost:
            self.phase = Phase.RELEASED
        return self._actions

    def _on_event(self, event: Event) -> None:
        now = self._now.monotonic
        if event is Event.RANKS_STARTED:
            self._has_ranks, self._has_asked_to_stop = True, False
        elif event is Event.TASK_ENDED:
            self._has_task_ended = True
            if self.phase is Phase.WORKING:
                self._stop(Stop(signal.SIGTERM, self._grace.seconds))
        elif event is Event.SAVERS_ENDED and self.phase in (Phase.WORKING, Phase.STOPPING):
            grace = 0 if self._is_held else self._grace.seconds
            self.phase, self.kill_at = Phase.KILLING, min(self.kill_at, now + grace)
        elif event is Event.ALL_ENDED:
            self.phase = Phase.DONE
            self._actions.append(messages.Done())
        elif event is Event.LINK_LOST and not self.is_link_lost:
            grace = self._grace.after_cancel if self.was_signalled else self._grace.seconds
            if self._may_be_replaced or self._lease_end <= now:
                grace = min(grace, self._lease_end - now)
            self._lose_link(grace)

    def _on_message(self, message: Message) -> None:
        now = self._now.monotonic
        if isinstance(message, messages.LaunchSpec):
            self._grace, self._may_be_replaced = message.grace, message.may_be_replaced
        elif isinstance(message, messages.Signalled):
            self._on_own_signal(message)
        elif isinstance(message, messages.SendSignal):
            # The scheduler may be about to send the ranks this signal too.
            patience = timing.MOMENT / 2 if self.scheduler_signals_ranks else 0
            self._due.append((now + patience, message))
        elif isinstance(message, messages.Start):  # What came before it is not for the ranks.
            self._due = [(now, order) for _, order in self._due]
            self._deferred.clear()
        elif isinstance(message, Stop):
            is_news = self.phase is Phase.WORKING and not message.is_on_its_way
            if is_news and self.scheduler_signals_ranks:  # Any signal went to the agent alone.
                self._has_asked_to_stop = False
            self._stop(message)
        elif isinstance(message, (messages.Release, messages.Refused)):
            self._lose_link(grace=0)

    def _on_own_signal(self, message: messages.Signalled) -> None:
        self._actions.append(message)
        number, now = message.signal, self._now.monotonic
        if number in STOP_SIGNALS:
            self.was_signalled = True
            if self._grace.must_clean_up and self._has_asked_to_stop:
                # After a warning, this is the end. We must be done before we are killed.
                self.kill_at = min(self.kill_at, now + self._grace.after_cancel)
        self._pass_on(number, now, from_scheduler=True)

    def _pass_on_due_signals(self) -> None:
        while self._due and self._is_due(self._due[0][0]):
            order = self._due.pop(0)[1]
            self._pass_on(order.signal, order.time, from_scheduler=False)

    def _pass_on(self, number: int, sent_at: float, *, from_scheduler: bool) -> None:
        """Give the ranks a signal, unless they have just had it by the other way."""
        if self._unmatched.pop((number, not from_scheduler), -FOREVER) < sent_at - timing.SPREAD:
            self._signal_ranks(number, from_scheduler=from_scheduler)
        elif from_scheduler and self.scheduler_signals_ranks:  # So they have got it all the same.
            self._unmatched[number, True] = sent_at

    def _signal_ranks(self, number: int, *, from_scheduler: bool) -> None:
        self._unmatched[number, from_scheduler] = self._now.monotonic
        self._has_asked_to_stop |= number in STOP_SIGNALS
        order = SignalRanks(number, from_scheduler and self.scheduler_signals_ranks)
        actions = self._deferred if self._is_held else self._actions
        actions.append(order)
        if not from_scheduler and number not in STOP_SIGNALS and self._has_ranks:
            actions.append(messages.Signalled(number, is_passed_on=True))

    def _stop(self, order: Stop) -> None:
        """Note when to signal the ranks and when to kill them. Later orders can only hasten."""
        now = self._now.monotonic
        self.kill_at = min(self.kill_at, now + order.grace)
        patience = min(timing.SPREAD, order.grace / 2) if order.is_on_its_way else 0
        self._signal_at = min(self._signal_at, now + patience)
        if self.phase is Phase.WORKING:
            self.phase, self._stop_signal = Phase.STOPPING, order.signal

    def _while_stopping(self) -> None:
        if self._is_due(self.kill_at):
            self.phase = Phase.KILLING
        elif not self._has_asked_to_stop and self._is_due(self._signal_at):
            self._signal_ranks(self._stop_signal, from_scheduler=False)

    def _follow_lease(self, *, may_give_up: bool) -> None:
        """Hold the ranks or let them go on. After the node time-out, give up."""
        if self.is_link_lost:
            return
        has_run_out = not self._is_paused and self._is_due(self._lease_end)
        # Without a time-out or a retry, only another failure makes the coordinator give us up.
        is_in_doubt = self._may_be_replaced or self._node_timeout < FOREVER
        is_held = has_run_out and (is_in_doubt or self.phase is not Phase.WORKING)
        if is_held != self._is_held:
            self._is_held = is_held
            self._actions += [HoldRanks(is_held), *(() if is_held else self._deferred)]
            self._deferred = self._deferred if is_held else []
        # Time in which we were stopped does not count, as the coordinator may have been too.
        seconds_left = self._renewed_at + self._node_timeout - self._now.running
        if not self._is_paused and self._is_due(self._now.monotonic + seconds_left):
            if may_give_up:  # Only a tick says that we have read all that has arrived.
                self._actions.append(messages.GaveUp())
                self._lose_link(grace=0)
            self.deadline = self._now.monotonic

    def _lose_link(self, grace: float) -> None:
        self.is_link_lost = True
        self._stop(Stop(signal.SIGTERM, 0 if self._is_held else grace))

    def _is_due(self, at: float) -> bool:
        """Say whether that time has come. If not, there will be a `TICK` when it does."""
        if at > self._now.monotonic:
            self.deadline = min(self.deadline, at)
        return at <= self._now.monotonic

    @property
    def _is_paused(self) -> bool:
        """Whether the coordinator has been stopped by Ctrl-Z, and has answered nothing since."""
        return self._leased_at < self._paused_at

    @property
    def _lease_end(self) -> float:
        leased_at = self._now.monotonic if self._is_paused else self._leased_at
        return leased_at + timing.lease(self._node_timeout)
