"""Runs in pid namespaces of their own, as Spur's jobs and CI pods are."""

import subprocess
from contextlib import ExitStack

import psutil
import pytest

from servegate.cli import main

from support.project import SERVEGATE, Project, until

UNSHARE = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
LOADING = {"standin": {"fault": "never_ready"}}


@pytest.fixture
def namespace():
    """Makes one, and gives the words that run a command in it. All that is in it ends with the test."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a pid namespace")

    def make(inside=()):
        process = stack.enter_context(subprocess.Popen([*inside, *UNSHARE, "sleep", "600"]))
        family = psutil.Process(process.pid).children
        (init,) = until(lambda: [each for each in family(recursive=True) if each.name() == "sleep"])
        stack.callback(init.kill)
        return ("nsenter", f"--target={init.pid}", "--pid", "--mount", "--wd=.")

    with ExitStack() as stack:
        yield make


def start(project, where, *arguments):
    return project.start(*arguments, program=(*where, *SERVEGATE))


def clean(project, where, *arguments, env=None):
    run = project.finish(project.start("clean", *arguments, program=(*where, *SERVEGATE), env=env))
    assert run.status == 0
    return run.output


def kill(process):
    """The command that `nsenter` started, and nothing else."""
    psutil.Process(process.pid).children()[0].kill()
    process.communicate()


def serves(project):
    return any("--served-model-name" in argv for argv in project.processes())


def test_a_live_run_is_left_alone_and_a_dead_ones_processes_are_removed(project, namespace):
    node = namespace()
    project.write(a=project.process(**LOADING))
    run = start(project, namespace(inside=node), "run", *project.selection())
    until(project.starts)
    assert "no orphans" in clean(project, node)
    kill(run)

    (other := project.root / "other.toml").write_text('[node]\nlocks = "other"')
    unsure = clean(project, node, env={"SERVEGATE_SITE": str(other)})
    assert f"leaving the processes of {project.id('a')} alone" in unsure
    assert serves(project)

    assert f"removing the processes that a dead run of {project.id('a')} left" in clean(project, node)
    project.assert_clean(containers=False)


def test_a_kept_server_holds_its_gpu_against_another_namespace_until_its_keeper_dies(tmp_path, namespace):
    project, node = Project(tmp_path, gpus=1, node="lease_wait = 0.5"), namespace()
    first, second = namespace(inside=node), namespace(inside=node)
    project.write(a=project.process(gpus={"count": 1}), b=project.process(gpus={"count": 1}))
    served = start(project, first, "serve", project.id("a"), f"--cell-catalog={project.catalog}")
    assert project.finish(served).status == 0
    assert "kept servers that stay up: 1" in clean(project, node)
    (blocked,) = project.finish(start(project, second, "run", *project.selection("b"))).cases
    assert f"the kept server of {project.id('a')}" in blocked.text

    everyone = psutil.process_iter(["cmdline"])
    (keeper,) = [each for each in everyone if f'"{project.tree.root}"' in "".join(each.info["cmdline"] or [])]
    keeper.kill()
    assert project.finish(start(project, second, "run", *project.selection("b"))).verdicts("b") == ["passed"]
    assert "removing the processes" in clean(project, node)
    project.assert_clean(containers=False)


def test_a_kept_server_is_dismissed_where_its_keeper_is_out_of_sight(tmp_path, monkeypatch, capsys):
    project = Project(tmp_path, node="keep = 120")
    project.write(a=project.process())
    assert project.servegate("serve", project.id("a"), f"--cell-catalog={project.catalog}").status == 0
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    monkeypatch.setattr("servegate.cli.clean.keepalives", dict)
    assert main(["clean", "--kept"]) == 0
    assert "stopping kept servers: 1" in capsys.readouterr().out
    project.assert_clean(containers=False)


@pytest.mark.docker
def test_a_container_is_removed_from_a_sibling_namespace_once_its_run_has_died(project, namespace):
    project.write(a=project.container(**LOADING, rehearse=False))
    run, sibling = start(project, namespace(), "run", *project.selection()), namespace()
    try:
        (container,) = until(lambda: project.log("a") and project.containers())
        clean(project, sibling)
        assert project.containers() == [container]
    finally:
        kill(run)
        clean(project, sibling)
    assert project.containers() == []


@pytest.mark.docker
def test_a_kept_container_is_dismissed_from_a_sibling_namespace(project, namespace):
    project.write(a=project.container())
    sibling = namespace()
    served = start(project, namespace(), "serve", project.id("a"), f"--cell-catalog={project.catalog}")
    try:
        assert project.finish(served).status == 0
        assert "kept servers that stay up: 1" in clean(project, sibling)
        assert len(project.containers()) == 1
    finally:
        clean(project, sibling, "--kept")
    project.assert_clean()


def test_a_broken_site_file_does_not_keep_a_node_from_being_cleaned(project, namespace):
    (project.root / "servegate.toml").write_text("[node")
    assert "servegate.toml is ignored" in clean(project, namespace())
