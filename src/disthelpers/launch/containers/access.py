"""What a container needs from its node: devices, this job's GPUs, and its limits."""

from __future__ import annotations

import os
import re
import resource
import stat
from collections.abc import Mapping, Sequence

from ...job.schedulers import find_scheduler
from ...system.cpus import confining_cpus
from ...system.gpus import installed_gpus, mask_entries, visible_gpus
from ...system.memory import memory_limit
from ...system.record import Record
from ...system.sysfs import listing, may_open, read
from .request import Mount
from .variables import configured_variables

_LIMITS = {
    "memlock": resource.RLIMIT_MEMLOCK,
    "nofile": resource.RLIMIT_NOFILE,
    "nproc": resource.RLIMIT_NPROC,
}
_NCCLS_INPUTS = ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE")  # They describe the host, so they come along.


class NvidiaGpu(Record):
    name: str  # Its UUID where that is known, else a number, or "all".
    number: int | None = None  # The driver's, where we know that too.


class Access(Record):
    gpu_vendor: str | None
    nvidia_gpus: Sequence[NvidiaGpu]  # This job's.
    cdi_text: str  # The node's CDI files, which name its GPUs for Podman.
    devices: Sequence[str]
    device_groups: Sequence[int]  # Those of the devices that not everyone may use.
    mounts: Sequence[Mount]
    configured: Mapping[str, str]  # What the libraries' files on the host set.
    limits: Mapping[str, int]  # The most that this process could allow itself; -1 for no limit.
    cpus: Sequence[int]  # Those that this process is confined to, if it is.
    memory: int | None  # One container's share of the limit of its control group, in bytes.


def read_access(env: Mapping[str, str], root: str = "", shares: int = 1) -> Access:
    """Find out what a container needs on this node, or on the copied machine under ``root``.

    The job's memory is divided into that many ``shares``.
    """
    vendor, _ = installed_gpus(root)
    nvidia_gpus = _nvidia_gpus(env, root) if vendor == "nvidia" else []
    devices = _devices(vendor, root, has_nvidia_gpus=bool(nvidia_gpus))
    files = [os.stat(root + device) for device in devices]
    configured = configured_variables(env, root)
    paths = [env.get(name, configured.get(name, "")) for name in _NCCLS_INPUTS]
    paths += {"hygon": ["/opt/hyhal"], "intel": ["/dev/dri/by-path"]}.get(vendor or "", [])
    present = [path for path in paths if path.startswith("/") and os.path.exists(root + path)]
    cdi_files = (f"{it}/{name}" for it in ("/etc/cdi", "/run/cdi") for name in listing(root + it))
    memory = memory_limit(root)
    return Access(
        gpu_vendor=vendor,
        nvidia_gpus=nvidia_gpus,
        cdi_text="".join(read(root + path, limit=2**20) for path in cdi_files),
        devices=devices,
        device_groups=sorted({file.st_gid for file in files if not file.st_mode & stat.S_IWOTH}),
        mounts=[Mount(path, path, is_read_only=True) for path in present],
        configured=configured,
        limits=_hard_limits(),
        cpus=sorted(confining_cpus() or ()),
        memory=memory // shares if memory else None,
    )


def _devices(vendor: str | None, root: str, *, has_nvidia_gpus: bool) -> list[str]:
    def listed(directory: str, pattern: str) -> list[str]:
        names = (name for name in listing(root + directory) if re.fullmatch(pattern, name))
        return [f"{directory}/{name}" for name in names]

    wanted = [*listed("/dev/infiniband", ".*"), *listed("/dev", r"cxi\d+")]
    of_any_job = []  # Of these, the container gets those that the job may open.
    if has_nvidia_gpus:
        wanted.append("/dev/gdrdrv")
        # These channels carry NVLink between nodes.
        of_any_job = listed("/dev/nvidia-caps-imex-channels", r"channel\d+")
    elif vendor in ("amd", "hygon", "intel"):
        # With our mask too, the container sees what we see.
        wanted += ["/dev/kfd", "/dev/mkfd"]
        of_any_job = listed("/dev/dri", r"renderD\d+")
    wanted += [path for path in of_any_job if may_open(root + path)]
    return [it for it in wanted if os.path.exists(root + it) and not os.path.isdir(root + it)]


def _nvidia_gpus(env: Mapping[str, str], root: str) -> list[NvidiaGpu]:
    """Return the GPUs that a program would get on the host.

    In a job, the mask may count within a control group that the container will not be in, and the
    scheduler's own numbers need not be the driver's.
    """
    mask, assigned = env.get("CUDA_VISIBLE_DEVICES"), find_scheduler(env).own_gpu_ids()
    if mask is None and assigned is None:
        return [NvidiaGpu("all")]
    listed, numbered = mask_entries(mask or ""), mask_entries(assigned or "")
    visible = visible_gpus(env, root)
    if visible is not None and (mask is not None or len(visible) <= len(numbered)):
        return [NvidiaGpu(gpu.uuid or str(gpu.number), gpu.number) for gpu in visible]
    has_uuids = not all(map(str.isdecimal, listed))
    return [NvidiaGpu(name) for name in (listed if has_uuids else numbered or listed)]


def _hard_limits() -> dict[str, int]:
    limits = {name: resource.getrlimit(number)[1] for name, number in _LIMITS.items()}
    pid_max = read("/proc/sys/kernel/pid_max")
    # Podman lowers its own limit to this, and cannot give a container more.
    if pid_max.isdecimal() and not 0 <= limits["nproc"] <= int(pid_max):
        limits["nproc"] = int(pid_max)
    return limits
