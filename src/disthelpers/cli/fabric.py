"""Print the fabric variables that this node needs and that are not set yet.

A PRESET is auto (the default), efa, infiniband, roce, slingshot, tcp, rocm, dcu, none, or the path
of a KEY=VALUE site file. DISTHELPERS_FABRIC holds the site's presets and files. In the script of
a job with other nodes, only the values that hold on all of them are printed.

example:
  disthelpers fabric --explain
"""

import argparse
import os

from ..fabric.load import changes_to_export, plan_fabric, warn_about, warn_about_unsetting
from ..job.discovery import warn_if_not_exported
from ..job.schedulers import find_scheduler
from .variable_formats import FORMATS, add_format


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("presets", nargs="*", metavar="PRESET")
    parser.add_argument("--force", action="store_true", help="also replace values that are set")
    parser.add_argument(
        "--explain", action="store_true", help="give reasons and review your values"
    )
    parser.add_argument("--sysroot", metavar="DIR", help="read DIR/sys, proc, dev and etc instead")
    add_format(parser)


def run(arguments: argparse.Namespace) -> None:
    plan = plan_fabric(
        arguments.presets, os.environ, force=arguments.force, sysroot=arguments.sysroot
    )
    if arguments.explain:
        from ..fabric.explain import explain

        print(explain(plan), end="")
    else:
        warn_about(plan)
        scheduler = find_scheduler(os.environ)
        if scheduler.own_task()[0] is None:
            warn_if_not_exported(scheduler)
        if arguments.format != "sh":
            warn_about_unsetting(plan, os.environ)
        print(FORMATS[arguments.format](changes_to_export(plan, os.environ)), end="")
