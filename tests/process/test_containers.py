"""Command lines for hardware and runtimes that the tests do not have."""

import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import cli, run
from machines import aurora_like, dgx_a100, hygon_node, laptop, mi300x, p5, slingshot_node
from sysfs_tree import Tree

from disthelpers import DistHelpersError, dist_run
from disthelpers.launch.containers.access import read_access
from disthelpers.launch.containers.request import parse_container
from disthelpers.launch.containers.runtimes import RUNTIMES, choose_runtime

IN_JOB = {"SLURM_JOB_ID": "7", "SLURM_STEP_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"}
WORKSPACE = SimpleNamespace(
    name="N",
    mark=lambda number: f"M=N.{number}",
    directory="/d",
    has_several=False,
    save=lambda name, text: f"/d/{name}<{text}>",
)
SHARED = SimpleNamespace(**{**vars(WORKSPACE), "has_several": True})


def printed(runtime, tree, *options, env=None):
    done = cli("container-args", "--runtime", runtime, "--sysroot", tree, *options, env=env)
    assert "privileged" not in done.stdout
    return set(done.stdout.splitlines())


def runtime_for(name, image, **options):
    return RUNTIMES[name](parse_container(image, **options), read_access({}, "/nowhere"))


def confined(tree, *minors):
    """Leave only these of NVIDIA's device files, as a control group does."""
    for path in tree.root.glob("dev/nvidia?"):
        if int(path.name[-1]) not in minors:
            path.unlink()
    return tree


def test_docker_gets_the_jobs_gpus_by_their_uuids(tmp_path):
    tree = confined(dgx_a100(tmp_path / "t"), 2, 3)
    tree.write("dev/nvidia-caps-imex-channels/channel0")
    options = printed("docker", tree, env=IN_JOB | {"NCCL_IB_HCA": "=a"})
    assert "--device=/dev/nvidia-caps-imex-channels/channel0" in options
    assert options >= {
        *(
            '--gpus="device=GPU-4b-0,GPU-54-0"',
            "--device=/dev/infiniband/uverbs0",
            "--ulimit=memlock=-1",
        ),
        *("--network=host", "--ipc=host", "--env=NCCL_IB_HCA", "--env=RANK"),
        *("--env=PET_NNODES", "--env=TF_CONFIG"),
        f"--mount=type=bind,source={tmp_path},destination={tmp_path}",
        f"--workdir={tmp_path}",
    }
    assert not options & {"--env=CUDA_VISIBLE_DEVICES", "--env=PATH", "--env=HOME"}


@pytest.mark.parametrize(
    ("runtime", "env", "expected"),
    [
        ("docker", {}, {"--gpus=all"}),
        ("docker", {"CUDA_VISIBLE_DEVICES": "1"}, {'--gpus="device=GPU-f3-0"'}),
        ("docker", IN_JOB | {"CUDA_VISIBLE_DEVICES": "1"}, {'--gpus="device=GPU-f3-0"'}),
        (
            "docker",
            {"CUDA_VISIBLE_DEVICES": "1,0"},
            {'--gpus="device=GPU-f3-0,GPU-f2-0"', "--env=CUDA_VISIBLE_DEVICES=1,0"},
        ),
        ("docker", IN_JOB | {"CUDA_VISIBLE_DEVICES": "MIG-a"}, {'--gpus="device=MIG-a"'}),
        ("docker", {"SLURM_JOB_ID": "7"}, {"--env=NVIDIA_VISIBLE_DEVICES=void"}),
        ("podman", IN_JOB, {"--device=nvidia.com/gpu=2", "--device=nvidia.com/gpu=3"}),
        ("apptainer", IN_JOB, {"--nv", "--env=CUDA_VISIBLE_DEVICES=0,1"}),
        ("apptainer", {"SLURM_JOB_ID": "7"}, set()),
        ("enroot", IN_JOB, {"--env=NVIDIA_VISIBLE_DEVICES=all", "--env=CUDA_VISIBLE_DEVICES"}),
    ],
)
def test_nvidia_gpus(tmp_path, runtime, env, expected):
    marks = ("--gpus", "nvidia.com", "VISIBLE", "--nv")
    options = printed(runtime, confined(p5(tmp_path / "t"), 2, 3), env=env)
    assert {option for option in options if any(mark in option for mark in marks)} == expected


