"""Wait until a TCP port accepts a connection. After --timeout, the status is 124.

example:
  disthelpers wait-for-port gpu7:8000 --timeout 10m
"""

import argparse

from ..errors import InputError
from ..ports import DEFAULT_WAIT, wait_for_port
from .arguments import DURATIONS, add_duration


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="[HOST:]PORT", help="the default host is localhost")
    add_duration(parser, "--timeout", f"default: {DEFAULT_WAIT}")
    parser.set_defaults(timeout=DEFAULT_WAIT)
    parser.epilog = DURATIONS


def run(arguments: argparse.Namespace) -> None:
    host, has_host, port = arguments.target.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) < 10) or (has_host and not host):
        raise InputError(f"expected PORT or HOST:PORT, not {arguments.target!r}")
    wait_for_port(int(port), host or "localhost", timeout=arguments.timeout)
