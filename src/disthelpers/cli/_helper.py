"""Internal: the helper on a node, which takes its orders from stdin."""

import argparse
import os
from importlib import import_module

from ..launch.helper import Helper
from ..signals import SignalInbox

_ROLES = {
    "run": ("launch.roles", "run_ranks"),
    "each": ("launch.roles", "run_once"),
    "mpirun": ("launch.mpi_role", "run_mpi"),
    "doctor": ("launch.doctor_role", "examine_node"),
    "sweep": ("launch.roles", "sweep"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", choices=_ROLES)
    parser.add_argument("node_timeout", type=float)
    parser.add_argument("host", nargs="?", default=os.environ.get("SLURMD_NODENAME"))


def run(arguments: argparse.Namespace) -> None:
    with SignalInbox() as inbox:
        module, name = _ROLES[arguments.role]
        role = getattr(import_module(f"disthelpers.{module}"), name)
        Helper(arguments.host, arguments.node_timeout, inbox).serve(role)
    os._exit(0)  # All is written, and the whole step waits for this process.
