"""Arguments that several subcommands share."""

from __future__ import annotations

import argparse

from ..errors import InputError


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- CMD [ARG ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def command_of(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise InputError("a command must follow `--`")
    return command


def add_framework(parser: argparse.ArgumentParser) -> None:
    from ..rendezvous.frameworks import FRAMEWORKS

    parser.add_argument(
        "--for", dest="framework", choices=FRAMEWORKS, default="torch", help="default: torch"
    )
