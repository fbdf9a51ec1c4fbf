"""The action's and the example workflows' own shell steps, run for real."""

import json
import shlex
import shutil

import pytest

from support.expressions import render
from support.project import Project, read_junit
from support.slurm import script_slurm
from support.workflow_runner import ROOT, SERVEGATE_REPOSITORY, Runner, read

ATOM = ROOT / "examples/workflows/atom-sglang.yml"
NIGHTLY = ROOT / "examples/workflows/nightly.yml"
HEAD = "c" * 40
SECRETS = {"HF_TOKEN": "hf_very_secret", "DOCKER_USERNAME": "robot", "DOCKER_PASSWORD": "registry_secret"}
STUBS = {
    "gh": 'case "$*" in */files) f=files ;; */reviews) f=reviews ;; *) f=runs ;; esac; cat "$STUBS/$f.json"',
    "docker": 'mkdir -p "$DOCKER_CONFIG"; cat > "$DOCKER_CONFIG/config.json"; echo "$*" >> "$STUBS/logins"',
}

pytestmark = pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")


class Site(Project):
    """A repository with its runners, a scripted Slurm, and programs that stand in for gh and docker."""

    def __init__(self, root):
        super().__init__(root, site="[slurm]\npoll = 0.5")
        self.bin, repository = self.root / "bin", self.root / "repository"
        script_slurm(self.bin, {"lost": ["NODE_FAIL"] * 2})
        for name, body in STUBS.items():
            (self.bin / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.bin / name).chmod(0o755)
        (repository / ".github/scripts").mkdir(parents=True)
        wheel = 'mkdir aiter-whl; touch "aiter-whl/amd_aiter-1-$ATOM_PYTHON_TAG.whl"'
        (repository / ".github/scripts/download_aiter_wheel.sh").write_text(wheel)
        self.env |= {"PATH": f"{self.bin}:{self.env['PATH']}", "STUBS": str(self.bin)}
        self.env["DOCKER_HOST"] = f"unix://{self.root}/no-daemon"
        self.env.pop("HF_TOKEN", None)
        self.runner = Runner(self.root / "runner", self.env, repository=repository)
        self.marker = self.root / "obeyed"
        self.hostile = f"a\"; touch {self.marker}; '$(touch {self.marker})' `touch {self.marker}`\n::error::x"
        self.context = {"secrets": SECRETS}
        self.context["vars"] = {"SERVEGATE_REPOSITORY": SERVEGATE_REPOSITORY}
        self.context["vars"]["SERVEGATE_CELLS"] = shlex.join(self.selection())

    def pull(self, *, labels=(), fork=False, files=("atom/a.py",), reviews=(), checks="success", **more):
        """The context of an event on a pull request whose every free text is hostile."""
        listed = [each if isinstance(each, dict) else {"filename": each} for each in files]
        for name, answer in {"files": listed, "reviews": reviews, "runs": [{"conclusion": checks}]}.items():
            (self.bin / f"{name}.json").write_text(json.dumps(answer))
        head = {"sha": HEAD, "ref": self.hostile, "repo": {"full_name": "other/atom" if fork else "our/atom"}}
        pull = {"number": 7, "state": "open", "draft": False, "title": self.hostile, "body": self.hostile}
        pull |= {"head": head, "base": {"ref": "main", "sha": "b" * 40, "repo": {"full_name": "our/atom"}}}
        pull |= {"labels": [{"name": name} for name in (self.hostile, *labels)], **more.pop("pull", {})}
        name = "pull_request_review" if "review" in more else "pull_request"
        github = {"event_name": name, "repository": "our/atom", "event": {"pull_request": pull, **more}}
        return self.context | {"github": github}

    def action(self, **inputs):
        checkout = {"uses": "actions/checkout@v4", "with": {"repository": SERVEGATE_REPOSITORY, "path": "s"}}
        steps = [checkout, {"uses": "./s", "id": "it", "with": inputs}]
        spec = {"steps": steps, "outputs": {"matrix": "${{ steps.it.outputs.matrix }}"}}
        return self.runner.job("action", spec, {})


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    assert not site.marker.exists()


def review(state="APPROVED", commit=HEAD, role="MEMBER"):
    return {"state": state, "commit_id": commit, "author_association": role, "user": {"login": "someone"}}


