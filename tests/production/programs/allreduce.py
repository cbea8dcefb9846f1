"""Sums a mebibyte of ones over all ranks."""

import os
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
ones, total = array("i", [1] * 2**18), array("i", [0] * 2**18)
world.Allreduce(ones, total)
print(f"sum {set(total)} over {os.environ['UCX_NET_DEVICES']}")
