"""The counters of real SGLang workers, and what the KV proof makes of counters."""

import pytest

from servegate.backends.disaggregation import combined
from servegate.catalog.roles import members
from servegate.gates.kv_transfer.gate import judge_transfer
from servegate.gates.kv_transfer.measurement import KvTransfer, WorkerKv
from servegate.record.activity import Counters
from servegate.registry import backend_for

from support.data import shared_data
from support.launches import make_cell

PAIR = make_cell("sglang", gpus=0, roles={"prefill": {}, "decode": {}})


def captured(read):
    workers = members(PAIR)[:2]
    pages = [shared_data("sglang-capture", f"metrics-pd-{each.role}.txt").read_text() for each in workers]
    return [read(each.cell, {"/metrics": page}.get) for each, page in zip(workers, pages, strict=True)]


def test_what_both_real_workers_count_is_counted_once():
    prefill, decode = captured(lambda cell, fetch: backend_for(cell).counters(cell, fetch))
    whole = combined([prefill], [decode])
    assert (whole.prompt_tokens, whole.prefix_hits, whole.output_tokens) == (2993, 687, 202)
    assert combined([prefill], [decode, decode]).output_tokens == 404
    assert combined([prefill], [decode, Counters()]) == Counters()


def test_real_workers_tell_what_was_sent_and_that_decode_computed_nothing():
    prefill, decode = captured(lambda cell, fetch: backend_for(PAIR).kv_counters(cell, fetch, ""))
    assert (round(prefill.moved), prefill.computed_tokens, decode.computed_tokens) == (131, 2309, 0)


@pytest.mark.parametrize(
    ("prefill", "decodes", "expected"),
    [
        ((800, 800, None), [(800, 8, 792)], ("passed", "threshold", None)),
        ((800, 800, None), [(400, 4, 396), (400, 103, 297)], ("regressed", "threshold", "decode")),
        ((800, None, None), [(400, None, 400), (400, None, None)], ("regressed", "threshold", "decode")),
        ((0, 0, None), [(800, 0, 800)], ("regressed", "threshold", "router")),
        ((800, 800, 0), [(800, 0, None)], ("regressed", "threshold", "prefill")),
        ((None, None, None), [(None, None, None)], ("passed", "inconclusive", None)),
    ],
)
def test_the_proof_is_red_only_for_what_the_counters_show(prefill, decodes, expected):
    workers = [
        WorkerKv(name=role, role=role, prompt_tokens=served, computed_tokens=computed, moved=moved)
        for role, (served, computed, moved) in [("prefill", prefill), *(("decode", each) for each in decodes)]
    ]
    judgement = judge_transfer(KvTransfer(prompts=8, prompt_tokens=800, unit="tokens", workers=workers))
    assert (judgement.verdict, judgement.gate, judgement.role) == expected
