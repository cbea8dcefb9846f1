"""Start CMD once for each slot of the job, or of this machine, and end all ranks when one fails.

The status is that of the rank that failed first.

example:
  disthelpers run --retries 2 --stall-timeout 1800 -- python train.py
"""

import argparse

from ..launch.run import dist_run
from .arguments import add_command, add_framework, add_pacing, numbers
from .launching import add_label, add_limits, add_placement, launch


def configure(parser: argparse.ArgumentParser) -> None:
    start = parser.add_argument_group("start")
    add_framework(start)
    add = start.add_argument
    add("--nproc-per-node", metavar="N|gpu", help="ranks on each node (default: its slots)")
    add_placement(start)
    add("--fabric", metavar="PRESET", help="presets and site files, or none (default: auto)")
    add("--dry-run", action="store_true", help="print the plan and start nothing")

    limits = parser.add_argument_group("limits, in seconds")
    add_limits(limits)
    add = limits.add_argument
    add("--stall-timeout", type=float, metavar="S", help="while no rank prints")
    add("--exit-timeout", type=float, metavar="S", help="after the first rank has exited with 0")

    again = parser.add_argument_group("retry and requeue")
    add = again.add_argument
    add("--retries", type=int, metavar="N", help="restart all ranks (default: once per spare)")
    add_pacing(again)
    add("--spare", type=int, metavar="N", help="hold N nodes back to replace those that fail")
    add("--requeue-on", metavar="USR1|USR2", help="after this signal, requeue the job")
    add("--checkpoint-time", type=float, metavar="S", help="for the ranks to exit (default: 60)")
    add("--max-requeues", type=int, metavar="N", help="default: 10")

    output = parser.add_argument_group("output")
    add_label(output)
    add = output.add_argument
    add("--show-ranks", type=numbers, metavar="N,N-N", help="show only these ranks' output")
    add("--log-dir", metavar="DIR", help="also keep a file for each rank and attempt")
    add("--report", metavar="FILE", help="write the result as JSON")
    add_command(parser)


def run(arguments: argparse.Namespace) -> int:
    return launch(dist_run, arguments)
