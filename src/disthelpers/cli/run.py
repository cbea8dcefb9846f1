"""Start CMD once for each slot of the job, or of this machine, and end all ranks when one fails.

The status is that of the rank that failed first.

example:
  disthelpers run --retries 2 --stall-timeout 30m -- python train.py
"""

import argparse

from ..launch.protocol.services import SERVICES
from ..launch.run import dist_run
from .arguments import Once, add_command, add_duration, add_framework, call, numbers
from .launching import add_label, add_run_options


def configure(parser: argparse.ArgumentParser) -> None:
    start, limits, output = add_run_options(parser)
    add_framework(start, SERVICES)
    start.add_argument(
        "--stdin", metavar="RANK|all", help="who gets standard input (default: all that read it)"
    )
    add_duration(
        limits, "--exit-timeout", "end it this long after the first rank has exited with 0"
    )
    add_label(output)
    output.add_argument(
        "--show-ranks", type=numbers, metavar="N,N-N", help="show only these ranks' output"
    )
    service = parser.add_argument_group(
        "service", "It is ready when its first node's port is open."
    )
    add = service.add_argument
    add(
        "--service",
        action=Once,
        const="for two servers, write --service 'A & B' with a --ready-cmd that checks both",
        metavar="LINE",
        help="a shell line that serves the ranks on $SERVICE_PORT",
    )
    add("--service-nodes", type=int, metavar="N", help="on the last N nodes (default: by rank 0)")
    add(
        "--ready-cmd",
        action=Once,
        const="join the lines, as in 'A && B'",
        dest="ready_command",
        metavar="LINE",
        help="await this shell line",
    )
    add_duration(service, "--ready-timeout", "for the service to get ready (default: 30m)")
    add_command(parser)


def run(arguments: argparse.Namespace) -> int:
    return call(dist_run, arguments).status
