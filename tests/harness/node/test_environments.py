import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from servegate.assets.environments import environment
from servegate.record.verdict import FaultError, Verdict


@pytest.fixture
def requirements(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    for version in ("1", "2"):
        info = f"tool-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"tool-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("tool.py", f"def main(): print({version})")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tool\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntool = tool:main\n")
            wheel.writestr(f"{info}/RECORD", "")
    return lambda version: ["--no-index", f"--find-links {tmp_path}", f"tool=={version}"]


def version_in(folder):
    return subprocess.check_output([folder / "tool"], text=True).strip()


def test_an_environment_is_installed_once_for_each_set_of_requirements(site, requirements):
    said = []
    with ThreadPoolExecutor() as pool:
        folders = list(pool.map(lambda v: environment(site, "tool", requirements(v), said.append), "112"))
    assert [version_in(folder) for folder in folders] == ["1", "1", "2"]
    assert sum(text.startswith("installing") for text in said) == 2


def test_a_failed_install_quotes_uv_and_is_not_mistaken_for_a_finished_one(site, requirements, tmp_path):
    wheel = tmp_path / "tool-1-py3-none-any.whl"
    away = wheel.rename(tmp_path / "away")
    with pytest.raises(FaultError, match="could not install tool") as caught:
        environment(site, "tool", requirements(1), print)
    assert caught.value.fault.verdict is Verdict.NODE
    assert "tool==1" in caught.value.fault.evidence
    away.rename(wheel)
    assert version_in(environment(site, "tool", requirements(1), print)) == "1"


def test_a_python_that_cannot_be_had_is_named(site, requirements):
    with pytest.raises(FaultError) as caught:
        environment(site, "tool", requirements(1), print, python="3.99")
    assert "3.99" in caught.value.fault.evidence
