"""The text of ``fabric --explain``."""

from __future__ import annotations

from collections.abc import Iterator

from ..system.sysfs import read
from .load import warnings_of
from .plan import Plan
from .review import review
from .selection import roce_v2_gid, select_ports
from .variables import KEEP_SCRATCH

_LINK_LAYERS = {"infiniband": "InfiniBand", "roce": "Ethernet"}


def explain(plan: Plan) -> str:
    sections = {
        "Hardware": _hardware(plan),
        f"Variables (presets: {', '.join(plan.presets) or 'none'})": _variables(plan),
        "Review of what is already set": _review(plan),
        "Warnings": warnings_of(plan),
        "Notes": _notes(plan),
    }
    return "\n".join(
        f"{title}\n" + ("".join(f"  {line}\n" for line in lines) or "  none\n")
        for title, lines in sections.items()
    )


def _hardware(plan: Plan) -> Iterator[str]:
    machine = plan.context.machine
    rows = []
    if machine.product:
        rows.append(("machine", machine.product))
    gpus = f"{len(machine.gpus)} {machine.gpu_vendor}" if machine.gpu_vendor else "none"
    rows.append(("GPUs", gpus))
    if machine.efa:
        rows.append(("EFA", f"{len(machine.efa)}: {' '.join(machine.efa)}"))
    rows += [(nic.name, f"Slingshot, {'up' if nic.is_up else 'DOWN'}") for nic in machine.slingshot]
    layer = next((_LINK_LAYERS[name] for name in plan.presets if name in _LINK_LAYERS), None)
    # As `auto` has chosen, since its reasons for the other link layer's ports say more.
    selection = select_ports(machine)
    if layer not in (None, selection.link_layer):
        selection = select_ports(machine, layer)
    unused = f"not used: the fabric is {plan.presets[0]}" if plan.presets else "not used"
    for port in machine.ports:
        facts = [port.link_layer, port.state]
        if port.rate and port.is_active:
            facts.append(f"{port.rate:g} Gb/s")
        if gid := roce_v2_gid(port):
            facts.append(f"RoCE v2 GID index {gid.slot}")
        role = f"left out: {selection.left_out[port]}" if port in selection.left_out else "compute"
        rows.append((str(port), f"{', '.join(facts)}; {role if layer else unused}"))
    rows.append(("interface", plan.context.interface or "none that could reach other nodes"))
    width = max(len(name) for name, _ in rows)
    return (f"{name:<{width}}  {text}" for name, text in rows)


def _variables(plan: Plan) -> Iterator[str]:
    for name, decision in plan.decisions.items():
        yield f"unset {name}" if decision.unsets else f"{name}={decision.value}"
        yield f"    {decision.origin}: {decision.reason}".rstrip(": ")


def _review(plan: Plan) -> Iterator[str]:
    for finding in review(plan):
        yield f"{finding.setting}: {finding.verdict}"


def _notes(plan: Plan) -> Iterator[str]:
    """Yield what may harm RCCL. It warns of these itself, so a launch does not."""
    machine = plan.context.machine
    if machine.gpu_vendor == "amd":
        if KEEP_SCRATCH.name not in plan.decisions | plan.given:
            yield (
                f"{KEEP_SCRATCH.name} stays unset, as it ties up GPU memory; set it to 1 if RCCL "
                "asks for it, as on MI300 with an older ROCm in a container"
            )
        if read(f"{machine.root}/proc/sys/kernel/numa_balancing") == "1":
            yield "kernel.numa_balancing is 1, which makes RCCL's speed vary"
        arguments = read(f"{machine.root}/proc/cmdline")
        is_exempt = machine.slingshot or machine.product == "Virtual Machine"
        if arguments and "iommu=pt" not in arguments and not is_exempt:
            yield "the kernel command line lacks iommu=pt, so RCCL may hang"
