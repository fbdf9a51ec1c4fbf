"""How Podman and enroot get an image, with a real registry on loopback."""

import json
import re
import shutil

import pytest

from support.images import docker, standin_image
from support.project import THEN_SERVE
from support.registry import publish, running_registry
from support.runtimes import ENROOT, podman

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """Its address, and the environment of a user who has logged in to it with each program."""
    folder = tmp_path_factory.mktemp("registry")
    with running_registry(folder) as (address, env):
        (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
        (folder / ".credentials").write_text("machine 127.0.0.1 login user password pass\n")
        env |= {"CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf")}
        env |= {"REGISTRY_AUTH_FILE": str(folder / "config.json")}
        yield address, env | {"ENROOT_ALLOW_HTTP": "y", "ENROOT_CONFIG_PATH": str(folder)}


@pytest.mark.parametrize("runtime", ["podman", "enroot"])
def test_a_tag_is_followed_a_digest_is_kept_and_an_unknown_image_is_config(on, registry, runtime, tmp_path):
    project, name = on(runtime, cache=tmp_path), f"{registry[0]}/acme/{runtime}"
    project.env |= registry[1]
    first = publish(registry, f"{name}:nightly")
    quick = {"rehearse": False}
    project.write(tag=project.cell(image=f"{name}:nightly", **quick))
    try:
        assert project.run().status == 0
        assert project.result("tag")["used"]["image_digest"] == f"{name}@{first}"

        second = publish(registry, f"{name}:nightly")
        project.write(
            tag=project.cell(image=f"{name}:nightly", **quick),
            pinned=project.cell(image=f"{name}:nightly@{first}", **quick),
            unknown=project.cell(image=f"{name}:never", **quick),
        )
        run = project.run()
        used = {key: project.result(key)["used"] for key in ("tag", "pinned")}
        assert [each["image_digest"] for each in used.values()] == [f"{name}@{second}", f"{name}@{first}"]
        assert used["tag"]["image_env"]["BUILD"] != used["pinned"]["image_env"]["BUILD"]
        assert [run.verdicts(key) for key in ("tag", "pinned", "unknown")] == [["passed"]] * 2 + [["config"]]
    finally:
        for image in podman("images", "-q", name).split() if runtime == "podman" else ():
            podman("rmi", "-f", image)
    assert runtime == "podman" or len(list(tmp_path.glob("enroot/*.sqsh"))) == 2
    project.assert_clean()


def test_podman_builds_an_overlay(on):
    project = on("podman")
    (project.root / "Dockerfile").write_text(f"ARG BASE\nFROM $BASE\nENV BUILT={project.model}\n")
    (project.root / "broken").write_text("ARG BASE\nFROM $BASE\nCOPY nothing /\n")
    command = ["sh", "-c", f"echo built $BUILT{THEN_SERVE}"]
    project.write(
        a=project.cell(backend="custom", command=command, overlay="Dockerfile", rehearse=False),
        broken=project.cell(overlay="broken"),
    )
    run = project.run()
    podman("rmi", project.result("a")["used"]["overlay"]["tag"])
    assert (run.verdicts("a"), run.verdicts("broken")) == (["passed"], ["config"])
    assert f"built {project.model}" in project.log("a")


def test_two_runs_import_an_image_once_and_its_file_can_be_named(on, tmp_path):
    one, other = projects = [on("enroot", cache=tmp_path) for _ in range(2)]
    (tmp_path / "enroot").mkdir()
    for project in projects:
        project.write(a=project.cell(rehearse=False))
    image = json.loads(docker("inspect", standin_image()))[0]["Id"].replace(":", "+")
    (tmp_path / f"enroot/{image}.partial").write_text("what a killed import left")
    # The two would lease the same ports.
    (other.root / "locks").symlink_to(one.root / "locks")
    (one.root / "locks").mkdir()
    started = [project.start("run", *project.selection()) for project in projects]
    runs = [project.finish(process) for project, process in zip(projects, started, strict=True)]
    assert [run.status for run in runs] == [0, 0]
    progress = [re.search("importing|Fetching|Extracting|Creating", run.output) for run in runs]
    assert progress.count(None) == 1
    (file,) = tmp_path.glob("enroot/*.sqsh")
    assert not list(tmp_path.glob("enroot/*.partial"))

    own = shutil.move(file, one.root / "own.sqsh")
    assert one.run("--cell-image=own.sqsh").status == 0
    assert one.result("a")["used"]["image_digest"] == str(own)
    own.write_text("cut short")
    (case,) = one.run("--cell-image=own.sqsh").cases
    assert (case["verdict"], "own.sqsh cannot be read" in case["cause"]) == ("config", True)


def test_enroot_says_what_it_cannot_do(on):
    project = on("enroot", container='capabilities = ["IPC_LOCK"]')
    (project.root / "Dockerfile").write_text("ARG BASE\nFROM $BASE\n")
    project.write(
        overlay=project.cell(overlay="Dockerfile"), capped=project.cell(memory_gb=4, rehearse=False)
    )
    checked = project.servegate("check", project.catalog)
    assert (checked.status, "overlay: enroot cannot build an image" in checked.output) == (1, True)
    run = project.run()
    assert (run.verdicts("overlay"), run.verdicts("capped")) == (["config"], ["passed"])
    for said in (checked.output, str(project.result("capped")["notes"])):
        assert [f"cannot apply {field}" in said for field in ("memory_gb", "container.capabilities")] == [
            True
        ] * 2


def test_enroot_3_wants_a_pinned_image(on):
    project = on("enroot")
    project.env |= {"PATH": f"{ENROOT}:{project.env['PATH']}", "STANDIN_ENROOT_VERSION": "3.5.0"}
    project.write(a=project.cell(image="127.0.0.1:9/acme/engine:nightly"))
    (case,) = project.run().cases
    assert (case["verdict"], "servegate pin" in case.text) == ("config", True)


@pytest.mark.parametrize("runtime", ["podman", "enroot"])
def test_a_runtime_that_is_not_installed_is_the_nodes_fault(project, runtime):
    project.write(a=project.container())
    (case,) = project.run(f"--cell-runtime={runtime}", env={"PATH": str(project.root)}).cases
    assert (case["verdict"], case["cause"]) == ("node", f"{runtime} cannot be run")
