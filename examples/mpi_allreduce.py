"""Adds up the ranks with an MPI all-reduce, and checks the sum against WORLD_SIZE."""

import os
import socket
import sys

from mpi4py import MPI

rank, size = MPI.COMM_WORLD.rank, int(os.environ["WORLD_SIZE"])
total = MPI.COMM_WORLD.allreduce(rank + 1)
sys.stdout.write(f"rank {rank} of {size} on {socket.gethostname()}: sum {total}\n")
if total != size * (size + 1) // 2 or rank != int(os.environ["RANK"]):
    sys.exit("wrong sum or rank")
