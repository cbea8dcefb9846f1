"""Ends a program whose framework keeps PyTorch's process group to the last."""

import os
import sys


def leave():
    """Exit with 0, without Python's shutdown, which a late thread of Gloo can abort."""
    sys.stdout.flush()
    os._exit(0)
