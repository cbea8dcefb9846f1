"""The variables that a job inherited from the job that submitted it, and would be misled by."""

from __future__ import annotations

from ....system import network
from ...model import Job
from ...variables import Environment, parse_counts
from .origin import Origin
from .variables import gpu_request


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
