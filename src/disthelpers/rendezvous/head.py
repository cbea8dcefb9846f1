"""Chooses the address and the port on the head, the host that runs rank 0."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import DeadlineError, DistHelpersError
from ..job import Job
from ..job.addresses import address_to_publish
from ..job.schedulers import find_scheduler
from ..system import settings, timing
from ..system.record import Record


class Endpoint(Record):
    address: str
    port: int


class Proposal(Record):
    """What an enclosing script chose. It still serves if rank 0 runs on ``head``."""

    head: str | None = None
    address: str | None = None
    port: int | None = None


def own_endpoint(job: Job, env: Mapping[str, str], other_node: str | None = None) -> Endpoint:
    """Return an address of this node that the job's others can reach, and a free port."""
    from ..ports import get_unused_port  # Of a launch's agents, only the head's needs it.

    return Endpoint(address_to_publish(job, env, other_node).ip, get_unused_port())


def planned_endpoint(job: Job, env: Mapping[str, str]) -> Endpoint:
    """From outside any task, return an address of the head and a port that is free there."""
    if (scheduler := find_scheduler(env)).is_on_every_node:
        return Endpoint(*scheduler.given_head())
    return own_endpoint(job, env) if job.node_name == job.primary else _ask_head(job, env)


def _ask_head(job: Job, env: Mapping[str, str]) -> Endpoint:
    """Run ``disthelpers _endpoint`` on the head."""
    import re  # These are slow to import, and a batch script mostly runs on the head.
    import subprocess

    from ..job.transports import choose_transport
    from ..system.interpreter import own_command

    transport = choose_transport(job, find_scheduler(env), env)
    other_node = [node.name for node in job.nodes[1:2]]
    words = transport.query_command(str(job.primary))
    purpose = f"{transport.program} to find an address and a free port on {job.primary}"
    remedy = "set MASTER_ADDR and MASTER_PORT yourself, or use `disthelpers exec` in each task"
    timeout = settings.timeout(env, timing.SLOW)
    try:
        done = subprocess.run(
            transport.command_line(words, own_command("__main__", "_endpoint", *other_node)),
            env=transport.starting_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise DeadlineError(f"waited {timeout:g} s for {purpose}; {remedy}") from None
    except OSError as error:
        raise DistHelpersError(f"cannot run {purpose}: {error.strerror}; {remedy}") from None
    # A task prolog or a login script may print too.
    if found := re.search(r"endpoint (\S+) ([0-9]+)\n", done.stdout.decode(errors="replace")):
        return Endpoint(found[1], int(found[2]))
    said = done.stderr.decode(errors="replace").strip()
    raise DistHelpersError(f"failed to use {purpose}; {remedy}. {transport.program} said:\n{said}")
