import json
import re

import pytest
from scipy.stats import binomtest

from servegate.cli import main
from servegate.gates.probes.measurement import Probe, Step
from servegate.record.result import Outcome
from servegate.record.verdict import Verdict
from servegate.reports.junit import to_xml
from servegate.reports.page.data import wilson
from servegate.reports.rows import rows_of
from servegate.text import printable

from support.browser import MISSING, chromium
from support.nights import CAUSES, broken, cell_run, healthy, write_night
from support.results import (
    HOSTILE,
    failed,
    fault,
    flipped,
    hostile,
    point,
    result,
    scored,
    sweep,
    with_roles,
    write,
)


@pytest.fixture(scope="module")
def browser():
    if MISSING:
        pytest.skip(MISSING)
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return page_of(sweep(tmp_path_factory.mktemp("week")))


def page_of(folder, *words):
    assert main(["report", str(folder), "--format=html", "-o", str(folder / "report.html"), *words]) == 0
    return folder / "report.html"


def traces(browser, section, field="name"):
    charts = f"[...document.querySelectorAll('#{section} .chart')]"
    return browser.value(f"{charts}.map(chart => chart.data.map(trace => trace.{field}))")


def test_the_page_shows_a_run_with_no_error_and_no_request(browser, week):
    browser.open(week)
    browser.click('[title="kimi_k3-sglang"]')
    browser.show_all()
    for part in (
        "crashed",
        "a GPU memory access fault",
        "INFO step 39",
        "servegate repro results/kimi_k3-sglang",
    ):
        assert part in browser.text("#cell")
    assert traces(browser, "throughput") == [
        ["atom", "sglang", "sglang_dspark [forced acceptance] [ungated]", "vllm"],
        ["offload (vllm, lmcache)"],
    ]
    assert ["baseline's band", "measured"] in traces(browser, "latency")
    assert ["threshold", "measured"] in traces(browser, "latency")
    assert traces(browser, "timelines")[:4] == [["kv_use"], ["running", "waiting"], ["hit_rate"], ["power_w"]]
    assert browser.value("document.querySelector('#timelines .chart').layout.shapes[0].x0") == 24
    assert traces(browser, "scores") == [["score", "threshold", "baseline"]]
    assert "So 9 are left" in browser.text("#flips")
    assert "So 8." in browser.text("#flips")
    assert traces(browser, "time") == [["pull", "download", "start", "accuracy", "perf", "stop"]]
    assert traces(browser, "trends", "x.length")[0] == [7, 2]
    assert browser.text("#nodes tbody tr").split() == ["node-2", "2", "of", "2", "2", "node"]
    assert len(set(traces(browser, "throughput", "marker.symbol")[0])) == 4
    assert browser.errors() == []
    assert browser.requests() == [week.as_uri()]


def test_a_sweep_is_one_chart_with_its_objective_and_each_cell_has_its_command(browser, tmp_path):
    definition = {"perf": {"8k1k": {"objective": {"ttft_ms": 900, "share": 0.9}}}}
    for seqs in (16, 8):
        points = [point(8 * rate, speed=seqs / 8, rate=rate) for rate in (4, 2)]
        for each in points:
            each.test, each.concurrency, each.perf.rate = f"8k1k-r{each.rate:g}", None, each.rate
        used = {"argv": ["vllm", "--max-num-seqs", str(seqs)], "env": {"A": "<b>x y</b>"}}
        write(tmp_path, result(*points, cell=f"m-s{seqs}", definition=definition, used=used))
    browser.open(page_of(tmp_path))
    browser.show_all()
    assert traces(browser, "sweeps") == [["s8", "s16", "objective 900 ms"], ["s8", "s16"]]
    assert traces(browser, "sweeps", "x")[0][0] == [2, 4]
    assert all(text in browser.text("#sweeps") for text in ("p90 TTFT", "median TPOT", "requests a second"))
    assert all(text in browser.text("#cell") for text in ("vllm --max-num-seqs 8", "A='<b>x y</b>'"))
    assert browser.errors() == []


def test_a_login_in_a_url_does_not_reach_the_page(tmp_path):
    env = {"CACHE": "redis://u:hunter2@h/0"}
    write(tmp_path, result(point(), used={"argv": ["x", "--to=http://u:hunter2@h"], "env": env}))
    write(tmp_path, with_roles(point(), env=env))
    assert "hunter2" not in page_of(tmp_path).read_text()


