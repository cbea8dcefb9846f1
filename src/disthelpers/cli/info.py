"""Describe the job, and say where each value came from.

example:
  srun disthelpers info --json
"""

from __future__ import annotations

import argparse
import dataclasses
from itertools import groupby

from ..hostlists import compress_hostlist
from ..job import Job, current_job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def run(arguments: argparse.Namespace) -> None:
    job = current_job()
    if arguments.json:
        import json

        # One short line: srun keeps lines of up to 1,024 bytes from different ranks apart.
        fields = {**vars(job), "nodes": [vars(node) for node in job.nodes]}
        print(json.dumps(fields, separators=(",", ":")) + "\n", end="")
    else:
        print(table(job), end="")


def table(job: Job) -> str:
    rows = [("FIELD", "VALUE", "SOURCE")]
    for field in dataclasses.fields(job):
        if field.name == "nodes" and job.nodes:
            rows += [
                ("nodes", compress_hostlist(n.name for n in job.nodes), job.sources["nodes"]),
                ("slots", _per_node([n.slots for n in job.nodes]), job.sources["slots"]),
                ("gpus", _per_node([n.gpus for n in job.nodes]), job.sources["gpus"]),
            ]
        elif field.name == "nodes":
            rows.append(("nodes", "?", f"{job.launcher or 'Slurm'} does not tell"))
        elif field.name != "sources" and (value := getattr(job, field.name)) is not None:
            rows.append((field.name, str(value), job.sources[field.name]))
    names, values = (min(40, max(len(row[column]) for row in rows)) for column in (0, 1))
    return "".join(
        f"{name:<{names}}  {value:<{values}}  {source}\n" for name, value, source in rows
    )


def _per_node(counts: list[int | None]) -> str:
    """Write counts as Slurm does: ``5,1(x2)``."""
    runs = [("?" if count is None else count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
