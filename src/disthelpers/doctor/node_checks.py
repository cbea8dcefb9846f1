"""Judges each node's hardware, settings and files, against the job and against the other nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..job import Node
from .facts import NO_ADAPTERS, Facts
from .findings import FAILURE, WARNING, Check, Problem, Problems, odd_ones

Alike = Sequence[tuple[Node, Facts]]  # Nodes that should have the same hardware.

_MIB, _GIB = 2**20, 2**30
_LEAST_SHARED_MEMORY = 8 * _MIB  # For each rank.
_CLOCK_TOLERANCE = 2.0  # Well above the delay of the message that carries the time.


def _gpus(nodes: Alike) -> Problems:
    remedy = "have the node's GPUs checked, as with `nvidia-smi` or `rocm-smi`"
    # GPUs of a make that we do not know are missing from all nodes.
    are_known = 2 * sum(bool(facts.installed_gpus) for _, facts in nodes) >= len(nodes)
    counts = {}
    for node, facts in nodes:
        is_short = facts.installed_gpus < (node.gpus or 0) and "MIG-" not in facts.mask
        if is_short and (are_known or facts.installed_gpus):
            text = f"it has {facts.installed_gpus} GPU(s), but the job was given {node.gpus}"
            yield node.name, Problem(FAILURE, text, remedy)
        else:
            counts[node.name] = f"{facts.installed_gpus} GPU(s)"
    yield from odd_ones(counts, WARNING, remedy)


def _masks(nodes: Alike) -> Problems:
    remedy = "unset the variable, and let Slurm choose the GPUs"
    for node, facts in nodes:
        left = facts.unmasked_gpus
        if facts.stacked_masks:
            yield node.name, Problem(FAILURE, facts.stacked_masks, remedy)
        elif left is not None and left < (node.gpus or 0):
            text = f"{facts.mask} leaves {left} of the job's {node.gpus} GPU(s)"
            yield node.name, Problem(FAILURE if left < (node.slots or 1) else WARNING, text, remedy)


def _adapters(nodes: Alike) -> Problems:
    remedy = "check the node's cables and ports; `disthelpers fabric --explain` there lists them"
    faults = {node.name: facts.adapter_faults for node, facts in nodes}
    for name, problem in odd_ones({n.name: facts.adapters for n, facts in nodes}, FAILURE, remedy):
        yield name, problem._replace(text="; ".join([problem.text, *faults[name]]))


def _cores(nodes: Alike) -> Problems:
    remedy = "ask for more with --cpus-per-gpu or --cpus-per-task"
    for node, facts in nodes:
        if facts.cpus < (node.slots or 1):
            text = f"{node.slots} ranks would share {facts.cpus} CPU(s)"
            yield node.name, Problem(WARNING, text, remedy)


def _settings(nodes: Alike) -> Problems:
    remedy = "correct or remove it; `disthelpers fabric --explain` says what this hardware needs"
    for node, facts in nodes:
        yield from ((node.name, Problem(FAILURE, text, remedy)) for text in facts.fatal_settings)
        yield from ((node.name, Problem(WARNING, text, remedy)) for text in facts.doubtful_settings)


def _locked_memory(nodes: Alike) -> Problems:
    for node, facts in nodes:
        soft, hard = facts.locked_memory
        if facts.adapters == NO_ADAPTERS or not 0 <= soft < _GIB:
            continue
        if 0 <= hard < _GIB:
            status = WARNING if facts.is_root else FAILURE  # Root may lock more all the same.
            remedy = "have slurmd started with LimitMEMLOCK=infinity"
            yield node.name, Problem(status, f"RDMA may lock only {_size(hard)}", remedy)
        else:
            remedy = "dist_run raises it; give a plain srun --propagate=NONE"
            yield node.name, Problem(WARNING, f"the soft limit is only {_size(soft)}", remedy)


def _shared_memory(nodes: Alike) -> Problems:
    remedy = "remove what earlier jobs left there; in Docker, use --ipc=host"
    for node, facts in nodes:
        free, total = facts.shared_memory
        is_full = free < _LEAST_SHARED_MEMORY * (node.slots or 1)
        if is_full or (free < _GIB and (node.gpus or 10 * free < total)):
            text = f"/dev/shm has {_size(free)} free, of {_size(total)}"
            yield node.name, Problem(FAILURE if is_full else WARNING, text, remedy)


def _clocks(nodes: Alike) -> Problems:
    middle = sorted(facts.clock for _, facts in nodes)[len(nodes) // 2]
    for node, facts in nodes:
        if abs(skew := facts.clock - middle) > _CLOCK_TOLERANCE:
            text = f"it is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the others"
            yield node.name, Problem(WARNING, text, "have the node's time service checked")


def _files(nodes: Alike) -> Problems:
    remedy = "correct the path, or have the node's mounts checked"
    for node, facts in nodes:
        for file in facts.missing_files:
            yield node.name, Problem(FAILURE, f"{file} is missing", remedy)


def _commands(nodes: Alike) -> Problems:
    remedy = "run it there with `dist_each --nodes` to see all its output"
    for node, facts in nodes:
        yield from ((node.name, Problem(FAILURE, text, remedy)) for text in facts.failed_commands)


def _size(count: int) -> str:
    unit, name = (_GIB, "GiB") if count >= _GIB else (_MIB, "MiB")
    return f"{count / unit:.0f} {name}" if count >= _MIB else f"{count // 1024} KiB"


# Each one's name, what a healthy node has, and the rule.
CHECKS: Mapping[str, tuple[Callable[[Facts], str], Callable[[Alike], Problems]]] = {
    "gpus": (lambda it: f"{it.installed_gpus or 'none'} found on a node", _gpus),
    "masks": (lambda _: "hide none of the job's GPUs", _masks),
    "adapters": (lambda it: it.adapters, _adapters),
    "cores": (lambda _: "enough for the ranks", _cores),
    "settings": (lambda _: "no harmful fabric variable", _settings),
    "memlock": (
        lambda it: "not needed" if it.adapters == NO_ADAPTERS else "enough",
        _locked_memory,
    ),
    "shm": (lambda _: "/dev/shm has room", _shared_memory),
    "clocks": (lambda _: f"within {_CLOCK_TOLERANCE:g} s", _clocks),
    "files": (lambda _: "present", _files),
    "check-cmd": (lambda _: "succeeded", _commands),
}


def node_checks(groups: Sequence[Alike], *, has_commands: bool) -> list[Check]:
    """Each component of a heterogeneous job is a group."""
    return [
        Check.of(
            name,
            "; ".join(dict.fromkeys(describe(nodes[0][1]) for nodes in groups)),
            (problem for nodes in groups for problem in rule(nodes)),
        )
        for name, (describe, rule) in CHECKS.items()
        if groups and (has_commands or rule is not _commands)
    ]
