"""What one node finds out about itself. Judging it is left to the checks."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...errors import DistHelpersError
from ...fabric.load import replan_fabric
from ...fabric.review import review
from ...fabric.selection import select_ports
from ...job import Job
from ...job.addresses import address_to_publish
from ...rendezvous.head_variables import users_values
from ...system import network
from ...system.gpus import narrowest_mask, stacked_masks
from ...system.machine import Machine
from ...system.record import Record
from ...system.sysfs import read
from ..containers.request import Container
from ..containers.runtimes import choose_runtime

NO_ADAPTERS = "no RDMA adapter"
LOOPBACK, UNKNOWN = "loopback", "unknown"
_PLENTY = 2**40


class Facts(Record):
    """One node's report. The defaults are those of a healthy node without GPUs."""

    interface: str = ""  # The one that leads to the other nodes.
    interface_problem: str = ""
    address: str = ""
    own_address: str = ""  # The same, but never the user's MASTER_ADDR.
    has_users_address: bool = False  # The head is called at the MASTER_ADDR that the user set.
    mtu: str = ""
    down_interfaces: Sequence[str] = ()
    bad_names: Mapping[str, str] = {}  # LOOPBACK or UNKNOWN, for each node that it looked up.
    calls: Mapping[str, str] = {}  # For each node that it called, the error or "".
    bandwidth_ports: Sequence[int] = ()
    installed_gpus: int = 0
    mask: str = ""  # The narrowest one, as NAME=VALUE.
    unmasked_gpus: int | None = None
    stacked_masks: str = ""
    adapters: str = NO_ADAPTERS
    adapter_faults: Sequence[str] = ()
    cpus: int = 1
    locked_memory: Sequence[int] = (-1, -1)  # The soft and the hard limit; -1 for none.
    is_root: bool = False
    shared_memory: Sequence[int] = (_PLENTY, _PLENTY)  # Free and total bytes.
    clock: float = 0  # Ahead of a clock that all nodes compare with.
    fatal_settings: Sequence[str] = ()
    doubtful_settings: Sequence[str] = ()
    missing_files: Sequence[str] = ()
    failed_commands: Sequence[str] = ()


def interface_facts(job: Job, env: Mapping[str, str], other_node: str | None) -> Facts:
    """Return the facts about the interface that leads to the other nodes."""
    down = sorted(network.down_interfaces(network.local_addresses()))
    try:
        address = address_to_publish(job, env, other_node)
    except DistHelpersError as error:
        # Without this node's name, the same problem on several nodes folds into one finding.
        problem = str(error).replace(f" on {os.uname().nodename};", ";")
        return Facts(interface_problem=problem, down_interfaces=down)
    mtu = read(f"/sys/class/net/{address.interface.partition(':')[0]}/mtu")
    return Facts(
        interface=address.interface,
        address=address.ip,
        own_address=address.ip,
        mtu=mtu,
        down_interfaces=down,
    )


def bad_names(own: str, others: Iterable[str]) -> dict[str, str]:
    """Return the nodes whose names lead to loopback or nowhere.

    Programs look their own node up by its host name, and the others by their names in the job.
    """
    names = {other: other for other in others} | {own: os.uname().nodename}
    found = {}
    for node, name in names.items():
        addresses = network.resolve(name)
        if not addresses or network.is_loopback(addresses[0]):
            found[node] = LOOPBACK if addresses else UNKNOWN
    return found


def with_hardware(facts: Facts, machine: Machine, env: Mapping[str, str]) -> Facts:
    """Add the GPUs, their visibility masks and the adapters."""
    selection = select_ports(machine)
    kinds = Counter(f"{port.link_layer} at {port.rate or 0:g} Gb/s" for port in selection.chosen)
    kinds.update("EFA" for _ in machine.efa)
    kinds.update("Slingshot" for nic in machine.slingshot if nic.is_up)
    adapters = " and ".join(f"{count} x {kind}" for kind, count in sorted(kinds.items()))
    if mask := narrowest_mask(env):
        facts = facts.replace(mask=f"{mask.name}={env[mask.name]}", unmasked_gpus=mask.count)
    if machine.gpu_vendor in ("amd", "hygon"):
        facts = facts.replace(stacked_masks=stacked_masks(env) or "")
    return facts.replace(
        installed_gpus=len(machine.gpus),
        adapters=adapters or NO_ADAPTERS,
        adapter_faults=selection.faults,
    )


def with_settings(facts: Facts, job: Job, env: Mapping[str, str]) -> Facts:
    """Add the variables that cannot work on this node, and the doubtful ones."""
    if facts.interface_problem:  # It would be reported a second time.
        return facts
    try:
        users_values(job, env)
        plan = replan_fabric(job, env)
    except DistHelpersError as error:
        return facts.replace(fatal_settings=[str(error)])
    fatal = []
    doubtful = [notice.text for notice in plan.notices if notice.text != facts.stacked_masks]
    for finding in review(plan):
        verdict = finding.verdict
        if verdict.kind == "fatal":
            fatal.append(f"{finding.setting}: {verdict}")
        elif verdict.is_serious or verdict.kind in ("harmful", "invalid", "obsolete", "renamed"):
            doubtful.append(f"{finding.setting}: {verdict}")
    return facts.replace(fatal_settings=fatal, doubtful_settings=doubtful)


def shared_memory() -> tuple[int, int]:
    """Return the free and the total bytes of /dev/shm."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return 0, 0
    if not usage.total:  # A tmpfs without a limit reports 0.
        return _PLENTY, _PLENTY
    return usage.free, usage.total


def missing_files(
    directory: str,
    programs: Iterable[str],
    paths: Iterable[str],
    container: Container | None,
    env: Mapping[str, str],
) -> Iterator[str]:
    """Yield what this node lacks. Call it in the working directory, if that exists."""
    if not os.path.isdir(directory) or not os.access(directory, os.X_OK):
        yield f"the working directory {directory}"
        return
    for program in programs:
        if not shutil.which(program, path=env.get("PATH", os.defpath)):
            yield f"the command {program}"
    try:
        if container:
            choose_runtime(container, env)
    except DistHelpersError:
        yield "a container runtime for the image"
    yield from (path for path in paths if not os.path.exists(path))
