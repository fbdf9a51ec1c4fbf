"""The download for the next cell never holds a measurement up."""

from servegate.catalog.load import load_catalog
from servegate.config.options import Options
from servegate.config.site import load_site
from servegate.node.node_lock import exclusive
from servegate.runner.prefetch import Prefetch

from support.hub import checkpoint_files, serve_hub
from support.project import Project, until


def test_it_gives_way_to_another_runs_measurement(tmp_path, monkeypatch):
    project = Project(tmp_path, node="lease_wait = 60")
    project.write(a={"backend": "vllm", "runtime": "process"})
    project.catalog.write_text(project.catalog.read_text().replace("acme/tiny", "acme/next"))
    cell = load_catalog([project.catalog], bundled=False).entries[project.id("a")].cell
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    site = load_site()
    prefetch = Prefetch(cell, Options(site))
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish("acme/next", checkpoint_files())
        hub.stall_on = "model-00002-of-00002.safetensors"
        prefetch.start()
        try:
            assert hub.stalled.wait(90)
            with exclusive(site, "m-a", print):
                until(lambda: not project.processes(), 20)
        finally:
            prefetch.stop()
