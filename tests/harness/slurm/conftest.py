import json

import pytest

from support.project import Project
from support.slurm import script_slurm


class Scripted(Project):
    """A project on a cluster of three nodes, whose jobs end as the test says."""

    def __init__(self, root, slurm="", **fates):
        super().__init__(root, site=f"[slurm]\npoll = 0.05\n{slurm}")
        self.bin = self.root / "bin"
        script_slurm(self.bin, fates)
        self.env["PATH"] = f"{self.bin}:{self.env['PATH']}"
        self.env["DOCKER_HOST"] = f"unix://{self.root}/no-daemon"

    def jobs(self, key=""):
        every = (json.loads(path.read_text()) for path in sorted(self.bin.glob("job-*.json")))
        return [job for job in every if not key or f"-{key}-" in job["name"]]

    def submit(self, *arguments, **options):
        return self.servegate("submit", *self.selection(), "--no-probe", *arguments, **options)

    def begin(self, *arguments):
        return self.start("submit", *self.selection(), "--no-probe", *arguments)


@pytest.fixture
def cluster(tmp_path):
    folder = tmp_path / "it's 100%j $(here)"
    folder.mkdir()
    return lambda slurm="", **fates: Scripted(folder, slurm, **fates)
