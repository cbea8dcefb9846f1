"""Workers that the user starts in a task, as with ``mp.spawn``, and gives ranks of their own."""

from __future__ import annotations

import os
import sys

from ..errors import InputError, quoted
from ..system import procfs
from .discovery import is_scheduler_task
from .model import Job, with_facts
from .schedulers import Scheduler


def is_users_worker(job: Job, scheduler: Scheduler) -> bool:
    """Say whether RANK or WORLD_SIZE have been changed since the job's launcher had its say."""
    env, launchers = scheduler.env, {"RANK": job.rank, "WORLD_SIZE": job.world_size}
    if not all(map(env.get, launchers)) or env["WORLD_SIZE"] == "1":
        return False
    changed = [name for name, value in launchers.items() if env[name] != str(value)]
    if not changed:
        return False
    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process():
        return True
    at_start = procfs.initial_environment(os.getpid())
    if any(at_start.get(name) != env[name] for name in changed):
        return True
    if job.launcher == "dist_run":
        return True
    # A job's script may have exported them. Only the process that the scheduler started can tell.
    is_direct = job.context != "task" or is_scheduler_task(job)
    can_tell = is_direct and any(map(scheduler.is_inherited, scheduler.rank_aliases))
    return can_tell and not all(map(scheduler.is_inherited, changed))


def as_users_worker(scheduler: Scheduler) -> Job:
    """Describe such a worker by its variables."""
    from .launchers import describe_external

    env = scheduler.env
    if not env.get("MASTER_ADDR") or not env.get("MASTER_PORT"):
        raise InputError(
            f"RANK={quoted(env['RANK'])} and WORLD_SIZE={quoted(env['WORLD_SIZE'])} are not from "
            "a known launcher, and MASTER_ADDR or MASTER_PORT is missing; call init_dist_env "
            "before you start workers, or unset RANK"
        )
    job = with_facts(scheduler.identify(), context=("task", "RANK"), launcher=("external", "RANK"))
    return describe_external(job, job, scheduler, os.uname().nodename)
