"""The GPUs that this process may use, without loading a driver library."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from itertools import takewhile

VISIBILITY_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def masked_gpus(env: Mapping[str, str]) -> tuple[int, str] | None:
    """Return how many GPUs the narrowest visibility mask lists, and that mask's name."""
    counts = [(len(mask_entries(env[name])), name) for name in VISIBILITY_MASKS if name in env]
    return min(counts, default=None)


def mask_entries(mask: str) -> list[str]:
    """The runtimes stop reading at the first entry that is no index or UUID, such as ``-1``."""
    entries = (entry.strip() for entry in mask.split(","))
    return list(takewhile(lambda e: e.isdigit() or e.startswith(("GPU-", "MIG-")), entries))


def local_gpus(env: Mapping[str, str], root: str = "/") -> tuple[int, str]:
    """Return this machine's usable GPU count outside a scheduler, and where it came from."""
    if masked := masked_gpus(env):
        return masked
    nvidia = [name for name in _listing(f"{root}/dev") if re.fullmatch("nvidia[0-9]+", name)]
    if nvidia:
        return len(nvidia), "/dev/nvidia*"
    topology = f"{root}/sys/class/kfd/kfd/topology/nodes"
    amd = sum(_has_compute_units(f"{topology}/{node}/properties") for node in _listing(topology))
    return (amd, "/sys/class/kfd") if amd else (0, "no GPU device found")


def _has_compute_units(properties: str) -> bool:
    try:  # Reading fails for a GPU outside this process's cgroup.
        with open(properties, "rb") as file:
            return any(line.startswith(b"simd_count ") and line.split()[1] != b"0" for line in file)
    except (OSError, IndexError):
        return False


def _listing(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []
