"""The cases of `pure/test_fuzz.py` that start a process."""

import os
import re
import subprocess
from pathlib import Path

from environments import BATCH, OPENMPI, SALLOC, STEP, TORCHRUN
from fuzzing import accepted, files, fuzz, soup
from hypothesis import example, given
from hypothesis import strategies as st

from disthelpers import (
    current_job,
)
from disthelpers.fabric.site_file import read_site_files

JOB_VARIABLES = sorted(
    {*STEP, *TORCHRUN, *OPENMPI, "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK"}
    | {f"SLURM_GPUS{ending}" for ending in ("", "_PER_NODE", "_PER_TASK", "_ON_NODE")}
    | {"SLURM_JOB_CPUS_PER_NODE", "SLURM_HET_SIZE", "SLURM_DISTRIBUTION", "CUDA_VISIBLE_DEVICES"}
)


@fuzz
@given(
    st.sampled_from([{}, SALLOC, BATCH, STEP, STEP | TORCHRUN, BATCH | OPENMPI]),
    st.dictionaries(st.sampled_from(JOB_VARIABLES), soup("gpu1", "(x3)", "a100:"), max_size=2),
)
def test_a_jobs_environment(env, damage):
    os.environ["PATH"] = "/nowhere"  # No scontrol.
    if job := accepted(current_job, env | damage):
        assert (job.rank is None) == (job.launcher is None)
        assert job.rank is None or 0 <= job.rank < job.world_size
        assert not job.nodes or len(job.nodes) == job.num_nodes


@fuzz
@given(soup("$A", "${A}", "${A:-", "${C:-c}", '"$A b"', "'a b'", "$A$A$A$A" * 40))
@example("${C:-c}\"$A b\"'#' # why")
def test_a_site_files_value_is_the_one_that_a_shell_assigns(text):
    Path("file").write_bytes(line := os.fsencode(f"B={text}"))
    values = accepted(read_site_files, ["file"], {"A": "a"}, {})
    # We also take unquoted spaces and other line ends, which a shell reads in its own way.
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'| #.*", "", text)
    if values and not re.search(r"\s", unquoted) and not re.search(r"[\r\n]|:-[^}]*[\"']", text):
        shown = subprocess.check_output(
            ["/bin/sh", "-c", line + b'\nprintf %s "$B"'], env={"A": "a"}
        )
        assert os.fsencode(values["B"].value) == shown


@fuzz
@given(files("export ", "unset A", "A=", "B=", "$B", "$A", "${A}", "${A:-", "A=$A$A$A$A\n" * 40))
@example(b"export B=$A")
def test_site_files_give_variables_that_a_program_can_have(content):
    Path("file").write_bytes(content)
    for name, entry in (accepted(read_site_files, ["file"], {"A": "a"}, {}) or {}).items():
        subprocess.run(["/bin/true"], env={name: entry.value or ""}, check=True)
