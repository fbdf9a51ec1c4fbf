import io
import json
import re
import subprocess
import sys

import pytest

from servegate.cli import main
from servegate.record.verdict import FaultError
from servegate.runtimes.process_tree import ProcessInstance
from servegate.text import markdown, printable, sanitize

NASTY = "it's é中\n::error::a\r::error::b ##[error]c \x1b[2J"


@pytest.fixture
def selection(tmp_path):
    env = {"NASTY": NASTY, "LD_LIBRARY_PATH": "/opt:${LD_LIBRARY_PATH:-}", "RPATH": "$ORIGIN/lib"}
    cell = {"backend": "custom", "runtime": "process", "command": ["printenv", "NASTY"], "env": env}
    catalog = {"model": {"name": "m", "repo": "a/b"}, "cells": {"a": cell | {"note": NASTY}}}
    (tmp_path / "m.yaml").write_text(json.dumps(catalog))
    return [f"--cell-catalog={tmp_path}/m.yaml", "--cell=m-a"]


@pytest.mark.parametrize("form", ["table", "commands", "json"])
def test_a_plan_commands_no_runner_and_keeps_its_meaning(selection, capsys, form):
    assert main(["plan", *selection, "--format", form]) == 0
    text, remarks = capsys.readouterr()
    assert not re.search(r"(^|[\r\n])\s*::|##\[|\x1b", text)
    assert re.findall(r"warning: m-a: env.(\w+)", remarks) == ["LD_LIBRARY_PATH"]
    if form == "json":
        assert json.loads(text)[0]["env"]["NASTY"] == NASTY
    elif form == "commands":
        assert subprocess.check_output(["bash", "-c", text]).decode() == f"{NASTY}\n"


def test_check_warns_of_a_variable_and_passes(selection, capsys):
    assert main(["check", *selection]) == 0
    assert "warning: m-a: env.LD_LIBRARY_PATH: `$` is not expanded" in capsys.readouterr().out


def test_an_error_commands_no_runner(capsys):
    assert main(["compare", "a\n::error::b ##[error]c", "d"]) == 4
    assert "\n: :error::b ## [error]c" in capsys.readouterr().err


def test_a_character_that_the_locale_lacks_is_replaced_alone(selection, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), encoding="latin-1"))
    assert main(["plan", *selection]) == 0
    assert "it's é? " in raw.getvalue().decode("latin-1")


def test_a_variable_that_cannot_be_encoded_is_blamed_on_the_locale(tmp_path):
    with pytest.raises(FaultError, match="this locale's"):
        ProcessInstance("server", ["true"], {"A": "\ud800"}, tmp_path / "log")


def test_backticks_are_code_only_on_request_and_their_content_stays_escaped():
    text = "Run `ls`, not `<b>|*`"
    assert markdown(text) == r"Run &#96;ls&#96;, not &#96;&lt;b&gt;&#124;\*&#96;"
    assert markdown(text, code=True) == r"Run <code>ls</code>, not <code>&lt;b&gt;&#124;\*</code>"


def test_a_log_line_keeps_its_indentation_and_a_report_line_marks_what_was_unprintable():
    line = "  \x1b[31ma\x1b[0m\tb\x00\u200bc"
    assert (sanitize(line), printable(line)) == ("  a bc", "a b\ufffdc")
