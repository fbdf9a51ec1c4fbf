"""Forced acceptance lengths."""

import re

import pytest
from ruamel.yaml import YAML

from servegate.backends.engine import curves
from servegate.backends.rules import rule_problems

from support.data import shared_data
from support.launches import after, broken, json_after, launch_of, make_cell

FORCED = {"forced": "kimi_k3_dspark_block"}
GSM8K = {"gsm8k": {"task": "gsm8k"}}
TWO_DRAFTS = {
    "vllm": {"--speculative-config": {"num_speculative_tokens": 2, "rejection_sample_method": "block"}},
    "sglang": {"--speculative-num-draft-tokens": 3},
    "atom": {"--num-speculative-tokens": 2},
}


def forcing(backend, args=None, **fields):
    return make_cell(backend, args=TWO_DRAFTS[backend] | (args or {}), speculation=FORCED, **fields)


@pytest.mark.parametrize("name", [name for name in curves() if not name.startswith("kimi_k3_1")])
def test_a_curve_equals_inferencexs_file(name):
    file = re.search(r"(\S+\.yaml)", curves()[name].source)[1]
    (published,) = YAML(typ="safe").load(shared_data("golden_al") / file).values()
    assert curves()[name].lengths == published["thinking_on"]


def test_every_length_is_possible_for_its_draft():
    assert all(1 <= length <= k + 1 for curve in curves().values() for k, length in curve.lengths.items())


def test_vllm_is_forced_in_its_speculative_config():
    assert json_after(launch_of(forcing("vllm")).argv, "--speculative-config") == {
        "num_speculative_tokens": 2,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2.51,
    }


def test_sglang_is_forced_by_its_environment():
    expected = {
        "SGLANG_SIMULATE_ACC_LEN": "2.51",
        "SGLANG_SIMULATE_ACC_METHOD": "match-expected",
        "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
    }
    assert launch_of(forcing("sglang")).env.items() >= expected.items()


def test_atom_is_forced_by_a_flag():
    assert after(launch_of(forcing("atom")).argv, "--spec-decode-acceptance-length") == "2.51"


@pytest.mark.parametrize("backend", TWO_DRAFTS)
def test_the_launch_says_that_it_was_forced_and_accuracy_is_refused(backend):
    assert broken(forcing(backend)) == []
    assert launch_of(forcing(backend)).forced_acceptance == 2.51
    assert broken(forcing(backend, accuracy=GSM8K)) == ["forced_accuracy"]
    unforced = make_cell(backend, args=TWO_DRAFTS[backend], accuracy=GSM8K)
    assert broken(unforced) == []
    assert launch_of(unforced).forced_acceptance is None


@pytest.mark.parametrize(
    ("backend", "fields"),
    [
        ("vllm", {"args": {"--speculative_config": '{"synthetic_acceptance_length": 2}'}}),
        ("sglang", {"env": {"SGLANG_SIMULATE_ACC_LEN": "2"}}),
        ("atom", {"args": {"--spec_decode_acceptance_length": 2}}),
        ("atom", {"args": {"--spec-decode-acceptance-rate": 0.5, "--num-speculative-tokens": 2}}),
    ],
)
def test_forcing_by_hand_counts_too(backend, fields):
    assert launch_of(make_cell(backend, **fields)).forced_acceptance == 2
    assert broken(make_cell(backend, accuracy=GSM8K, **fields)) == ["forced_accuracy"]


def test_an_image_that_forces_acceptance_is_caught():
    cell = make_cell("sglang", accuracy=GSM8K)
    assert broken(cell, {"SGLANG_SIMULATE_ACC_LEN": "3"}) == ["forced_accuracy"]
    assert broken(cell, {"SGLANG_SIMULATE_ACC_LEN": "-1"}) == []


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (make_cell(speculation={"forced": "kimi"}), "use one of: dsv4_mtp"),
        (make_cell(speculation=FORCED), "add its flag"),
        (forcing("atom", {"--num-speculative-tokens": 9}), "use 1 to 8"),
        (forcing("atom", {"--spec-decode-acceptance-rate": 0.5}), "remove the rate"),
        (forcing("atom", {"--dspark-config": {"confidence_schedule": True}}), "confidence_schedule"),
        (forcing("sglang", env={"SGLANG_SIMULATE_ACC_LEN": "3"}), "makes it 2.51"),
        (make_cell("custom", speculation=FORCED), "custom command"),
    ],
)
def test_a_curve_that_cannot_be_followed_is_refused_with_the_fix(cell, text):
    (violation,) = rule_problems(cell)
    assert violation.rule == "forced_curve"
    assert text in violation.message
