"""Arguments that several subcommands share."""

from __future__ import annotations

import argparse
import re

from ..errors import InputError

_MOST_NUMBERS = 1_000_000


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- CMD [ARG ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def command_of(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise InputError("a command must follow `--`")
    return command


def add_framework(parser: argparse._ActionsContainer) -> None:
    from ..rendezvous.frameworks import FRAMEWORKS

    parser.add_argument(
        "--for",
        dest="framework",
        choices=FRAMEWORKS,
        metavar="FRAMEWORK",
        help=f"{', '.join(FRAMEWORKS)} (default: torch, unless the command is a launcher)",
    )


def add_pacing(options: argparse._ActionsContainer) -> None:
    """Add the options of a `RetryPolicy`, but for the number of tries."""
    add = options.add_argument
    add("--wait", type=float, default=4, metavar="S", help="pause between tries (default: 4)")
    add("--backoff", type=float, default=1, metavar="F", help="make each pause F times longer")
    add("--max-wait", type=float, metavar="S", help="but no longer than this")
    add("--jitter", type=float, default=0, metavar="S", help="add up to S random seconds")
    add("--retry-on", type=numbers, metavar="N,N", help="retry only these exit statuses")


def numbers(text: str) -> list[int]:
    """Read a list such as ``0,4-7``."""
    if not re.fullmatch(r"([0-9]{1,6}(-[0-9]{1,6})?(,(?!$)|$))+", text):
        raise argparse.ArgumentTypeError(f"expected numbers such as 1,4-7, not {text!r}")
    ends = ([int(end) for end in item.split("-")] for item in text.split(","))
    ranges = [range(min(pair), max(pair) + 1) for pair in ends]
    if sum(map(len, ranges)) > _MOST_NUMBERS:
        raise argparse.ArgumentTypeError(f"expected at most {_MOST_NUMBERS:,} numbers")
    return [number for numbers in ranges for number in numbers]


def add_container_access(options: argparse._ActionsContainer) -> None:
    add = options.add_argument
    add("--runtime", metavar="NAME", help="docker, podman, apptainer, enroot or pyxis")
    add("--mount", dest="mounts", action="append", metavar="PATH[:TARGET][:ro]")
    add("--workdir", metavar="DIR", help="enter this, and do not mount the working directory")
    add("--env", action="append", metavar="NAME[=VALUE]", help="also pass this variable")
