"""What the subcommands that launch have in common."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, Protocol

from ..signals import SignalInbox
from .arguments import command_of


class _Result(Protocol):
    @property
    def status(self) -> int: ...


def add_placement(options: argparse._ActionsContainer) -> None:
    options.add_argument("--nodes", metavar="N|LIST", help="the job's first N nodes, or these")
    options.add_argument(
        "--srun-arg",
        dest="srun_args",
        action="append",
        metavar="OPTION",
        help="pass an option to srun, as in --srun-arg=--mem-bind=local",
    )


def add_limits(options: argparse._ActionsContainer) -> None:
    for name, meaning in {
        "--timeout": "end an attempt after this long, with status 124",
        "--start-timeout": "for srun to start on every node (default: 120)",
        "--node-timeout": "until a silent node counts as lost (default: 60)",
        "--grace": "from SIGTERM to SIGKILL (default: 30)",
    }.items():
        options.add_argument(name, type=float, metavar="S", help=meaning)


def add_label(options: argparse._ActionsContainer) -> None:
    options.add_argument(
        "--no-label", dest="label", action="store_false", help="do not say whose a line is"
    )


def launch(function: Callable[..., _Result], arguments: argparse.Namespace) -> int:
    """Call the library with the options that were given; their names are its keywords."""
    options: dict[str, Any] = {k: v for k, v in vars(arguments).items() if v is not None}
    options["command"] = command_of(arguments)
    with SignalInbox():  # Takes the signals that the library hands back, so that we can exit.
        return function(**options).status
