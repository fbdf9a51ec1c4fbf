import json
import os
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

import pytest

from servegate import bundled
from servegate.cli import main
from servegate.record.store import write_atomically

from support.project import Project, Run, read_junit
from support.slurm import script_slurm


class Scripted(Project):
    """A project on a cluster of three nodes, whose jobs end as the test says."""

    def __init__(self, root, slurm="", poll=0.01, **fates):
        super().__init__(root, site=f"[slurm]\npoll = {poll}\n{slurm}")
        self.bin = self.root / "bin"
        script_slurm(self.bin, fates)
        self.env["PATH"] = f"{self.bin}:{self.env['PATH']}"
        self.env["DOCKER_HOST"] = f"unix://{self.root}/no-daemon"

    def jobs(self, key=""):
        every = (json.loads(path.read_text()) for path in sorted(self.bin.glob("job-*.json")))
        return [job for job in every if not key or f"-{key}-" in job["name"]]

    def alter(self, key, **fields):
        (job,) = self.jobs(key)
        write_atomically(self.bin / f"job-{job['id']}.json", json.dumps(job | fields))

    def servegate(self, *arguments, env=None):
        """In this process and without the shipped cells, as loading those is most of a submission's time."""
        junit, output = self.results / "junit.xml", StringIO()
        junit.unlink(missing_ok=True)
        with (
            mock.patch.dict(os.environ, self.env | (env or {}), clear=True),
            mock.patch.object(bundled, "CELLS", self.root / "none"),
            chdir(self.root),
            redirect_stdout(output),
            redirect_stderr(output),
        ):
            status = main(arguments)
        print(output.getvalue())
        return Run(status, output.getvalue(), read_junit(junit) if junit.exists() else [])

    def submit(self, *arguments, **options):
        return self.servegate("submit", *self.selection(), "--no-probe", *arguments, **options)

    def begin(self, *arguments):
        return self.start("submit", *self.selection(), "--no-probe", *arguments)


@pytest.fixture
def cluster(tmp_path):
    folder = tmp_path / "it's 100%j $(here)"
    folder.mkdir()
    return lambda slurm="", **fates: Scripted(folder, slurm, **fates)
