"""Environments as Slurm 22.05 exports them, for tests of what needs no running cluster."""


def parse(text):
    return dict(word.split("=", 1) for word in text.split())


def changed(env, changes):
    """Apply ``NAME=VALUE`` words; an empty value removes the variable."""
    return {name: value for name, value in {**env, **parse(changes)}.items() if value}


SALLOC = parse("""
    SLURM_JOB_ID=12 SLURM_JOB_NODELIST=gpu[1-2,10] SLURM_JOB_NUM_NODES=3 SLURM_NNODES=3
    SLURM_TASKS_PER_NODE=1(x3)
""")
BATCH = changed(
    SALLOC, "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_GTIDS=0 SLURMD_NODENAME=gpu1"
)
STEP = changed(
    BATCH,
    """
    SLURM_STEP_ID=4 SLURM_STEP_NODELIST=gpu[2,10] SLURM_STEP_NUM_NODES=2 SLURM_NNODES=2
    SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=3,2 SLURM_TASKS_PER_NODE=3,2
    SLURM_PROCID=4 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_GTIDS=3,4 SLURMD_NODENAME=gpu10
    """,
)
TORCHRUN = parse("""
    TORCHELASTIC_RUN_ID=none WORLD_SIZE=8 RANK=6 LOCAL_WORLD_SIZE=4 LOCAL_RANK=2
    GROUP_WORLD_SIZE=2 GROUP_RANK=1 MASTER_ADDR=gpu2.cluster MASTER_PORT=29500
""")
OPENMPI = parse("""
    OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=2
    OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=77
""")
