"""The agent's event loop: it starts children, watches them, and ends them."""

from __future__ import annotations

import select
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ...errors import DistHelpersError
from ...job.schedulers import Scheduler
from ...system import log, memory
from ...system.clock import FOREVER, countdown
from ...system.processes import DEFAULT_GRACE, stop_trees
from ...system.signals import ECHO_SECONDS, STOP_SIGNALS, SignalInbox
from ..diagnosis.evidence import OomKill, Process, ProcessExit
from ..protocol import messages
from ..protocol.messages import LaunchSpec, Message
from .child import Child, ChildOptions
from .link import CoordinatorLink
from .output import OutputCopier
from .relay import COPY_SECONDS, SignalRelay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from .ancestor import Ancestor
    from .inspection import Inspector

    _M = TypeVar("_M", bound=Message)

_PIPELINE_SECONDS = 1  # For what a finished command left in a pipeline, such as `tee`, to write.
_SAVING_POLL_SECONDS = 0.05  # Only our own children wake us when they exit.
_LONGEST_POLL_SECONDS = 86400


class Stopped(Exception):
    """The coordinator has said to stop, or is gone."""


class Agent:
    """The agent's children and its connection.

    A task is straight-line code that uses this class. Events are handled only while it waits.
    """

    def __init__(
        self,
        link: CoordinatorLink,
        inbox: SignalInbox,
        scheduler: Scheduler,
        ancestor: Ancestor | None,
    ) -> None:
        self.host = link.host
        self.link = link
        self.tag = ""  # Marks all processes of this attempt on this host.
        self.children: list[Child] = []
        self.status = 0  # What to exit with, so that the scheduler records a failure as one.
        self.output = OutputCopier(link, inbox.wake)
        self.relay = SignalRelay(self.children)
        self.readers: dict[int, Callable[[], None]] = {}  # For a task's own descriptors.
        self.writers: dict[int, Callable[[], None]] = {}
        self.on_exit: Callable[[Child], None] = lambda _child: None
        self.clean_up = ExitStack()  # It is closed once all processes have ended.
        # A container's own limit is not our control group's, so only its runtime can tell.
        self.has_container_run_out_of_memory: Callable[[], bool] = lambda: False
        self._inbox, self._scheduler, self._ancestor = inbox, scheduler, ancestor
        self._spec: LaunchSpec  # From `serve` on.
        self._inspector: Inspector | None = None
        self._oom_kills = memory.oom_kills()
        self._handlers: dict[type[Message], Callable[[Any], None]] = {}
        self._unread: dict[type[Message], Any] = {}
        self._grace = self._grace_after_cancel = DEFAULT_GRACE
        self._must_clean_up = False
        self._stop_signal: int | None = None
        self._signal_at = self._kill_at = FOREVER

    def serve(self, task: Callable[[Agent, LaunchSpec], None]) -> None:
        """Carry out the launch's task, end all that it started, and wait to be released."""
        log.redirect(self.send_notice)
        try:
            spec = self._spec = self.expect(LaunchSpec)
            self.tag, self._grace = f"{spec.id}@{self.host}.", spec.grace
            self._grace_after_cancel = spec.grace_after_cancel
            self._must_clean_up = spec.must_clean_up
            self.output.options = spec.output
            task(self, spec)
            self.wait(lambda: not any(child.pipes for child in self.children), _PIPELINE_SECONDS)
            # A wrapper may have died of the stop signal. `Stop` says how long its child may save.
            self.wait(lambda: not self.relay.is_anyone_saving, COPY_SECONDS)
        except Stopped:
            pass
        except DistHelpersError as error:
            self.status = error.exit_status
            self.send(messages.StartFailed(str(error), error.exit_status))
        finally:
            with self.clean_up:
                self._end_children()
        if self._inspector:
            self._inspector.finish()
        self.output.finish_logs()
        self.children.clear()  # Their process ids may be given out again.
        self.send(messages.Done())
        while not self.link.is_lost:  # If we hung up first, TCP could drop what we last sent.
            self._poll(FOREVER)

    def send(self, message: Message) -> None:
        self.link.send(message)

    def expect(self, kind: type[_M]) -> _M:
        """Wait for a message of this kind. Raises `Stopped`."""
        self.wait(lambda: kind in self._unread)
        message: _M = self._unread.pop(kind)
        return message

    def handle(self, kind: type[_M], handler: Callable[[_M], None]) -> None:
        """Call the handler for each message of this kind, starting with one that has come early."""
        self._handlers[kind] = handler
        if kind in self._unread:
            handler(self._unread.pop(kind))

    def wait(self, condition: Callable[[], object], seconds: float = FOREVER) -> bool:
        """Say whether the condition came true in time. Raises `Stopped`."""
        seconds_left = countdown(seconds)
        while not self._stop_signal and not condition() and seconds_left() > 0:
            self._poll(seconds_left())
        if self._stop_signal:
            raise Stopped
        return bool(condition())

    def start(self, command: Sequence[str], env: Mapping[str, str], options: ChildOptions) -> Child:
        self.children.append(Child(command, env, options, self.tag))
        return self.children[-1]

    def report_exit(self, process: Process, status: int, child: Child | None = None) -> None:
        """Tell the coordinator of an exit, with what is known of it if it is our ``child``'s."""
        was_stopped = bool(self._stop_signal or self._inbox.stop_signal)
        is_expected = process.is_service and was_stopped
        if status and not self.status and process.mpirun_seconds is None and not is_expected:
            # A step has the highest status of its tasks, which must not be that of our SIGTERM.
            self.status = 1 if was_stopped else status
        exit = ProcessExit(process, self.host, status, self.link.now(), was_stopped=was_stopped)
        was_killed = status == 128 + signal.SIGKILL and not was_stopped
        if (status and memory.oom_kills() > self._oom_kills) or (
            was_killed and self.has_container_run_out_of_memory()
        ):
            advice = self._scheduler.advice.more_memory
            exit = exit.replace(oom_kill=OomKill(memory.memory_limit(), advice))
        self.send(messages.Exited(child.with_details(exit) if child else exit))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Collect the warnings of a block, and send them together in `Started`."""
        warnings: list[str] = []
        with log.redirected(lambda _kind, text: warnings.append(text)):
            yield
        self.send(messages.Started(warnings))

    def send_notice(self, kind: str, text: str) -> None:
        self.send(messages.Notice(kind, text))

    def _poll(self, seconds: float) -> None:
        """Wait at most that long for something to happen, and deal with it."""
        connection = self.link.connection
        readable = filter(self.output.may_read, self.children)
        pipes = {pipe: child for child in readable for pipe in child.pipes}
        events = dict.fromkeys([self._inbox.fileno(), *pipes, *self.readers], select.POLLIN)
        events |= dict.fromkeys(self.writers, select.POLLOUT)
        if not connection.has_ended:
            events[connection.reader] = select.POLLIN
            if connection.has_unsent:
                events[connection.writer] = events.get(connection.writer, 0) | select.POLLOUT
        poller = select.poll()
        for descriptor, mask in events.items():
            poller.register(descriptor, mask)
        # Logs that are blocked do not wake us, so we have to look.
        seconds = min(seconds, 1 if self.output.are_logs_behind else _LONGEST_POLL_SECONDS)
        ready = [descriptor for descriptor, _ in poller.poll(1000 * max(seconds, 0))]

        # A child that a signal has just killed must count as stopped, so signals come first.
        has_child_exited = self._inbox.fileno() in ready and self._take_signals(0)
        for descriptor in ready:
            if descriptor in pipes:
                self.output.read(pipes[descriptor], descriptor, len(ready))
            elif descriptor in self.readers:
                self.readers[descriptor]()
            elif descriptor in self.writers:
                self.writers[descriptor]()
        if connection.has_unsent:
            connection.flush()
        if connection.reader in ready:
            for message in self.link.receive():
                self._on_message(message)
        if self.link.is_lost:
            is_cancel = self._inbox.stop_signal is not None
            grace = self._grace_after_cancel if is_cancel else self._grace
            self._begin_to_stop(messages.Stop(signal.SIGTERM, grace))
        if has_child_exited:
            self._reap()
        self.output.check_logs()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, messages.Stop):
            is_news = not self._stop_signal and not message.is_on_its_way
            if is_news and self._scheduler.signals_descendants():
                self.relay.forget_stop_signals()
            self._begin_to_stop(message)
        elif isinstance(message, messages.Inspect):
            self._inspect(message)
        elif isinstance(message, messages.SendSignal):
            self._wait_for_same_signal(message.signal)
            self.relay.pass_on(message.signal, from_scheduler=False)
        elif type(message) in self._handlers and not self._stop_signal:
            self._handlers[type(message)](message)
        else:
            self._unread[type(message)] = message

    def _inspect(self, order: messages.Inspect) -> None:
        from .inspection import Inspector  # Slow to import.

        if self._inspector is None:
            wake = self._inbox.wake
            self._inspector = Inspector(self._spec, self.link, self.tag, self._ancestor, wake)
        self._inspector.start(order)

    def _take_signals(self, seconds: float) -> bool:
        """Deal with the signals that this process has got, and say if a child has exited."""
        numbers = self._inbox.wait(seconds)
        for number in numbers:
            if number == signal.SIGCHLD:
                continue
            self.send(messages.Signalled(number))
            if number in STOP_SIGNALS and self._must_clean_up and self.relay.has_asked_to_stop:
                # After a warning, this is the end. We must be done before we are killed.
                self._kill_at = min(self._kill_at, time.monotonic() + self._grace_after_cancel)
            is_sent = self._scheduler.signals_descendants()
            self.relay.pass_on(number, from_scheduler=True, is_sent=is_sent)
        return signal.SIGCHLD in numbers

    def _wait_for_same_signal(self, number: int) -> None:
        """Wait a moment for the scheduler to send this signal too, so that we do not repeat it."""
        if self._scheduler.signals_descendants():
            seconds_left = countdown(ECHO_SECONDS / 2)
            while not self.relay.expects_copy(number, from_scheduler=False) and seconds_left() > 0:
                if self._take_signals(seconds_left()):
                    self._reap()

    def _reap(self) -> None:
        """Report the children that have exited, after the output that they left in their pipes."""
        for child in self.children:
            if not child.reap():
                continue
            self.on_exit(child)
            for lines in child.read_backlog():
                self.output.pass_on(child, lines)
            if process := child.options.process:
                self.report_exit(process, child.tree.status or 0, child)

    def _begin_to_stop(self, order: messages.Stop) -> None:
        """Note when to signal the children and when to kill them. Later orders can only hasten."""
        now = time.monotonic()
        self._kill_at = min(self._kill_at, now + order.grace)
        patience = min(COPY_SECONDS, order.grace / 2) if order.is_on_its_way else 0
        self._signal_at = min(self._signal_at, now + patience)
        if not self._stop_signal:
            self._reap()  # Those that have exited by now did so by themselves.
            self._stop_signal = order.signal

    def _end_children(self) -> None:
        """Give the commands the stop signal and their time. Then end whatever they have left."""
        self.readers.clear()
        self.writers.clear()
        number = self._stop_signal or signal.SIGTERM
        if not self._stop_signal:
            self._begin_to_stop(messages.Stop(number, self._grace))
        if self._inspector:
            self._inspector.abort_for_stacks(self.children, self.output.pass_on, spare_savers=True)
        while self.relay.is_anyone_saving:
            if not self.relay.has_asked_to_stop and time.monotonic() >= self._signal_at:
                self.relay.pass_on(number, from_scheduler=False)
            if time.monotonic() >= self._kill_at:
                break
            self._poll(_SAVING_POLL_SECONDS)
        if self._inspector:
            self._inspector.abort_for_stacks(self.children, self.output.pass_on, spare_savers=False)
        self._kill_at = min(self._kill_at, time.monotonic() + self._grace)

        def grace_left() -> float:
            return self._kill_at - time.monotonic()

        def pause(seconds: float) -> None:
            seconds_left = countdown(seconds)
            while seconds_left() > 0:
                self._poll(seconds_left())

        trees = [child.tree for child in self.children]
        stop_trees(trees, grace_left, has_had_term=False, pause=pause)
        self._reap()
        for child in self.children:
            for lines in [*child.read_backlog(), *child.close_pipes()]:
                self.output.pass_on(child, lines)
