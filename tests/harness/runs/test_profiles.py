"""--cell-profile, where the engine wants a key for it and where a container's root writes the trace."""

import os

from servegate.config.site import Site
from servegate.runtimes.base import LaunchConfig, Tag
from servegate.runtimes.docker.runtime import DockerRuntime

from support.images import standin_image
from support.launches import make_cell


def test_sglang_gets_an_admin_key_that_no_file_holds(project):
    echo = project.root / "sitecustomize.py"
    echo.write_text("import os; print('key:', os.environ.get('SGLANG_ADMIN_API_KEY'))")
    cell = project.engine("sglang")
    cell["env"]["PYTHONPATH"] += f"{os.pathsep}{project.root}"
    project.write(a=cell)
    assert project.run("--cell-profile").status == 0
    result, folder = project.result("a"), project.results / project.id("a")
    assert list((folder / result["outcomes"][0]["profile"]).glob("*.trace.json.gz"))
    assert "key: ***" in project.log("a")
    assert "ADMIN" not in f"{result}{(folder / 'repro.sh').read_text()}"


def test_traces_are_given_to_the_owner_of_the_results(tmp_path, monkeypatch):
    image, trace = standin_image(), tmp_path / "rank_0/trace.json.gz"
    trace.parent.mkdir()
    trace.touch()
    user = os.geteuid() or 12345
    os.chown(tmp_path, user, -1)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    runtime = DockerRuntime(make_cell("vllm"))
    runtime.image_id = image
    runtime.reclaim(LaunchConfig(runtime.cell, Site(), (), (), 0, tag=Tag("a", "b", "")), tmp_path)
    assert {trace.stat().st_uid, trace.parent.stat().st_uid} == {user}