def test_slurms_numbers_are_not_the_drivers(tmp_path):
    tree = Tree(tmp_path / "t")
    for bus, minor in [("10", 2), ("20", 3), ("30", 0), ("40", 1)]:
        tree.gpu(f"{bus}:00.0", minor=minor)
    confined(tree, 2, 3)
    assert '--gpus="device=GPU-10-0,GPU-20-0"' in printed("docker", tree, env=IN_JOB)
    tree.write("etc/cdi/nvidia.yaml", "name: GPU-10-0")
    expected = {"--device=nvidia.com/gpu=GPU-10-0", "--device=nvidia.com/gpu=1"}
    assert printed("podman", tree, env=IN_JOB) >= expected
    unused = "GPU UUID: GPU-????????-????\nDevice Minor: 2"
    tree.write("proc/driver/nvidia/gpus/0000:10:00.0/information", unused)
    assert '--gpus="device=0,GPU-20-0"' in printed("docker", tree, env=IN_JOB)
    shutil.rmtree(tree.root / "proc/driver")
    assert '--gpus="device=2,3"' in printed("docker", tree, env=IN_JOB)


@pytest.mark.parametrize("runtime", ["docker", "podman", "apptainer", "singularity", "enroot"])
def test_the_hosts_settings_go_in_but_not_its_plugins_and_paths(tmp_path, runtime, own_home):
    tree = laptop(tmp_path / "t")
    tree.write("opt/topo.xml")
    in_file = """NCCL_IB_HCA=mlx5 NCCL_IB_TC=41 NCCL_DEBUG=WARN NCCL_TOPO_FILE=/opt/topo.xml
        NCCL_NET=gIB NCCL_TUNER_PLUGIN=/opt/tuner.so"""
    tree.write("etc/nccl.conf", "\n".join(in_file.split()))
    env = {"NCCL_NET_PLUGIN": "ofi", "NCCL_HOME": "/opt/nccl", "NCCL_DEBUG": "INFO"}
    options = printed(runtime, tree, env=env | {"MIOPEN_USER_DB_PATH": "/tmp/miopen"})
    assert options >= {"--env=NCCL_IB_HCA=mlx5", "--env=NCCL_IB_TC=41"}
    assert options & {"--env=NCCL_DEBUG", "--env=NCCL_DEBUG=INFO"}
    text = " ".join(options)
    assert text.count("/opt/topo.xml") == 3  # The variable, and both ends of a mount.
    assert "MIOPEN_USER_DB_PATH" in text
    assert not re.search("PLUGIN|NCCL_HOME|NCCL_NET|WARN", text)
    assert "NCCL_NET_PLUGIN" in " ".join(printed(runtime, tree, "--env=NCCL_NET_PLUGIN", env=env))


def test_intel_gpus(tmp_path):
    options = printed("docker", aurora_like(tmp_path / "t"), env={"ZE_AFFINITY_MASK": "0"})
    assert options >= {"--device=/dev/dri/renderD133", "--env=ZE_AFFINITY_MASK"}


def test_an_old_singularity_gets_no_option_that_it_lacks(tmp_path):
    tree = laptop(tmp_path / "t")
    options = printed("singularity", tree, "--mount=/a:/b:ro", "--workdir=/w")
    assert options == {"--bind=/a:/b:ro", "--pwd=/w"}
    assert "--no-eval" in printed("singularity", tree, "--env=A=$(false)")


def test_amd_hygon_and_slingshot_devices(tmp_path):
    amd, hygon, cray = (it(tmp_path / it.__name__) for it in (mi300x, hygon_node, slingshot_node))
    amd.write("dev/dri/renderD128")
    amd.link("dev/dri/renderD140", "cannot-be-opened")
    hygon.write("dev/mkfd")
    hygon.write("opt/hyhal/lib")
    cray.write("dev/cxi0")
    options = printed("docker", amd, env={"ROCR_VISIBLE_DEVICES": "0"})
    assert options >= {"--device=/dev/kfd", "--device=/dev/dri/renderD128"}
    assert options >= {"--env=ROCR_VISIBLE_DEVICES", f"--group-add={os.getgid()}"}
    assert "--device=/dev/dri/renderD140" not in options
    assert "--rocm" not in printed("apptainer", amd)
    hyhal = "--mount=type=bind,source=/opt/hyhal,destination=/opt/hyhal,readonly"
    assert printed("podman", hygon) >= {"--device=/dev/mkfd", hyhal}
    assert "--device=/dev/cxi0" in printed("docker", cray)


