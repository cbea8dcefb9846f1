"""Rank 1 is stuck in a function of its own."""

import os
import time


def load_batch():
    time.sleep(3600)


def wait_for_the_others():
    time.sleep(3600)


print("ready")
(load_batch if os.environ["RANK"] == "1" else wait_for_the_others)()
