"""Another package adds a backend and a runtime, or is broken."""

import pytest

from support.project import Project
from support.standin import STANDIN

PACKAGE = """
import sys
from dataclasses import replace

from servegate import ext
from servegate.runtimes.process import ProcessRuntime


class Acme(ext.Engine):
    def entry(self, cell, placement):
        return (sys.executable, {standin!r}, "--dialect", "vllm")

    def managed_flags(self, cell, placement):
        return {{
            "--served-model-name": ext.managed_model(cell, cell.model.repo),
            "--port": ext.managed_port(placement.ports[0]),
        }}


class Nice(ProcessRuntime):
    name = "nice"

    def launch(self, config):
        launch = super().launch(config)
        return replace(launch, processes=tuple(replace(p, argv=("nice", *p.argv)) for p in launch.processes))


class Buggy(ext.Gate):
    name = "buggy"
    settings_type = bool

    def measure(self, service):
        return {{}}["oops"]

    def judge(self, measured, checks): ...
"""
POINTS = "[servegate.backends]\nacme = acme:Acme\n[servegate.runtimes]\nnice = acme:Nice\n"


def installed(root, entry_points):
    project, site = Project(root), root / "site"
    (info := site / "acme-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)
    (site / "acme.py").write_text(PACKAGE.format(standin=str(STANDIN)))
    project.env["PYTHONPATH"] = ":".join(filter(None, [str(site), project.env.get("PYTHONPATH")]))
    return project


def test_they_serve_a_cell_and_a_gates_bug_names_its_package(tmp_path):
    project = installed(tmp_path, f"{POINTS}[servegate.gates]\nbuggy = acme:Buggy\n")
    project.write(a=project.engine("acme", runtime="nice", buggy=True), other=project.process())
    run = project.servegate("run", f"--cell-catalog={project.catalog}", "-m", f"{project.model} and acme")
    assert (run.verdicts("a"), run.verdicts("other")) == (["passed", "internal"], [])
    assert "This is a bug in acme." in run.of("a")[1]["advice"]
    used = project.result("a")["used"]
    assert (used["runtime"], used["argv"][0]) == ("nice", "nice")
    assert " nice " in (project.results / project.id("a") / "repro.sh").read_text()
    project.assert_clean(containers=False)


@pytest.mark.parametrize(
    ("entry_points", "says"),
    [
        (
            "[servegate.gates]\nlost = nowhere:Gate\n",
            "lost cannot be loaded from nowhere:Gate (ModuleNotFound",
        ),
        ("[servegate.backends]\nvllm = acme:Acme\n", "are called vllm; uninstall one of their packages"),
    ],
)
def test_a_package_that_cannot_be_used_is_named(tmp_path, entry_points, says):
    project = installed(tmp_path, entry_points)
    done = project.servegate("check")
    assert (done.status, says in done.output) == (4, True)
