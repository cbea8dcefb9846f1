"""The coordinator's I/O: the transport's processes, and a connection to each agent.

This module moves bytes and turns them into events. `AgentGroup` decides what they mean.
"""

from __future__ import annotations

import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ...errors import DistHelpersError
from ...job.transports import RemoteCommand
from ...system.clock import countdown
from ...system.interpreter import own_command
from ...system.limits import allow_descriptors
from ...system.record import Record
from ..protocol import handshake
from ..protocol.connection import Connection, new_scratch
from ..protocol.frames import ProtocolError, encode
from ..protocol.messages import (
    Credit,
    Heartbeat,
    HeartbeatReply,
    Hello,
    LaunchSpec,
    Message,
    Output,
)
from ..protocol.sealing import seal
from .context import LaunchContext
from .listener import Listener, listen_on_any
from .transport_process import TransportProcess

# An agent may have one window of output under way. The windows of all agents add up to about this.
_ALL_WINDOWS = 8 * 2**20
_SMALLEST_WINDOW, _LARGEST_WINDOW = 2**12, 2**18
_STARTING_SECONDS = 3  # A host that has not answered by then is likelier dead than logging in.
_STRANGERS = 64  # How many callers beyond the agents may be in their handshake at once.


class Event(Record):
    """Something that has happened on the channel."""


class Received(Event):
    host: str
    message: Message


class ConnectionClosed(Event):
    host: str
    problem: str = ""  # Set if we have closed it, because the agent sent something malformed.


class Unexpected(Event):
    """Somebody who knows the secret has called under a name that we do not wait for."""

    message: Hello


class TransportLine(Event):
    """A line from a transport's program, a prolog, or an agent that has no connection."""

    process: TransportProcess
    line: bytes


class TransportEnded(Event):
    process: TransportProcess


class AgentConnection(Connection):
    """The coordinator's end of one agent's connection."""

    def __init__(self, end: socket.socket, scratch: memoryview, greeting: bytes) -> None:
        super().__init__(end.fileno(), end.fileno(), scratch, greeting)
        self.socket = end
        self.host = ""  # Known from its Hello.
        self.used_credit = 0
        self.is_awaiting_room = False

    def _write(self, data: memoryview) -> int:
        return self.socket.send(data, socket.MSG_NOSIGNAL)  # The caller may not ignore SIGPIPE.


