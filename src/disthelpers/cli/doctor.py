"""Check the network, hardware, settings and files of every node of the job, or of this machine.

The status is 0 if the job can run, and 1 if not. CMD is only looked for, not run.

example:
  disthelpers doctor --path /data/train --check-cmd nvidia-smi -- python
"""

import argparse

from ..launch.doctor.run import dist_doctor
from ..system.log import STDOUT, wants_colour
from .arguments import DURATIONS, add_command, add_duration, call
from .launching import add_check_command, add_ranks


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", dest="paths", action="append", metavar="PATH", help="must exist on every node")
    add_check_command(parser)
    add("--bandwidth", action="store_true", help="also measure the links, and name a slow node")
    add_duration(parser, "--timeout", "for the whole run (default: 60)")
    add("--json", action="store_true", help="print ok, bad_nodes, exclude and checks")
    add_ranks(parser)
    add_command(parser)
    parser.usage = "%(prog)s [options] [-- CMD]"
    parser.epilog = DURATIONS


def run(arguments: argparse.Namespace) -> int:
    wants_json = vars(arguments).pop("json")
    arguments.command = arguments.command or None
    result = call(dist_doctor, arguments)
    print(result.as_json() if wants_json else result.as_text(colour=wants_colour(STDOUT)))
    return 0 if result.ok else 1
