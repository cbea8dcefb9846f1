"""Binds a task that another launcher has started.

That launcher may have given each task CPUs and a GPU of its own, and hidden the others'. So a
node's tasks tell the first of them what they have, and it shares out the CPUs of them all.
"""

from __future__ import annotations

import hashlib
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from ..system import settings, timing
from ..system.clock import countdown
from ..system.log import warn
from ..system.ranges import compress_ranges
from . import Job
from .binding import Share, are_the_jobs, gpus_of_ranks, share_out
from .schedulers import find_scheduler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group.


def bind_task(job: Job, env: Mapping[str, str], *, near_gpu: bool) -> Share | None:
    """Bind this process and return its share, or warn. All the node's tasks must call it."""
    if job.local_rank is None or not job.local_world_size:
        warn("this process is not bound, as no launcher has said how many tasks share its node")
        return None
    gpu = gpus_of_ranks(job.local_world_size, env)[job.local_rank] if near_gpu else None
    own = {"rank": job.local_rank, "cpus": sorted(os.sched_getaffinity(0)), "gpu": gpu}
    key = f"{os.getuid()} {job.job_id} {job.launcher} {job.launch_id} {job.node_name}"
    address = f"\0disthelpers/bind/{hashlib.sha256(os.fsencode(key)).hexdigest()}"
    seconds = settings.timeout(env, timing.SLOW)

    def decide(tasks: list[Any]) -> list[Any]:
        scheduler, cpus = find_scheduler(env), {cpu for task in tasks for cpu in task["cpus"]}
        allocated = scheduler.cpus_by_host().get(job.node_name or "")
        if not are_the_jobs(cpus, scheduler, allocated):
            return [None] * len(tasks)
        gpus = [task["gpu"] for task in tasks] if near_gpu else None
        return [vars(share) for share in share_out(cpus, len(tasks), gpus, allocated)]

    try:
        if job.local_rank:
            answer = _ask(address, own, countdown(seconds))
        else:
            answer = _answer(address, own, job.local_world_size, decide, countdown(seconds))
    except (OSError, ValueError):
        warn(
            f"rank {job.rank} is not bound: not all of its node's tasks asked within {seconds:g} s"
        )
        return None
    if answer is None:
        return None
    share = Share(**answer)
    try:
        os.sched_setaffinity(0, share.cpus)
    except OSError as error:
        warn(f"cannot bind rank {job.rank} to CPUs {compress_ranges(share.cpus)}: {error.strerror}")
        return None
    return share


def _answer(
    address: str,
    own: Any,
    count: int,
    decide: Callable[[list[Any]], list[Any]],
    seconds_left: Callable[[], float],
) -> Any:
    """Wait for the other tasks, send each its answer, and return our own."""
    tasks, callers = {0: own}, {}
    with ExitStack() as stack:
        with socket.socket(socket.AF_UNIX) as listener:
            if count > 1:
                listener.bind(address)
                listener.listen(count)
            while len(tasks) < count:
                listener.settimeout(max(seconds_left(), timing.POLL))
                caller = stack.enter_context(listener.accept()[0])
                if _is_our_users(caller):
                    task = _receive(caller, seconds_left())
                    tasks[task["rank"]], callers[task["rank"]] = task, caller
        answers = dict(zip(sorted(tasks), decide([tasks[rank] for rank in sorted(tasks)])))
        for rank, caller in callers.items():
            caller.sendall(json.dumps(answers[rank]).encode() + b"\n")
    return answers[0]


def _ask(address: str, own: Any, seconds_left: Callable[[], float]) -> Any:
    while seconds_left() > 0:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(max(seconds_left(), timing.POLL))
            if not connection.connect_ex(address) and _is_our_users(connection):
                connection.sendall(json.dumps(own).encode() + b"\n")
                return _receive(connection, seconds_left())
        time.sleep(timing.POLL)
    raise TimeoutError


def _receive(connection: socket.socket, seconds: float) -> Any:
    connection.settimeout(max(seconds, timing.POLL))
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline())


def _is_our_users(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
