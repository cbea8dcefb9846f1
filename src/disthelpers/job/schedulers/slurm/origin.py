"""Tells what Slurm set for this process from what the job merely inherited.

sbatch and salloc pass their caller's whole environment on, so a job submitted from a step or from
a torchrun worker carries that one's ranks. The variables alone cannot always tell; the process
that Slurm started can.
"""

from __future__ import annotations

import os
import re

from ....system import network, procfs
from ....system.record import Record
from ...model import Job
from ...variables import Environment, first_set, parse_counts
from . import variables
from .variables import gpu_request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ....system.literals import ContextName


class Origin(Record):
    """The process that Slurm started and that this one descends from, as far as it is visible."""

    step: str | None = None  # "batch", "interactive", "extern" or a number.
    environment: Environment = {}  # What it was started with.
    script: str | None = None  # The path of Slurm's copy of the batch script.

    def had(self, env: Environment, *names: str) -> bool:
        """Say whether it was started with the values that all these variables have in ``env``."""
        return all(name in env and self.environment.get(name) == env[name] for name in names)


def find_origin(env: Environment) -> Origin:
    """Look among this process's ancestors. They say nothing about another job's environment."""
    if variables.job_id(env) != variables.job_id(os.environ):
        return Origin()
    for pid, parent in procfs.lineage():
        title = re.match(r"slurmstepd: \[\w+\.([a-z]+|[0-9]+)", procfs.command_line(parent)[0])
        if title or str(pid) == env.get("SLURM_TASK_PID"):
            # Where /proc hides root's processes, the name of our control group also has the step.
            step = title or re.search(r"/step_(\w+)", procfs.read(os.getpid(), "cgroup"))
            environment = procfs.initial_environment(pid)
            if "SLURM_JOB_ID" in environment:
                words = procfs.command_line(pid)
                script = next((word for word in words if word.endswith("/slurm_script")), None)
                return Origin(step[1] if step else None, environment, script)
    return Origin()


def find_context(env: Environment, origin: Origin) -> ContextName:
    """Say whether this is a batch script, an salloc shell, an ssh login or a task."""
    has_nodes = first_set(env, *variables.NODE_LIST, "SLURM_STEP_NODELIST")
    if not has_nodes and variables.component_suffixes(env) == [""]:
        return "ssh"  # pam_slurm_adopt sets SLURM_JOB_ID alone.
    if origin.environment and origin.environment["SLURM_JOB_ID"] != env.get("SLURM_JOB_ID"):
        return "salloc"  # It was called from within another job.
    if origin.step == "batch":
        return "batch"
    if origin.step:
        return "task" if origin.step.isdigit() else "salloc"
    step_id = env.get("SLURM_STEP_ID", "")
    if step_id.isdecimal() and int(step_id[:11]) > variables.LAST_ORDINARY_STEP:
        return "salloc"
    if env.get("SLURM_STEP_NODELIST") and not _step_is_inherited(env):
        return "task"
    return "batch" if first_set(env, "SLURM_PROCID", "SLURMD_NODENAME") else "salloc"


def _step_is_inherited(env: Environment) -> bool:
    """Tell from the variables alone whether the step's are left over from the submitting job.

    A batch script is always task 0 of one. Slurm renews the job's variables for it, but not the
    step's, so the two then disagree.
    """
    if env.get("SLURM_PROCID") != "0" or env.get("SLURM_GTIDS", "0") != "0":
        return False
    step_tasks = parse_counts(env.get("SLURM_STEP_TASKS_PER_NODE", "")) or [1]
    if "SLURM_GTIDS" in env and 1 not in step_tasks:
        return True
    pairs = {
        "SLURM_NNODES": "SLURM_STEP_NUM_NODES",
        "SLURM_TASKS_PER_NODE": "SLURM_STEP_TASKS_PER_NODE",
    }
    return any(
        env.get(of_job) and env.get(of_step) and env[of_job] != env[of_step]
        for of_job, of_step in pairs.items()
    )


def stale_variables(env: Environment, job: Job, origin: Origin) -> list[str]:
    suspects = []
    if job.context == "batch":
        # srun reads these requests as options, so they would shrink or refuse the job's steps.
        suspects += _task_requests_that_do_not_fit(env, job)
        suspects += _gpu_requests_that_do_not_fit(env, job)
        if job.array_job_id is None:
            suspects += (name for name in env if name.startswith("SLURM_ARRAY_"))
    if origin.had(env, "MASTER_ADDR") and _is_the_submitters_address(env, job, origin):
        suspects += ["MASTER_ADDR", "MASTER_PORT"]
    return [name for name in suspects if origin.had(env, name)]


def _task_requests_that_do_not_fit(env: Environment, job: Job) -> list[str]:
    layout = parse_counts(env.get("SLURM_TASKS_PER_NODE", ""))
    if not layout:
        return []
    if "SLURM_TASKS_PER_NODE" in job.sources["slots"]:
        fitting = {"SLURM_NTASKS": sum(layout), "SLURM_NPROCS": sum(layout)}
    else:  # This job asked for no task count, so it has one task on each node.
        fitting = {"SLURM_NTASKS": len(layout), "SLURM_NPROCS": len(layout)}
        fitting["SLURM_NTASKS_PER_NODE"] = 1
    return [name for name, count in fitting.items() if env.get(name) != str(count)]


def _gpu_requests_that_do_not_fit(env: Environment, job: Job) -> list[str]:
    gpus = [node.gpus for node in job.nodes if node.gpus is not None]
    if not gpus or len(gpus) < len(job.nodes):
        return []
    most = {
        "SLURM_GPUS": sum(gpus),
        "SLURM_GPUS_PER_NODE": min(gpus),
        "SLURM_GPUS_PER_TASK": min(gpus),
    }
    return [name for name, count in most.items() if (gpu_request(env, name) or 0) > count]


def _is_the_submitters_address(env: Environment, job: Job, origin: Origin) -> bool:
    if job.context == "batch" and "SLURM_STEP_NODELIST" in origin.environment:
        return True  # A step submitted this job.
    submitter = env.get("SLURM_SUBMIT_HOST")
    if not submitter or job.launcher not in (None, "srun") or job.primary is None:
        return False
    if submitter.partition(".")[0] == job.primary.partition(".")[0]:
        return False
    return not set(network.resolve(env["MASTER_ADDR"])).isdisjoint(network.resolve(submitter))
