"""The real worker process. Each test pays for one start."""

import json
import subprocess
import sys
import threading
from signal import SIGKILL, SIGUSR1

import psutil
import pytest

from servegate.client.endpoint import Endpoint
from servegate.gates.accuracy.data import ARITHMETIC, arithmetic_splits
from servegate.gates.accuracy.evaluation import Evaluation
from servegate.gates.accuracy.measurement import read_answers
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import FaultError, Verdict, fault_error

from support.canned_replies import completion, scripted
from support.data import shared_data
from support.quiet_watch import QuietWatch
from support.standin import serve

NOWHERE = Endpoint("http://127.0.0.1:0", "stand-in")


def workers():
    children = psutil.Process().children()
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "servegate.gates.accuracy.evaluation" in child.cmdline()]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(data=None, **settings):
        spec = AccuracyTask(**{"task": ARITHMETIC, **settings})
        started.append(Evaluation(spec, data, folder=tmp_path, name="sums"))
        return started[-1]

    yield start
    for evaluation in started:
        evaluation.close()


def question_number(request):
    asked = request.body["prompt"].rpartition("Question: ")[2].removesuffix("\nAnswer:")
    return [row["question"] for row in arithmetic_splits()["test"]].index(asked)


def test_recorded_answers_get_their_authors_score_and_leave_every_file(start, tmp_path):
    evaluation = start(shared_data("gsm8k"), task="gsm8k")
    watch = QuietWatch()
    answers = shared_data("gsm8k", "answers_175b_verification.jsonl")
    with serve(answers=answers, itl_ms=0, api_key="s3cret") as server:
        evaluation.await_prepared(lambda _: None)
        assert not server.requests()
        accuracy = evaluation.run(Endpoint(server.url, server.model, api_key="s3cret"), watch)

    assert (accuracy.score, accuracy.questions, accuracy.planned) == (742 / 1319, 1319, 1319)
    rows = read_answers(tmp_path, accuracy)
    assert [row.index for row in rows] == list(range(1319))
    assert (rows[0].target, rows[0].extracted, rows[0].finish_reason) == ("18", "18", "stop")
    assert all(row.prompt_tokens and row.completion_tokens for row in rows)
    assert (watch.lines[-1], watch.windows) == ("1319/1319 questions", 1)

    folder = tmp_path / "accuracy" / "sums"
    (results,) = folder.glob("results_*.json")
    theirs = json.loads(results.read_bytes())["results"]["gsm8k"]
    assert accuracy.scores == {name: pytest.approx(theirs[f"exact_match,{name}"]) for name in accuracy.scores}
    assert len(list(folder.glob("samples_gsm8k_*.jsonl"))) == 1
    assert not any(b"s3cret" in file.read_bytes() for file in folder.iterdir())
    assert not workers()


def test_an_early_stop_is_judged_on_the_first_questions_and_not_the_fastest(start, tmp_path):
    overtaken, over = threading.Event(), threading.Event()
    replies = {0: completion(arithmetic_splits()["test"][0]["answer"]), 1: completion("", "length")}

    def answer(request):
        number = question_number(request)
        if number == 0:
            overtaken.wait(60)
        elif number == 4:
            overtaken.set()
        if number >= 4:
            over.wait(60)
        return replies.get(number, completion("999"))

    seen = []

    def should_stop_early(answers, planned):
        seen.append(([one.index for one in answers], planned))
        return True

    with scripted(answer) as server:
        accuracy = start(concurrency=2).run(Endpoint(server.url, "m"), QuietWatch(), should_stop_early)
        over.set()
    assert seen == [([0, 1, 2, 3], 100)]
    assert (accuracy.score, accuracy.questions, accuracy.truncated, accuracy.empty) == (0.25, 4, 1, 1)
    assert [row.index for row in read_answers(tmp_path, accuracy)] == [0, 1, 2, 3]
    assert not workers()


def test_a_failed_request_gives_no_score_and_keeps_the_answers_before_it(start, tmp_path):
    with serve(fault="error_event", fault_after=3) as server, pytest.raises(FaultError) as raised:
        start(concurrency=1).run(Endpoint(server.url, server.model), QuietWatch())
    assert (raised.value.fault.verdict, raised.value.fault.cause[:10]) == ("invalid", "question 3")
    assert len((tmp_path / "accuracy/sums/answers.jsonl").read_bytes().splitlines()) == 3


def test_a_failure_to_prepare_is_told_before_there_is_a_server(start):
    evaluation = start(filter="flexibel")
    assert evaluation.needs_wait
    with pytest.raises(FaultError, match="no filter flexibel"):
        evaluation.await_prepared(lambda _: None)
    with pytest.raises(FaultError, match="no filter flexibel"):
        evaluation.check()


@pytest.mark.parametrize("error", [fault_error(Verdict.HUNG, "no progress"), KeyboardInterrupt()])
def test_the_watchdog_or_ctrl_c_ends_the_worker(start, error):
    def check():
        raise error

    with pytest.raises(type(error)) as raised:
        start().run(NOWHERE, QuietWatch(check))
    assert raised.value is error
    assert not workers()


def test_a_budget_that_cannot_fit_the_context_is_refused_at_once(start):
    with pytest.raises(FaultError, match="context of 4096") as raised:
        start(max_tokens=4096).run(Endpoint(NOWHERE.url, "m", context_length=4096), QuietWatch())
    assert raised.value.fault.verdict == "config"


@pytest.mark.parametrize(("signal", "verdict"), [(SIGKILL, "node"), (SIGUSR1, "internal")])
def test_a_worker_that_dies_is_not_the_engines_fault(start, signal, verdict):
    evaluation = start()
    while not (found := workers()):
        evaluation.check()
    found[0].send_signal(signal)
    with pytest.raises(FaultError) as raised:
        evaluation.await_prepared(lambda _: None)
    assert raised.value.fault.verdict == verdict


def test_the_worker_ends_when_its_parent_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from servegate.gates.accuracy.evaluation import AccuracyTask, Evaluation;"
        "spec = AccuracyTask(task='servegate_arithmetic');"
        "e = Evaluation(spec, None, folder=pathlib.Path(), name='x');"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=60)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
