"""`servegate plan --format github`, and `--changed-since`."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from servegate import bundled
from servegate.cli import main

CATALOG = """\
model: {name: mine, repo: acme/tiny}
cells:
  base:
    backend: custom
    image: acme/engine:1
    command: [serve, "{port}"]
    gpus: {count: 8}
    env: {MODE: a}
    accuracy:
      sums: {task: servegate_arithmetic, threshold: 0.5, source: a guess}
    perf:
      short: {input: 8, output: 8, concurrency: [1, 2]}
  child:
    extends: base
    gpus: {count: 1}
  patched:
    extends: base
    note: with a patch
    env: {MODE: null}
    overlay: {dockerfile: own.Dockerfile, inputs: {patch: "patches/*.diff"}}
  replay:
    extends: base
    perf:
      agents: {traces: traces.jsonl}
"""
OWN = "--cell-catalog=cells"


def git(*arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def edit(old, new):
    assert old in CATALOG
    write("cells/mine.yaml", CATALOG.replace(old, new))


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Reading the shipped cells would be most of each test's time.
    monkeypatch.setattr(bundled, "CELLS", tmp_path / "none")
    monkeypatch.setenv("SERVEGATE_SITE", "servegate.toml")
    write("servegate.toml", 'cache = "cache"\n[node]\nroot = "node"')
    write("cells/mine.yaml", CATALOG)
    write("cells/own.Dockerfile", "FROM x")
    write("cells/patches/one.diff", "a")
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "first")


@pytest.fixture
def matrix(capsys):
    def rows(*arguments):
        assert main(["plan", "--format=github", *arguments]) == 0
        (line,) = capsys.readouterr().out.splitlines()
        return {row["cell"].removeprefix("mine-"): row for row in json.loads(line)["include"]}

    return rows


def test_a_rows_arguments_select_that_cell_alone_with_the_filters(matrix):
    rows = matrix(OWN, "-m", "mine and accuracy", "--cell-strict", "--cell-set=accuracy.sums.limit=5")
    assert list(rows) == ["base", "child", "patched"]
    assert (rows["child"]["gpus"], rows["child"]["exclusive"]) == (1, False)
    assert matrix(*shlex.split(rows["child"]["args"])) == {"child": rows["child"]}


def test_an_override_goes_only_to_the_cells_that_it_changes(matrix):
    rows = matrix(OWN, "--cell=mine-*", "--cell-set=perf.agents.duration=900")
    assert [cell for cell, row in rows.items() if "--cell-set" in row["args"]] == ["replay"]


def test_the_canary_is_the_cheapest_sound_cell_and_a_broken_one_stays_in(matrix):
    edit("note: with a patch", "no_such_key: 1")
    rows = matrix(OWN, "-m", "mine", "--cell-canary")
    assert [(cell, row["canary"]) for cell, row in rows.items()] == [
        ("child", True),
        ("base", False),
        ("patched", False),
    ]


def test_a_cell_with_no_tests_gets_no_job(matrix):
    edit("  child:", "  bare: {extends: base, accuracy: null, perf: null}\n  child:")
    assert list(matrix(OWN, "-m", "mine")) == ["base", "child", "patched"]


def test_cells_with_no_tests_are_no_empty_matrix(capsys):
    edit("  child:", "  bare: {extends: base, accuracy: null, perf: null}\n  child:")
    assert main(["plan", OWN, "--cell=mine-bare", "--format=github"]) == 5
    out, err = capsys.readouterr()
    assert (out, "mine-bare" in err, "--own-tests=PATH" in err) == ("", True, True)


def test_a_row_has_the_arch_and_the_tags(matrix):
    edit("gpus: {count: 1}", "gpus: {count: 1, arch: [gfx942, gfx950]}\n    tags: [nightly]")
    rows = matrix(OWN, "-m", "mine")
    assert (rows["child"]["arch"], rows["child"]["tags"]) == (["gfx942", "gfx950"], ["nightly"])
    assert (rows["base"]["arch"], rows["base"]["tags"]) == ([], [])


def test_own_tests_give_a_row_to_the_cells_that_the_filters_leave_them(matrix):
    edit("  child:", "  bare: {extends: base, accuracy: null, perf: null, tags: [tools]}\n  child:")
    write(
        "tests/test_it.py",
        "import pytest\n@pytest.mark.tools\ndef test_tool(server): pass\ndef test_b(cell): pass",
    )
    rows = matrix(OWN, "-m", "mine", "-k", "test_tool or (child and c2)", "tests")
    assert list(rows) == ["bare", "child"]
    assert "--own-tests" not in rows["child"]["args"]
    assert "--cell-test=tests/test_it.py::test_tool[mine-bare]" in shlex.split(rows["bare"]["args"])
    assert matrix(*shlex.split(rows["bare"]["args"])) == {"bare": rows["bare"]}


@pytest.mark.parametrize(
    ("path", "says"), [("test_it.py", "No module named 'absent'"), ("gone", "no such file")]
)
def test_own_tests_that_cannot_be_collected_are_bad_input(capsys, path, says):
    write("test_it.py", "import absent")
    assert main(["plan", OWN, "-m", "mine", f"--own-tests={path}", "--format=github"]) == 4
    out, err = capsys.readouterr()
    assert (out, says in err) == ("", True)


def test_more_cells_than_a_matrix_holds_are_refused(capsys):
    write("cells/mine.yaml", CATALOG + "".join(f"  c{n}: {{extends: base}}\n" for n in range(254)))
    assert main(["plan", OWN, "-m", "mine", "--format=github"]) == 4
    assert "257 cells are selected, and a GitHub matrix holds 256" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cells"),
    [
        ("cells:", "# A comment.\ncells:", []),
        ("source: a guess", "source: a paper", []),
        ("note: with a patch", "note: reworded", []),
        ("gpus: {count: 1}", "gpus: {count: 1}\n    runtime: docker", []),
        ("gpus: {count: 1}", "gpus: {count: 2}", ["child"]),
        ("env: {MODE: a}", "env: {MODE: b}", ["base", "child"]),
        ("repo: acme/tiny", "repo: acme/other", ["base", "child", "patched"]),
        ("  child:", "  new: {extends: base}\n  child:", ["new"]),
        ("note: with a patch", "no_such_key: 1", ["patched"]),
    ],
)
def test_a_cell_has_changed_when_its_resolved_definition_has(matrix, old, new, cells):
    edit(old, new)
    assert list(matrix(OWN, "--changed-since=main")) == cells


@pytest.mark.parametrize("path", ["own.Dockerfile", "patches/one.diff", "patches/new.diff"])
def test_a_cell_has_changed_when_its_overlay_has(matrix, path):
    write(f"cells/{path}", "other")
    assert list(matrix(OWN, "--changed-since=main")) == ["patched"]


def test_an_agentic_cell_that_changed_is_still_opt_in(matrix):
    edit("traces.jsonl", "other.jsonl")
    assert matrix(OWN, "--changed-since=main") == {}
    assert list(matrix(OWN, "--changed-since=main", "-m", "agentic")) == ["replay"]


def test_an_override_is_no_change(matrix):
    assert matrix(OWN, "--changed-since=main", "--cell-set=timeouts.start=5") == {}


def test_what_others_merged_after_the_branch_began_is_no_change(matrix):
    edit("gpus: {count: 1}", "gpus: {count: 2}")
    git("commit", "-am", "theirs")
    git("checkout", "-b", "ours", "HEAD~")
    assert matrix(OWN, "--changed-since=main") == {}


def test_the_shipped_cells_and_dockerfiles_are_compared_in_a_checkout(matrix, tmp_path, monkeypatch):
    for name, path in {"ROOT": "", "CELLS": "cells", "DOCKERFILES": "dockerfiles"}.items():
        monkeypatch.setattr(bundled, name, tmp_path.resolve() / path)
    write("pyproject.toml", "")
    write("dockerfiles/shipped.Dockerfile", "FROM x")
    edit("own.Dockerfile", "shipped")
    git("add", ".")
    git("commit", "-m", "second")
    assert matrix("--changed-since=HEAD") == {}
    assert list(matrix("--changed-since=HEAD~")) == ["patched"]
    write("dockerfiles/shipped.Dockerfile", "FROM y")
    assert list(matrix("--changed-since=HEAD")) == ["patched"]


@pytest.mark.parametrize("command", ["plan", "submit"])
def test_no_change_is_no_failure(capsys, command):
    assert main([command, OWN, "--changed-since=main"]) == 0
    assert capsys.readouterr() == ("", "servegate: no selected cell has changed since main\n")


def test_a_comparison_that_git_cannot_make_is_not_taken_for_no_change(capsys):
    write("cells/own.Dockerfile", "FROM y")
    write(".git/index", "damaged")
    assert main(["plan", OWN, "--changed-since=main"]) == 4
    assert "git cannot compare" in capsys.readouterr().err


@pytest.mark.parametrize("ref", ["nowhere", "--output=written", ""])
def test_a_bad_ref_is_one_line(capsys, ref):
    assert main(["plan", OWN, f"--changed-since={ref}"]) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert f"has no commit {ref!r}" in line
