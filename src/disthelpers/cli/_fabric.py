"""Internal: print this node's fabric variables, for a script that runs elsewhere."""

import argparse
import os

from ..fabric.all_nodes import answer


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    os.write(1, answer(os.environ))
