import re

import pytest

from servegate import bundled
from servegate.config import site as site_module
from servegate.config.site import Site, load_site
from servegate.errors import InputError


@pytest.fixture(autouse=True)
def _no_real_site(tmp_path, monkeypatch):
    monkeypatch.delenv("SERVEGATE_SITE", raising=False)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(site_module, "_SYSTEM", tmp_path / "etc")


def write(folder, text="", **options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "servegate.toml").write_text(text, **options)
    return folder / "servegate.toml"


def test_the_nearest_file_wins(tmp_path, monkeypatch):
    start = tmp_path / "project" / "deep"
    assert load_site(start) == Site()
    for folder in (tmp_path / "etc", tmp_path / "home/.config/servegate", start.parent, start):
        file = write(folder)
        assert load_site(start).file == file
    monkeypatch.setenv("SERVEGATE_SITE", str(named := write(tmp_path / "named")))
    assert load_site(start).file == named


def test_a_named_file_must_exist(monkeypatch):
    monkeypatch.setenv("SERVEGATE_SITE", "absent.toml")
    with pytest.raises(InputError, match=r"SERVEGATE_SITE names absent\.toml"):
        load_site()


def test_paths_resolve_against_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    text = 'cache = "c/$WHO"\nweights = ["~/w", "../w"]\nsignatures = "s.yaml"\n[node]\nlocks = "locks"\n'
    write(tmp_path / "a", text, encoding="utf-8-sig", newline="\r\n")
    site = load_site(tmp_path / "a" / "b")
    assert (site.cache, site.node.locks) == (tmp_path / "a/c/me", tmp_path / "a/locks")
    assert (site.weights, site.signatures) == (
        (tmp_path / "home/w", tmp_path / "w"),
        (tmp_path / "a/s.yaml",),
    )


def test_the_manuals_example_loads(tmp_path):
    [example] = re.findall(r"```toml\n(.*?)```", (bundled.ROOT / "docs/catalog.md").read_text(), re.DOTALL)
    write(tmp_path, example)
    assert load_site().node.gpus == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n[node]\ngpu = 8", ":3: node.gpu: unknown key; did you mean 'gpus'?"),
        ("[node]\ngpus = true", ":2: node.gpus: expected a whole number"),
        ("[node]\nports = [9, 1]", ":2: node.ports: takes the first and the last port"),
        ("[node]\nports = [9]", ":2: node.ports: takes two values"),
        ('secrets = ["HF_TOKEN=hunter2"]', ":1: secrets: takes the names of variables"),
        ("cache = ", ": not valid TOML"),
        ("cache = " + "[" * 5000, ": nested deeper"),
    ],
    ids=range(7),
)
def test_a_mistake_names_the_file_line_and_field(tmp_path, text, message):
    write(tmp_path, text)
    with pytest.raises(InputError) as caught:
        load_site()
    assert str(caught.value).startswith(f"servegate.toml{message}")
    assert "hunter2" not in str(caught.value)
