import json
from pathlib import Path

import pytest
from environments import OPENMPI, SALLOC, STEP, TORCHRUN
from harness import cli


@pytest.mark.parametrize("env", [{}, STEP, STEP | TORCHRUN, OPENMPI, SALLOC, {"SLURM_JOB_ID": "1"}])
def test_info_gives_every_value_a_source(env):
    env = env | {"PATH": Path.cwd()}
    info = json.loads(cli("info", "--json", env=env).stdout)
    required = "scheduler job_id primary world_size nodes rank local_rank node_rank sources"
    assert set(required.split()) <= set(info)
    known = [name for name, value in info.items() if value not in (None, []) and name != "sources"]
    rows = {line.split()[0]: line for line in cli("info", env=env).stdout.splitlines()}
    for name in known:
        assert info["sources"][name]
        assert rows[name].endswith(info["sources"][name])
