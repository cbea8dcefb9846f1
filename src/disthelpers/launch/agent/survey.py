"""The agent's task for `dist_status`: it looks at a job's ranks, whoever has started them."""

from __future__ import annotations

from ...job.schedulers import find_scheduler
from ..protocol.messages import Inspected, LaunchSpec, StatusTask
from .agent import Agent
from .inspection import look_at
from .rank_processes import Environment, find_ranks


def survey(agent: Agent, spec: LaunchSpec, task: StatusTask) -> None:
    def is_ours(env: Environment) -> bool:
        scheduler = find_scheduler(env)
        # One host can be several nodes. MPICH gives all its ranks the name of the first.
        is_here = scheduler.own_name()[0] in (None, agent.host) or "MPI_LOCALRANKID" in env
        return is_here and scheduler.own_job_id() == spec.job_id

    ranks = find_ranks(is_ours)
    states, _ = look_at(ranks, agent.link, stacks=task.stacks, ancestor=None)
    agent.send(Inspected(states, is_final=True))
