"""Results of cells with roles, in the text views, the exports and the comparisons."""

import csv
import io
import json
import re

import pytest

from servegate.analysis.bisection import Bisection
from servegate.cli import main
from servegate.record.judgement import Judgement
from servegate.record.verdict import Verdict
from servegate.reports.junit import to_xml
from servegate.reports.properties import properties
from servegate.reports.rows import Row, rows_of
from servegate.reports.terminal import table

from support.results import failed, fault, point, result, scored, with_roles, write


@pytest.fixture
def servegate(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def differing(tmp_path, servegate):
    def run(before, after):
        text = servegate("compare", write(tmp_path / "a", before), write(tmp_path / "b", after))
        return [
            line.strip() for line in text.split("\n\n")[1].splitlines() if line.startswith(("  ", "Warn"))
        ]

    return run


def test_every_text_view_names_the_role_and_the_node_that_failed(tmp_path, servegate):
    stored = with_roles(failed(why=fault(role="decode", host="node-3")))
    write(tmp_path, stored)
    screen = servegate("report", tmp_path, "--format=junit")
    for line in ("fault     the engine (decode)", "see       decode-2.log\n", "node      node-3, Slurm"):
        assert line in screen
    text = servegate("report", tmp_path, "--annotate")
    for part in ("Fault: the engine (decode)", "Ran on: node node-3", "%0Arole decode, node node-3"):
        assert part in text
    assert "role decode, node node-3" in table(rows_of(stored))


def test_a_judgement_names_its_role_as_text(tmp_path, servegate):
    judgement = Judgement(verdict="regressed", reason="it recomputed", role="<b>decode")
    write(tmp_path, with_roles(scored(0.5, judgement=judgement)))
    assert "Fault: the engine, image or flags (&lt;b&gt;decode)" in servegate("report", tmp_path)


def test_a_shutdown_fault_keeps_its_role_and_node_in_pytests_junit(tmp_path, servegate):
    stored = with_roles(scored())
    stored.shutdown = fault(Verdict.NODE, role="prefill", host="node-2")
    row = Row.from_properties(dict(properties(stored, stored.outcomes[0])))
    (tmp_path / "junit.xml").write_text(to_xml([row]))
    text = servegate("report", tmp_path)
    assert ("Fault: the machine (prefill)" in text, "Ran on: node node-2" in text) == (True, True)


def exported(tmp_path, servegate, outcome):
    roles = {
        "prefill": {"args": {"--enable-expert-parallel": None}},
        "decode": {"gpus": {"count": 8, "tensor_parallel": 1}, "args": {"--data-parallel-size": 8}},
    }
    write(tmp_path, with_roles(outcome, backend="vllm", args={"--enable-expert-parallel": True}, **roles))
    (entry,) = json.loads(servegate("report", tmp_path, "--format=inferencex"))
    expected = {"disagg": True, "is_multinode": True, "framework": "vllm-disagg", "kv_p2p_transfer": "nixl"}
    names = ("num_workers", "tp", "ep", "dp_attention", "pp", "dcp_size", "pcp_size")
    for role, sizes in {"prefill": (1, 4, 1, "false", 1, 1, 1), "decode": (2, 8, 8, "true", 1, 1, 1)}.items():
        expected |= {f"{role}_{name}": size for name, size in zip(names, sizes, strict=True)}
    assert entry.items() >= (expected | {"num_prefill_gpu": 4, "num_decode_gpu": 16}).items()
    return entry


def test_inferencex_divides_each_side_of_a_fixed_length_by_its_own_roles_gpus(tmp_path, servegate):
    entry, output = exported(tmp_path, servegate, point(8)), 8000 / 22.8
    rates = [entry[f"{side}tput_per_gpu"] for side in ("", "input_", "output_")]
    assert rates == pytest.approx([9 * output / 20, 8 * output / 4, output / 16])
    assert entry.keys().isdisjoint({"tp", "ep", "pp", "dp_attention"})


def test_inferencex_divides_a_trace_replay_by_all_gpus(tmp_path, servegate):
    outcome, output = point(8), 8000 / 22.8
    outcome.perf.agentic = True
    entry = exported(tmp_path, servegate, outcome)
    rates = entry["request_metrics"]["throughput"]["per_gpu"]
    assert list(rates.values()) == pytest.approx([9 * output / 20, output / 20, 8 * output / 20])
    assert (entry["tp"], entry["ep"], entry["dp_attention"]) == (12, 8, "true")


def test_mad_gets_a_workers_size_and_each_roles_command(tmp_path, servegate):
    write(tmp_path, result(point()))
    assert "topology" not in servegate("report", tmp_path, "--format=mad")
    write(tmp_path, with_roles(point(), decode={"args": {"--kv-cache-dtype": "fp8"}}))
    rows = csv.DictReader(io.StringIO(servegate("report", tmp_path, "--format=mad")))
    pair, plain = sorted({row["variant"]: row for row in rows}.values(), key=lambda row: row["variant"])
    assert (pair["tp"], pair["kv_cache_dtype"], plain["topology"]) == ("8", "fp8", "")
    assert pair["topology"] == "1 prefill x 4 GPUs + 2 decode x 8"
    assert re.search("mode prefill.* & .*mode decode.* & .*launch_router.*;servegate repro", pair["cmd"])


@pytest.mark.parametrize(
    ("backend", "transport"),
    [("sglang", "mori"), ("atom", "mooncake"), ("vllm", "nixl"), ("vllm", "moriio"), ("vllm", "mooncake")],
)
def test_ports_and_addresses_are_no_difference(differing, backend, transport):
    def run(**placed):
        return with_roles(point(), backend=backend, transport=transport, **placed)

    assert differing(run(), run(nodes=(11, 1, 12), port=31000)) == []
    assert differing(run(), run(nodes=(5,), port=31000)) == ["hardware nodes: 3 -> 1"]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"decode": {"args": {"--page-size": 16}}}, "decode argv --page-size: unset -> 16"),
        ({"args": {"--page-size": 16}}, "prefill, decode argv --page-size: unset -> 16"),
        ({"prefill": {"env": {"MASTER": "10.0.0.19"}}}, "prefill env MASTER: unset -> 10.0.0.19"),
        ({"router": {"args": {"--policy": "random"}}}, "router argv --policy: unset -> random"),
        ({"router": {"image": "router:2"}}, "router image: the cell's -> router:2"),
        ({"decode": {"workers": 3}}, "decode workers: 2 -> 3"),
        ({"prefill": {"gpus": {"count": 8}}}, "prefill GPUs: 4 -> 8"),
        ({"transport": "mori"}, "transport: mooncake -> mori"),
    ],
)
def test_one_change_names_its_role_and_is_not_warned_of(differing, change, line):
    lines = differing(with_roles(point()), with_roles(point(), port=31000, **change))
    assert line in lines
    assert not re.search(r"Warning|\d{5}", "\n".join(lines))


