"""Print the rendezvous variables, and in a task the rank variables. Every task must call it.

example:
  variables=$(disthelpers env) && eval "$variables"
"""

import argparse
import os

from ..dist_env import dist_env_changes
from ..rendezvous.framework_choice import choose_framework
from .arguments import add_framework
from .variable_formats import FORMATS, add_format


def configure(parser: argparse.ArgumentParser) -> None:
    add_framework(parser)
    add_format(parser)


def run(arguments: argparse.Namespace) -> None:
    framework = choose_framework(arguments.framework)
    changes, _ = dist_env_changes(os.environ, framework, for_this_process=False)
    print(FORMATS[arguments.format](changes), end="")
