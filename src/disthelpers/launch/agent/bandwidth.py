"""Measures the link to one neighbour: with perftest over RDMA, or over TCP."""

from __future__ import annotations

import re
import shutil
import signal
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from ...fabric.selection import roce_v2_gid, select_ports
from ...ports import get_unused_ports
from ...rendezvous.wire import send
from ...system import timing
from ...system.clock import countdown
from ...system.limits import allow_locked_memory
from ...system.machine import read_machine
from ...system.processes import signal_trees
from ..protocol.messages import Measure, Measured
from .agent import Agent
from .child import HIDDEN, Child
from .probe import serve

_PERFTEST = "ib_write_bw"
_SECONDS = 2  # For each measurement.
_BLOCK = 2**20


class BandwidthTest:
    """This node's end of the measurements."""

    def __init__(self, agent: Agent, secret: str, address: str, env: Mapping[str, str]) -> None:
        self._agent, self._secret, self._address, self._env = agent, secret, address, env
        has_perftest = shutil.which(_PERFTEST, path=env.get("PATH", ""))
        machine = read_machine()
        uses_verbs = has_perftest and not machine.efa and not machine.slingshot
        self._rails = select_ports(machine).chosen if uses_verbs else ()
        # First ours for TCP, and then one for perftest on each compute port.
        self.ports = [serve(secret, _send_until_hung_up)]
        if self._rails:
            self.ports += get_unused_ports(len(self._rails))

    def measure(self, order: Measure) -> Measured:
        seconds_left = countdown(order.deadline - self._agent.link.now())
        if order.over_rdma:
            return self._over_rdma(order, seconds_left)
        try:
            return Measured(self._over_tcp(order, seconds_left()))
        except OSError as error:
            return Measured(0, (error.strerror or "timed out").lower())

    def _over_tcp(self, order: Measure, seconds: float) -> float:
        """Return the rate at which the neighbour's data arrives."""
        endpoint, buffer = (order.address, order.ports[0]), bytearray(_BLOCK)
        with socket.create_connection(endpoint, max(seconds, 1), (self._address, 0)) as connection:
            send(connection, {"secret": self._secret})
            # TCP needs a moment to reach its speed, and a traffic shaper to use up its burst.
            for period in (timing.MOMENT, _SECONDS - timing.MOMENT):
                began, received = time.monotonic(), 0
                while (taken := time.monotonic() - began) < period:
                    connection.settimeout(period - taken)
                    with suppress(socket.timeout):
                        received += connection.recv_into(buffer)
        return 8e-9 * received / taken

    def _over_rdma(self, order: Measure, seconds_left: Callable[[], float]) -> Measured:
        """Write from each compute port to the neighbour's at once. Return the slowest's rate."""
        allow_locked_memory()
        rails = range(len(self._rails))
        servers = [self._perftest(rail, self.ports[1 + rail]) for rail in rails]
        clients: dict[int, Child] = {}
        waiting = list(rails)
        while waiting and seconds_left() > 0:
            for rail in waiting:
                clients[rail] = self._perftest(rail, order.ports[1 + rail], order.address)
            self._agent.wait(lambda: all(it.has_exited for it in clients.values()), seconds_left())
            # The neighbour's server may not be listening yet.
            waiting = [it for it in rails if "Couldn't connect" in " ".join(clients[it].last_lines)]
            self._agent.wait(lambda: False, 0.2 if waiting else 0)
        everyone = [*servers, *clients.values()]
        self._agent.wait(lambda: all(it.has_exited for it in everyone), seconds_left())
        for child in everyone:
            if not child.has_exited:
                signal_trees([child.tree], signal.SIGTERM)
        results = [_result(str(self._rails[rail]), child) for rail, child in clients.items()]
        return min(results, key=lambda it: it.gigabits, default=Measured(0, "timed out"))

    def _perftest(self, rail: int, tcp_port: int, *server: str) -> Child:
        port = self._rails[rail]
        options = [f"--ib-dev={port.adapter}", f"--ib-port={port.number}", f"--port={tcp_port}"]
        options += [f"--duration={_SECONDS}", "--report_gbits", "--CPU-freq", "--output=bandwidth"]
        if gid := roce_v2_gid(port):
            options.append(f"--gid-index={gid.slot}")
        return self._agent.start([_PERFTEST, *options, *server], self._env, HIDDEN)


def _result(adapter: str, client: Child) -> Measured:
    lines = [line.strip() for line in client.last_lines]
    rates = [line for line in lines if re.fullmatch(r"[0-9]+\.[0-9]+", line)]
    if client.tree.status == 0 and rates:
        return Measured(float(rates[-1]), adapter=adapter)
    said = lines[-1] if client.has_exited and lines else "timed out"
    return Measured(0, f"{_PERFTEST}: {said}", adapter)


def _send_until_hung_up(connection: socket.socket) -> None:
    block = bytes(_BLOCK)
    with suppress(OSError):
        connection.settimeout(2 * _SECONDS)
        while True:
            connection.sendall(block, socket.MSG_NOSIGNAL)
