"""Reads what a transport's programs print, and passes on what is news to the user."""

from __future__ import annotations

from ...job.transports import HostsFailed, OverMemory, SchedulerAway, StepCancelled
from ...system.log import STDERR
from ..diagnosis.evidence import NodeLoss
from ..protocol.messages import CANNOT_CONNECT
from .channel import TransportLine
from .context import LaunchContext
from .node_states import NodeStates
from .transport_process import TransportProcess


class TransportLines:
    """The lines that follow one start of agents. What they mean goes into ``states``."""

    def __init__(self, context: LaunchContext, states: NodeStates) -> None:
        self.cannot_connect: dict[str, str] = {}  # The agents that have said so, and why.
        self.scheduler_is_away = ""  # The line that says so.
        self.has_reached_time_limit = False
        self.over_memory: OverMemory | None = None
        self._context, self._states = context, states
        # A login script may print the same, so these count only if the command then ends. With
        # each stands whether the agent had connected by then.
        self._last_complaints: dict[TransportProcess, tuple[HostsFailed, bool]] = {}

    def on_end(self, process: TransportProcess, now: float) -> None:
        complaint, was_connected = self._last_complaints.pop(process, (None, False))
        if complaint and was_connected == self._states.connected.issuperset(process.hosts):
            self._states.on_hosts_failed(complaint, now)
        else:
            said = f": {process.last_line}" if process.last_line else ""
            reason = f"{self._context.transport.program} ended{said}"
            self._states.on_transport_ended(process.hosts, reason)

    def on_line(self, event: TransportLine, now: float, *, is_shown: bool) -> None:
        transport, text = self._context.transport, event.line.decode(errors="replace").strip()
        speaker, cannot_connect, why = text.partition(f" {CANNOT_CONNECT}")
        if cannot_connect and (host := speaker.rpartition(" ")[2]) in event.process.hosts:
            self.cannot_connect[host] = reason = f"its agent{cannot_connect}{why}"
            self._states.drop([host], NodeLoss(reason))
            return
        meaning = transport.interpret(text)
        if isinstance(meaning, HostsFailed) and not meaning.hosts:
            hosts = list(event.process.hosts)
            was_connected = self._states.connected.issuperset(hosts)
            self._last_complaints[event.process] = meaning.replace(hosts=hosts), was_connected
            return
        if isinstance(meaning, SchedulerAway) and self._states.is_starting:
            event.process.last_line = self.scheduler_is_away = text
        # What follows that line only guesses at other causes.
        if transport.is_noise(text) or (self.scheduler_is_away and self._states.is_starting):
            return
        if isinstance(meaning, HostsFailed) and self._states.done.issuperset(meaning.hosts):
            is_shown = False  # These agents have exited with the status of their ranks.
        if text and "--help" not in text:  # A usage error ends with a hint to ask for help.
            event.process.last_line = text
        if is_shown:
            self._context.console.write(STDERR, event.line)
        if isinstance(meaning, HostsFailed):
            self._states.on_hosts_failed(meaning, now)
        elif isinstance(meaning, StepCancelled):
            self.has_reached_time_limit |= meaning.is_time_limit
            self._states.on_step_cancelled()
        elif isinstance(meaning, OverMemory) and not (self.over_memory and self.over_memory.limit):
            self.over_memory = meaning
