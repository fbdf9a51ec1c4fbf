import csv
import io
import json
import shutil

import pytest

from servegate.catalog.dump import definition
from servegate.catalog.load import load_catalog
from servegate.cli import main
from servegate.record.activity import Activity, Energy
from servegate.record.judgement import Judgement
from servegate.record.verdict import Verdict
from servegate.reports.junit import rows_from_junit, to_xml
from servegate.reports.rows import rows_of

from support.results import failed, fault, hostile, point, result, scored, write

DEFINITION = {"model": {"repo": "moonshotai/Kimi-K3"}, "args": {"--kv-cache-dtype": "fp8"}}


@pytest.fixture
def report(capsys):
    def run(*words, status=0):
        assert main(["report", *map(str, words)]) == status
        return capsys.readouterr()

    return run


def job(folder, stored):
    """As a CI job uploads it."""
    cell = write(folder / "results", stored)
    (folder / "junit.xml").write_text(to_xml(rows_of(stored, cell)), encoding="utf-8")
    return folder


def test_junit_files_alone_give_the_summary_that_results_give(tmp_path, report):
    one = job(tmp_path / "1", result(scored(), point(baseline=True), shutdown=fault(Verdict.NODE)))
    two = job(tmp_path / "2", result(failed(), cell="kimi_k3-atom"))
    text = report(one / "junit.xml", two / "junit.xml").out
    assert text == report(one / "results", two / "results").out
    assert "1 crashed, 1 node, 2 passed" in text


