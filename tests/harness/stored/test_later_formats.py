"""What a later release may store: more fields, kinds, gates and verdicts."""

import json
import shutil
from pathlib import Path

import pytest

from servegate.cli import main
from servegate.record.store import read_result

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def later(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    stored = json.loads((path := Path("results/demo-a/result.json")).read_text())
    task, point = stored["outcomes"][:2]
    stored["outcomes"] = [
        task | {"verdict": "passed", "more": {"a": [1]}},
        point | {"kind": "soak", "verdict": "passed"},
        point | {"test": "b", "verdict": "melted", "fault": {"verdict": "melted", "cause": "hot", "more": 1}},
    ]
    point["judgement"]["gate"] = "trend"
    stored["planned"], stored["shutdown"], stored["used"]["rack"] = [], None, 7
    stored["started"] = "2030-01-01T00:00:00Z"
    path.write_text(json.dumps(stored))
    return stored


@pytest.mark.parametrize("form", ["markdown", "junit", "html", "mad", "inferencex"])
def test_every_report_reads_on_and_is_red(later, capsys, form):
    assert main(["report", "results", "--exit-code", "--format", form]) == 1
    text = capsys.readouterr().out
    if form in ("mad", "inferencex"):
        assert "demo-a" not in text
    else:
        assert all(
            word in text for word in ("gsm8k", "the verdict melted", "the kind soak", "the gate trend")
        )


def test_compare_shows_it(later, capsys):
    assert main(["compare", "results", "results"]) == 0
    assert "A is melted and B is melted" in capsys.readouterr().out


def test_a_result_that_is_written_again_keeps_it(later):
    again = json.loads(read_result(Path("results/demo-a")).model_dump_json())
    first, second, third = again["outcomes"]
    assert (again["used"]["rack"], first["more"], second["kind"]) == (7, {"a": [1]}, "soak")
    assert (third["verdict"], third["fault"]["more"], third["judgement"]["gate"]) == ("melted", 1, "trend")


def test_a_baseline_that_was_stored_with_a_secret_loses_it(later, monkeypatch):
    stored = json.loads((path := Path("baselines/demo-a.json")).read_text())
    stored["accuracy"]["gsm8k"]["wrong"]["0"] = "key hunter2"
    path.write_text(json.dumps(stored))
    monkeypatch.setenv("DB_PASSWD", "hunter2")
    assert main(["baseline", "add", "results", "--to", "baselines"]) == 0
    assert json.loads(path.read_text())["accuracy"]["gsm8k"]["wrong"]["0"] == "key ***"


def test_a_baseline_keeps_what_it_did_not_know_and_takes_none_of_it_in(later, capsys):
    stored = json.loads((path := Path("baselines/demo-a.json")).read_text())
    stored["runs"]["only soaked"] = {"started": "2029-01-01T00:00:00Z", "rack": 7}
    stored["soak"] = {"long": {"runs": {"only soaked": 1}}}
    stored["accuracy"]["gsm8k"]["more"] = [1]
    path.write_text(json.dumps(stored))
    assert main(["baseline", "add", "results", "--to", "baselines"]) == 0
    again = json.loads(path.read_text())
    assert (again["soak"], again["perf"]) == (stored["soak"], stored["perf"])
    assert (again["runs"]["only soaked"]["rack"], again["accuracy"]["gsm8k"]["more"]) == (7, [1])
    assert "its kind, soak, is unknown" in capsys.readouterr().out
