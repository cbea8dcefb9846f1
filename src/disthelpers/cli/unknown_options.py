"""Explains options that a subcommand does not have, and names the ones that were likely meant."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence

# Other launchers' options, without dashes, and ours for the same purpose.
_EQUIVALENTS = {
    "--nproc-per-node": "n np npernode ppn ntasks ntasks-per-node gpus-per-node nproc num-gpus "
    "num-processes",
    "--nodes": "N w nodelist num-nodes num-machines",
    "--node-rank": "machine-rank",
    "--master-addr": "rdzv-endpoint main-process-ip",
    "--master-port": "main-process-port",
    "--hosts": "H host",
    "--retries": "max-restarts tries",
    "--tries": "retries",
    "--show-ranks": "local-ranks-filter",
    "--log-dir": "r t redirects tee",
    "--bind": "numa-binding bind-to cpu-bind",
    "--env": "e x export genv",
    "--container": "image container-image",
    "--mount": "v volume container-mounts",
    "--workdir": "container-workdir",
}
# These are for subcommands that start ranks.
_NOT_NEEDED = "standalone no-python run-path rdzv-backend rdzv-id rdzv-conf monitor-interval"
_MODULE = ("m", "module")


def explain(words: Sequence[str], options: Collection[str]) -> str:
    """Return the error for words that the parser has left over. Values may be secret."""
    given = dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("-"))
    if not given:
        return f"unrecognized arguments: {' '.join(word.partition('=')[0] for word in words)}"
    problems = []
    for option in given:
        advice = _advice(option.lstrip("-").replace("_", "-"), options)
        problems.append(
            f"unknown option {option} ({advice})" if advice else f"unknown option {option}"
        )
    return "; ".join(problems)


def _advice(name: str, options: Collection[str]) -> str:
    if f"--{name}" in options:
        return f"did you mean --{name}?"
    for option, others in _EQUIVALENTS.items():
        if option in options and name.rstrip("0123456789") in others.split():
            return f"use {option}"
    if "--nproc-per-node" in options and name in _NOT_NEEDED.split():
        return "it is not needed, so leave it out"
    if "--nproc-per-node" in options and name in _MODULE:
        return "write -- python -m MODULE"
    longer = [option for option in options if len(name) > 1 and option.startswith(f"--{name}")]
    near = longer or difflib.get_close_matches(f"--{name.lower()}", options, n=1, cutoff=0.75)
    return f"did you mean {' or '.join(near)}?" if near else ""
