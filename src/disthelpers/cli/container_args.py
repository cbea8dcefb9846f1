"""Print the options that a container needs on this node, one a line, for your own command line.

They give it the rank and fabric variables, this job's GPUs, the RDMA devices, the host's network
and memory, and the working directory. With --runtime pyxis they are options of srun.

example:
  mapfile -t options < <(disthelpers container-args --runtime docker --mount /data:ro)
"""

import argparse
import os

from ..containers.access import read_access
from ..containers.request import parse_container
from ..containers.runtimes import RUNTIMES, check_runtime, choose_runtime
from ..errors import InputError, quoted
from .arguments import add_container_access


def configure(parser: argparse.ArgumentParser) -> None:
    add_container_access(parser)
    parser.add_argument("--sysroot", default="", metavar="DIR", help="read DIR/sys and dev instead")


def run(arguments: argparse.Namespace) -> None:
    name = arguments.runtime
    container = parse_container(
        "any", name, arguments.mounts or (), arguments.workdir, arguments.env or ()
    )
    kind = RUNTIMES[check_runtime(name)] if name else choose_runtime(container, os.environ)
    options = kind(container, read_access(os.environ, arguments.sysroot)).arguments(os.environ)
    if broken := next((option for option in options if "\n" in option), None):
        raise InputError(f"{quoted(broken)} cannot be printed on one line")
    print(*options, sep="\n")