def test_pyxis_options_for_srun(tmp_path):
    options = ["--mount=/fsx:/data:ro", "--workdir=/w", "--env=MINE"]
    env = {"FI_PROVIDER": "efa", "SLURM_JWT": "secret"}
    names, *rest = sorted(printed("pyxis", laptop(tmp_path / "t"), *options, env=env))
    assert rest == ["--container-mounts=/fsx:/data:ro", "--container-workdir=/w"]
    assert names.startswith("--container-env=MASTER_ADDR,")
    assert names.endswith(",FI_PROVIDER,MINE")


def test_enroots_whole_life():
    enroot = runtime_for("enroot", "nvcr.io/nvidia/pytorch:25", mounts=["/a b:/c:ro"], workdir="/w")
    assert [" ".join(step.command) for step in enroot.preparation(WORKSPACE)] == [
        "enroot import --output=/d/image.sqsh docker://nvcr.io#nvidia/pytorch:25",
        "enroot create --name=N /d/image.sqsh",
    ]
    assert enroot.start(WORKSPACE, 0, {"RANK": "1", "HOME": "/h"})[0] == [
        *("enroot", "start", "--rw", '--rc=/d/rc<cd /w && exec "$@"\n>'),
        "--env=DISTHELPERS_TREE",
        "--mount=/a\\040b:/c:none:x-create=auto,rbind,ro",
        *("--env=NVIDIA_VISIBLE_DEVICES=void", "--env=RANK", "N"),
    ]
    holder = enroot.preparation(SHARED)[-1].command
    assert (holder[:2], holder[-5:-2]) == (["enroot", "start"], ["N", "sh", "-c"])
    joining = enroot.start(SHARED, 1, {"RANK": "1"})[0]
    assert joining[:5] == ["enroot", "exec", "--env=DISTHELPERS_TREE", "--env=RANK", "PID"]
    assert enroot.removal(WORKSPACE, 2) == ["enroot", "remove", "--force", "N"]


def test_dockers_whole_life():
    docker = runtime_for("docker", "docker://nvcr.io#nvidia/pytorch", runtime_args=["--user=1"])
    (step,) = docker.preparation(WORKSPACE)
    assert step.command == ["docker", "pull", "nvcr.io/nvidia/pytorch"]
    words, _ = docker.start(WORKSPACE, 1, {})
    assert words[:4] == ["docker", "run", "--rm", "--name=N-1"]
    assert words[-2:] == ["--user=1", "nvcr.io/nvidia/pytorch"]
    assert docker.removal(WORKSPACE, 2) == [
        "docker",
        "rm",
        "--force",
        "--volumes",
        "N-0",
        "N-1",
        "N-mounts",
        "N-tmp",
    ]
    assert {"--cpuset-cpus=2-3", "--volumes-from=N-tmp"} <= set(
        docker.start(SHARED, 1, {}, [2, 3])[0]
    )


@pytest.mark.parametrize(
    ("image", "installed", "chosen"),
    [
        ("ubuntu", "apptainer docker podman enroot", "enroot"),
        ("ubuntu", "apptainer docker podman", "podman"),
        ("ubuntu", "apptainer docker", "docker"),
        ("ubuntu", "apptainer", "apptainer"),
        ("a.sif", "apptainer enroot", "apptainer"),
        ("a.sif", "singularity docker", "singularity"),
        ("a.sif", "singularity apptainer", "apptainer"),
        ("a.sqsh", "apptainer enroot", "enroot"),
        ("oras://host/a", "apptainer docker", "apptainer"),
    ],
)
def test_the_runtime_is_detected(tmp_path, image, installed, chosen):
    for name in installed.split():
        Path(name).touch(0o755)
    assert choose_runtime(parse_container(image), {"PATH": str(tmp_path)}) is RUNTIMES[chosen]


