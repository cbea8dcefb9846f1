"""What is known about a launch when its cause of failure is sought, and the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

import disthelpers  # Through it, the Literal types are loaded only if someone asks for them.

from ...system.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...system.literals import Cause, Outcome

# What a message says of the rank that prints it: the fault is its own or its node's, or it has
# timed out waiting for other ranks, or it has noticed that one went away.
CAUSE, WAITED, LOST_PEER = "cause", "waited", "lost-peer"


class Process(Record):
    """A process whose exit an agent reports."""

    name: str  # For messages, such as "rank 3" or "mpirun".
    rank: int | None = None
    implicates_host: bool = True  # False if its failure says nothing about its node.
    # For a process under mpirun: how long to wait for mpirun to end by itself and give its status.
    mpirun_seconds: float | None = None
    is_launcher: bool = False  # It starts the ranks, and their output is part of its own.
    is_service: bool = False  # It must run for as long as the ranks do.


class Clue(Record):
    """A line of output that fits a failure signature."""

    rank: int | None  # If the line names it.
    lines: Sequence[str]  # The end of its traceback, if any, and last the line itself.
    cause: Cause
    role: str
    advice: str
    precedence: int  # The signature's place in its table.
    time: float  # On the coordinator's monotonic clock, like all times here.
    stack: Sequence[str] = ()

    @property
    def line(self) -> str:
        return self.lines[-1]


class WorkerExit(Record):
    """What a launcher says of one of its workers."""

    rank: int
    returncode: int | None  # As in `subprocess`.
    is_first: bool = False  # It is the failure that made the launcher end the others.


class OomKill(Record):
    """The kernel has killed a process of the launch on this node, for lack of memory."""

    limit: int | None  # In bytes.
    advice: str


class Usage(Record):
    seconds: float
    cpu_seconds: float
    peak_memory: int


class ProcessExit(Record):
    process: Process
    host: str
    status: int
    time: float
    signal: int | None = None  # The signal that killed it.
    last_lines: Sequence[str] = ()
    was_stopped: bool = False  # It had been told to stop.
    clues: Sequence[Clue] = ()
    workers: Sequence[WorkerExit] = ()
    oom_kill: OomKill | None = None
    usage: Usage | None = None

    @property
    def has_failed(self) -> bool:
        return self.status != 0 and not self.was_stopped


class NodeLoss(Record):
    """Why a node cannot do its part."""

    reason: str
    status: int = 1
    implicates_host: bool = True  # False if the cause may as well lie elsewhere.
    is_at_start: bool = False  # Nothing of the user's had started there.
    is_unreachable: bool = False  # Its agent may still run, but does not answer.
    needs_sweep: bool = False  # Its agent has ended, and may have left processes behind.


class RankState(Record):
    """What a rank was doing when its agent looked."""

    rank: int
    host: str
    pid: int
    state: str  # A `ProcessState`, or how it has ended.
    cpu: float = 0
    memory: int = 0
    stack: Sequence[str] = ()
    source_line: str = ""  # Of the innermost frame.
    is_moving: bool = False  # Its stack changed while we looked.
    stack_problem: str = ""  # Why a Python program has no stack from py-spy, with the remedy.
    time: float = 0  # When we stopped looking.
    step: str | None = None  # Only `dist_status` meets several.


class StackGroup(Record):
    """Ranks that were doing the same.

    Attributes:
        ranks: Their numbers.
        hosts: Their nodes, as a hostlist.
        state: A `ProcessState`, or ``"exited"``, ``"failed"`` or ``"gave up waiting"``.
        stack: The main thread's frames, innermost first, as ``"step (/ada/train.py:58)"``.
    """

    ranks: tuple[int, ...]
    hosts: str
    state: str
    stack: tuple[str, ...]


class Failure(Record):
    """What went wrong first. Whatever is unknown or does not apply is None.

    Attributes:
        reason: One sentence for people to read.
        status: The exit status that it stands for.
        host: The culprit's node. It is None where the evidence is unclear, or most failed alike.
        rank: The culprit, likewise. A rank that only waited for another is never named.
        signal: The signal that killed the process, such as ``"SIGKILL"``.
        last_lines: The end of that process's output, or the part of it that matters.
        cause: The kind of fault.
        message: The one line of output that tells of it.
        advice: What to do, where there is more to say than for any failure of this cause.
        is_host_suspect: Whether ``host`` itself may be at fault, so that it is better avoided.
        stacks: What the ranks were doing, the odd ones first.
    """

    reason: str
    status: int
    host: str | None = None
    rank: int | None = None
    signal: str | None = None
    last_lines: tuple[str, ...] = ()
    cause: disthelpers.Cause = "unknown"
    message: str | None = None
    advice: str | None = None
    is_host_suspect: bool = False
    stacks: tuple[StackGroup, ...] = ()


class Verdict(Record):
    """How an attempt that did not succeed has ended."""

    outcome: Outcome
    failure: Failure


class Evidence(Record):
    """All that is known when an attempt is over."""

    exits: Sequence[ProcessExit]
    losses: Mapping[str, NodeLoss]
    counts: Mapping[str, int]  # How many ranks each node has, in their order.
    states: Sequence[RankState] = ()  # Of the ranks that still ran when we looked.
    stopped_at: float = float("inf")  # When we began to stop the ranks.
    limit_reached: Verdict | None = None
    is_out_of_time: bool = False  # That limit was `timeout`, which a healthy job can reach too.
    is_quiet: bool = True  # If so, whether the ranks had long stopped printing.

    @property
    def world_size(self) -> int:
        return sum(self.counts.values())

    def ranks_on(self, host: str) -> range:
        first = sum(self.counts[other] for other in takewhile(host.__ne__, self.counts))
        return range(first, first + self.counts[host])
