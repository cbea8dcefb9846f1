import os

import pytest


@pytest.fixture
def own_home(tmp_path):
    """Keep this machine's nccl.conf, Python packages and MPI out of the fabric's decisions."""
    os.environ.update(HOME=str(tmp_path), PATH="/nowhere")
    os.environ.pop("LD_LIBRARY_PATH", None)


@pytest.fixture(autouse=True)
def no_controller(isolated):
    """Without a configuration file, Slurm's programs would ask the name server for a controller."""
    os.environ["SLURM_CONF"] = "/dev/null"