def test_pyxis_launches_with_its_enroot_and_that_with_cuda(tmp_path):
    Path("enroot").touch(0o755)
    chosen = choose_runtime(parse_container("a", "pyxis"), {"PATH": str(tmp_path)})
    assert chosen is RUNTIMES["enroot"]
    tree = p5(tmp_path / "t")
    assert "--env=NVIDIA_DRIVER_CAPABILITIES=compute,utility" in printed("enroot", tree)

    # A launch can look at the image, with a function that enroot calls.
    enroot = chosen(parse_container("a"), read_access({}, str(tree.root)))
    (option,) = (word for word in enroot.start(WORKSPACE, 0, {})[0] if "CAPABILITIES" in word)
    function = option.removeprefix("--conf=/d/conf<").removesuffix(">")
    for own, added in [("NVIDIA_DRIVER_CAPABILITIES=video", ""), ("A=1", "compute,utility\n")]:
        Path("environment").write_text(f"{own}\n")
        done = run("bash", "-c", f"{function}environ", env={"ENROOT_ENVIRON": "environment"})
        assert done.stdout.rpartition("=")[2] == added


def test_the_check_looks_for_the_runtime_and_for_mpirun():
    for options in (["run", "--container=a"], ["mpirun"]):
        done = cli(*options, "--check", "/bin/true", env={"PATH": "/nowhere"}, status=1)
        assert "is missing" in done.stderr


def test_no_runtime_is_an_error_that_is_not_retried():
    done = cli("run", "--retries=3", "--container=a.sqsh", "true", status=None)
    assert (done.returncode, done.stderr.count("a.sqsh")) == (2, 1)
    done = cli("run", "--container=ubuntu", "true", env={"PATH": "/nowhere"}, status=127)
    assert "found no container runtime" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"container": "-v"}, "no image name"),
        ({"container": "a", "runtime": "lxc"}, "choose from"),
        ({"container": "a", "mounts": ["/a:b"]}, "expected a mount"),
        ({"container": "a", "mounts": "/a"}, "as a list"),
        ({"container": "a", "workdir": "w"}, "absolute"),
        ({"env": ["A B=1"]}, "NAME=VALUE"),
        ({"mounts": ["/a"]}, "need `container`"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(DistHelpersError, match=message):
        dist_run(["true"], **options)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_printed_options_show_no_secret(tmp_path, runtime, own_home):
    env = {"DISTHELPERS_SECRET": "hunter2", "HF_TOKEN": "hunter3", "RAY_AUTH_TOKEN": "hunter4"}
    options = printed(runtime, laptop(tmp_path / "t"), "--env=HF_TOKEN", env=env)
    assert "hunter" not in " ".join(options)
    refused = cli("container-args", f"--runtime={runtime}", "--env=HF_TOKEN=hunter5", status=2)
    assert "export it" in refused.stderr
    assert "hunter" not in refused.stderr


@pytest.mark.parametrize("runtime", ["docker", "podman", "apptainer", "enroot"])
def test_a_launch_has_no_value_of_the_users_on_its_command_line(runtime):
    words, changes = runtime_for(runtime, "image", env=["A=hunter2"]).start(WORKSPACE, 0, {})
    assert "hunter2" not in " ".join(words)
    assert changes["A"] == "hunter2"


def test_the_users_variables_go_in_but_not_those_of_the_hosts_software(tmp_path):
    env = {"WANDB_MODE": "offline", "HF_HOME": "/scratch/hf", "PYTHONPATH": "/x", "MY_TOOL": "/usr"}
    options = printed("docker", laptop(tmp_path / "t"), env=env | {"CONDA_PREFIX": "/x"})
    assert options >= {"--env=WANDB_MODE", "--env=HF_HOME"}
    assert not options & {"--env=PYTHONPATH", "--env=MY_TOOL", "--env=CONDA_PREFIX"}


def test_a_nodes_docker_containers_share_the_jobs_memory(monkeypatch):
    monkeypatch.setattr(
        "disthelpers.launch.containers.access.memory_limit", lambda _root: 8 * 2**30
    )
    Path("docker").touch(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    plan = dist_run(["true"], container="a", nproc_per_node=4, dry_run=True, capture_output=True)
    assert f"--memory={2 * 2**30} " in plan.stdout


def test_a_value_in_nccls_file_keeps_its_bytes():
    Path("n.conf").write_bytes(b"NCCL_DEBUG_FILE=/tmp/caf\xc3\xa9\xff.log\n")
    for locale in ("C", "C.UTF-8"):
        env = {"NCCL_CONF_FILE": Path("n.conf").absolute(), "LC_ALL": locale}
        printed = cli("container-args", "--runtime=podman", env=env).stdout
        assert b"=/tmp/caf\xc3\xa9\xff.log\n" in printed.encode(errors="surrogateescape")
