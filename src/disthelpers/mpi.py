"""Makes each MPI's mpirun start its daemons through a program of ours, in place of ssh."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from .errors import DistHelpersError, quoted


class Setup(NamedTuple):
    hostfile: str
    ranks: int
    agent: str  # Called as `AGENT HOST COMMAND...`, and always on the head.
    address: str  # The head's.


class Flavour(NamedTuple):
    version_pattern: str
    hostfile_format: str
    rank_variables: tuple[str, str, str, str]  # Its names for those in RANK_VARIABLES.
    options: Callable[[Setup], list[str]]
    defaults: dict[str, str]  # Variables, so that the user's options and variables can win.


RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def _open_mpi(option: str, runtime: str, shell: str) -> Callable[[Setup], list[str]]:
    def options(setup: Setup) -> list[str]:
        parameters = {
            "plm": shell,
            f"plm_{shell}_agent": f"sh {setup.agent}",  # Every daemon checks that it has this.
            f"plm_{shell}_no_tree_spawn": "1",
            f"{runtime}_leave_session_attached": "1",  # The daemons stay our helpers' children.
            f"{runtime}_keep_fqdn_hostnames": "1",
        }
        words = [word for item in parameters.items() for word in (option, *item)]
        return [*words, "--hostfile", setup.hostfile, "-np", str(setup.ranks)]

    return options


def _hydra(setup: Setup) -> list[str]:
    return [
        *("-launcher", "rsh", "-launcher-exec", setup.agent, "-rmk", "user"),
        *("-localhost", setup.address),
        "-genvnone",  # Each node has variables of its own.
        *("-f", setup.hostfile, "-np", str(setup.ranks)),
    ]


_OPEN_MPI_RANKS = (
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
FLAVOURS = {
    "Open MPI 4": Flavour(
        r"\((Open MPI|OpenRTE)\) [1-4]\.",
        "openmpi",
        _OPEN_MPI_RANKS,
        _open_mpi("--mca", "orte", "rsh"),
        {"OMPI_MCA_hwloc_base_binding_policy": "none"},
    ),
    "Open MPI 5": Flavour(
        r"\((Open MPI|PRRTE)\) \d",
        "openmpi",
        _OPEN_MPI_RANKS,
        _open_mpi("--prtemca", "prte", "ssh"),
        {"PRTE_MCA_hwloc_default_binding_policy": "none"},
    ),
    "MPICH": Flavour(
        "HYDRA build details",
        "mpich",
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
        _hydra,
        {},
    ),
}


def flavour_of(program: str, version: str) -> Flavour:
    """``version`` is what ``mpirun --version`` printed."""
    for flavour in FLAVOURS.values():
        if re.search(flavour.version_pattern, version):
            return flavour
    raise DistHelpersError(
        f"{program} is none of {', '.join(FLAVOURS)}; with --version it said "
        f"{quoted(version.strip(), 300)}"
    )