def test_the_page_fits_a_phone_and_its_charts_follow_the_theme(browser, week):
    browser.open(week, width=390, height=1800)
    browser.value("document.querySelector('.chart').scrollIntoView()")
    ink = "document.querySelector('.chart').layout?.font.color"
    browser.until(ink)
    light = browser.value(ink)
    browser.theme(dark=True)
    browser.until(f"{ink} != '{light}'")
    assert browser.value("document.documentElement.scrollWidth") == 390
    assert browser.errors() == []


def test_markup_stays_text(browser, tmp_path):
    stored = hostile()
    stored.outcomes[1].name = '<a href="x">load</a>'
    stored.outcomes[0].test = stored.planned[0] = '</script><a href="x">task</a><!--'
    write(tmp_path, stored)
    write(tmp_path, stored.model_copy(update={"finished": None}), "attempts", "1")
    browser.open(page := page_of(tmp_path))
    browser.show_all()
    for selector in ("#cell .failure:last-of-type", "#cell .log", "#cell ul", "#flips pre"):
        assert printable(HOSTILE)[:200] in browser.text(selector)
    assert '<a href="x">task</a>' in browser.value("document.querySelector('#scores .chart').textContent")
    assert browser.value("[window.hacked, document.querySelectorAll('main :is(a, img, script)').length]") == [
        None,
        0,
    ]
    assert browser.errors() == []
    assert browser.requests() == [page.as_uri()]
    source = page.read_text(encoding="utf-8")
    assert "default-src 'none'" in source
    assert "##[" not in source
    assert not any(line.lstrip().startswith("::") for line in source.splitlines())


def test_a_history_puts_the_new_cause_first_and_a_cell_opens_from_it(browser, tmp_path):
    for night in range(31):
        runs = [cell_run("a-known", night, broken(CAUSES[1]) if night > 27 else healthy(1))]
        runs += [cell_run("a-slower", night, healthy(1 if night < 20 else 0.9))]
        for cell in ("z-one", "z-two"):
            runs += [cell_run(cell, night, broken(HOSTILE) if night == 30 else healthy(1))]
        folder = write_night(tmp_path / f"{night}", runs, junit=False)
    browser.open(page_of(folder, f"--history={tmp_path}"), width=390)
    new, known = (" ".join(browser.text(f".cause:nth-child({at})").split()) for at in (1, 2))
    assert "<script>window.hacked=1</script>" in new
    for part in ("new z-one z-two", "aiter: 0.1.14 -> 0.1.15", "servegate bisect z-one --images"):
        assert part in new
    assert "known since 2026-03-30 (28) a-known" in known
    assert "total_tok_s -10.0%, from 483.9 to 435.5, since 2026-03-22 (20)" in browser.text("#history")
    assert (browser.text("#cell h3"), browser.text('[title="z-two"] small')) == ("z-one", "new")
    browser.click(".cause:nth-child(2) .link")
    assert "known since 2026-03-30" in browser.text("#cell")
    assert browser.value("[window.hacked, document.documentElement.scrollWidth]") == [None, 390]
    assert browser.errors() == []


def test_a_probes_ladder_is_shown_step_by_step(browser, tmp_path):
    rungs = [("short", 5, "held"), ("512", 3, "untold"), ("1024", 0, "failed")]
    probe = Probe(
        steps=[Step(label=label, right=right, asked=5, state=state) for label, right, state in rungs]
    )
    name = "probe-length"
    write(tmp_path, result(Outcome(test=name, kind="probes", name=name, verdict="regressed", probes=probe)))
    browser.open(page_of(tmp_path))
    assert browser.text("#probes th") == name
    shown = [browser.text(f"#probes .step.{state}") for state in ("held", "untold", "red")]
    assert (shown, browser.errors()) == (["short 5/5", "512 3/5 ?", "1024 0/5 ✕"], [])


