"""Slurm's configuration as this host has it on disk. A file that cannot be read counts as empty."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from ....errors import InputError
from ....hostlists import expand_hostlist
from ....system.files import read_text

_PATHS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_MAX_INCLUDE_DEPTH = 8


def configured_address(name: str, env: Mapping[str, str]) -> str | None:
    """Return the node's NodeAddr or NodeHostname."""
    for alias in env.get("SLURM_NODE_ALIASES", "").split(","):  # Cloud nodes: NAME:[ADDRESS]:HOST
        if alias.startswith(f"{name}:"):
            return alias[len(name) + 1 :].rpartition(":")[0].strip("[]")
    return _node_table(_path(env)).get(name)


def is_node(hostname: str, env: Mapping[str, str]) -> bool:
    """Say whether jobs can run on the host of this name."""
    names = {hostname, hostname.partition(".")[0]}
    for line in _lines(_path(env)):
        for hostlist in filter(None, map(line.get, ("nodename", "nodehostname"))):
            with suppress(InputError):
                if not names.isdisjoint(expand_hostlist(hostlist)):
                    return True
    return False


def kill_wait(env: Mapping[str, str]) -> float:
    """Return the seconds that Slurm leaves between SIGTERM and SIGKILL."""
    text = _setting(_path(env), "killwait")
    return float(text) if text.isdecimal() else 30.0


def signals_descendants(env: Mapping[str, str]) -> bool:
    """Say whether a signal for a step goes to all its processes, and not just to its tasks."""
    cgroup_conf = os.path.join(os.path.dirname(_path(env)), "cgroup.conf")
    return (
        _setting(_path(env), "proctracktype").endswith("linuxproc")
        or _setting(cgroup_conf, "signalchildrenprocesses").lower() == "yes"
    )


def setting(env: Mapping[str, str], name: str) -> str | None:
    """Return a setting of slurm.conf: empty if it is not set, and None without that file."""
    return _setting(_path(env), name.lower()) if _lines(_path(env)) else None


def _path(env: Mapping[str, str]) -> str:
    return env.get("SLURM_CONF") or next(filter(os.path.exists, _PATHS), _PATHS[0])


def _setting(path: str, key: str) -> str:
    """Return the last value of a key, which must be in lower case."""
    return next((line[key] for line in reversed(_lines(path)) if key in line), "")


@cache
def _node_table(path: str) -> dict[str, str]:
    """Return the address of each node that has one."""
    table: dict[str, str] = {}
    for line in _lines(path):
        addresses = line.get("nodeaddr") or line.get("nodehostname")
        if addresses and "nodename" in line:
            with suppress(InputError):
                # IPv6 addresses are no hostlist.
                listed = addresses.split(",") if ":" in addresses else expand_hostlist(addresses)
                table.update(zip(expand_hostlist(line["nodename"]), listed))
    return table


@cache
def _lines(path: str, depth: int = 0) -> list[dict[str, str]]:
    """Return each line's fields, with their keys in lower case."""
    text = re.sub(r"\\\r?\n", "", re.sub(r"#.*", "", read_text(path)))
    lines = []
    for line in text.splitlines():
        if (include := re.match(r"(?i)\W*include\s+(\S+)", line)) and depth < _MAX_INCLUDE_DEPTH:
            lines += _lines(os.path.join(os.path.dirname(path), include[1]), depth + 1)
        fields = re.findall(r'\b(\w+)\s*=\s*"?([^\s"]+)', line)
        lines.append({key.lower(): value for key, value in fields})
    return lines
