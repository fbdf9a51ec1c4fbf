import json
import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from servegate.catalog.cell import Cell, Model
from servegate.client.client import Client
from servegate.client.endpoint import Dialect, Endpoint
from servegate.gates.base import Service
from servegate.gates.offload.gate import judge_offload
from servegate.gates.offload.proof import prove_offload
from servegate.record.activity import Counters
from servegate.record.verdict import FaultError
from servegate.registry import backend_for

from support.canned_replies import events, scripted
from support.quiet_watch import QuietWatch
from support.standin import serve

POOL = 40_000
TIERS = {
    "vllm": ["--kv-offloading-size", "8"],
    "sglang": ["--enable-hierarchical-cache", "--enable-metrics"],
    "atom": ["--kv-transfer-config", json.dumps({"kv_connector": "lmcache_offload", "kv_role": "offload"})],
}
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}


def service_of(*, forced_acceptance=None, **fields):
    return Service(watch=QuietWatch(), gpus=[], offload=None, forced_acceptance=forced_acceptance, **fields)


@contextmanager
def supervised(dialect, *, told_pool=POOL, **settings):
    cell = Cell(id="m-c", model=Model(name="m", repo="stand-in"), backend=dialect, image="image")
    backend = backend_for(cell)
    with serve(
        dialect, argv=TIERS[dialect], **{"pool": POOL, "metrics": 1, "context": 8192, **settings}
    ) as server:
        endpoint = Endpoint(
            server.url, server.model, replace(backend.dialect, counter_lag=0.01), context_length=8192
        )
        yield service_of(
            endpoint=endpoint,
            counters=lambda: backend.counters(cell, Client(endpoint).fetch),
            settings={"kv_pool_tokens": told_pool} if told_pool else {},
        )


def prove(dialect, **settings):
    with supervised(dialect, **settings) as service:
        return prove_offload(service, 1)


@pytest.mark.parametrize("dialect", TIERS)
def test_a_connected_tier_hits_once_the_prompts_are_pushed_out(dialect):
    proof = prove(dialect)
    assert proof.pushed_tokens > POOL
    assert proof.host_hits > 0
    assert judge_offload(proof).verdict == "passed"


@pytest.mark.parametrize("dialect", TIERS)
def test_a_disconnected_tier_never_hits(dialect):
    proof = prove(dialect, tier="off")
    assert (proof.host_hits, proof.problems) == (0, [])
    assert judge_offload(proof).verdict == "regressed"


def test_a_tier_that_gives_back_damaged_kv_changes_the_answers():
    proof = prove("vllm", tier="corrupt")
    assert proof.host_hits > 0
    assert proof.answers_held == 0


@pytest.mark.parametrize(
    ("again", "tokens", "held"),
    [(" a b c", 10, True), (" a x c", 10, False), (" a", 4, False), (" a b c", 8, False), ("", 8, False)],
)
def test_an_answer_that_only_overshoots_further_is_held(again, tokens, held):
    earlier = iter([(" a b", 8)] * 8)

    def answer(request):
        text, count = next(earlier, (again, tokens)) if request.body["max_tokens"] > 1 else ("a", 1)
        usage = {"prompt_tokens": len(request.body["prompt"].split()), "completion_tokens": count}
        return events({"choices": [{"text": text, "finish_reason": "max_tokens"}], "usage": usage})

    with scripted(answer) as server:
        service = service_of(
            endpoint=Endpoint(server.url, "m"),
            counters=lambda: Counters(offload_hits=len(server.requests)),
            settings={"kv_pool_tokens": 256},
        )
        proof = prove_offload(service, 1)
    assert proof.answers_held == (proof.prompts if held else 0)


def test_a_flush_that_works_spares_the_push():
    proof = prove("vllm", env=DEV_MODE, told_pool=None)
    assert proof.pushed_tokens == 0
    assert judge_offload(proof).verdict == "passed"


def test_a_pool_somewhat_larger_than_told_is_pushed_again():
    assert judge_offload(prove("vllm", pool=2 * POOL)).verdict == "passed"


@pytest.mark.parametrize(
    ("dialect", "settings", "problem"),
    [
        ("vllm", {"pool": 20 * POOL}, "still on the GPU"),
        ("vllm", {"told_pool": None}, "KV pool is unknown"),
        ("sglang", {"told_pool": None}, "KV pool is unknown"),
        ("atom", {"metrics": 0}, "no metrics"),
    ],
)
def test_a_proof_that_cannot_be_carried_out_does_not_blame_the_tier(dialect, settings, problem):
    proof = prove(dialect, **settings)
    assert problem in proof.problems[0]
    assert judge_offload(proof).verdict == "invalid"


def test_a_failed_request_is_invalid():
    with pytest.raises(FaultError, match="HTTP 500") as raised:
        prove("vllm", fault="http_500", fault_after=3)
    assert raised.value.fault.verdict == "invalid"


@pytest.mark.parametrize(("damaged", "held"), [(False, 4), (True, 0)])
def test_under_forced_acceptance_the_one_token_is_the_code_and_not_the_space_before_it(damaged, held):
    asked = []

    def kimi(request):
        prompt = request.body["prompt"]
        asked.append(prompt)
        token = re.search(r"\d+", prompt)[0] if prompt.endswith(" ") else " "
        if damaged and token != " " and asked.count(prompt) > 2:
            token = "0"
        choice = {"index": 0, "text": token, "finish_reason": "length"}
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": 1}
        return events({"choices": [choice], "usage": usage})

    with scripted(kimi) as server:
        service = service_of(
            endpoint=Endpoint(server.url, "kimi", Dialect()),
            counters=lambda: Counters(offload_hits=len(asked)),
            settings={"kv_pool_tokens": 1000},
            forced_acceptance=2.5,
        )
        assert prove_offload(service, 1).answers_held == held
