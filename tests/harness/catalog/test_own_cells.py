"""`check` and `plan` speak of the user's cells, and say each thing once."""

import json
import re
from pathlib import Path

import pytest

from servegate.cli import main

THEIRS = """\
model: {name: theirs, repo: o/t}
cells:
  a: {backend: sglang, image: "their/image:1", quick_check: true}
"""
MINE = """\
model: {name: m, repo: o/m}
cells:
  a: {backend: vllm, image: "rocm/x:1", for_each: {c: [1, 2, 3, 4, 5]}, note: It is new., FIELDS}
"""
FIVE = "m-a_c1, m-a_c2, m-a_c3 and 2 more"
OWN = "--cell-catalog=my.yaml"


@pytest.fixture
def cli(shipped, capsys):
    (shipped / "theirs.yaml").write_text(THEIRS)

    def run(*words, fields="quick_check: true", status=0):
        Path("my.yaml").write_text(MINE.replace("FIELDS", fields))
        assert main(words) == status
        return capsys.readouterr()

    return run


def test_check_says_each_thing_once_and_counts_only_the_users_cells(cli):
    warning, idle, pin, tally = cli("check", "my.yaml", fields="").out.splitlines()
    assert warning.startswith(f"warning: {FIVE}: gpus: is not set")
    assert idle.startswith(f"note: only your own tests would run on {FIVE}; add ")
    assert pin.endswith("`servegate pin my.yaml` adds a digest to rocm/x:1")
    assert tally == "5 of 5 cells are valid"


def test_check_asks_for_no_pin_of_an_image_that_is_not_in_the_users_files(cli):
    Path("heir.yaml").write_text("model: {name: m, repo: o/m}\ncells: {a: {extends: theirs-a}}")
    assert cli("check", "heir.yaml").out == "1 of 1 cells are valid\n"
    assert cli("check", "-m", "theirs").out == "1 of 1 shipped cells are valid\n"


def test_check_with_no_path_says_that_it_read_no_file_of_the_users(cli):
    assert re.fullmatch(r"1 of 1 shipped cells are valid\n.*servegate check PATH\n", cli("check").out)


@pytest.mark.parametrize("command", ["check", "plan"])
def test_a_shipped_cell_on_another_engine_is_not_in_the_way_of_an_image(cli, command):
    assert "theirs" not in cli(command, OWN, "--cell-image=other:2").out


@pytest.mark.parametrize(
    ("flags", "models"),
    [
        ([OWN], {"m"}),
        ([OWN, "--format=commands"], {"m"}),
        ([OWN, "-k", "quick"], {"m"}),
        ([OWN, "-m", "theirs"], {"theirs"}),
        ([OWN, "--cell=*"], {"m", "theirs"}),
        ([], {"theirs"}),
    ],
)
def test_plan_shows_the_given_catalog_unless_something_is_selected(cli, flags, models):
    assert set(re.findall(r"^# (\w+)-a", cli("plan", *flags).out, re.MULTILINE)) == models


def test_the_formats_for_programs_still_hold_the_shipped_cells(cli):
    assert len(json.loads(cli("plan", OWN, "--format=json").out)) == 6
    assert len(json.loads(cli("plan", OWN, "--format=github").out)["include"]) == 6


def test_plan_says_each_thing_once(cli):
    table, remarks = cli("plan", OWN)
    assert re.findall(r"  note +(.*)", table) == ["It is new.", *["as for m-a_c1"] * 4]
    assert re.fullmatch(f"servegate: warning: {FIVE}: gpus: .*\n", remarks)
    broken = cli("plan", OWN, fields="tag: x", status=1).err
    assert broken == f"servegate: {FIVE}: my.yaml:3: tag: unknown key; did you mean 'tags'?\n"
    assert cli("plan", OWN, "--format=github", fields="gpus: 1").err.count("no job for") == 1


@pytest.mark.parametrize("command", ["plan", "run", "submit"])
def test_a_catalog_in_the_place_of_tests_is_told_its_flag(cli, command):
    assert cli(command, "my.yaml", "-m", "m", status=4).err.endswith(f"write {OWN}\n")


@pytest.mark.parametrize("command", ["plan", "check", "build"])
def test_a_model_whose_catalog_was_not_given_is_told_the_flag(cli, command):
    assert re.search("no cell is selected by -m 'm'; .*--cell-catalog", cli(command, "-m", "m", status=5).err)


def test_help_takes_a_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["help", "plan"])
    assert "usage: servegate plan" in capsys.readouterr().out


def test_check_does_not_pass_off_the_shipped_cells_as_those_of_a_file_that_has_none(cli):
    Path("base.yaml").write_text("model: {name: m, repo: o/m}\ncells: {a: {abstract: true, backend: vllm}}")
    assert cli("check", "base.yaml").out == "1 of 1 shipped cells are valid\n"


def test_a_marker_that_names_no_cell_is_answered_with_the_users_models(cli):
    assert "the models are m, and those that ship" in cli("plan", OWN, "-m", "vllm", status=5).err
    assert cli("plan", "-m", "sglang", status=5).err.endswith("the models are theirs\n")
