"""Start CMD once for each slot of the job, or of this machine, and end all ranks when one fails.

The status is that of the rank that failed first.

example:
  disthelpers run --retries 2 --stall-timeout 1800 -- python train.py
"""

import argparse

from ..launch.run import dist_run
from .arguments import add_command, add_framework, numbers
from .launching import add_label, add_run_options, launch


def configure(parser: argparse.ArgumentParser) -> None:
    start, limits, output = add_run_options(parser)
    add_framework(start)
    meaning = "after the first rank has exited with 0"
    limits.add_argument("--exit-timeout", type=float, metavar="S", help=meaning)
    add_label(output)
    meaning = "show only these ranks' output"
    output.add_argument("--show-ranks", type=numbers, metavar="N,N-N", help=meaning)
    add_command(parser)


def run(arguments: argparse.Namespace) -> int:
    return launch(dist_run, arguments)
