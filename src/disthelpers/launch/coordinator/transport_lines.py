"""Reads what a transport's programs print, and passes on what is news to the user."""

from __future__ import annotations

from collections.abc import Callable

from ...job.transports import HostsFailed, SchedulerAway, Transport
from ..lifecycle.events import CannotConnect, Event, TransportEnded
from ..lifecycle.nodes import Nodes
from ..protocol.messages import CANNOT_CONNECT
from .transport_process import TransportProcess


class TransportLines:
    """Turns the lines into events. ``nodes`` is what is known of the agents so far."""

    def __init__(self, transport: Transport, show: Callable[[bytes], None]) -> None:
        self._transport, self._show = transport, show
        # A login script may print the same, so these count only if the command then ends. With
        # each stands whether the agent had connected by then.
        self._last_complaints: dict[TransportProcess, tuple[HostsFailed, bool]] = {}

    def on_end(self, process: TransportProcess, nodes: Nodes, *, is_last: bool) -> list[Event]:
        said = f": {process.last_line}" if process.last_line else ""
        ended = TransportEnded([*process.hosts], f"{self._transport.program} ended{said}", is_last)
        complaint, was_connected = self._last_complaints.pop(process, (None, False))
        if complaint and was_connected == nodes.connected.issuperset(process.hosts):
            return [complaint, ended]
        return [ended]

    def on_line(self, process: TransportProcess, line: bytes, nodes: Nodes) -> list[Event]:
        text = line.decode(errors="replace").strip()
        speaker, cannot_connect, why = text.partition(f" {CANNOT_CONNECT}")
        if cannot_connect and (host := speaker.rpartition(" ")[2]) in process.hosts:
            return [CannotConnect(host, f"its agent{cannot_connect}{why}")]
        meaning = self._transport.interpret(text)
        if isinstance(meaning, HostsFailed) and not meaning.hosts:
            was_connected = nodes.connected.issuperset(process.hosts)
            self._last_complaints[process] = meaning.replace(hosts=[*process.hosts]), was_connected
            return []
        if isinstance(meaning, SchedulerAway) and nodes.is_starting:
            process.last_line = text
            return [meaning]
        # What follows that line only guesses at other causes.
        if self._transport.is_noise(text) or (nodes.scheduler_is_away and nodes.is_starting):
            return []
        if text and "--help" not in text:  # A usage error ends with a hint to ask for help.
            process.last_line = text
        # Agents that are done exit with the status of their ranks.
        if not (isinstance(meaning, HostsFailed) and nodes.done.issuperset(meaning.hosts)):
            self._show(line)
        return [meaning] if meaning else []
