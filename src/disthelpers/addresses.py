"""Addresses of the job's nodes, found without calling Slurm even if their names do not resolve."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from . import network, settings
from .errors import InputError
from .hostlists import expand_hostlist
from .job import Job

_CONFIG_PATHS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_MAX_INCLUDE_DEPTH = 8


def node_addresses(name: str, env: Mapping[str, str]) -> list[str]:
    return routable_addresses(name) or routable_addresses(configured_address(name, env))


def address_toward_job(
    addresses: Sequence[network.Address], job: Job, env: Mapping[str, str]
) -> network.Address | None:
    """Choose among this host's addresses the one that leads to the head and the other nodes."""
    master = routable_addresses(env.get("MASTER_ADDR"))
    other = next((node.name for node in job.nodes if node.name != job.node_name), None)
    return network.choose_address(
        addresses,
        named=master + network.resolve(os.uname().nodename),
        peers=master or (node_addresses(other, env) if other else []),
        wanted=env.get(settings.INTERFACE, ""),
    )


def routable_addresses(name: str | None) -> list[str]:
    return [ip for ip in network.resolve(name) if network.is_routable(ip)] if name else []


def configured_address(name: str, env: Mapping[str, str]) -> str | None:
    """Return the node's NodeAddr or NodeHostname."""
    for alias in env.get("SLURM_NODE_ALIASES", "").split(","):  # Cloud nodes: NAME:[ADDRESS]:HOST
        if alias.startswith(f"{name}:"):
            return alias[len(name) + 1 :].rpartition(":")[0].strip("[]")
    for path in [env["SLURM_CONF"]] if env.get("SLURM_CONF") else _CONFIG_PATHS:
        if address := _node_table(path).get(name):
            return address
    return None


@cache
def _node_table(path: str, depth: int = 0) -> dict[str, str]:
    table: dict[str, str] = {}
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = re.sub(r"#.*", "", file.read()).replace("\\\n", "").splitlines()
    except OSError:
        return table
    for line in lines:
        if (include := re.match(r"(?i)\s*include\s+(\S+)", line)) and depth < _MAX_INCLUDE_DEPTH:
            table.update(_node_table(os.path.join(os.path.dirname(path), include[1]), depth + 1))
        fields = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line)}
        addresses = fields.get("nodeaddr") or fields.get("nodehostname")
        if addresses and "nodename" in fields:
            with suppress(InputError):
                listed = addresses.split(",") if ":" in addresses else expand_hostlist(addresses)
                table.update(zip(expand_hostlist(fields["nodename"]), listed))
    return table