FULL = {"labels": ["ci:full"]}
MOVED = {"filename": "docs/a.py", "previous_filename": "atom/a.py"}
GATE = {
    "nothing": ({}, False),
    "label": ({"labels": ["ci:sglang"]}, True),
    "another label": ({"labels": ["ci:sglang-not"]}, False),
    "ignored paths": (FULL | {"files": ["a/b.md", "docs/x/y.py", "LICENSE"]}, False),
    "one path that counts": (FULL | {"files": ["a.md", "$(exit 1) *.py"]}, True),
    "moved into an ignored path": (FULL | {"files": [MOVED]}, True),
    "closed": (FULL | {"pull": {"state": "closed"}}, False),
    "draft": (FULL | {"pull": {"draft": True}}, False),
    "a comment": (FULL | {"review": {"state": "commented"}}, False),
    "approval": ({"review": {"state": "approved"}, "reviews": [review(), review("COMMENTED")]}, True),
    "approval taken back": ({"reviews": [review(), review("CHANGES_REQUESTED")]}, False),
    "approval of an older commit": ({"reviews": [review(commit="d" * 40)]}, False),
    "a stranger's approval": ({"reviews": [review(role="NONE")]}, False),
    "fork, as it is labelled": (FULL | {"fork": True, "label": {"name": "ci:full"}}, True),
    "fork, pushed after its label": (FULL | {"fork": True}, False),
}


@pytest.mark.parametrize(("event", "runs"), GATE.values(), ids=GATE)
def test_the_gate_opens_for_a_label_or_an_approval(site, event, runs):
    jobs = site.runner.workflow(ATOM, site.pull(**event), only={"gate", "quick-checks"})
    assert jobs["gate"][0].green
    assert ("quick-checks" in jobs) == runs
    assert "::error::" not in jobs["gate"][0].log


def test_only_a_push_or_an_approval_shares_the_group_that_cancels_a_run(site):
    def group(run_id, **event):
        context = site.pull(**event)
        context["github"]["run_id"] = run_id
        return render(read(ATOM)["concurrency"]["group"], context)

    assert group(1) == group(2, review={"state": "approved"}) != group(3, review={"state": "commented"})


def test_no_gpu_is_spent_after_failed_quick_checks(site):
    jobs = site.runner.workflow(ATOM, site.pull(**FULL, checks="failure"))
    assert list(jobs) == ["gate", "quick-checks"]
    assert not jobs["quick-checks"][0].green


def test_there_is_no_login_without_a_password(site):
    steps = [step for step in read(ATOM)["jobs"]["accuracy"]["steps"] if "docker" in step.get("run", "")]
    assert len(steps) == 1
    assert site.runner.job("login", {"env": {"OURS": "true"}, "steps": steps}, {}).green
    assert not (site.bin / "logins").exists()


def test_the_default_matrix_is_atoms_six_cells_on_the_overlay(site):
    del site.context["vars"]["SERVEGATE_CELLS"]
    jobs = site.runner.workflow(ATOM, site.pull(**FULL), only={"gate", "quick-checks", "plan"})
    rows = json.loads(jobs["plan"][0].outputs["matrix"])["include"]
    assert sorted(row["gpus"] for row in rows) == [2, 4, 8, 8, 8, 8]
    assert all("atom_checkout" in row["args"] and "--cell-strict" in row["args"] for row in rows)
    assert all("image=rocm/atom-dev:sglang-latest" in row["args"] for row in rows)
    assert all("--cell-require-gate" in row["args"] for row in rows)


@pytest.mark.engines
@pytest.mark.parametrize("fork", [False, True], ids=["ours", "fork"])
def test_a_pull_request_goes_through_slurm_to_one_summary(site, fork):
    seen = site.root / "token"
    good = site.process()
    good["command"] = ["sh", "-c", f'echo "$HF_TOKEN" > {seen}; exec "$@"', "-", *good["command"]]
    site.write(good=good, lost=site.process())
    jobs = site.runner.workflow(ATOM, site.pull(**FULL, fork=fork, label={"name": "ci:full"}))
    (summary,) = jobs["summary"]
    assert [(job.green, job.summary) for job in jobs["accuracy"]] == [(True, ""), (False, "")]
    assert not summary.green
    assert summary.summary.count("servegate: 1 of 2 cells red") == 1
    assert summary.log.count("::error ") == 1
    results = site.runner.artifacts / "all-results"
    assert [case["verdict"] for case in read_junit(results / "junit.xml")] == ["passed", "node"]
    assert (results / "report.html").exists()
    assert (site.bin / "logins").exists() != fork
    assert seen.read_text().strip() == ("" if fork else SECRETS["HF_TOKEN"])
    kept = [path.read_bytes() for path in site.runner.folder.rglob("*") if path.is_file()]
    assert not any(b"very_secret" in each or b"registry_secret" in each for each in kept)
    site.assert_clean(containers=False)


