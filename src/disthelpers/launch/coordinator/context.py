"""What all launches of one call share: the job, the way to its nodes, signals and the console."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from ...errors import DistHelpersError
from ...job import Job
from ...job.discovery import discover_allocation, stale_variables
from ...job.schedulers import QUERY_TIMEOUT, Scheduler, Standing, find_scheduler
from ...job.transports import Transport, choose_transport
from ...system import ownership, settings
from ...system.arguments import check_words
from ...system.record import Record
from ...system.signals import SignalInbox, catch_signals
from ...system.writer import BackgroundWriter
from ..diagnosis.losses import interruption
from .options import AgentOptions
from .script_signal import script_signal_relayed

# After a stop signal, the reader of our output gets this long to take what is left.
LAST_OUTPUT_SECONDS = 2
_STANDING_SECONDS = 5


class Door(Record):
    """Where the nodes dial the head if each runs the command by itself."""

    listening: socket.socket
    names: Mapping[str, str]  # Each node's, by the rank with which it introduces itself.
    identities: dict[str, str]  # By name, of each other node's call, unless that has gone away.


class LaunchContext(Record):
    job: Job
    scheduler: Scheduler
    transport: Transport
    env: Mapping[str, str]  # Ours, without what is left over from another job.
    start_timeout: float
    node_timeout: float
    inbox: SignalInbox
    console: BackgroundWriter  # Our stdout and stderr.
    secret: str = ""  # The user's, for a `door`.
    door: Door | None = None

    def standing(self) -> Standing | None:
        """Ask the scheduler about the job. No heartbeat gets an answer meanwhile, so be brief."""
        return self.scheduler.standing(min(_STANDING_SECONDS, self.node_timeout / 2))

    def flush(self) -> None:
        """Wait until all output is written, but not for long once we are told to stop."""
        while not self.console.drain(LAST_OUTPUT_SECONDS):
            if self.inbox.stop_signal:
                self.console.close()

    def print(self, stream: int, text: bytes) -> None:
        """Write text of our own, after all earlier output. Raise if it cannot be written."""
        self.console.write(stream, text)
        self.flush()
        if failed := interruption(None, self.console.overflows | self.console.errors):
            error = DistHelpersError(failed.failure.reason)
            error.exit_status = failed.failure.status
            raise error


@contextmanager
def launch_context(
    options: AgentOptions,
    cancel: threading.Event | None = None,
    signals: Collection[int] = (),
    env: Mapping[str, str] = os.environ,
) -> Iterator[LaunchContext]:
    """Find the job, and catch the usual signals and these. They reach the caller afterwards."""
    arguments = check_words("srun_args", options.srun_args)
    start_timeout = options.start_timeout or settings.timeout(os.environ, 0)
    env = {**env, **options.place}
    secret = env.pop(settings.SECRET, "")  # No rank may inherit it.
    for stream in (sys.stdout, sys.stderr):  # We write to their descriptors directly.
        with suppress(OSError, AttributeError):
            stream.flush()
    with catch_signals(cancel, also=signals) as inbox:
        scheduler = find_scheduler(env, min(QUERY_TIMEOUT, start_timeout / 4 or QUERY_TIMEOUT))
        job = discover_allocation(scheduler)
        env = ownership.applied(scheduler.env, dict.fromkeys(stale_variables(scheduler, job)))
        transport = choose_transport(job, scheduler, env, arguments)
        context = LaunchContext(
            job=job,
            scheduler=scheduler,
            transport=transport,
            env=env,
            start_timeout=start_timeout or transport.start_timeout,
            node_timeout=options.node_timeout,
            inbox=inbox,
            console=BackgroundWriter(inbox.wake),
            secret=secret,
        )
        try:
            with script_signal_relayed(scheduler, signals):
                yield context
        finally:
            context.flush()
            context.console.close()