class Channel:
    """Starts one set of agents, and carries their messages until it is closed."""

    def __init__(self, context: LaunchContext, clock: Callable[[], float] = time.monotonic) -> None:
        """The agents date their reports by the ``clock``."""
        self.processes: set[TransportProcess] = set()
        self._context, self._clock = context, clock
        self._unstarted: deque[tuple[RemoteCommand, Callable[[], None]]] = deque()
        self._starting: dict[str, float] = {}  # Until when each host keeps another from starting.
        self._selector = selectors.DefaultSelector()
        self._selector.register(context.inbox, selectors.EVENT_READ, lambda: None)
        self._listener: Listener | None = None
        self._expected: set[str] = set()
        self._connections: set[AgentConnection] = set()
        self._by_host: dict[str, AgentConnection] = {}
        self._due_credit: set[AgentConnection] = set()
        self._window = _SMALLEST_WINDOW
        self._scratch = new_scratch(_LARGEST_WINDOW)
        self._events: list[Event] = []

    def start_agents(self, hosts: Sequence[str], name: str, connect_timeout: float) -> None:
        """Run the transport's commands. Each agent that connects shows as a `Hello`."""
        context, transport = self._context, self._context.transport
        self._expected = set(hosts)
        self._window = min(max(_ALL_WINDOWS // len(hosts), _SMALLEST_WINDOW), _LARGEST_WINDOW)
        env = transport.starting_environment()
        timeouts = [str(context.node_timeout), str(connect_timeout)]
        agent = partial(own_command, "launch.agent.main", *timeouts)
        own = context.job.node_name if transport.starts_own_node_directly else None
        others = [host for host in hosts if host != own]
        commands = transport.commands(others, name) if others else []
        room = self._make_room(len(hosts), len(commands))
        if own and own in hosts:
            self._start_on_pipes(agent(own), env, [own], may_be_signalled=True)
        if context.door and others:
            self.await_peers(others)
        elif transport.has_pipes:
            for remote in commands:
                line = transport.command_line(remote.words, agent(*remote.hosts))
                start = partial(
                    self._start_on_pipes, line, env, remote.hosts, transport.may_be_signalled
                )
                self._unstarted.append((remote, start))
            self._start_more()
        elif commands:
            secret = transport.secret() or handshake.new_secret()
            port = self._listen(listen_on_any(transport.listening_ports()), secret, room)
            env[handshake.SECRET_VARIABLE] = secret
            address = transport.launch_address()
            for remote in commands:
                where = [*remote.hosts, address] if address else ["-", "-"]
                line = transport.command_line(remote.words, agent(*where, str(port)))
                self._add_process(TransportProcess(line, env, remote.hosts, None))

    def await_peers(self, hosts: Sequence[str]) -> None:
        """Let these nodes, which run the command by themselves, connect."""
        self._expected.update(hosts)
        if self._context.door and not self._listener:
            room = self._make_room(len(hosts), 0)
            listening = self._context.door.listening.dup()
            listening.setblocking(False)
            self._listen(listening, self._context.secret, room)

    def send(self, host: str, message: Message) -> None:
        """Send a message to one agent, if it is still connected."""
        if isinstance(message, LaunchSpec) and self._listener and self._is_over_tcp(host):
            message = seal(message, self._listener.secret)
        if host in self._by_host:
            self._write(self._by_host[host], encode(message))

    def broadcast(self, message: Message) -> None:
        frame = encode(message)
        for connection in self._by_host.values():
            self._write(connection, frame)

    def disconnect(self, host: str) -> None:
        """Hang up. An agent that still has processes ends them when it notices."""
        self._expected.discard(host)
        if host in self._by_host:
            self._remove_connection(self._by_host[host])

    def poll(self, seconds: float, also: Sequence[int] = ()) -> list[Event]:
        """Wait at most that long for something to happen, and return what has.

        A signal ends the wait too, and so does data at the descriptors ``also``.
        """
        self._start_more()
        if not self._context.console.is_full:
            for connection in self._due_credit:
                self._write(connection, encode(Credit(connection.used_credit)))
                connection.used_credit = 0
            self._due_credit.clear()
        for descriptor in also:
            self._selector.register(descriptor, selectors.EVENT_READ, lambda: None)
        ready = self._selector.select(seconds)
        for descriptor in also:
            self._selector.unregister(descriptor)
        for key, _ in ready:
            key.data()
        events, self._events = self._events, []
        return events

    def close(self, patience: float = 0) -> None:
        """Hang up on all agents, and end the transport's processes that outlast the patience."""
        for connection in list(self._connections):
            self._remove_connection(connection)
        if self._listener:
            self._listener.close()
        seconds_left = countdown(patience)
        for process in self.processes:
            process.close(max(0, seconds_left()))
        self.processes.clear()
        self._selector.close()

    def _is_over_tcp(self, host: str) -> bool:
        return host in self._by_host and self._by_host[host].socket.family != socket.AF_UNIX

    def _make_room(self, hosts: int, processes: int) -> int:
        """Return how many callers may be in their handshake at once."""
        # Each agent needs one descriptor, and for a moment a second one when it checks in.
        room = allow_descriptors(2 * hosts + processes + _STRANGERS) - hosts - processes
        if room < 8:
            raise DistHelpersError(
                f"{hosts} nodes need more open files than `ulimit -Hn` allows on this host"
            )
        return min(hosts + _STRANGERS, room // 2)

    def _listen(self, listening: socket.socket, secret: str, capacity: int) -> int:
        on_agent = self._add_tcp_connection
        self._listener = Listener(self._selector, listening, secret, capacity, on_agent)
        return self._listener.port

    def _start_more(self) -> None:
        """Start as many of the commands that wait as the transport allows."""
        most = self._context.transport.most_starting
        while self._unstarted:
            now = time.monotonic()
            self._starting = {
                host: until
                for host, until in self._starting.items()
                if now < until and host in self._expected
            }
            if most and len(self._starting) >= most:
                return
            remote, start = self._unstarted.popleft()
            if remote.hosts[0] in self._expected:
                self._starting[remote.hosts[0]] = now + _STARTING_SECONDS
                start()

    def _start_on_pipes(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        hosts: Sequence[str],
        may_be_signalled: bool,
    ) -> None:
        ours, theirs = socket.socketpair()
        self._add_connection(ours, handshake.GREETING)
        with theirs:
            self._add_process(
                TransportProcess(
                    command, env, hosts, theirs.fileno(), may_be_signalled=may_be_signalled
                )
            )

    def _add_process(self, process: TransportProcess) -> None:
        self.processes.add(process)
        self._selector.register(process, selectors.EVENT_READ, partial(self._read_lines, process))

    def _read_lines(self, process: TransportProcess) -> None:
        self._events += (TransportLine(process, line) for line in process.read_lines())
        if process.has_ended:
            self._selector.unregister(process)
            self.processes.remove(process)
            process.close()
            self._events.append(TransportEnded(process))

    def _add_tcp_connection(self, end: socket.socket) -> None:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._add_connection(end)

    def _add_connection(self, end: socket.socket, greeting: bytes = b"") -> None:
        connection = AgentConnection(end, self._scratch, greeting)
        self._connections.add(connection)
        self._selector.register(end, selectors.EVENT_READ, partial(self._serve, connection))

    def _remove_connection(self, connection: AgentConnection) -> None:
        self._connections.remove(connection)
        self._due_credit.discard(connection)
        self._by_host.pop(connection.host, None)
        self._selector.unregister(connection.socket)
        connection.socket.close()

    def _write(self, connection: AgentConnection, frames: bytes = b"") -> None:
        connection.flush(frames)
        if connection.has_unsent != connection.is_awaiting_room:
            connection.is_awaiting_room = connection.has_unsent
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.has_unsent else 0)
            self._selector.modify(connection.socket, events, partial(self._serve, connection))

    def _serve(self, connection: AgentConnection) -> None:
        if connection.has_unsent:
            self._write(connection)
        problem = ""
        try:
            messages = connection.receive()
        except ProtocolError as error:
            messages, problem = [], str(error)
        for message in messages:
            if not connection.host and not self._admit(connection, message):
                self._remove_connection(connection)
                return
            self._on_message(connection, message)
        if connection.has_ended or problem:
            self._remove_connection(connection)
            if connection.host:
                self._events.append(ConnectionClosed(connection.host, problem))

    def _admit(self, connection: AgentConnection, first: Message) -> bool:
        """Deal with a connection's first message, and say whether the connection stays open."""
        if not isinstance(first, Hello):
            return False
        door = self._context.door
        host = (
            door.names.get(first.host, first.host)
            if door and (first.peer or first.is_check_in)
            else first.host
        )
        if first.is_check_in:
            if host in self._by_host:
                connection.send(HeartbeatReply(self._clock()))
                self._events.append(Received(host, Heartbeat()))
            return False
        if host not in self._expected:
            self._events.append(Unexpected(first))
            return False
        self._expected.remove(host)
        connection.host = host
        self._by_host[host] = connection
        self._write(connection, encode(Credit(self._window)))
        return True

    def _on_message(self, connection: AgentConnection, message: Message) -> None:
        if isinstance(message, Output):
            connection.used_credit += len(message.data)
            if connection.used_credit >= self._window // 2:
                self._due_credit.add(connection)
        elif isinstance(message, (Hello, Heartbeat)):
            self._write(connection, encode(HeartbeatReply(self._clock())))
        self._events.append(Received(connection.host, message))
