"""How the ranks of one launch find rank 0 and get one answer from it.

Rank 0 listens on the first free port of a short list that every rank derives from the launch's key.
The others try the whole list. Rank 0 speaks first and names the key, so a stranger on one of the
ports is sent nothing and another launch is never joined. Each rank then sends a report. When all
have, rank 0 decides, answers everybody and closes.
"""

from __future__ import annotations

import selectors
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from ..errors import DeadlineError, DistHelpersError
from ..ports import MEETING_PORTS
from ..system.listening import listen
from ..system.log import report
from ..system.ranges import compress_ranges
from ..system.record import Record
from ..system.settings import TIMEOUT
from .wire import MAX_CONNECTIONS, Connections, Message, decode, send

_CHOICES = 8
_MAX_ANSWER = 16 * 2**20
_NOTICE_AFTER = 30


class RankReport(Record):
    """One rank, as it reports to rank 0."""

    node: str
    reached: str | None = None  # The address of rank 0's host that this rank connected to.
    note: object = None  # What it has to tell rank 0.


def meeting_ports(key: str) -> list[int]:
    """Return the ports on which rank 0 of that launch may listen."""
    start, stride = zlib.crc32(key.encode(errors="surrogateescape")), len(MEETING_PORTS) // _CHOICES
    return [MEETING_PORTS[(start + i * stride) % len(MEETING_PORTS)] for i in range(_CHOICES)]


def host_meeting(
    key: str,
    own: RankReport,
    size: int,
    decide: Callable[[Sequence[RankReport]], Sequence[Message]],
    *,
    local_only: bool,
    timeout: float,
) -> Message:
    """Gather all ranks, send each its part of ``decide(attendees)``, and return rank 0's."""
    attendees = {0: own}
    deadline = _Deadline(timeout)
    with ExitStack() as stack:
        listener = stack.enter_context(closing(_Listener(key, size, local_only)))
        waiting: dict[int, socket.socket] = {}
        try:
            while len(attendees) < size:
                wait = deadline.left(lambda: f"rank(s) {_missing(size, attendees)} to reach rank 0")
                for rank, attendee, connection in listener.arrivals(wait):
                    attendees[rank] = attendee
                    if rank in waiting:  # It was restarted.
                        waiting.pop(rank).close()
                    if len(waiting) < MAX_CONNECTIONS:
                        waiting[rank] = stack.enter_context(connection)
                    else:
                        connection.close()  # It will ask again.
            answers = decide([attendees[rank] for rank in range(size)])
        except DistHelpersError as error:
            for connection in waiting.values():
                send(connection, {"error": str(error), "status": error.exit_status})
            raise

        served = {0} | {rank for rank in waiting if send(waiting[rank], answers[rank])}
        while len(served) < size:
            wait = deadline.left(lambda: f"rank(s) {_missing(size, served)} to fetch the port")
            for rank, _, connection in listener.arrivals(wait):
                with connection:  # A rank that was served is already asking for the next meeting.
                    if rank not in served and send(connection, answers[rank]):
                        served.add(rank)
    return answers[0]


def join_meeting(
    key: str,
    own: RankReport,
    rank: int,
    size: int,
    search: Iterator[Sequence[str]],
    *,
    timeout: float,
) -> Message:
    """Find rank 0 among the addresses that ``search`` yields in turn, and return its answer."""
    deadline = _Deadline(timeout)
    ports = meeting_ports(key)
    tried: dict[str, None] = {}
    found: str | None = None
    pause, longest_pause = 0.005, max(0.1, size / 2000)  # Rank 0 serves some 2,000 calls a second.

    def awaited() -> str:
        if found:
            return f"rank 0 at {found} to hear from all {size} ranks"
        where = ", ".join(list(tried)[:8]) or "no address, as no name resolves; set MASTER_ADDR"
        return f"rank 0 (tried {where}; TCP ports {', '.join(map(str, ports))})"

    with closing(Connections()) as calls:
        while True:
            deadline.left(awaited)
            for address in [found] if found else next(search):
                tried[address] = None
                for port in ports:
                    calls.dial(address, port)
            pause = min(2 * pause, longest_pause)
            next_round = time.monotonic() + pause
            while (wait := next_round - time.monotonic()) > 0:
                for connection, endpoint, greeting in calls.messages(wait):
                    with connection:
                        if greeting != {"meeting": key}:
                            continue
                        found = endpoint[0]
                        send(connection, {"meeting": key, "rank": rank, **vars(own)})
                        if answer := _await_answer(connection, deadline, awaited):
                            return answer


