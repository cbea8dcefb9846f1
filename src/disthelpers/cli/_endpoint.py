"""Internal: print an address of this node and a free port, for a script that runs elsewhere."""

import argparse
import os

from ..job.schedulers import find_scheduler
from ..rendezvous.head import own_endpoint


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("other_node", nargs="?", help="another node of the job")


def run(arguments: argparse.Namespace) -> None:
    endpoint = own_endpoint(find_scheduler(os.environ).identify(), os.environ, arguments.other_node)
    print("endpoint", endpoint.address, endpoint.port)
