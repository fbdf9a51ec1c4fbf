"""`servegate report --format json` and `csv`."""

import csv
import io
import json

import pytest

from servegate.cli import main

from support.results import failed, fault, flipped, hostile, point, result, scored, write


@pytest.fixture
def report(capsys):
    def run(path, form):
        assert main(["report", str(path), f"--format={form}"]) == 0
        return capsys.readouterr().out

    return run


def test_json_has_each_tests_properties_from_results_and_from_junit(tmp_path, report):
    write(tmp_path / "results", result(scored(), point(8, floor=10), failed("123")))
    score, perf, crash = rows = json.loads(report(tmp_path / "results", "json"))
    assert (score["test"], score["score"], score["slurm_job"]) == ("gsm8k", 0.95, "4242")
    assert (perf["concurrency"], perf["total_tok_s_limit"]) == (8, 10)
    assert (crash["test"], crash["verdict"], "score" in crash) == ("123", "crashed", False)
    (tmp_path / "junit.xml").write_text(report(tmp_path / "results", "junit"))
    assert json.loads(report(tmp_path / "junit.xml", "json")) == rows


def test_csv_keeps_text_as_text_and_a_negative_figure_as_a_number(tmp_path, report):
    gain = scored(paired=flipped().model_copy(update={"drop": -0.05}))
    write(tmp_path, result(gain, failed("x", fault(cause="-1+2", advice='@a, "b"')), cell="a-b"))
    write(tmp_path, hostile())
    text = report(tmp_path, "csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert text.startswith("cell,test,verdict,")
    assert [row["test"] for row in rows] == ["gsm8k", "x", "gsm8k", "'=cmd()<b>-c8", "chat"]
    assert (rows[0]["drop"], rows[1]["cause"], rows[1]["advice"]) == ("-0.05", "'-1+2", '\'@a, "b"')
    for output in (text, report(tmp_path, "json")):
        assert not any(part in output for part in ("\n::", "##[", "\x1b", "\r"))


def test_the_cells_of_a_sweep_are_in_the_order_of_their_numbers(tmp_path, report):
    for size in (16, 8, 32):
        write(tmp_path, result(scored(), cell=f"m-b{size}"))
    assert [row["cell"] for row in json.loads(report(tmp_path, "json"))] == ["m-b8", "m-b16", "m-b32"]
