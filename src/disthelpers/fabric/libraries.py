"""Finds the libraries' versions, plugins and own configuration files, without loading anything."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from ..system.files import read_text
from ..system.sysfs import listing, read

_SYSTEM_DIRECTORIES = (
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
)
# The NCCL that each ROCm release's RCCL is based on, at least.
_RCCL_BASES = {(6, 4): (2, 22), (6, 3): (2, 21), (0, 0): (2, 7)}

Version = tuple[int, int]

_MAX_BYTES = 2**16


def is_loadable(library: str, env: Mapping[str, str], root: str) -> bool:
    """Say whether the dynamic loader would find a library of this file name."""
    if any(os.path.exists(os.path.join(path, library)) for path in _directories(env, root)):
        return True
    return f"/{library}\0" in read(f"{root}/etc/ld.so.cache", limit=1 << 24)


def nccl_version(env: Mapping[str, str], root: str, *, is_rccl: bool) -> Version | None:
    """Return the NCCL version, or the one RCCL is based on, that a program would likely load."""
    if is_rccl:
        rocm = rocm_version(env, root)
        return rocm and next(base for release, base in _RCCL_BASES.items() if rocm >= release)
    libraries = (name for path in _directories(env, root) for name in listing(path))
    return (
        _find(r"\bnvidia_nccl_cu[0-9]+-", " ".join(python_packages(env)))
        or _find("^v?", env.get("NCCL_VERSION", ""))  # Container images say it.
        or _find(r"\blibnccl\.so\.", " ".join(name for name in libraries if "nccl" in name))
    )


def rocm_version(env: Mapping[str, str], root: str) -> Version | None:
    """Return the ROCm release that a program would likely load. PyTorch's wheels bring theirs."""
    installed = read(f"{env.get('ROCM_PATH') or root + '/opt/rocm'}/.info/version")
    return _find(r"\btorch-\S+\+rocm", " ".join(python_packages(env))) or _find("^", installed)


def _find(prefix: str, text: str) -> Version | None:
    """Return the first version in the text that follows the pattern ``prefix``."""
    match = re.search(prefix + r"([0-9]{1,3})\.([0-9]{1,3})", text)
    return (int(match[1]), int(match[2])) if match else None


def _directories(env: Mapping[str, str], root: str) -> list[str]:
    listed = [path for path in env.get("LD_LIBRARY_PATH", "").split(":") if path]
    return [*listed, *(root + path for path in (*listed, *_SYSTEM_DIRECTORIES))]


def python_packages(env: Mapping[str, str]) -> Iterator[str]:
    """Yield the entries of site-packages for the first python3 on PATH."""
    for directory in env.get("PATH", "").split(":"):
        if os.path.exists(f"{directory}/python3"):
            for name in listing(f"{directory}/../lib"):
                if name.startswith("python3"):
                    yield from listing(f"{directory}/../lib/{name}/site-packages")
            return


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