def _await_answer(
    connection: socket.socket, deadline: _Deadline, awaited: Callable[[], str]
) -> Message:
    """Return rank 0's answer, or an empty one if it hangs up first."""
    received = bytearray()
    while not received.endswith(b"\n") and len(received) < _MAX_ANSWER:
        connection.settimeout(deadline.left(awaited))
        try:
            if not (chunk := connection.recv(2**16)):
                break
        except socket.timeout:
            continue
        except OSError:
            break
        received += chunk
    answer = decode(bytes(received))
    if "error" in answer:
        kind = (
            DeadlineError if answer.get("status") == DeadlineError.exit_status else DistHelpersError
        )
        raise kind(f"rank 0 reports: {answer['error']}")
    return answer


class _Deadline:
    """The end of a meeting's time. After 30 seconds it tells the user what is awaited."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._start = time.monotonic()
        self._has_reported = False

    def left(self, awaited: Callable[[], str]) -> float:
        """Return how long to wait before asking again, or raise at the deadline."""
        spent = time.monotonic() - self._start
        if spent >= self._timeout:
            raise DeadlineError(
                f"waited {self._timeout:g} s for {awaited()}. All ranks must make this call, and "
                "equally often, so retry the launch as a whole; if they are just slow, "
                f"raise {TIMEOUT}"
            )
        if spent >= _NOTICE_AFTER and not self._has_reported:
            self._has_reported = True
            report(f"still waiting for {awaited()}")
        return min(self._timeout - spent, _NOTICE_AFTER)


class _Listener:
    """Rank 0's listener. It lets through only well-formed reports for this launch."""

    def __init__(self, key: str, size: int, local_only: bool) -> None:
        self._key, self._size = key, size
        self._listener = _listen(meeting_ports(key), local_only)
        self._callers = Connections()
        self._callers.selector.register(self._listener, selectors.EVENT_READ)

    def arrivals(self, wait: float) -> Iterator[tuple[int, RankReport, socket.socket]]:
        """Wait at most that long, and yield each rank that has reported, with its connection."""
        for connection, _, message in self._callers.messages(wait):
            rank, node = message.get("rank"), message.get("node")
            is_ours = message.get("meeting") == self._key and isinstance(node, str)
            if is_ours and isinstance(rank, int) and 0 < rank < self._size:
                reached = connection.getsockname()[0].removeprefix("::ffff:")
                yield rank, RankReport(str(node), reached, message.get("note")), connection
            else:
                connection.close()
        with suppress(OSError):
            connection, endpoint = self._listener.accept()
            send(connection, {"meeting": self._key})
            self._callers.add(connection, endpoint[:2])

    def close(self) -> None:
        self._callers.close()
        self._listener.close()


def _listen(ports: Sequence[int], local_only: bool) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            return listen(port, local_only=local_only)
    raise DistHelpersError(
        f"rank 0 can listen on none of the TCP ports {', '.join(map(str, ports))} of "
        f"{socket.gethostname()}; set MASTER_ADDR and MASTER_PORT yourself"
    )


def _missing(size: int, present: Iterable[int]) -> str:
    """Return the ranks that are not present, as ``1-3,7``."""
    folded = compress_ranges(set(range(size)).difference(present))
    return folded if len(folded) <= 200 else f"{folded[:200]}..."
