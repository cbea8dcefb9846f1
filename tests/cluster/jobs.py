"""Submits Slurm jobs and waits for them, on any cluster that can run a command."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness import text_of, wait_until


@dataclass
class Finished:
    id: str
    status: int
    output: str


class Jobs:
    def run(self, *command, **options):
        raise NotImplementedError

    def salloc(self, options, script, **more):
        """Run a bash script on the login host, in an allocation."""
        return self.run("salloc", "--quiet", *options.split(), "bash", "-ec", script, **more)

    def submit(self, options, script, **more):
        path = Path(f"job-{len(list(Path().glob('job-*.sh')))}.sh").resolve()
        path.write_text(script if script.startswith("#!") else f"#!/bin/bash\nset -e\n{script}\n")
        return self.run("sbatch", "--parsable", *options.split(), path, **more).stdout.strip()

    def output(self, job_id):
        """Return what the job, or all tasks of the array, have written so far."""
        logs = [*Path().glob(f"slurm-{job_id}.out"), *sorted(Path().glob(f"slurm-{job_id}_*.out"))]
        return "".join(map(text_of, logs))

    def wait_for_end(self, job_id):
        def queue():
            return self.run("squeue", "-hj", job_id).stdout

        wait_until(
            lambda: not queue(), f"job {job_id} to end", lambda: self.output(job_id) + queue()
        )

    def wait(self, job_id, status=0):
        self.wait_for_end(job_id)
        records = self.run("scontrol", "show", "job", job_id).stdout
        endings = re.findall(r" ExitCode=(\d+):(\d+)", records)
        worst = max(128 + int(signal) if int(signal) else int(code) for code, signal in endings)
        finished = Finished(job_id, worst, self.output(job_id))
        assert status in (None, finished.status), f"{finished.status}\n{finished.output}"
        assert not re.search(r'File "[^"]*/disthelpers/', finished.output), finished.output
        return finished

    def sbatch(self, options, script, status=0, **more):
        return self.wait(self.submit(options, script, **more), status)
