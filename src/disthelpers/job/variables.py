"""Reads the variables of Slurm and of launchers. An error names the variable and its value."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from ..errors import DistHelpersError, InputError, quoted
from ..hostlists import MAX_HOSTS, expand_hostlist

Environment = Mapping[str, str]

_COUNT = "[0-9]{1,10}"


def bad_variable(env: Environment, name: str, problem: str) -> DistHelpersError:
    state = f"{name}={quoted(env[name])}" if env.get(name) else f"{name} is not set, and"
    return DistHelpersError(
        f"{state} {problem}. Slurm or the launcher sets it: "
        "look for a line that changes it or a container that drops it"
    )


def first_set(env: Environment, *names: str) -> str | None:
    """Return the first of the names that has a value."""
    return next((name for name in names if env.get(name)), None)


def optional_number(env: Environment, name: str) -> int | None:
    if not env.get(name):
        return None
    if not re.fullmatch(_COUNT, env[name]):
        raise bad_variable(env, name, "is not a number")
    return int(env[name])


def number(env: Environment, name: str, *, below: int | None = None) -> tuple[int, str]:
    """Return a required number and its source."""
    value = optional_number(env, name)
    if value is None:
        raise bad_variable(env, name, "a task needs it")
    if below is not None and value >= below:
        raise bad_variable(env, name, f"must be less than {below}")
    return value, name


def hosts(env: Environment, name: str, count_name: str | None = None) -> list[str]:
    """Expand a node list, and check it against the variable that counts it."""
    try:
        names = expand_hostlist(env.get(name, ""))
    except InputError as error:
        raise DistHelpersError(f"{name}={quoted(env[name])}: {error}") from None
    if not names:
        raise bad_variable(env, name, "should list the job's nodes")
    if count_name and optional_number(env, count_name) not in (None, len(names)):
        raise bad_variable(env, count_name, f"contradicts {name}={quoted(env[name])}")
    return names


def parse_counts(text: str) -> list[int] | None:
    """Expand ``5,1(x2)`` to ``[5, 1, 1]``. Return None for anything malformed."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(rf"({_COUNT})(?:\(x({_COUNT})\))?", item)
        if not match or not 0 < (times := int(match[2] or 1)) <= MAX_HOSTS - len(counts):
            return None
        counts += [int(match[1])] * times
    return counts


def compress_counts(counts: Iterable[int]) -> str:
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def counts_per_node(env: Environment, name: str, node_count: int) -> list[int]:
    counts = parse_counts(env.get(name, ""))
    if counts is None:
        raise bad_variable(env, name, "should be counts such as 2(x3),1")
    if len(counts) != node_count:
        raise bad_variable(env, name, f"has counts for {len(counts)} node(s), not {node_count}")
    return counts


def gpu_request(env: Environment, name: str) -> int | None:
    """Add up a request such as ``4``, ``a100:4`` or ``volta:3,kepler:1``."""
    if not env.get(name):
        return None
    matches = [re.fullmatch(rf"(?:.*[:=])?({_COUNT})", item) for item in env[name].split(",")]
    if not all(matches):
        raise bad_variable(env, name, "should be a GPU count such as 4 or a100:4")
    return sum(int(match[1]) for match in matches if match)


def gpus_on_this_node(env: Environment, id_list: str) -> tuple[int | None, str]:
    """Return Slurm's count. Before 21.08 it has only the list of ids in ``id_list``."""
    if env.get("SLURM_GPUS_ON_NODE"):
        return number(env, "SLURM_GPUS_ON_NODE")
    if env.get(id_list):
        return env[id_list].count(",") + 1, id_list
    return None, "no GPU variable"


def component_suffixes(env: Environment) -> list[str]:
    """Return the suffix of each component's variables in a heterogeneous job, or ``[""]``."""
    job_id = first_set(env, "SLURM_JOB_ID", "SLURM_JOBID")
    for word in ("HET", "PACK"):  # srun without an allocation sets only the older spelling.
        suffixes = [f"_{word}_GROUP_0"]
        while f"SLURM_JOB_ID_{word}_GROUP_{len(suffixes)}" in env:
            suffixes.append(f"_{word}_GROUP_{len(suffixes)}")
        # If no component has our id, the variables came from the job that submitted this one.
        if job_id and env[job_id] in [env.get(f"SLURM_JOB_ID{suffix}") for suffix in suffixes]:
            size = optional_number(env, f"SLURM_{word}_SIZE") or len(suffixes)
            return [f"_{word}_GROUP_{index}" for index in range(min(size, len(suffixes) + 1))]
    return [""]


def component_hosts(env: Environment, suffix: str) -> tuple[list[str], str]:
    """Return the hosts of one component of the allocation, and their source."""
    names = (f"SLURM_JOB_NODELIST{suffix}", f"SLURM_NODELIST{suffix}")
    name = first_set(env, *names) or names[0]
    return hosts(env, name, f"SLURM_JOB_NUM_NODES{suffix}"), name


def allocated_hosts(env: Environment) -> list[str]:
    """Return the hosts of all components, or none if the environment does not list them."""
    suffixes = component_suffixes(env)
    if suffixes == [""] and not first_set(env, "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        return []
    return [host for suffix in suffixes for host in component_hosts(env, suffix)[0]]
