"""What a helper does on its node for `dist_run` and `dist_each`, and after a killed helper."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace

from .. import ownership, settings
from ..errors import DistHelpersError
from ..job import Job, Node
from ..job.launchers import dist_run_variables
from ..ownership import Changes
from ..process import stop_tagged
from ..rendezvous.frameworks import framework_named
from ..rendezvous.head import own_endpoint
from ..rendezvous.master import launched_master
from . import node_env
from .brief import Brief
from .child import Treatment
from .helper import Helper


def run_ranks(helper: Helper) -> None:
    brief, env = take_brief(helper)
    job = node_env.job_of_first_rank(brief.nodes, helper.host, env)
    with warnings_reported(helper):
        env = meet(helper, job, env)
        node_env.warn_of_hidden_gpus(job, env)
        env = ownership.applied(env, node_env.thread_variables(job.local_world_size or 1, env))
    variables_for = framework_named(brief.details["framework"])
    for local_rank in range(job.local_world_size or 1):
        rank = (job.rank or 0) + local_rank
        own = replace(job, rank=rank, local_rank=local_rank)
        changes = dist_run_variables(own, brief.id) | node_env.slurm_variables(own)
        changes |= variables_for(own) | _as_under_torchrun(own, brief, env)
        helper.start(brief.command, ownership.applied(env, changes), _treatment(brief, own))
    helper.wait(lambda: all(child.is_reported for child in helper.children))


def run_once(helper: Helper) -> None:
    brief, env = take_brief(helper)
    job = node_env.job_of_first_rank([Node(n.name, 1) for n in brief.nodes], helper.host, env)
    changes = node_env.slurm_variables(job)
    changes |= {"NODE_RANK": str(job.node_rank), "NNODES": str(job.num_nodes)}
    treatment = Treatment(f"[{helper.host}] " * brief.output.label, report={"rank": None})
    child = helper.start(brief.command, ownership.applied(env, changes), treatment)
    helper.wait(lambda: child.is_reported)


def sweep(helper: Helper) -> None:
    brief = Brief.decoded(helper.expect("brief"))
    stop_tagged(brief.tag(helper.host), brief.grace)
    helper.tell("swept")


def take_brief(helper: Helper) -> tuple[Brief, dict[str, str]]:
    brief = Brief.decoded(helper.expect("brief"))
    helper.tag, helper.grace = brief.tag(helper.host), brief.grace
    helper.activity_interval = brief.output.activity_interval or math.inf
    try:
        os.chdir(brief.directory)
    except OSError as error:
        raise DistHelpersError(f"cannot enter {brief.directory}: {error.strerror}") from None
    return brief, node_env.inherited_environment(brief)


def meet(helper: Helper, job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Wait until all nodes are ready. Return the environment with the head and the fabric."""
    helper.tell("ready", endpoint=own_endpoint(job, env) if job.node_rank == 0 else None)
    address, port = helper.expect("start")["endpoints"][0]
    env = ownership.applied(env, launched_master(job, env, (address, port)))
    return ownership.applied(env, node_env.network_variables(job, env))


@contextmanager
def warnings_reported(helper: Helper) -> Iterator[None]:
    """Send warnings to the coordinator, which prints each once for all nodes that have it."""
    with redirect_stderr(io.StringIO()) as text:
        yield
    helper.tell("started", warnings=text.getvalue().splitlines())


def _as_under_torchrun(job: Job, brief: Brief, env: Mapping[str, str]) -> Changes:
    values = {
        "GROUP_RANK": job.node_rank,
        "GROUP_WORLD_SIZE": job.num_nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": job.rank,
        "ROLE_WORLD_SIZE": job.world_size,
        "TORCHELASTIC_RUN_ID": brief.id,
        "TORCHELASTIC_RESTART_COUNT": int(env[settings.ATTEMPT]) - 1,
        "TORCHELASTIC_MAX_RESTARTS": brief.details["retries"],
        "TORCHELASTIC_USE_AGENT_STORE": False,  # So rank 0 hosts the store.
    }
    return {name: str(value) for name, value in values.items()}


def _treatment(brief: Brief, job: Job) -> Treatment:
    output = brief.output
    return Treatment(
        label=f"[{job.node_name}:{job.rank}] " * output.label,
        is_shown=output.ranks is None or job.rank in output.ranks,
        log=open_log(f"{output.log_prefix}rank{job.rank}.log") if output.log_prefix else None,
        report={"rank": job.rank},
    )


def open_log(path: str) -> int:
    """Append, so that a requeued job keeps its earlier output."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise DistHelpersError(f"cannot write {path}: {error.strerror}") from None
