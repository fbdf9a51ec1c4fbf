import argparse
import difflib

import pytest

from servegate.cli import baseline as command
from servegate.errors import InputError
from servegate.gates.baseline import load_baseline

from support.measured import PROTOCOL, write_run

THREE_SHOTS = {"protocol": PROTOCOL | {"shots": 3}}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "baselines"


@pytest.fixture
def add(store):
    def run(*args):
        parser = argparse.ArgumentParser()
        command.configure(parser)
        return command.run(parser.parse_args(["add", *map(str, args), "--to", str(store)]))

    return run


def test_a_further_run_only_adds_lines_and_keeps_its_provenance(tmp_path, store, add):
    assert add(write_run(tmp_path / "one", marks="..xt")) == 0
    before = (store / "demo-a.json").read_text().splitlines()
    assert add(write_run(tmp_path / "two", run=1, marks=".x.t", image="engine:2")) == 0
    after = (store / "demo-a.json").read_text().splitlines()
    changes = difflib.ndiff(*([line.rstrip(",") for line in lines] for lines in (before, after)))
    assert not [line for line in changes if line.startswith("-")]
    baseline = load_baseline(store, "demo-a")
    assert baseline.accuracy["gsm8k"].history() == ["..", ".x", "x.", "tt"]
    assert list(baseline.perf["short-c4"].values("output_tok_s").values()) == [1000, 1000]
    assert [run.image for run in baseline.runs.values()] == ["engine:1", "engine:2"]
    assert [path.name for path in store.iterdir()] == ["demo-a.json"]


def test_a_run_counts_once(tmp_path, store, add, capsys):
    assert add(write_run(tmp_path / "one"), write_run(tmp_path / "copy")) == 0
    assert add(tmp_path / "one") == 1
    assert "in the baseline already" in capsys.readouterr().out
    assert len(load_baseline(store, "demo-a").accuracy["gsm8k"].runs) == 1


@pytest.mark.parametrize("verdict", ["invalid", "crashed", "flaky", "known_failure"])
def test_only_valid_measurements_are_added(tmp_path, store, add, capsys, verdict):
    assert add(write_run(tmp_path / "one", verdict=verdict), "--allow-regressed") == 1
    assert f"its verdict is {verdict}" in capsys.readouterr().out
    assert not store.exists()


def test_a_regression_needs_a_flag_and_an_early_stop_is_left_out_even_then(tmp_path, store, add):
    run = write_run(tmp_path / "one", verdict="regressed", task={"planned": 100})
    assert (add(run), add(run, "--allow-regressed")) == (1, 0)
    baseline = load_baseline(store, "demo-a")
    assert (list(baseline.accuracy), list(baseline.perf)) == ([], ["short-c4"])


def test_attempts_count_only_on_request(tmp_path, store, add, capsys):
    write_run(tmp_path / "results/demo-a", run=1)
    write_run(tmp_path / "results/demo-a/attempts/1")
    for flags, runs in (([], 1), (["--attempts"], 2)):
        add(tmp_path / "results", *flags)
        assert len(load_baseline(store, "demo-a").runs) == runs
        assert ("give --attempts" in capsys.readouterr().out) == (not flags)


def test_another_protocol_changes_nothing_unless_it_replaces(tmp_path, store, add):
    add(write_run(tmp_path / "one"))
    before = (store / "demo-a.json").read_bytes()
    runs = write_run(tmp_path / "b", cell="demo-b"), write_run(tmp_path / "two", run=1, task=THREE_SHOTS)
    with pytest.raises(InputError, match=r"shots: 5 -> 3.*--replace"):
        add(*runs)
    assert [path.read_bytes() for path in store.iterdir()] == [before]
    with pytest.raises(InputError, match="another run given here"):
        add(tmp_path / "one", runs[1], "--replace")
    assert add(*runs, "--replace") == 0
    baseline = load_baseline(store, "demo-a")
    assert (baseline.accuracy["gsm8k"].protocol["shots"], len(baseline.runs)) == (3, 1)


def test_answers_cut_at_a_lines_end_are_refused(tmp_path, add):
    path = write_run(tmp_path / "one") / "accuracy/gsm8k/answers.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="each of 40 questions"):
        add(tmp_path / "one")


def test_a_cell_id_cannot_name_a_file_elsewhere(tmp_path, add):
    with pytest.raises(InputError, match="not a cell id"):
        add(write_run(tmp_path / "one", cell="../elsewhere"))


def test_all_of_gsm8k_makes_a_small_file(tmp_path, store, add):
    add(*(write_run(tmp_path / str(run), run=run, marks="." * 1319) for run in range(5)))
    assert (store / "demo-a.json").stat().st_size < 60_000


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"schema": 2}', "newer servegate"),
        ('{"schema": 1, "ce', "damaged"),
        ("[]", "not a baseline"),
        (
            '{"schema": 1, "cell": "a", "accuracy": {"t": {"protocol": {}, "runs": {"r": ["?"]}}}}',
            "accuracy.t.runs",
        ),
    ],
)
def test_an_unreadable_baseline_gives_one_line_and_is_never_overwritten(tmp_path, store, add, text, said):
    store.mkdir()
    (store / "demo-a.json").write_text(text)
    with pytest.raises(InputError, match=said) as error:
        add(write_run(tmp_path / "one"))
    assert "\n" not in str(error.value)
    assert (store / "demo-a.json").read_text() == text


def test_a_cell_without_a_file_has_no_baseline(store):
    assert load_baseline(store, "demo-a") is None
