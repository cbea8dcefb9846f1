"""A real Grid Engine: a qmaster on the login host, and an execd with 4 slots on three nodes.

The parallel environment `ppn2` gives each host two slots. `loose` does too, but allows no qrsh.
"""

import re
from pathlib import Path

from cluster.hosts import Hosts
from cluster.ssh_hosts import NODES
from harness import text_of, wait_until

SHARE = Path("/usr/share/gridengine")
PARALLEL_ENVIRONMENT = """pe_name {name}
control_slaves {allows_qrsh}
allocation_rule 2
slots 999
job_is_first_task FALSE
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
"""


class GridEngine(Hosts):
    daemons = r"\S*sge_execd"

    def __init__(self, state):
        super().__init__(state, NODES)
        self.env = {"SGE_ROOT": self.state / "root", "SGE_CELL": "default", "SGE_SINGLE_LINE": 1}

    def start_services(self):
        root, spool = self.env["SGE_ROOT"], self.state / "spool"
        common = root / "default/common"
        for directory in (common, *(spool / name for name in ("spooldb", "qmaster", "execd"))):
            directory.mkdir(parents=True)
        for name in ("bin", "lib", "util", "utilbin"):
            (root / name).symlink_to(f"/var/lib/gridengine/{name}")
        bootstrap = (SHARE / "default-bootstrap").read_text()
        (common / "bootstrap").write_text(_changed(bootstrap, admin_user="none"))
        (common / "act_qmaster").write_text("login\n")
        for host in self.hostnames:
            self.run("mount", "--bind", spool, "/var/spool/gridengine", on=host)
        database = "/var/spool/gridengine/spooldb"
        self.run(SHARE / "scripts/init_cluster", root, "default", database, "root")
        self.run("sge_qmaster")
        wait_until(lambda: not self.run("qconf", "-sh", status=None).returncode, "the qmaster")

        self._edit("-sconf", "-Mconf", mailer="/bin/true", load_report_time=2, min_uid=0, min_gid=0)
        self._edit(
            "-ssconf",
            "-Msconf",
            schedule_interval="0:0:1",
            flush_submit_sec=1,
            job_load_adjustments="NONE",
        )
        for name, allows_qrsh in (("ppn2", "TRUE"), ("loose", "FALSE")):
            self._load("-Ap", PARALLEL_ENVIRONMENT.format(name=name, allows_qrsh=allows_qrsh))
        for option in ("-ah", "-as"):
            self.run("qconf", option, ",".join(self.hostnames), status=None)
        self._edit(
            "-sq",
            "-Aq",
            qname="all.q",
            hostlist=" ".join(self.nodes),
            slots=4,
            pe_list="ppn2 loose",
            shell="/bin/bash",
            shell_start_mode="unix_behavior",
            load_thresholds="NONE",
            notify="0:0:20",
            tmpdir="/dev/shm",  # Each host needs its own.
        )
        for node in self.nodes:
            clean = ["env", "-i", "PATH=/usr/bin:/usr/sbin", f"SGE_ROOT={root}", "SGE_CELL=default"]
            self.run(*clean, "sge_execd", on=node)

        def ready():
            return re.findall(r"^all\.q.* lx-\w+ *$", self.run("qstat", "-f").stdout, re.MULTILINE)

        wait_until(lambda: len(ready()) == len(self.nodes), "the nodes")

    def submit(self, options, script):
        """Submit a bash script, which gets our environment, and return the job's id."""
        Path("job.sh").write_text(f"#!/bin/bash\nset -e\n{script}\n")
        command = f"qsub -terse -V -cwd -j y -o output {options} job.sh"
        return self.run(*command.split()).stdout.strip()

    def wait(self):
        """Wait until no job is left, and return their output."""
        wait_until(lambda: not self.run("qstat").stdout, "the jobs to end")
        assert not re.search(r'File "[^"]*/disthelpers/', text_of("output")), text_of("output")
        return text_of("output")

    def qsub(self, options, script):
        self.submit(options, script)
        return self.wait()

    def reset(self):
        self.run("qdel", "-u", "root", status=None)
        self.wait()
        super().reset()

    def _edit(self, show, load, **changes):
        """Change an object. qconf loads only complete ones."""
        self._load(load, _changed(self.run("qconf", show).stdout, **changes))

    def _load(self, option, text):
        (self.state / "global").write_text(text)  # -Mconf takes the file's name for a host's.
        self.run("qconf", option, self.state / "global")


def _changed(text, **changes):
    for name, value in changes.items():
        text = re.sub(f"^{name} .*", f"{name} {value}", text, flags=re.MULTILINE)
    return text
