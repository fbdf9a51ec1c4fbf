"""What the worker does, run in this process so that lm-eval is imported once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from servegate.client.endpoint import Endpoint
from servegate.gates.accuracy.data import GSM8K_HASHES, DataUnavailable
from servegate.gates.accuracy.measurement import LmEvalJob
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import FaultError

from support.canned_replies import completion, events, scripted
from support.data import shared_data
from support.standin import serve

STOCK = {"completions": "local-completions", "chat": "local-chat-completions"}
ROUTE = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
ARITHMETIC = "servegate_arithmetic"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def evaluate(tmp_path, url=None, *, data=None, **settings):
    from servegate.gates.accuracy.lm_eval_run import LmEvalRun

    reports = []
    job = LmEvalJob(spec=AccuracyTask(**settings), name="task", data=data, output=tmp_path / "ours")
    LmEvalRun(job, reports.append, lambda: Endpoint(url, "stand-in")).run()
    graded = sorted((report.graded for report in reports if report.graded), key=lambda one: one.answer.index)
    return reports[0].plan, graded


def task_file(tmp_path, **config):
    import lm_eval

    files = {split: str(shared_data("gsm8k", f"{split}.jsonl")) for split in GSM8K_HASHES}
    stock = {
        "include": str(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml"),
        "task": "gsm8k_local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files},
    }
    path = tmp_path / "tasks" / "gsm8k_local.yaml"
    path.parent.mkdir()
    path.write_text(json.dumps(stock | config))
    return path


def replaying():
    return serve(answers=shared_data("gsm8k", "answers_175b_verification.jsonl"), itl_ms=0)


def stock_arguments(server, api):
    return {
        "base_url": server.url + ROUTE[api],
        "model": "stand-in",
        "tokenizer_backend": None,
        "num_concurrent": 16,
    }


def canonical(bodies):
    plain = ({key: value for key, value in body.items() if not key.startswith("stream")} for body in bodies)
    return sorted(json.dumps(body, sort_keys=True) for body in plain)


def assert_same_as_stock(tmp_path, server, samples, **settings):
    stock_bodies = server.requests()
    plan, graded = evaluate(tmp_path, server.url, task="gsm8k", data=shared_data("gsm8k"), **settings)
    assert len(stock_bodies) == plan.planned
    assert canonical(server.requests()[plan.planned :]) == canonical(stock_bodies)
    ours = {(one.answer.index, name): correct for one in graded for name, correct in one.correct.items()}
    assert ours == {(sample["doc_id"], sample["filter"]): bool(sample["exact_match"]) for sample in samples}
    return sum(one.answer.correct for one in graded)


@pytest.mark.parametrize("api", STOCK)
def test_a_slice_has_the_requests_and_grades_of_lm_evals_own_client(tmp_path, api):
    import lm_eval.tasks

    with replaying() as server:
        stock = lm_eval.simple_evaluate(
            model=STOCK[api],
            model_args=stock_arguments(server, api),
            tasks=[str(task_file(tmp_path))],
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            num_fewshot=3,
            limit=40,
            gen_kwargs={"max_gen_toks": 300, "top_p": 0.5},
            apply_chat_template=api == "chat",
            fewshot_as_multiturn=api == "chat",
            bootstrap_iters=0,
        )
        settings = {"api": api, "shots": 3, "limit": 40, "max_tokens": 300, "gen_kwargs": {"top_p": 0.5}}
        assert 0 < assert_same_as_stock(tmp_path, server, stock["samples"]["gsm8k_local"], **settings) < 40


@pytest.mark.engines
@pytest.mark.parametrize("api", STOCK)
def test_all_of_gsm8k_has_the_requests_and_the_score_of_the_stock_command(tmp_path, api):
    with replaying() as server:
        command = [sys.executable, "-m", "lm_eval", "--model", STOCK[api], "--tasks", "gsm8k_local"]
        command += ["--model_args", json.dumps(stock_arguments(server, api))]
        command += [
            "--include_path",
            task_file(tmp_path).parent,
            "--log_samples",
            "--output_path",
            tmp_path / "stock",
        ]
        command += ["--apply_chat_template"] * (api == "chat")
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
        subprocess.run(command, env=os.environ | offline, check=True, timeout=900)
        (file,) = (tmp_path / "stock").rglob("samples_*.jsonl")
        samples = map(json.loads, file.read_bytes().splitlines())
        assert assert_same_as_stock(tmp_path, server, samples, api=api) == 742


def test_the_protocol_holds_what_decides_a_score_and_not_the_limit(tmp_path):
    with scripted(lambda _: completion("1")) as server:
        settings = {"task": "gsm8k", "data": shared_data("gsm8k"), "stop": [], "filter": "strict-match"}
        plan, _ = evaluate(tmp_path, server.url, limit=1, **settings)
        longer, _ = evaluate(tmp_path, server.url, limit=2, concurrency=3, **settings)
    assert plan.protocol == longer.protocol
    assert plan.protocol["data"] == {"questions": GSM8K_HASHES["test"], "examples": GSM8K_HASHES["train"]}
    expected = {
        "task": "gsm8k",
        "shots": 5,
        "api": "completions",
        "max_tokens": 256,
        "stop": [],
        "seed": 1234,
    }
    assert plan.protocol.items() >= (expected | {"filter": "strict-match", "lm_eval": "0.4.13"}).items()
    assert (plan.planned, plan.total) == (1, 1319)
    assert all("stop" not in request.body for request in server.requests)


def test_a_task_file_runs_under_its_own_name(tmp_path):
    path = task_file(tmp_path, doc_to_text="Q: {{question}}\nA:", num_fewshot=0)
    with scripted(lambda _: completion("She makes $18.")) as server:
        plan, (graded,) = evaluate(tmp_path, server.url, task=str(path), limit=1)
    assert server.requests[0].body["prompt"].startswith("Q: Janet")
    assert (plan.protocol["task"], graded.answer.target, graded.answer.correct) == ("gsm8k_local", "18", True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"output_type": "multiple_choice"}, "loglikelihood"),
        ({"unsafe_code": True}, "run the model's code"),
        ({"repeats": 8}, "several answers"),
        ({"task": ["a", "b"]}, "exactly one task"),
        ({"metric_list": [{"metric": "bleu"}]}, "share of right answers"),
        ({"doc_to_text": "{{nothing}}"}, "cannot load"),
    ],
)
def test_a_task_that_cannot_be_gated_is_refused_before_any_request(tmp_path, config, cause):
    with pytest.raises(FaultError, match=cause) as raised:
        evaluate(tmp_path, task=str(task_file(tmp_path, **config)), limit=1)
    assert raised.value.fault.verdict == "config"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": ARITHMETIC, "filter": "flexible"}, "no filter flexible, only flexible-extract"),
        ({"task": ARITHMETIC, "shots": 50}, "has 21 examples"),
        ({"task": "missing.yaml"}, "there is no file"),
    ],
)
def test_a_setting_that_the_task_cannot_meet_is_refused(tmp_path, settings, cause):
    with pytest.raises(FaultError, match=cause) as raised:
        evaluate(tmp_path, **settings)
    assert raised.value.fault.verdict == "config"


def test_a_task_whose_data_is_on_an_absent_hub_is_unavailable(tmp_path):
    path = task_file(tmp_path, dataset_path="someone/questions", dataset_kwargs=None)
    with pytest.raises(DataUnavailable) as raised:
        evaluate(tmp_path, task=str(path))
    assert raised.value.fault.verdict == "node"


@pytest.mark.engines
def test_other_tasks_are_found_by_name_and_a_typo_gets_a_suggestion(tmp_path):
    with scripted(lambda _: completion("The answer is 18.")) as server:
        _, (graded,) = evaluate(tmp_path, server.url, task="gsm8k_cot", data=shared_data("gsm8k"), limit=1)
    assert graded.answer.correct
    with pytest.raises(FaultError, match="no task gsm8kk") as raised:
        evaluate(tmp_path, task="gsm8kk")
    assert "Did you mean gsm8k" in raised.value.fault.advice


def chat(content, reasoning):
    delta = {"content": content, "reasoning_content": reasoning}
    return events({"choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]})


def test_inferencexs_protocol_asks_for_a_last_line_and_grades_the_reasoning_of_an_empty_reply(tmp_path):
    # The first three answers are 18, 3 and 70000.
    replies = [chat("", "#### 7, no: #### 18"), chat("#### 4", "#### 3"), chat("#### 70,000", "5")] * 2
    settings = {"data": shared_data("gsm8k"), "api": "chat", "limit": 3, "concurrency": 1}
    with scripted(lambda _: replies.pop(0)) as server:
        plan, graded = evaluate(tmp_path, server.url, task="gsm8k_inferencex", **settings)
        stock_plan, stock = evaluate(tmp_path / "stock", server.url, task="gsm8k", **settings)

    assert [list(one.correct.values()) for one in graded] == [[True, True], [False, False], [True, True]]
    assert (graded[0].answer.text, graded[0].answer.empty) == ("", True)
    assert [one.answer.correct for one in stock] == [False, False, True]
    assert plan.protocol.keys() - stock_plan.protocol.keys() == {"reasoning_fallback"}
    assert plan.protocol["data"] == stock_plan.protocol["data"]

    ours, theirs = server.requests[0].body, server.requests[3].body
    ending = "\nEnd your response with the answer on the last line, formatted as: #### [number]\nAnswer:"
    assert len(ours["messages"]) == 11
    assert ours["messages"] == [
        turn | {"content": turn["content"].replace("\nAnswer:", ending)} for turn in theirs["messages"]
    ]
    assert (ours["stop"], ours["temperature"], ours["top_p"]) == (["</s>", "<|im_end|>"], 0, 1)
