"""Pulls, pins, overlays and bisect, with a real registry on loopback."""

import hashlib
import json
import shutil
import subprocess
import uuid

import pytest

from support.images import docker
from support.project import POINT, THEN_SERVE, until
from support.registry import publish, running_registry, variant

# Each build step takes seconds on some storage drivers.
pytestmark = pytest.mark.engines


@pytest.fixture
def tags():
    """Images that are removed afterwards."""
    made = []
    yield made
    subprocess.run(["docker", "rmi", "-f", *made], capture_output=True)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


def test_pin_follows_a_private_tag_and_a_pinned_cell_does_not(project, registry, tags):
    address, login = registry
    tag = f"{address}/engine:nightly"
    first = publish(registry, tag)
    tags += [tag, f"{address}/engine@{first}"]
    text = (
        f"# Ours.\nmodel: {{name: {project.model}, repo: acme/tiny, revision: {'a' * 40}}}\ncells:\n  a:\n"
        f"    backend: vllm\n    image: {tag}  # moves every night\n"
        f"    perf: {json.dumps({'short': POINT})}\n"
    )
    project.catalog.write_text(text)

    assert project.run().verdicts("a") == ["config"]
    assert project.servegate("pin", project.catalog).status == 1
    assert project.servegate("pin", project.catalog, "--check", env=login).status == 1
    assert project.catalog.read_text() == text
    assert project.servegate("pin", project.catalog, env=login).status == 0
    assert project.catalog.read_text() == text.replace(tag, f"{tag}@{first}")
    assert project.servegate("pin", project.catalog, "--check", env=login).status == 0

    second = publish(registry, tag)
    moved = project.servegate("pin", project.catalog, "--check", env=login)
    assert (moved.status, "has moved" in moved.output, second in moved.output) == (1, True, True)
    assert project.run(env=login).status == 0
    assert project.result("a")["used"]["image_digest"] == f"{address}/engine@{first}"
    assert project.run(f"--cell-image={tag}", env=login).status == 0
    assert project.result("a")["used"]["image_digest"] == f"{address}/engine@{second}"
    assert any("The image is not pinned" in note for note in project.result("a")["notes"])


def test_the_next_cells_image_is_pulled_while_this_one_starts(project, registry, tags):
    address, login = registry
    tags.append(tag := f"{address}/engine:next")
    publish(registry, tag)
    project.write(a=project.process(standin={"fault": "never_ready"}), b=project.container(image=tag))
    process = project.start("run", *project.selection(), env=login)
    try:
        until(lambda: docker("images", "-q", tag))
        assert project.result("b")["phases"] == {}
    finally:
        process.terminate()
        project.finish(process)
    project.assert_clean()


def test_an_overlay_is_built_once_and_repro_rebuilds_it_from_the_artifacts(project, tags):
    source = project.root / "engine source"
    source.mkdir()
    (source / "banner.txt").write_text(banner := uuid.uuid4().hex)
    (source / ".gitignore").write_text("junk\n")
    (source / "junk").write_text("left out")
    git = ["git", "-C", source, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*git, *step], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (project.root / "mine.Dockerfile").write_text("ARG BASE\nFROM $BASE\nCOPY source/ /source/\n")
    show = "cat /source/*" + THEN_SERVE
    overlay = {"dockerfile": "mine.Dockerfile", "inputs": {"source": "engine source"}}
    project.write(a=project.container(backend="custom", command=["sh", "-c", show], overlay=overlay))

    tags.append(tag := project.servegate("build", *project.selection()).output.split()[-1])
    assert project.run().status == 0
    folder, record = project.results / project.id("a"), project.result("a")["used"]["overlay"]
    assert (record["tag"], record["commits"], (folder / "build.log").exists()) == (
        tag,
        {"source": commit},
        False,
    )
    assert (banner in project.log("a"), "left out" in project.log("a")) == (True, False)

    docker("rmi", tag)
    shutil.rmtree(source)
    (project.root / "mine.Dockerfile").unlink()
    assert "there is no" in project.run("--cell-results=other", "--junitxml=results/junit.xml").cases[0].text
    assert project.servegate("repro", folder).status == 0
    again = project.result("a")["used"]["overlay"]
    assert (again, (folder / "build.log").exists(), banner in project.log("a")) == (record, True, True)


def test_a_file_patch_needs_the_right_sha256_and_replaces_the_file(project, tags):
    patch = project.root / "fix.py"
    patch.write_text(f"# {uuid.uuid4().hex}\n")
    digest = hashlib.sha256(patch.read_bytes()).hexdigest()

    def cell(**given):
        args = {"PACKAGE": "json", "FILE": "tool.py"}
        return project.container(
            overlay={"dockerfile": "file_patch", "args": args, "inputs": {"patch": given}}
        )

    project.write(
        absent=cell(),
        other=cell(path="fix.py", sha256="f" * 64),
        unchecked=cell(path="fix.py"),
        good=cell(path="fix.py", sha256=digest),
    )
    run = project.run()
    tags.append(tag := project.result("good")["used"]["overlay"]["tag"])
    assert [case["verdict"] for case in run.cases] == ["config", "config", "config", "passed"]
    assert "--cell-set overlay.inputs.patch.path=" in run.cases[0].text
    assert digest in run.cases[1].text
    assert "overlay.inputs.patch.sha256" in run.cases[2].text
    assert (
        docker("run", "--rm", "--entrypoint=cat", tag, "/usr/lib/python3.11/json/tool.py")
        == patch.read_text().strip()
    )


@pytest.fixture(scope="module")
def nightlies():
    """Eight images, of which the sixth and later ones crash."""
    faults = ["" if day < 5 else "exit_start" for day in range(8)]
    made = [
        variant(f"servegate-test/nightly:{day}", DAY=day, **({"STANDIN_FAULT": fault} if fault else {}))
        for day, fault in enumerate(faults)
    ]
    yield made
    docker("rmi", *made)


def test_bisect_finds_the_bad_one_of_eight_in_four_runs_past_the_ends(project, nightlies):
    project.write(a=project.container())
    run = project.servegate(
        "bisect", project.id("a"), f"--cell-catalog={project.catalog}", "--images", *nightlies
    )
    assert (run.status, run.output.count("bisect: trying") <= 6) == (0, True)
    assert f"the first bad image is {nightlies[5]}," in run.output


def test_bisect_steps_around_a_missing_image_and_carries_on_after_an_interrupt(project, nightlies):
    project.write(a=project.container())
    images = [nightlies[0], nightlies[4], nightlies[5], "127.0.0.1:1/absent:v1", nightlies[6], nightlies[7]]
    (project.root / "tags.txt").write_text("\ufeff# oldest first\r\n" + "\r\n".join(images))
    command = ["bisect", project.id("a"), f"--cell-catalog={project.catalog}", "--images", "tags.txt"]
    process = project.start(*command)
    until(lambda: len(list(project.results.glob("bisect/*/*/result.json"))) == 2)
    process.terminate()
    assert project.finish(process).status == 2
    run = project.servegate(*command)
    assert f"{images[0]} is good (as found before)" in run.output
    assert "absent:v1 is untestable" in run.output
    assert (run.status, f"the first bad image is {nightlies[5]}," in run.output) == (0, True)
    project.assert_clean()
