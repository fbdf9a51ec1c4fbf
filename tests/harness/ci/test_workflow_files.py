"""What can be told of the action and the workflows without running them."""

import shutil
import subprocess

import pytest

from support.workflow_runner import ROOT, read

WORKFLOWS = sorted([*ROOT.glob("examples/workflows/*.yml"), *ROOT.glob(".github/workflows/*.yml")])
ACTION_STEPS = read(ROOT / "action.yml")["runs"]["steps"]


def steps_of(path):
    return [step for job in read(path)["jobs"].values() for step in job["steps"]]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_passes_them_with_the_action_where_they_expect_it(tmp_path):
    for folder in (".git", ".github/workflows", ".servegate"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / ".servegate")
    for path in WORKFLOWS:
        shutil.copy(path, tmp_path / ".github/workflows")
    done = subprocess.run(["actionlint", "-oneline"], cwd=tmp_path, capture_output=True, text=True)
    assert len(WORKFLOWS) >= 3
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes_the_actions_steps_which_actionlint_does_not_read():
    for script in (step["run"] for step in ACTION_STEPS if "run" in step):
        done = subprocess.run(
            ["shellcheck", "--shell=bash", "-"], input=script, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (0, "")


def test_no_expression_at_all_is_pasted_into_a_script():
    steps = [*ACTION_STEPS, *(step for path in WORKFLOWS for step in steps_of(path))]
    assert [step["run"] for step in steps if "${{" in step.get("run", "")] == []


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_a_workflow_only_reads_and_leaves_no_token_in_a_checkout(path):
    workflow = read(path)
    assert not {"pull_request_target", "workflow_run"} & workflow["on"].keys()
    for scope in (workflow, *workflow["jobs"].values()):
        assert set(scope.get("permissions", workflow["permissions"]).values()) == {"read"}
    checkouts = [step for step in steps_of(path) if "actions/checkout" in step.get("uses", "")]
    assert {step["with"]["persist-credentials"] for step in checkouts} == {False}
