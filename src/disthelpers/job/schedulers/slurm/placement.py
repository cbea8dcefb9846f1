"""Slurm's arbitrary distribution, in which the user lists a host for each task."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from ....errors import InputError
from ....hostlists import MAX_HOSTS, expand_hostlist
from ....system import files
from ....system.log import warn
from ....system.record import Record
from ...model import Job, Node
from ...slots import Counts, choose_slots
from ...variables import Environment, first_set, optional_number
from .variables import PLACEMENT


class TaskList(Record):
    hosts: list[str]  # One for each task.
    source: str


def task_lists(env: Environment) -> Iterator[TaskList]:
    """Yield the lists that can be read, starting with the one that srun prefers."""
    for name in PLACEMENT:
        try:
            text = env.get(name, "")
            hosts = _read_hostfile(text) if name == "SLURM_HOSTFILE" else expand_hostlist(text)
        except InputError:
            continue
        if hosts:
            yield TaskList(hosts, name)


def listed_nodes(env: Environment, nodes: Sequence[Node]) -> tuple[list[Node], TaskList] | None:
    """Return the nodes in the order of the user's list and with its counts, if the list fits."""
    by_name, total = {node.name: node for node in nodes}, optional_number(env, "SLURM_NTASKS")
    for listed in task_lists(env):
        # Before 23.02, Slurm sorts its own copy of the list and drops the repetitions.
        is_complete = listed.source == "SLURM_HOSTFILE" or len(listed.hosts) == total
        tasks = Counter(listed.hosts[:total])
        if is_complete and tasks.keys() <= by_name.keys():
            gpus = [by_name[host].gpus for host in tasks]
            slots = choose_slots(Counts(gpus, ""), Counts(list(tasks.values()), ""))
            in_order = list(map(Node, tasks, slots.values, gpus))
            return in_order, listed.replace(hosts=listed.hosts[:total])
    return None


def nodes_to_launch_on(env: Environment, job: Job, *, is_inherited: bool) -> list[Node] | None:
    """Return the listed nodes, and warn where a launch of ours cannot follow the list.

    A file that ``is_inherited`` from the job's submission may have been meant for another job.
    """
    found = listed_nodes(env, job.nodes)
    if found is None:
        if first_set(env, "SLURM_HOSTFILE"):
            problem = "SLURM_HOSTFILE cannot be read, or names a node outside the job"
            if not is_inherited:
                raise InputError(f"{problem}; correct it, or `unset SLURM_HOSTFILE`")
            warn(f"{problem}, so it is ignored")
        return None
    nodes, listed = found
    if len(list(groupby(listed.hosts))) > len(nodes):
        warn(f"{listed.source} takes turns between nodes, but each node gets consecutive ranks")
    return nodes


def _read_hostfile(path: str) -> list[str]:
    """Read hostlists, each of which may end in a count, as in ``gpu1*4``."""
    hosts: list[str] = []
    text = " ".join(line.partition("#")[0] for line in files.read_lines(path))
    for hostlist, count in re.findall(r"((?:[^\s,*\[]|\[[^\[\]]*\])+)(?:\*(\d{1,5}))?", text):
        hosts += (host for host in expand_hostlist(hostlist) for _ in range(int(count or 1)))
        if len(hosts) > MAX_HOSTS:
            raise InputError(f"{path} lists more than {MAX_HOSTS:,} tasks")
    return hosts
