"""The libraries' own configuration files. An exported variable would silently override them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ..system.files import read_text

_MAX_BYTES = 2**16


def configured_values(env: Mapping[str, str], root: str) -> dict[str, tuple[str, str]]:
    """Return each key's value and file. Keys and values are as the library reads them."""
    home = env.get("HOME") or os.path.expanduser("~")
    found: dict[str, tuple[str, str]] = {}
    for path in (
        env.get("NCCL_CONF_FILE") or f"{home}/.nccl.conf",
        f"{root}/etc/nccl.conf",
        f"{home}/.rccl.conf",
        f"{root}/etc/rccl.conf",
    ):
        for key, value in _entries(path):  # NCCL strips no spaces, quotes or `export`.
            found.setdefault(key, (value, path))

    prefixes = [os.path.dirname(path) for path in env.get("PATH", "").split(":")]
    installation = next((p for p in prefixes if os.path.exists(f"{p}/bin/ompi_info")), "/usr")
    system = f"{root}/etc/openmpi" if installation in ("/usr", "/") else f"{installation}/etc"
    for path in (f"{home}/.openmpi/mca-params.conf", f"{system}/openmpi-mca-params.conf"):
        for key, value in _entries(path):
            if key.strip().startswith("btl_tcp_if_"):
                found.setdefault(f"OMPI_MCA_{key.strip()}", (value.strip(), path))
    return found


def _entries(path: str) -> list[tuple[str, str]]:
    """Return the key and the value of each line that is no comment."""
    lines = (line.partition("=") for line in re.split("\r?\n", read_text(path, _MAX_BYTES)))
    return [
        (key, value) for key, found, value in lines if found and not key.lstrip().startswith("#")
    ]
