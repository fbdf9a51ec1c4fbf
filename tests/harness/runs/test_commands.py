"""`plan`, `check`, `doctor` and the command line itself."""

import json
import os
import shlex

import pytest

from servegate.cli import COMMANDS, main

from support.gpu_tree import GIB
from support.hub import checkpoint_files, serve_hub


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: servegate {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["plna"], "did you mean plan?"),
        (["plan", "--format=yaml"], "invalid choice"),
        (["plan", "-m", "kimi_k3 and"], "join names with"),
        (["check", "absent.yaml"], "no such file"),
        (["repro", "absent"], "holds no result.json"),
        (["serve", "kimi_k3-sglang*"], "takes one cell"),
        (["bisect", "kimi_k3-vllm", "--images", "one"], "two or more"),
    ],
)
def test_bad_input_is_one_line_and_status_4(words, says, capsys):
    assert main(words) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line


def test_plan_needs_no_gpu_or_daemon_and_prints_exact_docker_lines(project):
    def plan(*flags):
        return project.servegate(
            "plan", "--cell=kimi_k3-atom", *flags, env={"DOCKER_HOST": "unix:///absent"}
        ).output

    (cell,) = json.loads(plan("--format=json"))
    words = shlex.split(plan("--format=commands").replace("\\\n", ""), comments=True)
    assert list(cell) == ["id", "image", "argv", "env"]
    assert words[words.index("--entrypoint") + 1 :] == [cell["argv"][0], cell["image"], *cell["argv"][1:]]
    assert {
        "--device=/dev/kfd",
        "--ipc=host",
        "memlock=-1",
        *(f"{k}={v}" for k, v in cell["env"].items()),
    } <= set(words)
    assert "--privileged" not in words
    assert "1 server start, 9 tests; weights to download: 1,560 GB; roughly" in plan()


def test_check_passes_the_shipped_catalog(project):
    assert project.servegate("check").status == 0


def test_check_lists_every_broken_cell(project):
    project.write(
        fine=project.process(),
        typo=project.process(tag=["x"]),
        clash={"backend": "atom", "image": "x", "args": {"--server-port": 1}},
        bare={"backend": "vllm"},
        overlay={"backend": "vllm", "image": "x", "overlay": "file_pach"},
    )
    run = project.servegate("check", project.catalog)
    assert run.status == 1
    assert run.output.splitlines()[-1].endswith(
        ", ".join(map(project.id, ("typo", "clash", "bare", "overlay")))
    )
    assert all(
        words in run.output for words in ("did you mean 'tags'", "--server-port", "needs one", "file_patch")
    )


def test_doctor_names_who_holds_the_vram_and_starts_nothing(node):
    node.write(a=node.container(gpus={"count": 8}, args={"--gpu-memory-utilization": 0.9}))
    sound = node.servegate("doctor", *node.selection()).output
    assert all(
        f"ok       {check}" in sound for check in ("daemon", "gpus", "vram 7", "image", "weights", "shm")
    )
    node.tree.set_holder(2, os.getpid(), 60 * GIB)
    dirty = node.servegate("doctor", *node.selection())
    assert (dirty.status, f"pid {os.getpid()}" in dirty.output) == (1, True)
    assert not node.results.exists()


def test_plan_does_not_show_a_container_without_an_image_as_a_process(project):
    project.write(a=project.process(runtime="docker"))
    assert "docker run" in project.servegate("plan", *project.selection(), "--format=commands").output


def test_pin_turns_a_branch_into_its_commit_and_leaves_an_inherited_one(project):
    cell = "cells: {a: {backend: vllm, runtime: process}}\n"
    heir = "---\nmodel: {name: heir, repo: moonshotai/Kimi-K3}\ncells: {a: {extends: kimi_k3-atom}}\n"
    project.catalog.write_text(f"model:\n  name: mine\n  repo: acme/new  # ours\n{cell}{heir}")
    with serve_hub() as hub:
        commit = hub.publish("acme/new", checkpoint_files())
        run = project.servegate("pin", project.catalog, env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"})
    pinned = f"model:\n  name: mine\n  repo: acme/new  # ours\n  revision: {commit}\n{cell}{heir}"
    assert (run.status, project.catalog.read_text()) == (0, pinned)


def test_check_finds_a_missing_dockerfile_whatever_the_runtime(project):
    project.write(a=project.process(image="x/y:1", overlay="nope.Dockerfile"))
    done = project.servegate("check", project.catalog)
    assert (done.status, "there is no nope.Dockerfile" in done.output) == (1, True)


def test_a_catalog_without_a_selection_is_not_passed_over_in_silence(project):
    project.write(a=project.process())
    project.env["DOCKER_HOST"] = f"unix://{project.root}/none.sock"
    catalog = f"--cell-catalog={project.catalog}"
    run = project.servegate("run", catalog)
    assert (run.status, f"so add -m {project.model}," in run.output) == (5, True)
    assert "no cell was checked" in project.servegate("doctor", catalog).output
