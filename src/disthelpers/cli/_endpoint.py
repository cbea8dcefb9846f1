"""Internal: run on the head by a script that is elsewhere. Print an address and a free port."""

import argparse
import os

from ..ports import get_unused_port
from ..rendezvous.head import head_address


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("peer", nargs="?", help="another node of the job")


def run(arguments: argparse.Namespace) -> None:
    print("endpoint", head_address(os.environ, arguments.peer), get_unused_port())
