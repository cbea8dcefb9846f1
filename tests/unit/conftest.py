import os

import pytest


@pytest.fixture
def own_home(tmp_path):
    """Keep this machine's nccl.conf, Python packages and MPI out of the fabric's decisions."""
    os.environ.update(HOME=str(tmp_path), PATH="/nowhere")
    os.environ.pop("LD_LIBRARY_PATH", None)
