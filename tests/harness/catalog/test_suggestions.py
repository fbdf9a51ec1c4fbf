"""A suggestion is made only when it is close."""

import pytest

from servegate.cli import main
from servegate.text import nearest

KEYS = ("timeouts", "at_least", "at_most", "runtime", "roles", "requests", "env", "gpus", "expect_log", "c")
METRICS = ("mean_ttft_ms", "mean_tpot_ms", "goodput_s")
MODELS = ("kimi_k3_1_pro", "kimi_k3", "smollm2-sglang")


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("timeout", "timeouts"),
        ("envs", "env"),
        ("gpu", "gpus"),
        ("evn", "env"),
        ("rnutime", "runtime"),
        ("runtine", "runtime"),
        ("reqeustss", "requests"),
        ("GPUs", "gpus"),
        ("C", "c"),
        ("At-Least", "at_least"),
        ("atleast", "at_least"),
        ("expectLogs", "expect_log"),
        ("--gpus", "gpus"),
        ("expect", "expect_log"),
        ("goodput", "goodput_s"),
        ("mean_ttft", "mean_ttft_ms"),
        ("kimi", "kimi_k3"),
        *((word, None) for word in ("mounts", "dataset", "router", "request_rate", "volumes", "rules_of")),
        *((word, None) for word in ("", "e", "at", "run", "mean", "cpu", "glm-sglang_c4", "x" * 100_000)),
    ],
    ids=lambda word: str(word)[:20],
)
def test_only_a_slip_or_a_shortening_is_close(word, meant):
    assert nearest(word, (*KEYS, *METRICS, *MODELS)) == meant


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ("Memory-GB: 8", "did you mean 'memory_gb'?"),
        ("mount: [a]", "did you mean 'mounts'?"),
        ("volumes: [a]", "did you mean 'mounts'?"),
        ("perf: {p: {isl: 8, output: 8}}", "did you mean 'input'?"),
        ("perf: {p: {input: 8, output: 8, num-prompts: 9}}", "did you mean 'requests'?"),
        ("perf: {p: {input: 8, output: 8, request_rate: 9}}", "did you mean 'rate'?"),
        ("accuracy: {gsm8k: {num_fewshot: 5}}", "did you mean 'shots'?"),
    ],
)
def test_a_key_that_is_misspelt_or_another_tools_gets_ours(problem, fields, advice):
    assert problem(fields).endswith(f"unknown key; {advice}")


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ("router: {}", {"roles", "runtime", "extends"}),
        ("request_rate: 2", {"perf"}),
        ("devices: [a]", {"mounts"}),
        ("perf: {p: {input: 8, output: 8, dataset: x}}", {"prompts", "at_least"}),
    ],
)
def test_any_other_key_gets_those_that_are_allowed_there(problem, fields, allowed):
    assert allowed <= set(problem(fields).partition("unknown key; choose from ")[2].split(", "))


def test_a_cell_without_a_backend_is_told_which_there_are(cells):
    (problem,) = cells("a: {image: x}")["a"].problems
    assert "backend: is required; choose from atom, custom, sglang" in str(problem)


@pytest.mark.parametrize(
    ("words", "fields", "says"),
    [
        (["list"], "", "see `servegate --help`"),
        (["check", "cats.yaml"], "", "no such file or folder\n"),
        (["check", "c.yaml", "--cell-set=router.image=x"], "", "unknown key; choose from "),
        (["check", "c.yaml", "--cell=glm-sglang_c4"], "", "--cell-catalog adds yours"),
        (["check", "c.yaml"], "extends: my-sglang", "give the key of a cell of this model"),
        (["check", "c.yaml"], "runtime: singularity", "choose from auto, docker"),
        (["check", "c.yaml"], "waive: {prefix_hits: why}", "choose from repeated_flag"),
    ],
)
def test_no_command_guesses_at_what_is_far_off(load, capsys, words, fields, says):
    load(f"model: {{name: m, repo: o/m}}\ncells:\n  a: {{backend: vllm, image: x, {fields}}}")
    assert main(words) != 0
    said = "".join(capsys.readouterr())
    assert (says in said, "you mean" in said) == (True, False), said
