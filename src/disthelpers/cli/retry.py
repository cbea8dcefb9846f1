"""Run CMD again when it fails, and exit with its last status. DISTHELPERS_ATTEMPT counts the tries.

example:
  disthelpers retry --tries 5 --wait 10 --backoff 2 --timeout 600 -- ./download.sh
"""

import argparse

from ..retry import DEFAULT_GRACE, RetryPolicy, retry_command
from ..signals import SignalInbox
from .arguments import add_command, command_of


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tries", type=int, default=RetryPolicy.tries, metavar="N", help="in all (default: 3)")
    add("--wait", type=float, default=RetryPolicy.wait, metavar="S", help="pause (default: 4)")
    add("--backoff", type=float, default=1, metavar="F", help="make each pause F times longer")
    add("--max-wait", type=float, metavar="S", help="but no longer than this")
    add("--jitter", type=float, default=0, metavar="S", help="add up to S random seconds")
    add("--retry-on", type=_statuses, metavar="N,N", help="retry only these exit statuses")
    add("--timeout", type=float, metavar="S", help="end a try after this long, with status 124")
    add(
        "--grace",
        type=float,
        default=DEFAULT_GRACE,
        metavar="S",
        help="from SIGTERM to SIGKILL when a try is ended (default: 30)",
    )
    add_command(parser)


def run(arguments: argparse.Namespace) -> int:
    policy = RetryPolicy(
        arguments.tries,
        arguments.wait,
        arguments.backoff,
        arguments.max_wait,
        arguments.jitter,
        arguments.retry_on,
    )
    with SignalInbox() as inbox:
        return retry_command(
            command_of(arguments), policy, inbox, timeout=arguments.timeout, grace=arguments.grace
        )


def _statuses(text: str) -> list[int]:
    try:
        return [int(status) for status in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected statuses such as 1,124, not {text!r}") from None
