"""`probes` as it is written, and as it is planned."""

import pytest

from servegate.catalog.load import load_catalog
from servegate.cli import main
from servegate.gates.base import cases_of
from servegate.runner.planning import duration

CELL = """
model: {name: m, repo: acme/tiny}
cells:
  base: {abstract: true, backend: vllm, runtime: process, probes: all}
  a:
    extends: base
    perf: {p: {input: 8, output: 8, concurrency: [1, 12, 24]}}
    probes: %s
"""


def planned(tmp_path, capsys, probes, *words):
    (file := tmp_path / "cells.yaml").write_text(CELL % probes)
    status = main(["plan", f"--cell-catalog={file}", "--cell=m-a", *words])
    return status, "".join(capsys.readouterr())


def test_all_can_be_changed_and_cut_where_it_is_extended(tmp_path, capsys):
    status, text = planned(tmp_path, capsys, "{tools: null, length: {up_to: 32768}}", "-m", "probes")
    assert (status, text.count("  probe    "), "tools" in text, "perf  " in text) == (0, 6, False, False)
    assert "length: up to 32,768 tokens" in text
    assert "concurrency: up to 24," in text


@pytest.mark.parametrize(
    ("probes", "message"),
    [
        ("", "probes: has no value; write all"),
        ("true", "probes: expected a map of key: value, as in {length: {}, cache: {}}, or all"),
        ("[length]", "probes: expected a map"),
        ("{length: }", "probes.length: write {} for the defaults"),
        ("{length: true}", "probes.length: write {} for the defaults"),
        ("{lenght: {}}", "did you mean 'length'"),
        ("{length: {up_to: 32k}}", "write it out"),
        ("{concurrency: {up_to: 1}}", "probes.concurrency.up_to: must be greater than or equal to 2"),
        ("{cache: {api: responses}}", "probes.cache.api: unknown value"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, capsys, probes, message):
    status, text = planned(tmp_path, capsys, probes)
    assert (status, message in text, "cells.yaml:8" in text) == (1, True, True), text


@pytest.mark.parametrize("key", ["vllm", "sglang", "sglang_dspark", "atom"])
def test_kimi_k3s_probes_take_under_15_percent_of_its_time(key):
    cell = load_catalog([]).entries[f"kimi_k3-{key}"].cell
    cases = cases_of(cell)
    assert 0 < sum(case.seconds for case in cases if case.kind == "probes") < 0.15 * duration(cell, cases)
