"""Every wait of a launch that no option sets, in seconds, with what it waits for."""

from __future__ import annotations

from ...system.record import Record

POLL = 0.05  # For what cannot wake us, such as the exit of another process's child.
MOMENT = 0.5  # For the second report of one event on this host, or one that all nodes share.
AGAIN = 1  # Between two tries to reach the scheduler, the coordinator or a service.
NEWS = 2  # For what explains a failure, a signal or a closed connection to come from elsewhere.
ANSWER = 5  # For a program to answer or to exit: the scheduler's, the transport's, a log's reader.
SPREAD = 10  # For one signal, or the start of the ranks, to reach the slowest node.
INSPECTION = 12  # For the ranks' stacks.
CLEAN_UP = 30  # For an agent to connect, or beyond the grace to finish.
STUCK = 20  # For a rank that has raised to exit.
LEASE = 60  # For a sign of life. After that, ranks that may have a successor are held.
SAVING = 60  # For the ranks to save, after a signal that does not announce the job's end.
QUIET = 300  # For output, before ranks that run out of time are taken to hang.
SCHEDULERS_PATIENCE = 360  # For a silent node. Schedulers give one up after about five minutes.
OUTAGE = 600  # For a scheduler that is away, to requeue the job.
HANG = 900  # For a rank that has timed out to exit.

HEARTBEATS = 12  # How many an agent sends in one lease.


class Time(Record):
    """The two readings of the clock."""

    running: float  # It stands still while the job is suspended, or this process is stopped.
    monotonic: float


def lease(node_timeout: float) -> float:
    """Return how long ranks may run after their agent's last heartbeat that got an answer."""
    return min(node_timeout, LEASE)