def test_a_cell_with_roles_shows_its_processes_and_which_of_them_failed(browser, tmp_path):
    crash = failed("chat", fault(role="decode", host="node-3"))
    write(tmp_path, with_roles(point(), crash, day=1, router={"args": {"--policy": HOSTILE}}))
    write(tmp_path, with_roles(point()), "attempts", "1")
    browser.open(page_of(tmp_path), width=390)
    browser.click(".processes tr:last-child summary")
    text = " ".join(browser.text("#cell").split())
    for part in (
        "20 x AMD Instinct MI355X · 1 prefill x 4 GPUs + 2 decode x 8, over mooncake",
        "Fault the engine (decode) Node node-3",
        "prefill node-1 GPUs 0, 1, 2, 3 prefill.log",
        "decode-2 node-3 GPUs 0, 1, 2, 3, 4, 5, 6, 7 decode-2.log",
        "--decode http://10.0.0.3:20200",
        "<script>window.hacked=1</script>",
    ):
        assert part in text
    assert re.findall(r"(node-\d)\s+(\d of \d)", browser.text("#nodes")) == [
        ("node-3", "1 of 2"),
        ("node-1", "0 of 1"),
        ("node-2", "0 of 1"),
    ]
    assert browser.value("[window.hacked, document.documentElement.scrollWidth]") == [None, 390]
    assert browser.errors() == []


def test_cells_without_a_result_are_in_the_grid(browser, tmp_path):
    (tmp_path / "junit.xml").write_text(to_xml(rows_of(result(scored(), point(2, verdict="invalid")))))
    (tmp_path / "plan.json").write_text(json.dumps([{"id": "kimi_k3-atom"}]))
    browser.open(page_of(tmp_path, "--planned", str(tmp_path / "plan.json")))
    assert "✕ invalid" in browser.text('[title="kimi_k3-vllm"]')
    browser.click('[title="kimi_k3-atom"]')
    assert "planned, but left no result" in browser.text("#cell")
    assert browser.errors() == []


@pytest.mark.engines
def test_500_cells_stay_under_10_mb_and_draw_only_what_is_near(browser, tmp_path):
    paired = flipped(*["words " * 100] * 3)
    outcomes = [
        scored(0.9, paired=paired),
        failed("chat"),
        *(point(c, baseline=True, samples=120) for c in (1, 8, 32)),
    ]
    for at in range(500):
        write(tmp_path, result(*outcomes, cell=f"m{at // 5}-c{at % 5}"))
    page = page_of(tmp_path)
    assert page.stat().st_size < 10_000_000
    browser.open(page)
    browser.click('[title="m99-c4"]')
    assert "m99-c4" in browser.text("#cell h3")
    assert browser.value("document.querySelectorAll('.chip').length") == 500
    assert browser.value("document.querySelector('#time .chart').childElementCount") == 0
    assert "Thinned" in browser.text("footer")
    assert browser.errors() == []


def written(folder):
    """The page's title and data, without a browser."""
    source = page_of(folder).read_text(encoding="utf-8")
    return re.search("<title>(.*?)<", source)[1], json.loads(re.search('id="data">(.*?)</script>', source)[1])


def test_a_cell_whose_tests_ran_in_two_jobs_shows_them_all(tmp_path):
    write(tmp_path / "1", result(point(floor=1e9)))
    write(tmp_path / "2", result(scored(), day=1))
    write(tmp_path / "3", result(failed("8k1k-c8", fault(Verdict.SKIPPED)), day=2))
    title, (cell,) = written(tmp_path)
    assert title == "servegate: 1 of 1 cell red"
    assert (len(cell["points"]), len(cell["scores"]), cell["phases"]["start"]) == (1, 1, 2200)


@pytest.mark.parametrize(("test", "definition"), [("gsm8k", {}), ("since_renamed", {"image": "older"})])
def test_the_headline_names_a_red_run_that_a_later_one_replaced(tmp_path, test, definition):
    write(tmp_path / "1", result(failed(test), shutdown=fault(Verdict.NODE), definition=definition))
    write(tmp_path / "2", result(scored(), day=1))
    title, (cell,) = written(tmp_path)
    assert title == "servegate: 1 cell, none red in the latest runs, 1 red before"
    assert cell["verdict"] == "✓ passed"


def test_a_score_is_not_labelled_as_the_threshold_that_it_missed(tmp_path):
    write(tmp_path, result(scored(0.92999)))
    assert written(tmp_path)[1][0]["scores"][0]["label"] == "0.92999"


@pytest.mark.parametrize(("right", "questions"), [(0, 20), (20, 20), (1258, 1319)])
def test_a_scores_interval_is_wilsons(right, questions):
    expected = binomtest(right, questions).proportion_ci(method="wilson")
    assert wilson(right / questions, questions) == pytest.approx(tuple(expected), abs=1e-6)