def test_a_default_that_is_written_out_and_a_start_that_never_came_are_no_change(differing):
    unstarted = with_roles(failed())
    unstarted.used.processes, unstarted.used.argv = [], []
    assert differing(with_roles(point(), transport="mooncake"), unstarted) == []


def test_a_plain_server_is_held_against_the_workers(differing):
    pair = with_roles(point())
    plain = result(point(), backend="sglang", used={"argv": pair.used.argv})
    lines = differing(plain, pair)
    assert "topology: one server -> 1 prefill x 4 GPUs + 2 decode x 8" in lines
    assert "prefill argv --disaggregation-mode: decode -> prefill" in lines
    assert not any("router" in line for line in lines)


def test_baseline_add_says_how_the_roles_differ(tmp_path, servegate):
    def add(day, status=0, **change):
        folder = write(tmp_path / str(day), with_roles(point(), day=day, port=20000 + day, **change))
        return servegate("baseline", "add", folder, "--to", tmp_path / "baselines", status=status)

    assert "differ" not in add(0) + add(1, nodes=(4, 5))
    assert '(decode env A: unset -> "1")' in add(2, decode={"env": {"A": "1"}})
    assert 'decode workers: "2" -> "1"' in add(3, status=4, decode={"workers": 1})


def test_bisect_follows_a_failure_whichever_role_meets_it_first():
    runs = [with_roles(failed(why=fault(role=role, signature="gpu_fault"))) for role in ("prefill", "decode")]
    search = Bisection(["a", "b", "c"], dict(enumerate([with_roles(scored()), *runs])))
    assert search.states == ["good", "bad", "bad"]
    assert str(search.sought).startswith("gsm8k: crashed (decode): ")
