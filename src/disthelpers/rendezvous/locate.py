"""Finds the addresses of other nodes without calling Slurm, even if their names do not resolve."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle, islice

from .. import network
from ..errors import InputError
from ..hostlists import expand_hostlist

_CONFIG_PATHS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_WIDEN_AFTER = 1.0
_MAX_INCLUDE_DEPTH = 8


def node_addresses(name: str, env: Mapping[str, str]) -> list[str]:
    return _routable(name) or _routable(_configured_address(name, env))


def search_for_head(
    env: Mapping[str, str], *, hint: str | None, likely: str | None, hosts: Sequence[str]
) -> Iterator[list[str]]:
    """Yield, without end, where to look for rank 0 next: the likely host, then also the others."""
    first = [*_routable(hint), *(node_addresses(likely, env) if likely else ())]
    widen_at = time.monotonic() + _WIDEN_AFTER
    while first and time.monotonic() < widen_at:
        yield first

    # srun mostly runs on the first node, so its address helps where no name resolves.
    launch_host = env.get("SLURM_LAUNCH_NODE_IPADDR")
    first += [*_routable(_configured_address(likely, env) if likely else None)]
    first += _routable(launch_host)
    addresses_of = cache(lambda host: node_addresses(host, env))
    others = cycle(hosts)
    while True:
        batch = islice(others, 1 if likely else 8)
        yield list(dict.fromkeys([*first, *(ip for host in batch for ip in addresses_of(host))]))


def _routable(name: str | None) -> list[str]:
    return [ip for ip in network.resolve(name) if network.is_routable(ip)] if name else []


def _configured_address(name: str, env: Mapping[str, str]) -> str | None:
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