@pytest.mark.engines
def test_the_nightly_sweep_is_strict_and_reports_when_red(site):
    site.write(good=site.process(), unfit=site.process(gpus={"count": 8}))
    (job,) = site.runner.workflow(NIGHTLY, site.context)["sweep"]
    assert not job.green
    assert job.summary.count("servegate: 1 of 2 cells red") == 1
    results = site.runner.artifacts / "servegate-results"
    assert [case["verdict"] for case in read_junit(results / "junit.xml")] == ["passed", "node"]
    assert (results / "report.html").exists()
    site.assert_clean(containers=False)


@pytest.mark.engines
@pytest.mark.parametrize("command", ["run", "submit"])
def test_the_action_is_red_for_a_missing_gate_and_for_an_unread_catalog(site, command):
    site.write(ungated=site.process())
    (typo := site.root / "typo.yaml").write_text("model: {nmae: bad}\ncells: {a: {}}")
    args = shlex.join([*site.selection(), f"--cell-catalog={typo}", "--cell-require-gate"])
    job = site.action(command=command, args=args)
    assert not job.green
    assert "2 of 2 cells red; 1 test ungated" in job.summary
    cases = read_junit(site.runner.artifacts / "servegate-results" / "junit.xml")
    assert [case["verdict"] for case in cases] == ["config", "config"]


@pytest.mark.engines
@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_row_of_the_matrix_runs_own_tests(site, command):
    site.write(bare=site.process(perf={}))
    (tests := site.root / "test_mine.py").write_text("def test_it(server): assert not server.chat('Hi')")
    plan = site.action(command="plan", args=shlex.join([*site.selection(), f"--own-tests={tests}"]))
    (row,) = json.loads(plan.outputs["matrix"])["include"]
    job = site.action(command=command, args=row["args"])
    assert (job.green, "1 of 1 cell red" in job.summary) == (False, True)
    cases = read_junit(site.runner.artifacts / "servegate-results" / "junit.xml")
    assert [case["verdict"] for case in cases] == ["regressed"]


@pytest.mark.engines
def test_with_a_history_the_action_can_fail_on_new_failures_alone(site):
    site.write(good=site.process(), unfit=site.process(gpus={"count": 8}))
    inputs = {"history": str(site.runner.artifacts), "fail-on": "new"}
    inputs["args"] = shlex.join([*site.selection(), "--cell-strict"])
    first, second = (site.action(**inputs, artifact=f"night-{night}") for night in (1, 2))
    assert (first.green, "1 of 2 cells red, 1 new cause" in first.summary) == (False, True)
    assert (second.green, "1 of 2 cells red, nothing new" in second.summary) == (True, True)
    assert not site.action(**inputs, **{"extra-args": "--no-such-flag"}).green


def test_the_nightly_sweep_says_which_variable_it_lacks(site):
    (job,) = site.runner.workflow(NIGHTLY, {})["sweep"]
    assert not job.green
    assert "Set the variable SERVEGATE_REPOSITORY" in job.log


def test_the_actions_arguments_are_split_but_never_expanded(site):
    site.write(one=site.process())
    note = f"--cell-set=note=$(touch {site.marker})`touch {site.marker}`;*"
    job = site.action(command="plan", args=f'{shlex.join(site.selection())} "{note}"')
    (row,) = json.loads(job.outputs["matrix"])["include"]
    assert note in shlex.split(row["args"])


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        ({"command": "clean"}, "::error::command:"),
        ({"args": "-m 'open"}, "::error::args: No closing"),
        ({"fail-on": "new"}, "::error::fail-on: new needs a history"),
        ({"fail-on": "old"}, "::error::fail-on: give"),
    ],
)
def test_a_bad_input_fails_the_action_with_its_name(site, inputs, says):
    job = site.action(**inputs)
    assert not job.green
    assert says in job.log


def test_a_planned_cell_whose_job_uploaded_nothing_is_red(site):
    job = site.action(command="report", planned=json.dumps({"include": [{"cell": "m-gone"}]}))
    assert not job.green
    assert "planned, but left no result" in job.summary


@pytest.mark.engines
def test_the_action_installs_servegate_by_itself(site):
    site.runner.install = True
    job = site.action(command="plan", args="-m smoke")
    assert job.green
    assert (job.workspace / ".servegate-venv/bin/servegate").exists()
    assert json.loads(job.outputs["matrix"])["include"]
