"""Adds up the ranks with a PyTorch Gloo all-reduce, and checks the sum."""

import socket
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
total = torch.tensor([rank + 1])
dist.all_reduce(total)
dist.destroy_process_group()

sys.stdout.write(f"rank {rank} of {size} on {socket.gethostname()}: sum {total.item()}\n")
if total.item() != size * (size + 1) // 2:
    sys.exit("wrong sum")
