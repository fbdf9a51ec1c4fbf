import json
import re

import pytest
from ruamel.yaml import YAML

from servegate.catalog.dump import definition, from_definition, to_yaml
from servegate.catalog.load import load_catalog
from servegate.cli import main
from servegate.gates.baseline import Baseline
from servegate.gates.perf.spec import FixedLength
from servegate.gates.workloads.judgement import judge_perf
from servegate.gates.workloads.measurement import Bracket, PointBaseline
from servegate.record.activity import Counters

from support.data import CHECKOUT
from support.measured import METRICS, perf
from support.project import Project

OBJECTIVE = {"ttft_ms": 100}
SEARCH = {"objective": OBJECTIVE, "search": {"concurrency": [1, 64]}}


def judge(measured, stored=None, **spec):
    runs = {str(number): run for number, run in enumerate(stored or ())}
    return judge_perf(
        FixedLength(input=128, output=64, **spec),
        measured,
        test="t",
        points=1,
        baseline=stored and Baseline(cell="demo-a", perf={"t": PointBaseline(protocol={}, runs=runs)}),
        counters=Counters(),
        conditions={},
    )


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({}, "passed"),
        ({"at_most": {"median_ttft_ms": 1e9}}, "regressed"),
        ({"at_most": {"p99_e2e_ms": {0.5: 1e9}}}, "regressed"),
        ({"at_most": {"p99_e2e_ms": {2: 1}}}, "passed"),
        ({"at_least": {"attainment": 0}}, "regressed"),
        ({"at_least": {"output_tok_s": 1}}, "passed"),
        ({"stored": [METRICS]}, "regressed"),
    ],
)
def test_an_overload_misses_every_limit_but_a_throughput_that_it_reached(limits, verdict):
    measured = perf({"attainment": 1}, rate=0.5, overload="its queue kept growing")
    judgement = judge(measured, rate=[0.5, 2], objective=OBJECTIVE, **limits)
    assert judgement.verdict == verdict
    assert "overloaded" in " ".join([judgement.reason, *judgement.notes])
    assert measured.partial


@pytest.mark.parametrize(("floor", "verdict"), [(None, "invalid"), (0.9, "passed"), (0.99, "regressed")])
def test_a_failed_request_is_only_a_miss_where_misses_are_bounded(floor, verdict):
    limits = {"attainment": floor} if floor else {}
    measured = perf({"attainment": 0.95}, failed_requests=2)
    assert judge(measured, objective=OBJECTIVE, at_least=limits).verdict == verdict


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [(100, 92, "passed"), (100, 85, "regressed"), (6, 5, "passed"), (6, 4, "regressed"), (1, 0, "regressed")],
)
def test_a_steady_baseline_of_capacity_allows_for_the_searchs_resolution(before, now, verdict):
    found = Bracket(capacity=now, missed_at=now + 1, steps=[])
    measured = perf({"capacity": now, "output_tok_s": 1}, search=found)
    judgement = judge(measured, [METRICS | {"capacity": before}] * 5, **SEARCH)
    assert (judgement.verdict, judgement.gate) == (verdict, "baseline")


def test_only_a_limit_on_a_thin_percentile_gets_a_note():
    measured = perf({"p90_ttft_ms": 1, "p95_ttft_ms": 1, "p99_ttft_ms": 1}, requests=50)
    assert measured.thin_percentiles == ["p95", "p99"]
    notes = judge(measured, at_most={"p90_ttft_ms": 9, "p95_ttft_ms": 9}).notes
    assert notes == ["p95_ttft_ms rests on only 50 requests, and a p95 needs 90."]


BAD = {
    "must be greater than 0": {"rate": 0},
    "needs at least one value": {"rate": []},
    "2 is listed twice": {"rate": [2, 2.0]},
    "must be from 0.001": {"rate": 1e9},
    "cannot go with concurrency": {"rate": 2, "concurrency": 1},
    "cannot go with rate": {"rate": 2, **SEARCH},
    "is not in rate [0.5]": {"rate": 0.5, "at_most": {"p95_ttft_ms": {"4": 1}}},
    "shapes the arrivals of a rate": {"burstiness": 0.5},
    "needs at least one of ttft_ms": {"objective": {"share": 0.9}},
    "write 0.95": {"objective": {"ttft_ms": 1, "share": 95}},
    "has no TPOT": {"objective": {"tpot_ms": 1}, "output": 1},
    "search: needs an objective": {"search": SEARCH["search"]},
    "goodput_s: needs an objective": {"at_least": {"goodput_s": 1}},
    "needs a search": {"at_least": {"capacity": 1}},
    "the lowest and then the highest": SEARCH | {"search": {"concurrency": [8, 2]}},
    "cannot decide 65": SEARCH | {"at_least": {"capacity": 65}},
    "give one number": SEARCH | {"at_least": {"capacity": {"1": 1}}},
    "did you mean 'rate'": {"request_rate": 2},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    return project


@pytest.fixture
def said(capsys):
    def command(*arguments):
        main(list(map(str, arguments)))
        return "".join(capsys.readouterr())

    return command


def test_bad_values_and_combinations_are_explained(project, said):
    loads = [{"w": {"input": 8, "output": 8} | keys} for keys in BAD.values()]
    project.write(**{f"c{number}": project.process(perf=load) for number, load in enumerate(loads)})
    output = said("check", *project.selection())
    assert [text for text in BAD if text not in output] == []


def test_cell_set_changes_the_kind_of_load(project, said):
    load = {"input": 8, "output": 8, "concurrency": [2], "at_most": {"p95_ttft_ms": {"2": 5}}}
    project.write(a=project.process(perf={"w": load}))
    plan = ("plan", *project.selection(), "--cell-set=perf.w.rate=0.5")
    assert "null removes an inherited one" in said(*plan)
    assert "rate 0.5, no limits" in said(*plan, "--cell-set=perf.w.concurrency=null")


def documented():
    """The manual's workloads with an objective, by name."""
    blocks = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs" / "performance.md").read_text(), re.DOTALL)
    loads = (YAML(typ="safe").load(text).get("perf", {}) for text in blocks)
    return {name: load for each in loads for name, load in each.items() if "objective" in load}


def test_the_manuals_examples_survive_being_stored(project):
    project.write(a=project.process(perf=documented()))
    cell = load_catalog([project.catalog]).entries[project.id("a")].cell
    project.catalog.write_text(to_yaml([from_definition(json.loads(json.dumps(definition(cell))))]))
    assert load_catalog([project.catalog]).entries[project.id("a")].cell.perf == cell.perf


def test_the_manuals_examples_run_on_one_start(project, said):
    small = {"input": 32, "output": 2, "requests": 4}
    project.write(a=project.process(perf={name: load | small for name, load in documented().items()}))
    run = project.run("--cell-set=perf.peak.search.concurrency=[32,48]")
    cases = {case["test"]: case.properties for case in run.cases}
    assert list(cases) == ["chat-r2", "chat-r4", "peak-search"]
    assert len(project.starts()) == 1
    assert (float(cases["chat-r4"]["rate"]), "concurrency" in cases["chat-r4"]) == (4, False)
    assert all({"attainment", "goodput_s", "p95_ttft_ms"} <= each.keys() for each in cases.values())
    # A loaded machine may make the stand-in miss, or the client complain of itself.
    assert all(each["verdict"] != "invalid" or "load client" in each["cause"] for each in cases.values())
    assert re.search(r"steps: 48 (met|missed)", cases["peak-search"]["notes"])
    assert f"capacity {cases['peak-search']['capacity']} " in run.output
    assert "peak-search: " in said("compare", project.results, project.results)
