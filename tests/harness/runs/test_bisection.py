"""The search for the first bad image, on made-up results. test_images.py runs it on real images."""

from pathlib import Path

import pytest

from servegate.cli import bisect, main
from servegate.record.verdict import Verdict
from servegate.runner.faults import unjudged

from support import results
from support.results import failed, fault, scored


def ran(*outcomes, **fields):
    return results.result(*outcomes, **fields)


def unstarted(verdict, signature=None, cause="it failed", **fields):
    why = fault(verdict, cause, signature=signature)
    return ran(failed(why=why), failed("8k1k-c8", why, "perf"), phases={"start": 1}, **fields)


def raised(error, signature="engine_start_failed"):
    return unstarted(
        Verdict.CRASHED, signature, f"the engine failed: {error} (the server exited with code 1)"
    )


def inconclusive():
    outcome = scored(threshold=None)
    why = unjudged(outcome.judgement)
    return ran(outcome.model_copy(update={"verdict": why.verdict, "fault": why}))


KINDS = {
    ".": lambda: ran(scored()),
    "u": lambda: ran(scored(threshold=None)),
    "i": inconclusive,
    "r": lambda: ran(scored(0.5)),
    "p": lambda: ran(scored(), results.point(floor=10**9)),
    "c": lambda: unstarted(Verdict.CRASHED),
    "d": lambda: ran(failed()),
    "o": lambda: unstarted(Verdict.CRASHED, "oom"),
    "k": lambda: raised("KeyError: 'gfx950'"),
    "K": lambda: raised("KeyError: 'weight_scale'"),
    "t": lambda: raised("TypeError: <Op at 0x7fa0> of /a/b.py takes 2 arguments. Known: a"),
    "T": lambda: raised(
        "TypeError: <Op at 0x5bc1> of /c/d.py takes 3 arguments. Known: a, b", "worker_failed"
    ),
    "f": lambda: unstarted(Verdict.CONFIG, "bad_flag"),
    "n": lambda: unstarted(Verdict.NODE),
    "m": lambda: unstarted(Verdict.CONFIG, used={"image_digest": None}),
}


@pytest.fixture
def search(project, monkeypatch, capsys):
    """Image `vN` gives the result of the Nth letter."""
    project.write(a={"backend": "vllm", "image": "x", "accuracy": {"gsm8k": {}}})
    monkeypatch.chdir(project.root)

    def run(letters, *flags):
        tried = []

        def call(argv):
            given = dict(word.split("=", 1) for word in argv if word.startswith("--cell-") and "=" in word)
            assert set(flags) <= set(argv)
            tried.append(at := int(given["--cell-image"][1:]))
            result = KINDS[letters[at]]().model_copy(update={"cell": project.id("a")})
            results.write(Path(given["--cell-results"]), result)
            return int(letters[at] not in ".u")

        monkeypatch.setattr(bisect, "call", call)
        images = [f"v{at}" for at in range(len(letters))]
        status = main(["bisect", project.id("a"), "--cell-catalog=cells.yaml", *flags, "--images", *images])
        return status, capsys.readouterr().out, tried

    return run


@pytest.mark.parametrize(
    ("letters", "status", "says"),
    [
        ("..c.r", 0, "the first bad image is v4, and the last good one v3"),
        ("..k.t", 0, "the first bad image is v4,"),
        ("..k.K", 0, "the first bad image is v4,"),
        ("..TTt", 0, "the first bad image is v2,"),
        ("..f", 0, "the first bad image is v2,"),
        ("c..rr", 0, "the first bad image is v3,"),
        (".o.cc", 0, "the first bad image is v3,"),
        ("..c.d", 0, "the first bad image is v4,"),
        (".pprr", 0, "the first bad image is v3,"),
        (".rrnm", 0, "the first bad image is v1,"),
        (".cmrr", 0, "the first bad image is one of v1, v2, v3;"),
        (".ir", 0, "the first bad image is one of v1, v2;"),
        ("..m", 1, "v1 is good, and what is newer could not be tested: v2"),
        ("r.r", 1, "v0 is already bad"),
        ("ccr", 1, "no older image is good"),
        ("c..", 1, "no failure to follow"),
        ("nm", 1, "no image could be tested"),
        ("...", 1, "no image is bad"),
        ("uuu", 1, "-a has no gate that could decide gsm8k"),
    ],
)
def test_it_follows_the_failure_of_the_bad_end(search, letters, status, says):
    got, output, _ = search(letters)
    assert (got, says in output) == (status, True), output
    assert ("no image is bad" in output) == (letters == "...")


def test_it_halves_and_ends_with_a_table(search):
    _, output, tried = search(".....rrr", "--cell-require-gate")
    assert len(tried) <= 5
    table = [line.split() for line in output.splitlines()[-9:]]
    assert table[:3:2] == [["image", "state", "verdicts", "folder"], ["v1", "not", "tried"]]
    assert table[6][:4] == ["v5", "bad", "1", "regressed"]
    assert Path(table[6][4], "result.json").exists()


def test_earlier_runs_stand_until_the_baseline_changes(search, project):
    assert [search(".nr")[2], search(".nr")[2]] == [[0, 2, 1], [1]]
    (folder := project.root / "fixtures" / "baselines").mkdir(parents=True)
    (folder / f"{project.id('a')}.json").write_text('{"schema": 1, "cell": "a"}')
    assert search(".nr")[2] == [0, 2, 1]


def test_under_repeats_one_failed_run_makes_an_image_bad(search, monkeypatch):
    def write(root, result):
        repeated = {"cell": result.cell, "series": "s"}
        write_one(root, result.model_copy(update=repeated), "attempts", "1")
        write_one(root, ran(scored()).model_copy(update=repeated | {"started": result.finished}))

    write_one = results.write
    monkeypatch.setattr(results, "write", write)
    assert "the first bad image is v2," in search("..rr", "--cell-repeat=2")[1]


@pytest.mark.parametrize(
    ("test", "says"), [("gsm8", "did you mean 'gsm8k'?"), ("t.py::x[m-a]", "there is no t.py")]
)
def test_a_test_that_is_not_there_is_refused_before_any_run(search, project, capsys, test, says):
    words = ["bisect", project.id("a"), "--cell-catalog=cells.yaml", f"--test={test}", "--images", "a", "b"]
    assert (main(words), says in capsys.readouterr().err) == (4, True)


def test_a_users_own_test_can_be_bisected(search, project, monkeypatch):
    (project.root / "t.py").touch()
    tried = []
    monkeypatch.setattr(bisect, "call", lambda argv: tried.extend(argv) or 2)
    main(["bisect", project.id("a"), "--cell-catalog=cells.yaml", "--test=t.py::x[a]", "--images", "a", "b"])
    assert {"t.py::x", "--cell-test=t.py::x[a]"} <= set(tried)
