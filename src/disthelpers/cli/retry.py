"""Run CMD again when it fails, and exit with its last status. DISTHELPERS_ATTEMPT counts the tries.

example:
  disthelpers retry --tries 5 --wait 10 --backoff 2 --timeout 10m -- ./download.sh
"""

import argparse

from ..retry.run import run_with_retry
from .arguments import DURATIONS, add_command, add_duration, add_pacing, call


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tries", type=int, metavar="N", help="in all (default: 3)")
    add_pacing(parser)
    add_duration(parser, "--timeout", "end a try after this long, with status 124")
    add_duration(parser, "--grace", "from SIGTERM to SIGKILL when a try is ended (default: 30)")
    add_command(parser)
    parser.epilog = DURATIONS


def run(arguments: argparse.Namespace) -> int:
    return call(run_with_retry, arguments)
