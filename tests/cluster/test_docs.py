"""Submits the manual's job scripts, with a small real program as train.py."""

from pathlib import Path

import pytest
from cluster.outputs import sums
from harness import ROOT, doc_examples

SCRIPTS = [
    pytest.param(code, id=name, marks=[pytest.mark.framework] * ("mpirun" in code))
    for name, kind, code in doc_examples()
    if kind == "bash" and not name.startswith("recipes")
]
PROGRAMS = [pytest.param(code, id=name) for name, kind, code in doc_examples() if kind == "python"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_job_scripts(cluster, script):
    Path("train.py").symlink_to(ROOT / "examples/sum_ranks.py")
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    output = cluster.sbatch("", script, env=as_root).output
    found = sums(output)
    assert len({host for _, host, _ in found}) > 1, output
    assert [rank for rank, _, _ in found] == list(range(len(found)))


@pytest.mark.framework
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs(cluster, program):
    check = "assert torch.distributed.get_world_size() == 2\n"
    Path("train.py").write_text(program + check)
    cluster.run("srun", "-N2", "python", "train.py")
