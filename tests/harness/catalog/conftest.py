from textwrap import dedent, indent

import pytest

from servegate import bundled
from servegate.catalog.load import load_catalog

MODEL = "model: {name: m, repo: org/m}\ncells:\n"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load(tmp_path):
    """Loads a whole file's text."""

    def load(text, *sets):
        file = tmp_path / "c.yaml"
        file.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return load_catalog([file], sets=sets, bundled=False)

    return load


@pytest.fixture
def cells(load):
    """Loads the cells of model `m`, from line 3 on, and gives their entries by key."""

    def cells(text, *sets):
        entries = load(MODEL + indent(dedent(text).lstrip("\n"), "  "), *sets).entries
        return {cell_id.removeprefix("m-"): entry for cell_id, entry in entries.items()}

    return cells


@pytest.fixture
def entry(cells):
    """Loads one vLLM cell with these fields, from line 5 on."""

    def entry(fields="", *sets):
        return cells("a:\n  backend: vllm\n" + indent(dedent(fields).lstrip("\n"), "  "), *sets)["a"]

    return entry


@pytest.fixture
def cell(entry):
    def cell(fields="", *sets):
        loaded = entry(fields, *sets)
        assert loaded.problems == []
        return loaded.cell

    return cell


@pytest.fixture
def problem(entry):
    def problem(fields="", *sets):
        loaded = entry(fields, *sets)
        assert loaded.cell is None
        [only] = loaded.problems
        return str(only)

    return problem


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Stands in for the folder of bundled cells."""
    folder = tmp_path / "shipped"
    folder.mkdir()
    monkeypatch.setattr(bundled, "CELLS", folder)
    return folder
