"""Plays many schedules on all cores, and tells the story of the first that fails.

tests/simulation/run [COUNT [FIRST_SEED]]     # A million by default.
tests/simulation/run --story SEED
"""

import sys
from multiprocessing import Pool

from simulation.launch import Launch, story
from simulation.schedule import from_seed
from simulation.world import World


def problem(seed):
    try:
        Launch(from_seed(seed), World()).run()
    except Exception as error:
        return seed, repr(error)
    return None


def main(count="1000000", first="0"):
    if count == "--story":
        print(from_seed(int(first)), story(from_seed(int(first))), sep="\n\n")
        return 0
    with Pool() as pool:
        seeds = range(int(first), int(first) + int(count))
        failures = list(filter(None, pool.imap(problem, seeds, chunksize=200)))
    if failures:
        main("--story", failures[0][0])
    for seed, text in failures:
        print(f"seed {seed}: {text}")
    print(f"{len(failures)} of {count} schedules failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
