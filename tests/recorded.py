"""Environments of schedulers other than Slurm, cut down to the variables that matter.

PBS's, Grid Engine's, Flux's, Intel MPI's and MVAPICH's were recorded from the real systems. The
others are reconstructed from manuals and source code.
"""

from environments import changed, parse

PBS = parse("""
    PBS_JOBID=0.node1 PBS_NODEFILE=nodes PBS_NODENUM=0 PBS_TASKNUM=1 PBS_ENVIRONMENT=PBS_BATCH
    PBS_JOBCOOKIE=7C4FC74277C84E3654F2B527626AB0D4 NCPUS=4 OMP_NUM_THREADS=4 ENVIRONMENT=BATCH
""")
PBS_TASK = changed(PBS, "PBS_NODENUM=1 PBS_TASKNUM=20000002")
TORQUE = parse("""
    PBS_JOBID=81[2].head PBS_ARRAYID=2 PBS_NODEFILE=nodes PBS_NP=6 PBS_NUM_PPN=2 PBS_NODENUM=0
    PBS_TASKNUM=1 PBS_VERSION=TORQUE-6.1.3 PBS_GPUFILE=gpus
""")
LSF = {"LSB_JOBID": "912", "LSB_JOBINDEX": "0", "LSB_MCPU_HOSTS": "node1 16 node2 16 node3 16 "}
LSF_WITH_JSRUN = LSF | {"LSB_MCPU_HOSTS": "batch2 1 h22n07 42 h22n08 42"}
GRID_ENGINE = parse("""
    JOB_ID=1 JOB_SCRIPT=/spool/node2/job_scripts/1 NHOSTS=3 NSLOTS=6 PE=ppn2 PE_HOSTFILE=pe_hostfile
    RESTARTED=0 SGE_JOB_SPOOL_DIR=/spool/node2/active_jobs/1.1 SGE_TASK_ID=undefined
    SGE_ROOT=/opt/sge ENVIRONMENT=BATCH
""")
GRID_ENGINE_TASK = changed(
    GRID_ENGINE,
    """JOB_SCRIPT=QRSH NHOSTS=1 NSLOTS=2 PE_HOSTFILE=
    SGE_JOB_SPOOL_DIR=/spool/node3/active_jobs/1.1/1.node3""",
)
FLUX = parse("FLUX_ENCLOSING_ID=\u0192689b41d FLUX_URI=local:///tmp/flux-Ax7wJW/local-0")
FLUX_TASK = FLUX | parse("""
    FLUX_JOB_ID=\u01924a9YemV FLUX_JOB_NNODES=3 FLUX_JOB_SIZE=6 FLUX_TASK_LOCAL_ID=1
    FLUX_TASK_RANK=3 PMI_FD=22 PMI_RANK=3 PMI_SIZE=6
""")
FLUX_RESOURCES = """{"version": 1, "execution": {"R_lite": [
    {"rank": "0-1", "children": {"core": "0-3", "gpu": "0-1"}},
    {"rank": "2", "children": {"core": "0-1", "gpu": "3"}}],
    "nodelist": ["node[1-3]"], "starttime": 0, "expiration": 0}}"""

HYDRA = parse("MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1 PMI_FD=6 PMI_RANK=3 PMI_SIZE=6")
INTEL_MPI = HYDRA | parse("HYDRA_BSTRAP_LOCALHOST=node2 I_MPI_HYDRA_UUID=64690000-5b45-5f00")
MVAPICH = HYDRA | parse("PMI_HOSTNAME=node2")
MVAPICH2 = parse("""
    MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=6 MV2_COMM_WORLD_LOCAL_RANK=1
    MV2_COMM_WORLD_LOCAL_SIZE=2
""")
JSRUN = parse("""
    JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2
""")
PALS = parse("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_NODEID=1 PALS_APID=4f2a")

KUBEFLOW = parse("""
    MASTER_ADDR=job-master-0 MASTER_PORT=23456 PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8
    RANK=1 WORLD_SIZE=16 KUBERNETES_SERVICE_HOST=10.96.0.1
""")
KUBEFLOW_TRAINER = parse("""
    PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=job-node-0-0.job
    PET_MASTER_PORT=29500
""")
JOBSET = parse("JOB_COMPLETION_INDEX=1 NNODES=2 MASTER_ADDR=set-workers-0-0.set")
SKYPILOT = {
    "SKYPILOT_NODE_IPS": "10.0.0.5\n10.0.0.6",
    "SKYPILOT_NODE_RANK": "1",
    "SKYPILOT_NUM_NODES": "2",
}
SAGEMAKER = {"SM_HOSTS": '["algo-1","algo-2"]', "SM_CURRENT_HOST": "algo-2"}
AWS_BATCH = parse("""
    AWS_BATCH_JOB_NUM_NODES=2 AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_MAIN_NODE_INDEX=1
    AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=10.0.0.9
""")
