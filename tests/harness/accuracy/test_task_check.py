"""`servegate check` refuses the tasks that a run would."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from servegate import bundled
from servegate.cli import main
from servegate.gates.accuracy.task_files import keep_task
from servegate.record.masking import Masker

TASK = {
    "task": "mine",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
    "test_split": "test",
    "doc_to_text": "{{question}}",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
ON_THE_HUB = {"dataset_path": "acme/questions"}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    # The hub's library reads these variables once, and would keep them for other tests.
    import_module("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bundled, "CELLS", tmp_path / "none")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("rows.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')

    def run(task, /, **settings):
        Path("task.yaml").write_text(task if isinstance(task, str) else json.dumps(TASK | task))
        cell = {
            "backend": "vllm",
            "image": "acme/engine:1",
            "accuracy": {"it": {"task": "task.yaml"} | settings},
        }
        Path("cells.yaml").write_text(
            json.dumps({"model": {"name": "m", "repo": "a/b"}, "cells": {"a": cell}})
        )
        return main(["check", "cells.yaml"]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("task", "settings", "field", "says"),
    [
        ({"output_type": "multiple_choice"}, {}, "task", "is scored by loglikelihood"),
        (ON_THE_HUB | {"metric_list": [{"metric": "bleu"}]}, {}, "task", "its metrics: bleu"),
        (ON_THE_HUB | {"num_fewshot": 0}, {"shots": 2}, "shots", "remove `shots`"),
        ("task: [open", {}, "task", "cannot load"),
        ({"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}}, {}, "task", "gone.jsonl"),
    ],
)
def test_a_task_file_is_refused_with_its_field(check, task, settings, field, says):
    status, output = check(task, **settings)
    assert (status, says in output) == (1, True), output
    assert ("cells.yaml:1" in output, f"accuracy.it.{field}: " in output) == (True, True)


def test_data_beside_a_task_file_is_found_and_kept(check, tmp_path):
    (home := tmp_path / "my tasks").mkdir()
    (home / "own.yaml").write_text(json.dumps(TASK))
    Path("rows.jsonl").rename(home / "rows.jsonl")
    status, output = check({}, task="my tasks/own.yaml")
    assert status == 0, output
    assert keep_task(home / "own.yaml", tmp_path / "results", "it", Masker(())) == []
    assert [path.name for path in tmp_path.glob("results/tasks/it/*.jsonl")] == ["f0.jsonl"]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"task": "gone.yaml"}, "there is no file"),
        ({"task": "gsm8k", "filter": "strict"}, "Did you mean strict-match?"),
        ({"task": "gsm8k", "filter": "exact"}, "flexible-extract. Name one of those."),
        pytest.param({"task": "mmlu"}, "is a group of tasks", marks=pytest.mark.engines),
        pytest.param({"task": "gsm8kk"}, "Did you mean gsm8k", marks=pytest.mark.engines),
        pytest.param({"task": "hellaswag"}, "loglikelihood", marks=pytest.mark.engines),
    ],
)
def test_a_task_is_refused_by_its_name(check, settings, says):
    status, output = check({}, **settings)
    assert (status, says in output) == (1, True), output


@pytest.mark.parametrize("task", [{}, ON_THE_HUB])
def test_a_sound_task_passes_wherever_its_data_is(check, task):
    assert check(task)[0] == 0
