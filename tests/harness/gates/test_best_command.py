"""`servegate compare --best`."""

import re

import pytest

from servegate.cli import main
from servegate.gates.workloads.measurement import Bracket

from support.measured import write_run
from support.results import failed, fault, point, result, scored, with_roles, write


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        assert main(["compare", *words]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def cell(tmp_path):
    def store(key, *outcomes, under=(), **fields):
        return write(tmp_path / "results", result(*outcomes, cell=f"m-{key}", **fields), *under)

    return store


def ranks(text):
    return re.findall(r"^  ([\d-]+) +m-(\w+)", text, re.MULTILINE)


def changed(outcome, metrics=(), **fields):
    outcome.perf = outcome.perf.model_copy(update={"metrics": outcome.perf.metrics | dict(metrics), **fields})
    return outcome


def test_only_a_test_that_passed_in_a_cell_that_answers_rightly_wins(cell, compare):
    cell("slow", scored(), point())
    cell("good", scored(), point(speed=1.5), failed("8k1k-c64", kind="perf"))
    cell("limit", point(speed=2, floor=1e9))
    cell("wrong", scored(0.5), point(speed=3))
    cell("invalid", point(speed=4, verdict="invalid"))
    cell("overloaded", changed(point(speed=5), overload="a queue"))
    cell("killed", planned=["8k1k-c8"], finished=None)
    (cell("damaged", point()) / "result.json").write_text("{")
    text = compare("results", "--best", "output_tok_s")
    barred = [("-", key) for key in ("overloaded", "invalid", "wrong", "limit")]
    assert ranks(text) == [("1", "good"), ("2", "slow"), *barred]
    for part in (
        "Best: m-good 8k1k-c8",
        "regressed: total_tok_s",
        "its cell's gsm8k is regressed: score 0.5",
        "m-good 8k1k-c64: crashed",
        "m-killed 8k1k-c8: cancelled",
        "half-written",
        "one run each cannot tell whether its lead over m-slow",
    ):
        assert part in text
    assert "No winner" in compare("m-limit", "--best=output_tok_s", "m-wrong", "m-invalid")
    assert "Best: m-good gsm8k" in compare("results", "--best=score")


def test_like_is_ranked_with_like_in_the_metrics_direction(cell, compare):
    for key, speed in (("a", 1), ("b", 2)):
        cell(key, *(changed(point(c, speed=speed), {"joules_per_token": speed}) for c in (1, 8)))
    cell("short", changed(point(speed=9), protocol={"input": 8, "output": 1024}))
    cell("forced", point(speed=9), used={"forced_acceptance": 3})
    text = compare("results", "--best=output_tok_s")
    assert re.findall(r"Best: (\S+ \S+),", text) == ["m-b 8k1k-c8", "m-forced 8k1k-c8", "m-short 8k1k-c8"]
    assert "8k1k (input 8, " in text
    text = compare("m-a", "m-b", "--best=p99_tpot_ms")
    assert re.findall(r"Best: (\S+ \S+),", text) == ["m-b 8k1k-c1", "m-b 8k1k-c8"]
    assert "Best: m-a" in compare("results", "--best=joules_per_token")


@pytest.mark.parametrize(
    ("speeds", "said"),
    [((1.2, 1.21, 1.19), "ahead of m-a 8k1k-c8: +20.0%"), ((0.9, 1.5, 1.2), "cannot be told apart from m-a")],
)
def test_repeats_tell_whether_the_lead_is_noise(cell, compare, speeds, said):
    for key, runs in (("a", (1, 1.01, 0.99)), ("b", speeds)):
        for day, speed in enumerate(runs):
            cell(key, point(speed=speed), day=day, series=key, under=("attempts", str(day + 1)) * (day < 2))
    text = compare("results", "--best=output_tok_s")
    assert said in text
    assert "from 3 and 3 runs" in text
    assert "--cell-repeat" not in text
    cell("b", point(floor=1e9), series="b", under=("attempts", "1"))
    assert "regressed in 1 of 3 runs" in compare("results", "--best=output_tok_s")


def test_one_run_each_is_judged_by_its_rows_and_says_what_they_cannot_show(tmp_path, compare):
    for key, ttft in (("a", 50), ("b", 50.2), ("c", 80)):
        write_run(tmp_path / key, cell=f"m-{key}", point={"metrics": {"median_ttft_ms": ttft}})
    text = compare(".", "--best=median_ttft_ms")
    assert "cannot be told apart from m-b" in text
    assert "ahead of m-c short-c4 in this one run" in text
    assert "--cell-repeat" in text


@pytest.mark.parametrize("metric", ["capacity", "goodput_s", "attainment"])
def test_the_figures_of_an_objective_are_ranked(cell, compare, metric):
    for key, found, objective in (("a", 48, 1), ("b", 47, 1), ("c", 20, 1), ("d", 0, 1), ("lax", 99, 2)):
        metrics = {"capacity": found, "goodput_s": found / 10, "attainment": found / 100}
        bracket = Bracket(capacity=found, missed_at=found + 1, steps=[])
        cell(key, changed(point(), metrics, search=bracket, protocol={"objective": {"ttft_ms": objective}}))
    text = compare("results", "--best", metric)
    assert ranks(text) == [("1", "a"), ("2", "b"), ("3", "c"), ("-", "d"), ("1", "lax")]
    assert "cannot be told apart from m-b" in text
    assert "ahead of m-c" in text


def test_a_cell_that_was_not_checked_or_did_not_stop_cannot_win(cell, compare):
    cell("cut", point(), planned=["8k1k-c8", "8k1k-c64"], finished=None)
    cell("unchecked", point(speed=2), planned=["8k1k-c8", "gsm8k"], finished=None)
    cell("stuck", point(speed=3), shutdown=fault())
    text = compare("results", "--best=output_tok_s")
    assert ranks(text) == [("1", "cut"), ("-", "stuck"), ("-", "unchecked")]
    assert "its cell's gsm8k has no result" in text
    assert "its cell's shutdown is crashed" in text


def test_the_lighter_load_does_not_win_on_latency(cell, compare):
    cell("a", point(1))
    cell("b", point(64, speed=2))
    assert "No winner: p99_tpot_ms depends on the load" in compare("results", "--best=p99_tpot_ms")


def test_a_search_that_ran_out_of_range_is_not_beaten_from_any_place(cell, compare):
    for key, found, missed in (("a", 100, 104), ("b", 50, 52), ("c", 32, None)):
        bracket = Bracket(capacity=found, missed_at=missed, steps=[])
        cell(key, changed(point(), {"capacity": found}, search=bracket))
    text = compare("results", "--best=capacity")
    assert "capacity 100, but not clearly\n  cannot be told apart from m-c" in text
    assert "ahead of m-b" in text


def test_many_ties_are_counted_and_a_missed_objective_is_marked(cell, compare):
    for seqs in range(1, 41):
        cell(f"s{seqs}", changed(point(), {"attainment": 0.25}))
    text = compare("results", "--best=output_tok_s")
    assert ranks(text) == [("1", f"s{seqs}") for seqs in range(1, 41)]
    assert "nor from 34 more" in text
    assert "[attainment 0.25]" in text


def test_only_what_differs_is_shown(cell, compare):
    for at, flags in enumerate((["--seqs", "8", "--eager"], ["--seqs=16"])):
        argv = [
            "vllm",
            "serve",
            "x",
            "--same",
            "1",
            "--port",
            f"800{at}",
            "--peer",
            f"10.0.0.{at}:{at}",
            *flags,
        ]
        cell(f"s{at}", point(), used={"argv": argv, "env": {"SAME": "1", "A_PORT": f"{at}", "KV": f"{at}"}})
    assert compare("results", "--best=output_tok_s").split("What differs:\n")[1].splitlines()[:2] == [
        "  m-s0  --seqs 8, --eager, KV=0",
        "  m-s1  --seqs 16, without --eager, KV=1",
    ]


def test_a_version_is_no_address_and_a_login_is_not_shown(cell, compare):
    for at in (1, 2):
        used = {"image": f"e:0.10.1.{at}", "image_digest": None, "env": {"U": f"redis://u:pw{at}@h/{at}"}}
        cell(f"s{at}", point(), used=used)
    assert "m-s2  image e:0.10.1.2, U=redis://***@h/2" in compare("results", "--best=output_tok_s")


def test_a_difference_names_its_role(tmp_path, compare):
    for size, nodes in ((1, (1, 2, 3)), (16, (4, 5, 6))):
        stored = with_roles(point(), nodes=nodes, port=20000 + size, decode={"args": {"--page-size": size}})
        write(tmp_path, stored.model_copy(update={"cell": f"m-p{size}"}))
    assert compare(".", "--best=output_tok_s").split("What differs:\n")[1].splitlines()[:2] == [
        "  m-p1   decode --page-size 1",
        "  m-p16  decode --page-size 16",
    ]


def test_mistakes_are_told(cell, compare):
    cell("a", point())
    assert "did you mean 'output_tok_s'?" in compare("results", "--best=output_toks", status=4)
    assert "They have mean_ttft_ms" in compare("results", "--best=capacity", status=4)
    assert "add --best METRIC" in compare("results", status=4)
    assert "No difference" in compare("m-a", "--attempts", "m-a")
