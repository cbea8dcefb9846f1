"""The closed sets of the public interface, as `Literal` types. Tests match them to their tables.

They stand apart because importing `typing` is slow. Agents and shell functions never need to.
"""

from typing import Literal

SchedulerName = Literal["slurm", "flux", "pbs", "lsf", "gridengine", "ssh", "peers", "local"]
ContextName = Literal["local", "batch", "salloc", "interactive", "ssh", "task"]
LauncherName = Literal[
    "dist_run",
    "srun",
    "torchrun",
    "openmpi",
    "mpich",
    "mvapich",
    "jsrun",
    "pals",
    "flux",
    "external",
]
FrameworkName = Literal[
    "torch", "torchrun", "tensorflow", "jax", "accelerate", "deepspeed", "lightning"
]
ServiceName = Literal["ray", "dask"]
HostfileFormat = Literal["openmpi", "deepspeed", "mpich", "intel", "pbs", "plain"]
RuntimeName = Literal["enroot", "podman", "docker", "apptainer", "singularity", "pyxis"]
Binding = Literal["gpu", "cores", "none"]
Cause = Literal["program", "memory", "hardware", "network", "hang", "unknown"]
ProcessState = Literal["running", "asleep", "disk-wait", "stopped"]
CheckStatus = Literal["ok", "warning", "failure"]
Outcome = Literal[
    "succeeded",
    "failed",
    "node-lost",
    "not-started",
    "timeout",
    "stalled",
    "cancelled",
    "requeued",
    "requeue-limit",
    "output-failed",
    "check-failed",
    "dry-run",
    "unfinished",
]
