"""Print TCP ports that are free on this host and that no other caller gets for 60 seconds.

example:
  PORT=$(disthelpers port)
"""

import argparse

from ..ports import get_unused_ports


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=int, default=1, metavar="N", help="how many (default: 1)")
    parser.add_argument("--range", type=_port_range, metavar="LO-HI", help="pick from this range")


def run(arguments: argparse.Namespace) -> None:
    for port in get_unused_ports(arguments.n, arguments.range):
        print(port)


def _port_range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if not (low.isdecimal() and high.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected LO-HI, such as 20000-20999, not {text!r}")
    return int(low), int(high)
