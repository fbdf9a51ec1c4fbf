"""Another package adds gates, a backend and a runtime, or is broken."""

import re

import pytest

from servegate import ext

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


class Absent(Nice):
    name = "absent"

    @classmethod
    def servers(cls):
        raise FileNotFoundError("podman")


class Plain(ext.Gate):
    name = "plain"

    def measure(self, service): ...

    def judge(self, measured, checks):
        return ext.JudgementBuilder().close()


class Figure(ext.Measurement):
    seconds: float


class Timing(Plain):
    name = "timing"
    settings_type = dict[str, ext.Spec]
    measurement_type = Figure

    def measure(self, service):
        return {{"long": Figure(seconds=777), "nan": Figure(seconds="nan"), "bare": 0.5}}[self.case.name]


class Failing(Plain):
    name = "failing"

    def judge(self, measured, checks):
        builder = ext.JudgementBuilder()
        builder.add(ext.Check(metric="v", gate="threshold", verdict="failed", text="too low"))
        return builder.close()


class Mute(Plain):
    name = "mute"

    def judge(self, measured, checks): ...


class Careless(Plain):
    name = "careless"

    def judge(self, measured, checks):
        ext.Check(metric="v", verdict="passed", text="fine")


class Forgetful(Plain):
    name = "forgetful"

    def judge(self, measured, checks):
        builder = ext.JudgementBuilder()
        if "threshold" in checks:
            builder.add(ext.Check(metric="v", gate="threshold", verdict="regressed", text="too low"))
        return builder.close()


class Unfinished(ext.Gate):
    name = "unfinished"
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
    project = installed(tmp_path, f"{POINTS}absent = acme:Absent\n[servegate.gates]\nbuggy = acme:Buggy\n")
    project.write(a=project.engine("acme", runtime="nice", buggy=True), other=project.process())
    run = project.servegate("run", f"--cell-catalog={project.catalog}", "-m", f"{project.model} and acme")
    assert (run.verdicts("a"), run.verdicts("other")) == (["passed", "internal"], [])
    assert "test_perf.py" not in run.output
    assert "This is a bug in acme." in run.of("a")[1]["advice"]
    used = project.result("a")["used"]
    assert (used["runtime"], used["argv"][0]) == ("nice", "nice")
    assert " nice " in (project.results / project.id("a") / "repro.sh").read_text()
    project.assert_clean(containers=False)


def test_a_gates_mistake_is_never_a_pass_and_spoils_no_other_test(tmp_path):
    names = ("plain", "timing", "failing", "mute", "careless", "forgetful")
    project = installed(tmp_path, "[servegate.gates]\n" + "".join(f"{n} = acme:{n.title()}\n" for n in names))
    timing = {"long": {}, "nan": {}, "bare": {}}
    project.write(a=project.process(perf={}, **dict.fromkeys(names, True) | {"timing": timing}))
    cases = {case["test"]: case for case in project.run().of("a")}
    plain, long = cases.pop("plain"), cases.pop("timing-long")
    assert (plain["verdict"], plain["marks"], long["verdict"]) == ("passed", "ungated", "passed")
    assert float(long["seconds"]) < 777
    assert list(cases) == ["careless", "failing", "forgetful", "mute", "timing-nan", "timing-bare"]
    assert {(case["verdict"], "a bug in acme" in case["advice"]) for case in cases.values()} == {
        ("internal", True)
    }
    assert {case["whose"] for case in cases.values()} == {
        f"the gate {name} of acme (a bug)" for name in names[1:]
    }
    assert cases["careless"]["cause"] == "ValidationError: Check.gate: Field required"
    assert re.fullmatch(r"in judge, at .*/acme\.py:\d+", cases["careless"]["evidence"])
    assert "the check 'threshold'; add it to the gate's `checks`" in cases["forgetful"]["cause"]
    report = project.servegate("report", "results").output
    assert ("6 internal, 2 passed" in report, "servegate (a bug)" in report) == (True, False)


@pytest.mark.parametrize(
    ("attributes", "says"),
    [
        ({"name": "profile"}, "cannot be named 'profile'"),
        ({"name": "skip"}, "cannot be named 'skip'"),
        ({"name": "My Gate"}, "cannot be named 'My Gate'"),
        ({"name": "mine", "settings_type": object}, "settings_type must be"),
    ],
)
def test_a_gate_that_could_not_work_is_refused_as_it_is_defined(attributes, says):
    with pytest.raises((TypeError, ValueError), match=says):
        type("Mine", (ext.Gate,), attributes)


@pytest.mark.parametrize(
    ("entry_points", "says"),
    [
        (
            "[servegate.gates]\nlost = nowhere:Gate\n",
            "lost cannot be loaded from nowhere:Gate (ModuleNotFound",
        ),
        ("[servegate.gates]\nmine = acme:Plain\n", 'it must say name = "mine"'),
        ("[servegate.gates]\nunfinished = acme:Unfinished\n", "it lacks judge, measure"),
        ("[servegate.gates]\nacme = acme:Acme\n", "not a subclass of servegate.ext.Gate"),
        ("[servegate.backends]\nvllm = acme:Acme\n", "are called vllm; uninstall one of their packages"),
    ],
)
def test_a_package_that_cannot_be_used_is_named(tmp_path, entry_points, says):
    project = installed(tmp_path, entry_points)
    done = project.servegate("check")
    assert (done.status, says in done.output) == (4, True)
