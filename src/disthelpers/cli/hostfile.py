"""Write a hostfile for the job and print its absolute path.

example:
  mpirun.mpich -f "$(disthelpers hostfile --format mpich)" ./program
"""

import argparse

from ..hostfile import FORMATS, read_hostfile, render_hostfile, write_hostfile


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="openmpi", help="default: openmpi")
    parser.add_argument("--slots", type=int, metavar="N", help="per host (default: the job's)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--hosts", metavar="LIST", help="a hostlist (default: the job's nodes)")
    source.add_argument("--from", dest="file", help="take hosts and slots from this hostfile")
    parser.add_argument("-o", "--output", metavar="PATH", help="where to write; - prints instead")


def run(arguments: argparse.Namespace) -> None:
    hosts = arguments.hosts if arguments.file is None else read_hostfile(arguments.file)
    options = {"format": arguments.format, "slots": arguments.slots, "hosts": hosts}
    if arguments.output == "-":
        print(render_hostfile(**options), end="")
    else:
        print(write_hostfile(arguments.output, **options))