def junit(path, *cases):
    path.write_text(f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>")
    return path


def case(test, verdict, gate, mark="", **figures):
    facts = {"cell": "a-b", "verdict": verdict, "gate": gate, "image": "", "repro": "again"} | figures
    listed = "".join(f'<property name="{name}" value="{value}"/>' for name, value in facts.items())
    return f'<testcase name="test_it[a-b-{test}]"><properties>{listed}</properties>{mark}</testcase>'


def test_the_promised_properties_are_enough_for_a_true_summary(tmp_path, report):
    path = junit(
        tmp_path / "junit.xml",
        case("gsm8k", "regressed", "threshold", '<failure message="too low"/>', score=0.5),
        case("c1", "passed", "baseline", requests=8),
        case("c2", "passed", "none", requests=8),
        case("c4", "hung", "none", "<error>no progress\nfor long</error>"),
        case("c8", "skipped", "none", '<skipped message="needs 8 x gfx950"/>'),
    )
    text = report(path, "--exit-code", status=1).out
    for part in (
        *("gsm8k: **regressed**: too low", "c4: **hung**: no progress\n", "c8: skipped: needs 8 x gfx950"),
        *("| threshold | ❌", "| baseline | passed |", "| none | passed<br>*ungated* |"),
    ):
        assert part in text
    assert "too low" in report(path, "--format=html").out


@pytest.mark.parametrize("left", ["", '<testcase time="0.000"/>'])
def test_a_job_that_ran_no_test_is_red_unless_a_plan_accounts_for_every_cell(tmp_path, report, left):
    empty = junit(tmp_path / "empty.xml", left)
    assert "holds no test" in report(empty, status=4).err
    write(tmp_path, result(scored(), cell="a-b"))
    assert "holds no test" in report(tmp_path, "--exit-code", status=1).out
    (plan := tmp_path / "plan.json").write_text('[{"id": "a-b"}]')
    report(tmp_path, "--exit-code", "--planned", plan)


def test_another_suites_junit_is_no_measurement_and_blames_no_engine(tmp_path, report):
    out, err = report(junit(tmp_path / "a.xml", '<testcase name="fine"/>'), "--exit-code", status=1)
    assert ("nothing was measured" in out, "holds no cell's test" in err) == (True, True)
    out = report(junit(tmp_path / "a.xml", '<testcase name="sum"><failure message="1 != 2"/></testcase>')).out
    assert ("1 != 2" in out, "Fault" in out) == (True, False)


def test_a_run_counts_once_however_often_it_is_given(tmp_path, report):
    folder = job(tmp_path / "1", result(scored(), point()))
    shutil.copytree(folder, tmp_path / "copy")
    assert "\n2 passed\n" in report(tmp_path, folder / "junit.xml", folder / "results").out
    assert len(json.loads(report(tmp_path, "--format=inferencex").out)) == 1


def test_a_retry_on_another_node_stays_visible(tmp_path, report):
    job(tmp_path / "1", result(failed(why=fault(Verdict.NODE)), used={"host": "bad"}))
    job(tmp_path / "2", result(scored(), day=1))
    text = report(tmp_path).out
    assert "node bad" in text
    assert "failed 1 of 2 runs" in text


def test_earlier_runs_and_other_xml_do_not_decide_the_verdict(tmp_path, report):
    write(tmp_path, result(failed()), "attempts", "1")
    write(tmp_path, result(scored(), day=1))
    (tmp_path / "coverage.xml").write_text("<coverage/>")
    assert "\n1 passed\n" in report(tmp_path, "--exit-code").out


def test_the_status_is_the_runs_only_when_asked_for(tmp_path, report):
    write(tmp_path, result(failed()))
    assert report(tmp_path).out == report(tmp_path, "--exit-code", status=1).out


@pytest.mark.parametrize(
    "plan", [[{"id": "a-b"}, {"id": "a-c"}], {"include": [{"cell": "a-b"}, {"cell": "a-c"}]}]
)
def test_planned_cells_are_red_even_with_no_input(tmp_path, report, plan):
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    assert "2 of 2 cells red" in report("--planned", path, "--exit-code", status=1).out
    assert "2 of 2 cells red" in report("--planned", path, tmp_path / "never-downloaded").out
    write(tmp_path, result(scored(), cell="a-b"))
    report("--planned", path, tmp_path, "--format=junit", "-o", merged := tmp_path / "new" / "all.xml")
    assert [(row.cell, row.verdict) for row in rows_from_junit(merged)] == [
        ("a-b", "passed"),
        ("a-c", "cancelled"),
    ]


@pytest.mark.parametrize("plan", ["", "{}", "[1]", '[{"id": 3}]', "null"])
def test_a_file_that_is_no_plan_is_refused(tmp_path, report, plan):
    (path := tmp_path / "plan.json").write_text(plan)
    assert "servegate plan --format json" in report("--planned", path, status=4).err


@pytest.mark.parametrize("name", ["a-b/result.json", "a-b/junit.xml"])
def test_a_damaged_input_is_red_among_others_and_an_error_alone(tmp_path, report, name):
    (tmp_path / "a-b").mkdir()
    (tmp_path / name).write_text('{"half')
    assert report(tmp_path, status=4).err.count("\n") == 1
    write(tmp_path, result(scored()))
    out, err = report(tmp_path, "--exit-code", status=1)
    assert "1 invalid, 1 passed" in out
    assert name in err
    assert err.count("\n") == 1


def test_bad_arguments_are_one_line(tmp_path, report):
    assert "give a junit file" in report(status=4).err
    assert "holds no result.json" in report(tmp_path, status=4).err
    job(tmp_path, result(scored()))
    assert "give -o" in report(tmp_path, "-o", tmp_path, status=4).err
    assert "needs result.json" in report(tmp_path / "junit.xml", "--format=mad", status=4).err


def test_annotations_never_end_up_inside_the_report(tmp_path, report):
    write(tmp_path, result(failed()))
    out, err = report(tmp_path, "--annotate")
    assert "::error" not in out
    assert err.startswith("::error title=")
    assert report(tmp_path, "--annotate", "-o", tmp_path / "summary.md").out == err


def test_mad_gets_a_row_for_each_metric(tmp_path, report):
    outcome = point(8)
    used = {"argv": ["vllm", "serve", "a b"], "env": {"A": "1"}, "forced_acceptance": 2.5}
    write(tmp_path, result(scored(), outcome, definition=DEFINITION, used=used))
    text = report(tmp_path, "--format=mad").out
    assert text.startswith(
        "hf_pipeline_tag,model,benchmark,tp,inp,out,dtype,num_prompts,max_concurrency,bs,cmd,performance,metric,unit"
    )
    rows = {row["metric"]: row for row in csv.DictReader(io.StringIO(text))}
    latencies = ["median_ttft", "median_tpot", "median_itl", "median_e2el"]
    assert list(rows) == ["throughput_tot", "throughput_gen", *latencies]
    total = rows["throughput_tot"]
    assert float(total["performance"]) == outcome.perf.metrics["total_tok_s"]
    names = ("model", "tp", "inp", "out", "num_prompts", "unit", "kv_cache_dtype", "forced_acceptance")
    assert [total[name] for name in names] == ["Kimi-K3", "8", "8192", "1024", "80", "tok/sec", "fp8", "2.5"]
    assert total["cmd"].startswith("A=1 vllm serve 'a b';servegate repro")


def test_no_csv_field_is_a_formula(tmp_path, report):
    stored = hostile()
    stored.definition = {"model": {"repo": "=cmd()"}, "args": {"--dtype": "@SUM(1)\n::error::x"}}
    stored.used.argv = ["+cmd"]
    write(tmp_path, stored)
    rows = list(csv.reader(io.StringIO(text := report(tmp_path, "--format=mad").out)))
    assert len(rows) == len(text.splitlines()) == 7
    assert rows[1][1] == "'=cmd()"
    assert not any(field.startswith(tuple("=+-@")) for row in rows for field in row)


def test_inferencex_gets_seconds_and_rates_per_gpu(tmp_path, report):
    outcome = point(8, activity=Activity(energy=Energy(joules=163840, mean_power_w=8000)))
    write(tmp_path, result(outcome, definition=DEFINITION, used={"forced_acceptance": 2.5}))
    (entry,) = json.loads(report(tmp_path, "--format=inferencex").out)
    names = ("hw", "conc", "model", "framework", "isl", "osl", "tp", "spec_decoding")
    assert [entry[name] for name in names] == [
        "mi355x",
        8,
        "moonshotai/Kimi-K3",
        "vllm",
        8192,
        1024,
        8,
        "mtp",
    ]
    output = 8000 / 22.8 / 8
    expected = {
        "mean_ttft": 0.6,
        "mean_intvty": 1000 / 22.8,
        "p99_tpot": 0.0342,
        "output_tput_per_gpu": output,
    }
    expected |= {"tput_per_gpu": 9 * output, "input_tput_per_gpu": 8 * output}
    expected |= {"avg_power_w": 1000, "joules_per_output_token": 2}
    assert {name: entry[name] for name in expected} == pytest.approx(expected)
    assert entry["servegate"]["forced_acceptance"] == 2.5


@pytest.mark.parametrize(
    ("tensor", "args", "sizes"),
    [
        (1, {"--data-parallel-size": 8}, (8, 1, 1, "true")),
        (4, {"-dp": 2, "--enable-expert-parallel": True}, (8, 1, 8, "true")),
        (4, {"--pp": 2, "--enable-expert-parallel": True}, (4, 2, 4, "false")),
    ],
)
def test_inferencex_counts_data_parallel_ranks_in_tp(tmp_path, report, tensor, args, sizes):
    definition = DEFINITION | {"gpus": {"count": 8, "tensor_parallel": tensor}, "args": args}
    write(tmp_path, result(point(8), definition=definition))
    (entry,) = json.loads(report(tmp_path, "--format=inferencex").out)
    assert (entry["tp"], entry["pp"], entry["ep"], entry["dp_attention"]) == sizes


def test_every_shipped_gpu_cell_is_exported_with_its_precision(tmp_path, report):
    cells = [entry.cell for entry in load_catalog().entries.values() if entry.cell.gpus.count]
    for cell in cells:
        write(tmp_path, result(point(), cell=cell.id, definition=definition(cell)))
    entries = json.loads(report(tmp_path, "--format=inferencex").out)
    assert {entry["servegate"]["cell"]: entry["precision"] for entry in entries} == {
        cell.id: "fp8" if cell.model.name.endswith("fp8") else "fp4" for cell in cells
    }


@pytest.mark.parametrize(("tags", "precision"), [(["fp8_kv"], "fp4"), (["day_zero", "bf16"], "bf16")])
def test_only_a_whole_tag_names_the_precision(tmp_path, report, tags, precision):
    write(tmp_path, result(point(), definition={"tags": tags, "model": {"repo": "amd/GLM-5.1-MXFP4"}}))
    assert json.loads(report(tmp_path, "--format=inferencex").out)[0]["precision"] == precision


def test_a_trace_replay_takes_inferencexs_agentic_shape(tmp_path, report):
    outcome = point(8)
    outcome.perf.agentic = True
    outcome.perf.metrics["theoretical_hit_rate"] = 0.97
    offload = {"tier": "lmcache", "budget_gb": 2399, "allocated_gb": 2390, "setting": ""}
    write(tmp_path, result(outcome, used={"offload": offload}))
    (entry,) = json.loads(report(tmp_path, "--format=inferencex").out)
    names = ("scenario_type", "kv_offloading", "kv_offload_backend", "allocated_cpu_dram_gb")
    assert [entry[name] for name in names] == ["agentic-coding", "dram", {"name": "lmcache"}, 2399]
    latency = entry["request_metrics"]["latency"]
    assert latency["ttft"] == pytest.approx({"mean": 0.6, "p50": 0.582, "p90": 0.72})
    assert latency["intvty"]["p90"] == pytest.approx(1 / (0.0228 * 1.2))
    assert entry["request_metrics"]["cache"] == {"theoretical_cache_hit_rate": 0.97}


def test_exports_hold_a_regression_but_never_an_invalid_measurement(tmp_path, report):
    excused = point(3, verdict="known_failure", judgement=Judgement(verdict="invalid"))
    outcomes = (point(1, floor=1e9), point(2, verdict="invalid"), excused, failed("8k1k-c4", kind="perf"))
    write(tmp_path, result(*outcomes))
    out, err = report(tmp_path, "--format=inferencex")
    assert [(entry["conc"], entry["servegate"]["verdict"]) for entry in json.loads(out)] == [(1, "regressed")]
    assert "left out 3 perf points" in err
    rows = csv.DictReader(io.StringIO(report(tmp_path, "--format=mad").out))
    assert {row["max_concurrency"] for row in rows} == {"1"}
