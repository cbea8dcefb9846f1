"""Repeat a piped input for the string form of run_with_retry, whose tries run in the shell.

Prints the id of a process that stays behind. The shell writes `next` or `end` to its descriptor 8,
and reads the answer from its descriptor 9: the path that the next try is to read, or else why
there can be none.
"""

import argparse

from ..retry.replay import serve_in_background


def configure(parser: argparse.ArgumentParser) -> None:
    """Add nothing, as it takes no arguments."""


def run(arguments: argparse.Namespace) -> None:
    print(serve_in_background())
