import json
import re

import pytest

from servegate.catalog.cell import Cell, Model
from servegate.gates.traces.corpus import Figures, figures, inspect, stage
from servegate.gates.traces.spec import Traces
from servegate.gates.traces.weka import Trace
from servegate.record.verdict import FaultError

from support.data import shared_data
from support.traces import weka_trace, write_traces

CELL = Cell(id="m-c", model=Model(name="m", repo="m"), backend="vllm")


def look(traces, cell=CELL):
    return inspect(Traces(traces=str(traces)), cell)


def refusal(traces):
    with pytest.raises(FaultError) as raised:
        look(traces)
    assert raised.value.fault.verdict == "config"
    return raised.value.fault


def test_real_traces_give_their_published_vectors():
    rows = re.findall(
        r"\| (\w+)\.json \| \d+ \| \d+ \| \d+ \| (\d+) \| (\d+) \| (\d+) / (\d+) \|",
        shared_data("traces", "SOURCES.md").read_text(),
    )
    expected = [Figures(name, *map(int, numbers)) for name, *numbers in sorted(rows)]
    found = look(shared_data("traces", "weka"))
    assert list(found.traces) == expected
    hits = sum(trace.hit_blocks for trace in expected)
    assert f", 110 requests, peak context 101125, possible hits {hits} / " in str(found)


def test_generated_traces_have_subagents_and_fit_a_small_context(tmp_path):
    found = look(write_traces(tmp_path))
    assert sum(trace.requests for trace in found.traces) == 4 * 18
    assert max(trace.peak_context for trace in found.traces) < 2500


def test_a_late_request_of_an_early_subagent_keeps_its_place():
    def request(t, *blocks):
        return {"t": t, "type": "n", "model": "m", "in": 64 * len(blocks), "out": 1, "hash_ids": list(blocks)}

    trace = weka_trace("a")
    agent = trace["requests"][2] | {"t": 5, "requests": [request(0, 9), request(6, 3, 2)]}
    trace["requests"] = [request(0, 1), agent, request(8, 1, 2)]
    assert figures(Trace.model_validate(trace)) == Figures("a", 4, 129, 1, 6)


def test_layout_changes_neither_the_figures_nor_what_agentx_reads(tmp_path):
    traces = [weka_trace(f"trace_{number}") for number in range(2)]
    plain, pretty, lines = write_traces(tmp_path / "plain", 2), tmp_path / "pretty", tmp_path / "all.jsonl"
    pretty.mkdir()
    for trace in traces:
        (pretty / f"{trace['id']}.json").write_text(json.dumps(trace, indent=2), "utf-8-sig", newline="\r\n")
    lines.write_text("\n" + "\n\n".join(map(json.dumps, traces)) + "\n \n", "utf-8-sig", newline="\r\n")
    assert look(plain) == look(pretty) == look(lines)
    staged = []
    for number, source in enumerate((plain, pretty, lines)):
        stage(source, tmp_path / str(number))
        staged.append([json.loads(file.read_text()) for file in sorted((tmp_path / str(number)).iterdir())])
    assert staged == [traces] * 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t["requests"][1].pop("in"), "requests[1].in: Field required"),
        (lambda t: t["requests"][2]["requests"][0].update(out=-1), "requests[2].requests[0].out"),
        (lambda t: t["requests"][0].update(hash_ids=["x"]), "requests[0].hash_ids[0]"),
        (lambda t: t["requests"][0].update(t=float("nan")), "requests[0].t"),
        (lambda t: t["requests"].append(t["requests"][2]), "'agent_1' is used twice"),
        (lambda t: t.update(hash_id_scope="global"), "hash_id_scope"),
        (lambda t: t.update(requests=[]), "no request of its own"),
        (lambda t: t.update(id="a"), "'a' is also the id in"),
    ],
)
def test_a_bad_record_is_refused_by_file_record_and_field(tmp_path, damage, message):
    bad = weka_trace("b")
    damage(bad)
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(weka_trace('a'))}\n\n{json.dumps(bad)}\n")
    cause = refusal(tmp_path).cause
    assert cause.startswith(f"{tmp_path}/t.jsonl:3: record 2: ")
    assert message in cause


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no trace"),
        (b'{"id": "a",\n', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[]", "object"),
    ],
)
def test_a_file_that_is_no_trace_is_refused(tmp_path, content, message):
    (tmp_path / "t.json").write_bytes(content)
    assert re.match(f"{tmp_path}/t.json.*{message}", refusal(tmp_path / "t.json").cause)


def test_an_empty_folder_is_refused(tmp_path):
    assert "no .json or .jsonl file" in refusal(tmp_path).cause


def test_a_corpus_has_no_figures_and_a_mistyped_one_gets_a_suggestion():
    assert look("semianalysis_cc_traces_weka_062126") is None
    assert "semianalysis_cc_traces_weka_062126_256k" in refusal("semianalysis_cc_traces_062126_256k").advice


def test_a_path_is_found_beside_the_catalog_file(tmp_path):
    write_traces(tmp_path / "mine", 1)
    assert len(look("mine", CELL.model_copy(update={"file": tmp_path / "cells.yaml"})).traces) == 1
