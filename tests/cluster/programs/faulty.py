"""A small training job in which one rank goes wrong: faulty.py FRAMEWORK FAULT RANK"""

import ctypes
import datetime
import os
import signal
import sys
import threading
import time
from pathlib import Path

framework, fault, victim = sys.argv[1], sys.argv[2], int(sys.argv[3])
TIMEOUT = 6


def exception():
    raise ValueError("a shard has no labels")


def segfault():
    ctypes.string_at(0)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def another_branch():
    torch.distributed.barrier(group)


def deadlock():
    lock = threading.Lock()
    with lock, lock:
        pass


def endless_loop():
    while True:
        sum(range(1000))


def stuck_loader():
    next(
        iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: time.sleep(600)))
    )


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def blocked_read():
    os.mkfifo(name := f"shard{os.getpid()}")
    Path(name).read_text()


def early_exit():
    sys.exit(0)


def cut_link():
    Path("cut-me").write_text("\n")
    while not Path("is-cut").exists():
        time.sleep(0.02)


def same_bug():
    return {}["learning_rate"]


def slow():
    time.sleep(TIMEOUT / 4)


def too_slow():
    time.sleep(3 * TIMEOUT)


def step(number):
    if number == 3 and (rank == victim or fault == "same_bug"):
        globals()[fault]()
    all_reduce()
    print(f"step {number}", flush=True)


def hold_off_the_stall_time_out():
    while not has_started.wait(1):
        print("step 0 will follow", flush=True)


has_started = threading.Event()
threading.Thread(target=hold_off_the_stall_time_out, daemon=True).start()
if framework == "torch":
    import torch

    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()  # The ranks start at their own pace.
    group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    rank = torch.distributed.get_rank()

    def all_reduce():
        tensor = torch.ones(1)
        references = sys.getrefcount(tensor)
        torch.distributed.all_reduce(tensor, group=group)
        # If Gloo's thread lets go of the tensor while Python exits, it aborts the process.
        while sys.getrefcount(tensor) > references:
            time.sleep(0.001)
elif framework == "jax":
    import jax
    from jax.experimental.multihost_utils import process_allgather

    jax.distributed.initialize()
    rank = jax.process_index()

    def all_reduce():
        process_allgather(jax.numpy.ones(1))
else:
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank

    def all_reduce():
        MPI.COMM_WORLD.allreduce(1)


for number in range(6):
    step(number)
    has_started.set()
if framework == "torch":
    torch.distributed.destroy_process_group()
