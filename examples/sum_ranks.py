"""Adds up the ranks over plain sockets. It reads the same variables as PyTorch, without PyTorch."""

import os
import socket
import sys
import time

TIMEOUT = 60
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
socket.setdefaulttimeout(TIMEOUT)


def collect() -> int:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, port), family=family, backlog=size) as server:
        peers = [server.accept()[0].makefile("rw") for _ in range(size - 1)]
    total = 1 + sum(int(peer.readline()) for peer in peers)
    for peer in peers:
        print(total, file=peer, flush=True)
    return total


def contribute() -> int:
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            head = socket.create_connection((address, port)).makefile("rw")
            break
        except ConnectionRefusedError:  # Rank 0 is still starting.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    print(rank + 1, file=head, flush=True)
    return int(head.readline())


total = collect() if rank == 0 else contribute()
sys.stdout.write(f"rank {rank} of {size} on {socket.gethostname()}: sum {total}\n")
if total != size * (size + 1) // 2:
    sys.exit("wrong sum")
