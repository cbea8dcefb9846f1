import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import repeat

import pytest
from harness import DEADLINE, wait_until

from disthelpers import DistHelpersError, get_unused_ports
from disthelpers.rendezvous.meeting import RankReport, host_meeting, join_meeting, meeting_ports


@pytest.fixture
def key(monkeypatch):
    # Tests that run at the same time may hold any of the usual ports.
    monkeypatch.setattr("disthelpers.rendezvous.meeting.MEETING_PORTS", get_unused_ports(8))
    return os.urandom(8).hex()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(40) as pool:
        yield pool


def tell_each_its_node(attendees):
    return [{"node": attendee.node} for attendee in attendees]


def host(pool, key, size, decide=tell_each_its_node, timeout=DEADLINE):
    own = RankReport("n0")
    return pool.submit(host_meeting, key, own, size, decide, local_only=True, timeout=timeout)


def join(pool, key, rank, size, timeout=DEADLINE):
    search = repeat(["127.0.0.1"])
    return pool.submit(
        join_meeting, key, RankReport(f"n{rank}"), rank, size, search, timeout=timeout
    )


def call(key):
    def connect():
        for port in meeting_ports(key):
            with suppress(OSError):
                return socket.create_connection(("127.0.0.1", port))
        return None

    return wait_until(connect, "rank 0 to listen")


def test_more_ranks_than_rank_0_keeps_connections_for(pool, key, monkeypatch):
    monkeypatch.setattr("disthelpers.rendezvous.meeting.MAX_CONNECTIONS", 4)
    futures = [*(join(pool, key, rank, 30) for rank in range(29, 0, -1)), host(pool, key, 30)]
    assert [f.result() for f in reversed(futures)] == [{"node": f"n{r}"} for r in range(30)]


def test_callers_that_send_junk_or_nothing_change_nothing(pool, key):
    junk = [b"", b"GET /\r\n", b"\xff" * 9000, b"[" * 4000 + b"\n", b'{"rank": 1, "node": "x"}\n']
    junk += [f'{{"meeting": "{key}", "rank": {r}, "node": "x"}}\n'.encode() for r in (0, 2, "[]")]
    hosting = host(pool, key, 2)
    with ExitStack() as stack:
        for message in [*junk, *[b""] * 300]:
            stack.enter_context(call(key)).sendall(message)
        assert join(pool, key, 1, 2).result() == {"node": "n1"}
    assert hosting.result() == {"node": "n0"}


def test_a_stranger_on_the_first_port_is_sent_nothing(pool, key):
    with socket.create_server(("127.0.0.1", meeting_ports(key)[0])) as stranger:
        joining = join(pool, key, 1, 2)
        with stranger.accept()[0] as connection:
            connection.sendall(b'{"meeting": "another launch"}\n')
            assert connection.recv(100) == b""
        assert host(pool, key, 2).result() == {"node": "n0"}
        assert joining.result() == {"node": "n1"}


def test_strangers_on_all_ports_are_an_error(pool, key):
    with ExitStack() as stack:
        for port in meeting_ports(key):
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        with pytest.raises(DistHelpersError, match="set MASTER_ADDR and MASTER_PORT"):
            host(pool, key, 2).result()


def test_rank_0s_error_reaches_the_others(pool, key):
    def refuse(_):
        raise DistHelpersError("no such interface")

    for future in [host(pool, key, 3, refuse), join(pool, key, 1, 3), join(pool, key, 2, 3)]:
        with pytest.raises(DistHelpersError, match="no such interface"):
            future.result()


def test_deadlines_say_what_was_awaited(pool, key):
    with pytest.raises(TimeoutError, match=r"rank\(s\) 1-4 to reach rank 0"):
        host(pool, key, 5, timeout=0.05).result()
    with pytest.raises(TimeoutError, match=r"rank 0 \(tried 127.0.0.1"):
        join(pool, key, 1, 5, timeout=0.05).result()
