"""Which of the machine's GPUs each device index of a program stands for.

A GPU library numbers the GPUs that the process may open, and then applies the visibility masks.
Neither the scheduler's numbers nor the device files' need agree with that order.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from .gpus import installed_gpus, intel_tiles, kfd_gpus, mask_entries
from .record import Record
from .sysfs import listing, may_open, read


class Gpu(Record):
    address: str  # On the PCI bus.
    number: int  # Among all the machine's, as the vendor's management tools count.
    uuid: str | None = None
    model: str = ""


def visible_gpus(env: Mapping[str, str], root: str = "") -> list[Gpu] | None:
    """Return the GPUs in the order of their device indexes, or None if that is unknown."""
    vendor, paths = installed_gpus(root)
    if vendor == "nvidia":
        gpus = _nvidia_gpus(root)
        return None if gpus is None else _masked(gpus, env.get("CUDA_VISIBLE_DEVICES"))
    if vendor == "intel":
        return _intel_gpus([path[-1] for path in paths], env, root)
    if not (gpus := _amd_gpus(root)):
        return None
    # HIP's mask counts among the GPUs that ROCr's leaves.
    upper = env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES")
    gpus = _masked(gpus, env.get("ROCR_VISIBLE_DEVICES"))
    return None if gpus is None else _masked(gpus, upper)


def _nvidia_gpus(root: str) -> list[Gpu] | None:
    directory, gpus, number = f"{root}/proc/driver/nvidia/gpus", [], 0
    for address in sorted(listing(directory)):
        text = read(f"{directory}/{address}/information")
        facts = dict(re.findall(r"^([\w ]+):[ \t]*(.*)", text, re.MULTILINE))
        if "Device Minor" not in facts:
            return None
        if facts.get("GPU Excluded") == "Yes":
            continue
        # Until a GPU has been used, its UUID is all question marks.
        uuid = re.fullmatch(r"GPU-[0-9a-f-]+", facts.get("GPU UUID", ""))
        if may_open(f"{root}/dev/nvidia{facts['Device Minor']}"):
            gpus.append(Gpu(address, number, uuid[0] if uuid else None, facts.get("Model", "")))
        number += 1
    return gpus or None


def _amd_gpus(root: str) -> list[Gpu]:
    gpus = []
    for number, facts in enumerate(kfd_gpus(root)):
        domain, place = facts.get("domain", 0), facts.get("location_id", 0)
        address = f"{domain:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.0"
        if may_open(f"{root}/dev/dri/renderD{facts.get('drm_render_minor')}"):
            gpus.append(Gpu(address, number, f"GPU-{facts.get('unique_id', 0):016x}"))
    return gpus


def _intel_gpus(addresses: Sequence[str], env: Mapping[str, str], root: str) -> list[Gpu] | None:
    gpus = []
    for number, address in enumerate(sorted(addresses)):
        files = listing(f"{root}/sys/bus/pci/devices/{address}/drm")
        if any(may_open(f"{root}/dev/dri/{name}") for name in files if "renderD" in name):
            gpus += [Gpu(address, number)] * intel_tiles(address, env, root)
    return _masked(gpus, env.get("ZE_AFFINITY_MASK") or None) if gpus else None


def _masked(gpus: list[Gpu], mask: str | None) -> list[Gpu] | None:
    """Return the GPUs that a mask lists, or None if it names one that we cannot find."""
    if mask is None:
        return gpus
    chosen = []
    for entry in mask_entries(mask):
        index = entry.partition(".")[0]  # Intel's masks may name a tile, as in 1.0.
        if index.isdecimal() and int(index) >= len(gpus):
            break
        named = (gpu for gpu in gpus if gpu.uuid and gpu.uuid.startswith(entry))
        gpu = gpus[int(index)] if index.isdecimal() else next(named, None)
        if gpu is None:
            return None
        chosen.append(gpu)
    return chosen
