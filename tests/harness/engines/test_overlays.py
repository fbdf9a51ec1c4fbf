"""The pull-request overlay, on a CPU image and with toy packages in the place of aiter and ATOM."""

import uuid
import zipfile

import pytest

from support.images import docker, standin_image
from support.project import THEN_SERVE, Project

pytestmark = pytest.mark.engines


def test_a_wheel_and_a_checkout_are_installed_over_the_image(tmp_path):
    project, base, mark = Project(tmp_path), "servegate-test/with-pip", uuid.uuid4().hex
    recipe = f"FROM {standin_image()}\nRUN python3 -m venv /opt/venv\nENV PATH=/opt/venv/bin:$PATH\n"
    docker("build", "-q", "-t", base, "-", input=recipe)
    with zipfile.ZipFile(tmp_path / "toy_aiter-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy_aiter.py", f"print('wheel {mark}')")
        wheel.writestr(
            "toy_aiter-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy_aiter\nVersion: 1\n"
        )
        wheel.writestr(
            "toy_aiter-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("toy_aiter-1.dist-info/RECORD", "")
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/pyproject.toml").write_text('[project]\nname = "toy_atom"\nversion = "1"\n')
    (tmp_path / "checkout/toy_atom.py").write_text(f"print('checkout {mark}')")
    overlay = {"dockerfile": "atom_checkout", "inputs": {"aiter": "toy_aiter*.whl", "atom": "checkout"}}
    command = ["sh", "-c", "python3 -c 'import toy_aiter, toy_atom'" + THEN_SERVE]
    project.write(a=project.container(image=base, overlay=overlay, backend="custom", command=command))

    assert project.run().status == 0
    docker("rmi", project.result("a")["used"]["overlay"]["tag"], base)
    assert f"wheel {mark}\ncheckout {mark}\n" in project.log("a")
