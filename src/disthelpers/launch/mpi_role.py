"""What a helper does for `dist_mpirun`.

mpirun runs on the head. Where it would call ssh, it calls a script that hands the request to the
head's helper, and the helper of the node in question starts MPI's daemon.
"""

from __future__ import annotations

import os
import resource
import shlex
from collections.abc import Mapping

from .. import mpi, ownership
from ..errors import DeadlineError, DistHelpersError, StartError
from ..hostfile import FORMATS
from ..job import Job
from . import node_env
from .brief import Brief
from .channel import Message
from .child import Treatment
from .helper import Helper
from .roles import meet, open_log, settle_in, warnings_reported
from .workplace import Workplace

_VERSION_SECONDS = 100
_DESCRIPTORS_A_NODE = 8  # mpirun keeps a connection and pipes for each daemon.
# A request may be too long to pass through a pipe in one piece.
_AGENT = """#!/bin/sh
request=${0%/*}/request.$$
printf '%s\\n' "$@" >"$request" && echo "$request" >"${0%/*}/requests"
"""
# mpirun would split the command at ":" and the daemons' shells would expand it.
_RANK_COMMAND = ("sh", "-c", '. "$DISTHELPERS_RANK_SCRIPT"')


def run_mpi(helper: Helper) -> None:
    brief, env = settle_in(helper)
    job = node_env.job_of_first_rank(brief.nodes, helper.host, brief, env)
    (workplace := Workplace(helper, brief, env)).prepare()
    if brief.container:  # Its root is the user's only choice.
        env |= dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    flavour = _find_flavour(helper, workplace, brief, env) if job.node_rank == 0 else None
    with warnings_reported(helper):
        env, peers = meet(helper, job, env)
        env = node_env.fitted(job, env, job.local_world_size or 1)
    script = workplace.save("rank", _rank_script(job, brief, env))
    # Under Slurm's variables, MPI would take Slurm's task counts and call srun itself.
    env = {name: value for name, value in env.items() if not name.startswith("SLURM_")}
    env["DISTHELPERS_RANK_SCRIPT"] = script

    def start_daemon(order: Message) -> None:
        shell = "csh" if " setenv " in order["line"] else "sh"  # It is written for the login shell.
        report = {"rank": None, "name": "MPI's daemon", "is_secondary": True}
        treatment = Treatment(f"[{helper.host}] ", report=report, gets_warning_signals=False)
        workplace.start([shell, "-c", order["line"]], env, treatment)

    if flavour is None:
        start_daemon(helper.expect("daemon"))
        helper.wait(lambda: False)
        return
    helper.handlers["daemon"] = start_daemon
    _allow_descriptors(_DESCRIPTORS_A_NODE * len(job.nodes))
    names = {node.name: node.name for node in job.nodes} | {helper.host: os.uname().nodename}
    hosts = "".join(
        FORMATS[flavour.hostfile_format](names[n.name], n.slots or 1) for n in job.nodes
    )
    agent = _serve_agent(helper, workplace, {listed: name for name, listed in names.items()})
    setup = mpi.Setup(workplace.save("hosts", hosts), job.world_size or 1, agent, peers[0].address)
    program, *users_options = brief.details["mpirun"]
    prefix = brief.output.log_prefix
    workplace.start(
        [program, *flavour.options(setup), *users_options, *_RANK_COMMAND],
        flavour.defaults | env,
        Treatment(
            log=open_log(f"{prefix}mpirun.log") if prefix else None,
            report={"rank": None, "name": os.path.basename(program), "is_blamed": False},
        ),
    )
    helper.wait(lambda: False)


def _allow_descriptors(more: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + more, hard), hard))


def _find_flavour(
    helper: Helper, workplace: Workplace, brief: Brief, env: Mapping[str, str]
) -> mpi.Flavour:
    program, path = brief.details["mpirun"][0], workplace.save("version", "")
    command = ["sh", "-c", 'exec "$0" --version >"$1" 2>&1', program, path]
    child = workplace.start(command, env, Treatment(is_shown=False))
    if not helper.wait(lambda: child.is_reported, _VERSION_SECONDS):
        raise DeadlineError(f"{program} --version did not finish within {_VERSION_SECONDS} s")
    with open(path, errors="replace") as file:
        version = file.read() or " ".join(child.last_lines)
    if child.tree.status in (126, 127):
        raise StartError(f"cannot run {program}: {version.strip()}", child.tree.status)
    return mpi.flavour_of(program, version)


def _serve_agent(helper: Helper, workplace: Workplace, nodes: Mapping[str, str]) -> str:
    """Return the agent's path. ``nodes`` maps the names in the hostfile to Slurm's."""
    agent, path = workplace.save("agent", _AGENT), os.path.join(workplace.directory, "requests")
    os.chmod(agent, 0o700)
    if not os.access(agent, os.X_OK):
        raise DistHelpersError(f"{agent} cannot be run; set TMPDIR to a place without noexec")
    os.mkfifo(path)
    pipe, unread = os.open(path, os.O_RDWR), b""

    def forward_requests() -> None:
        nonlocal unread
        *requests, unread = (unread + os.read(pipe, 2**16)).split(b"\n")
        for request in requests:
            with open(request, "rb") as file:
                host, *words = os.fsdecode(file.read()).splitlines()
            if host not in nodes:
                raise DistHelpersError(f"mpirun asks for {host!r}, which is not one of the nodes")
            helper.tell("daemon", to=nodes[host], line=" ".join(words))

    helper.readers[pipe] = forward_requests
    return agent


def _rank_script(job: Job, brief: Brief, env: Mapping[str, str]) -> str:
    """Restore what mpirun was not shown or has replaced with the head's, and add the ranks."""
    env = ownership.applied(env, node_env.slurm_variables(job))
    values = {k: v for k, v in env.items() if k.startswith(("SLURM_", "OMPI_MCA_"))}
    values |= {"NODE_RANK": str(job.node_rank), "NNODES": str(job.num_nodes)}
    words = {name: shlex.quote(value) for name, value in values.items() if name.isidentifier()}
    spellings = dict.fromkeys(flavour.rank_variables for flavour in mpi.FLAVOURS.values())
    for name, (first, second) in zip(mpi.RANK_VARIABLES, zip(*spellings)):
        words[name] = f'"${{{first}:-${second}}}"'
    copies = {"NPROC_PER_NODE": "LOCAL_WORLD_SIZE"}
    if job.job_id:
        copies |= {"SLURM_PROCID": "RANK", "SLURM_LOCALID": "LOCAL_RANK"}
    words |= {name: words[source] for name, source in copies.items()}
    exports = "".join(f"export {name}={word}\n" for name, word in words.items())
    # A shell's `exec` would take a leading "-" for an option.
    return (
        f"{exports}exec {'env -- ' * brief.command[0].startswith('-')}{shlex.join(brief.command)}\n"
    )
