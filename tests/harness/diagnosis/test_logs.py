"""Every log in logs/, as the benchmark plays it, and some of them through a whole run."""

import json
import runpy
from pathlib import Path

import pytest

from support.project import Project

LOGS = Path(__file__).parent / "logs"
SCORER = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "diagnosis.py"))
EXPECTED = {
    f"{labels.parent.name}/{name}": expected
    for labels in sorted(LOGS.glob("*/expected.json"))
    for name, expected in json.loads(labels.read_text()).items()
}


@pytest.mark.parametrize(
    "name", [str(path.relative_to(LOGS).with_suffix("")) for path in sorted(LOGS.glob("*/*.log"))]
)
def test_a_log_gets_its_verdict_and_its_cause_is_cited(name):
    expected = EXPECTED[name]
    fault = SCORER["diagnose"](LOGS / f"{name}.log", expected)
    assert SCORER["is_right"](fault, expected), fault
    assert fault is None or SCORER["is_cited"](fault, expected), fault


@pytest.mark.engines
def test_a_refusal_is_not_retried_and_a_warning_does_not_stop_a_slow_start(tmp_path):
    project = Project(tmp_path)

    def cell(name, then):
        plain = project.process()
        script = f'echo >> {tmp_path / name}; cat "$0"; {then}'
        return plain | {
            "command": ["sh", "-c", script, str(LOGS / "first" / f"{name}.log"), *plain["command"]]
        }

    project.write(
        refused=cell("vllm_max_model_len_too_long", "exit 1"),
        warned=cell("healthy_sglang_unbalanced_warning", 'sleep 4; exec "$@"'),
    )
    run = project.run("--cell-retries=2")
    assert (run.verdicts("refused"), run.verdicts("warned")) == (["config"], ["passed"]), run.output
    assert "greater than the derived max_model_len" in run.of("refused")[0].text
    assert (tmp_path / "vllm_max_model_len_too_long").read_text() == "\n"
