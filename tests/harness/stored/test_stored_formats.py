"""Files that users have stored must keep opening. Never regenerate format_1/, whose figures are made up."""

import json
from pathlib import Path

import pytest

from servegate.errors import InputError
from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.measurement import read_answers
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.baseline import load_baseline, save_baseline
from servegate.gates.workloads.interval import read_rows
from servegate.record.activity import Counters
from servegate.record.store import read_result

BASELINES = Path(__file__).parent / "format_1/baselines"
FOLDER = Path(__file__).parent / "format_1/results/demo-a"


def kept(stored, loaded):
    """`loaded` without the keys that later releases added."""
    if isinstance(stored, dict):
        return {key: kept(stored[key], loaded[key]) for key in stored if key in loaded}
    if isinstance(stored, list):
        return [kept(*both) for both in zip(stored, loaded, strict=True)]
    return loaded


def test_a_result_of_format_1_opens_whole():
    stored, result = json.loads((FOLDER / "result.json").read_text()), read_result(FOLDER)
    assert kept(stored, result.model_dump(mode="json")) == stored

    task, point = result.outcomes[:2]
    rows = [json.loads(line) for line in (FOLDER / task.accuracy.answers_file).read_text().splitlines()]
    assert kept(rows, [answer.model_dump() for answer in read_answers(FOLDER, task.accuracy)]) == rows
    assert len(read_rows(FOLDER, point.perf)["ttft_ms"]) == point.perf.requests


@pytest.mark.parametrize(("at", "kind", "field"), [(0, "accuracy", "questions"), (1, "perf", "requests")])
def test_a_damaged_measurement_is_named_by_its_field(tmp_path, at, kind, field):
    stored = json.loads((FOLDER / "result.json").read_text())
    stored["outcomes"][at][kind][field] = "many"
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=rf"json: outcomes\.{at}\.{kind}\.{field}: Input should be a valid"):
        read_result(tmp_path)


def test_a_baseline_of_format_1_survives_being_written_again(tmp_path):
    stored = json.loads((BASELINES / "demo-a.json").read_text())
    written = save_baseline(tmp_path, load_baseline(BASELINES, "demo-a"))
    assert kept(stored, json.loads(written.read_text())) == stored


def test_a_baseline_of_format_1_still_gives_the_verdict_that_it_gave():
    task = read_result(FOLDER).outcomes[0]
    judgement = judge_accuracy(
        AccuracyTask(task="gsm8k"),
        task.accuracy,
        read_answers(FOLDER, task.accuracy),
        name="gsm8k",
        baseline=load_baseline(BASELINES, "demo-a"),
        speculation=None,
        counters=Counters(),
        shortened=False,
    )
    assert (judgement.verdict, judgement.gate) == ("regressed", "baseline")
    assert judgement.paired.flips == task.judgement.paired.flips
