import argparse
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from servegate.backends.rules import rule_problems
from servegate.catalog.load import load_catalog
from servegate.cli import import_, main


@dataclass
class Imported:
    cells: list
    notes: str
    file: Path


@pytest.fixture
def imported(tmp_path, capsys):
    """Runs the command on a file, or on data saved as one, and loads what it prints."""

    def run(project, source, backend=None, *, options=()):
        if not isinstance(source, Path):
            file = tmp_path / "source.yaml"
            file.write_text(source if isinstance(source, str) else json.dumps(source))
            source = file
        parser = argparse.ArgumentParser()
        import_.configure(parser)
        target = ["--backend", backend, "--image", "engine:1"] if backend else []
        args = parser.parse_args([project, str(source), *target, *options])
        assert import_.run(args) == 0
        printed = capsys.readouterr()
        output = tmp_path / "imported" / f"{source.stem}.yaml"
        output.parent.mkdir(exist_ok=True)
        output.write_text(printed.out)
        catalog = load_catalog([output], bundled=False)
        entries = catalog.entries.values()
        assert [*catalog.problems, *(problem for entry in entries for problem in entry.problems)] == []
        cells = [entry.cell for entry in entries]
        assert ("To mend" in printed.err) == any(map(rule_problems, cells))
        return Imported(cells, printed.err, output)

    return run


@pytest.fixture
def planned(capsys):
    """What `servegate plan` says of each imported cell, by id."""

    def plan(result):
        selection = [f"--cell={cell.id}" for cell in result.cells]
        assert main(["plan", f"--cell-catalog={result.file}", *selection, "--format=json"]) == 0
        return {entry["id"]: entry for entry in json.loads(capsys.readouterr().out)}

    return plan


@pytest.fixture
def prefill_command(capsys):
    """The variables and the KV connector that `servegate plan` gives a cell's prefill worker."""

    def plan(cell):
        assert main(["plan", f"--cell-catalog={cell.file}", f"--cell={cell.id}", "--format=commands"]) == 0
        commands = capsys.readouterr().out.replace("\\\n", " ").splitlines()
        words = shlex.split(next(line for line in commands if "kv_producer" in line))
        if words[0] == "srun":
            words = shlex.split(words[words.index("-c") + 1])
        env = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
        return env, json.loads(words[words.index("--kv-transfer-config") + 1])

    return plan
